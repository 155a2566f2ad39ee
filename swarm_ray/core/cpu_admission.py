"""Decides when each check may start, from the CPU demand that was measured for its command."""

from collections.abc import Callable
from dataclasses import dataclass

from swarm_ray.schema.cpu_usage import CpuUsage

type RequestId = tuple[str, int]  # The request's owner, and a number that the owner chooses.

MAX_ESTIMATES = 10_000
NEGLIGIBLE_CORES = 0.2
NEGLIGIBLE_CPU_SECONDS = 0.5
OVERCOMMIT_CORES = 0.5
# A command that has never run may be trivial, so it does not wait for a node that is merely full.
UNMEASURED_OVERCOMMIT_FACTOR = 2
# A check that runs this much longer than expected may be in an endless loop, and no longer delays the others.
OVERDUE_FACTOR = 3
OVERDUE_MARGIN_SECONDS = 30


def is_negligible(usage: CpuUsage) -> bool:
    """Return whether a finished command with `usage` is so short, or so idle, that it need not wait for a core."""
    return usage.cores < NEGLIGIBLE_CORES or usage.cpu_seconds < NEGLIGIBLE_CPU_SECONDS


@dataclass(eq=False)
class CpuRequest:
    """One run of the command `command_key` on a node with `cpu_count` cores."""

    node_id: str
    cpu_count: float
    command_key: str
    is_background: bool = False
    on_admission: Callable[[], None] = lambda: None
    is_admitted: bool = False
    is_overdue: bool = False
    cores: float = 0  # Its share of the node's load, once admitted.


class CpuAdmission:
    """The running and waiting checks of every node. Checks start in order; background checks never delay the others."""

    def __init__(self) -> None:
        self.requests: dict[RequestId, CpuRequest] = {}
        self._estimates: dict[str, CpuUsage] = {}  # For each command, its finished run that used the most CPU time.

    def add_request(self, request_id: RequestId, request: CpuRequest) -> None:
        self.requests[request_id] = request
        self._admit_requests(request.node_id)

    def record_usage(self, request_id: RequestId, usage: CpuUsage) -> None:
        """Update the load of a running check. The estimated cores are a minimum for the estimated duration."""
        request = self.requests[request_id]
        estimate = self._estimates.get(request.command_key, CpuUsage())
        min_cores = estimate.cores if usage.seconds < estimate.seconds else 0
        request.cores = min(max(usage.recent_cores, min_cores), request.cpu_count)
        if usage.seconds > OVERDUE_FACTOR * estimate.seconds + OVERDUE_MARGIN_SECONDS:
            request.is_overdue = True
        self._admit_requests(request.node_id)

    def remove_request(self, request_id: RequestId, usage: CpuUsage | None = None) -> None:
        """Remove a request, if it exists. `usage` is that of its finished command, or None if it was cancelled."""
        if (request := self.requests.pop(request_id, None)) is None:
            return
        if usage:
            previous = self._estimates.pop(request.command_key, usage)
            self._estimates[request.command_key] = max(usage, previous, key=lambda item: item.cpu_seconds)
            if len(self._estimates) > MAX_ESTIMATES:
                del self._estimates[next(iter(self._estimates))]
        self._admit_requests(request.node_id)

    def remove_owner(self, owner: str) -> None:
        for request_id in [request_id for request_id in self.requests if request_id[0] == owner]:
            self.remove_request(request_id)

    def get_load(self, node_id: str) -> float:
        """Return the number of cores that the running checks of `node_id` demand."""
        return sum(request.cores for request in self.requests.values() if request.node_id == node_id)

    def _admit_requests(self, node_id: str) -> None:
        requests = [request for request in self.requests.values() if request.node_id == node_id]
        running = [request for request in requests if request.is_admitted]
        waiting = [request for request in requests if not request.is_admitted]
        is_queue_blocked = False
        for request in sorted(waiting, key=lambda request: request.is_background):
            estimate = self._estimates.get(request.command_key)
            sibling_cores = [other.cores for other in running if other.command_key == request.command_key]
            cores = min(estimate.cores if estimate else min(sibling_cores, default=1), request.cpu_count)
            load = sum(
                other.cores
                for other in running
                if request.is_background or not (other.is_background or other.is_overdue)
            )
            can_start = not is_queue_blocked and load + cores <= request.cpu_count + OVERCOMMIT_CORES
            if not (can_start or request.is_background):
                if estimate:
                    can_start = is_negligible(estimate)
                elif not sibling_cores:
                    can_start = load < UNMEASURED_OVERCOMMIT_FACTOR * request.cpu_count
            if can_start:
                request.is_admitted = True
                request.cores = cores
                running.append(request)
                request.on_admission()
            else:
                is_queue_blocked = True
