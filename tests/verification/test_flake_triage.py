"""Flake triage, on a simulated suite whose tests fail at a given rate on each commit."""

import random

import pytest
from msgspec.structs import replace

from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.verification.flake_triage import WHOLE_CHECK_ID, FlakeTriage, list_failures
from swarm_ray.verification.result_cache import RERUN_VARIABLE
from swarm_ray.verification.test_reports import outcomes

TASK = Task(name="a", verification_commands="suite")
SEED_COUNT = 200


class SimulatedSuite:
    """`rates_by_commit` maps each commit to the failure rate of each test. The first run on "change" fails all."""

    def __init__(self, rates_by_commit, seed=0):
        self.rates_by_commit = rates_by_commit
        self.rng = random.Random(seed)
        self.results = {}
        self.notices = []

    async def run_checks(self, task, commit):
        key = commit, task.env.get(RERUN_VARIABLE)
        if key not in self.results:
            # The base is a head, whose cached result has passed.
            threshold = {("change", None): 0, ("base", None): 0.999}.get(key)
            tests = [
                outcomes.TestResult(
                    test_id, "failed" if (self.rng.random() if threshold is None else threshold) < rate else "passed"
                )
                for test_id, rate in self.rates_by_commit[commit].items()
            ]
            report = outcomes.build_test_report(tests)
            self.results[key] = (ev.CheckResult("suite", min(report.failed, 1), tests=report),)
        return self.results[key]

    async def triage_change(self, **options):
        triage = FlakeTriage(self.run_checks, "snapshot", self.notices.append)
        [check] = await triage.run_checks(TASK, "change", ["base"], **options)
        return check


@pytest.mark.parametrize(
    ("base_rate", "change_rate", "min_share", "max_share"),
    [(0.05, 0.05, 0, 0.02), (0, 0.5, 0.8, 1), (0.5, 0.5, 0, 0.2), (0, 1, 1, 1), (0.05, 1, 1, 1)],
)
async def test_change_is_blamed_only_if_it_raises_failure_rate(base_rate, change_rate, min_share, max_share):
    rates = {"snapshot": {"t": base_rate}, "base": {"t": base_rate}, "change": {"t": change_rate}}

    checks = [await SimulatedSuite(rates, seed).triage_change() for seed in range(SEED_COUNT)]

    assert min_share <= sum(check.exit_code for check in checks) / SEED_COUNT <= max_share


async def test_flaky_test_is_named_beside_known_failure():
    rates = {"test_flaky": 0.001, "test_known": 1}
    suite = SimulatedSuite({"base": rates, "change": rates})

    check = await suite.triage_change()

    assert outcomes.list_failing_tests(check) == ["test_known"]
    [notice] = suite.notices
    assert "test_flaky" in notice.text


def test_failure_of_another_command_is_not_explained_by_failing_tests():
    report = replace(outcomes.build_test_report([outcomes.TestResult("t", "failed")]), has_other_failure=True)

    assert list_failures(ev.CheckResult("pytest && mypy", 1, tests=report)) == {"t", WHOLE_CHECK_ID}


async def test_test_that_never_passed_is_not_rerun():
    suite = SimulatedSuite({"base": {}, "change": {"test_new": 1}})

    await suite.triage_change()

    assert [*suite.results] == [("change", None), ("base", None)]


async def test_deterministic_regression_takes_three_reruns():
    suite = SimulatedSuite({"base": {"t": 0}, "change": {"t": 1}})

    await suite.triage_change()

    assert [commit for commit, _ in suite.results].count("change") == 4
    assert not suite.notices


async def test_intermittent_command_is_sampled_despite_passing_first_run():
    suite = SimulatedSuite({"snapshot": {"t": 0}, "base": {"t": 0.9}})
    triage = FlakeTriage(suite.run_checks, "snapshot", suite.notices.append, {"suite"})

    [check] = await triage.run_checks(TASK, "base", ["snapshot"])

    assert check.exit_code
