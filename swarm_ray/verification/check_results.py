"""The type of the results of a list of checks, which ends at the first check that failed."""

from swarm_ray.schema import events as ev

type CheckResults = tuple[ev.CheckResult, ...]
