"""Collection of the run metrics that the monitor publishes."""

from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import ALLOWED_TRANSITIONS
from swarm_ray.schema import events as ev

MAX_SAMPLES = 1000


class MetricsSnapshot(Struct, frozen=True):
    """A run's metrics.

    The two lists hold the durations since the previous snapshot; the other fields are for the entire run.
    """

    run_id: str
    queue_depths: dict[str, int]
    task_counts: dict[str, int]
    tokens_by_role: dict[str, int]
    attempt_seconds: list[float]
    call_seconds: list[float]


class MetricsCollector:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._call_start_times: dict[int, float] = {}
        self._attempt_seconds: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._call_seconds: deque[float] = deque(maxlen=MAX_SAMPLES)

    def observe_events(self, events: Iterable[ev.Event]) -> None:
        """Record the duration of each attempt and model call that ends in `events`."""
        for event in events:
            if isinstance(event, ev.Submitted | ev.Completed | ev.Returned | ev.Proposed) and event.work:
                claim = self._state.graph.tasks[event.task].claims[event.epoch - 1]
                # Neither the PM's report of a conflict nor a selection ends an attempt.
                if event.by == claim.worker_name and claim.kind != "selection":
                    self._attempt_seconds.append(event.at - claim.started_at)
            elif isinstance(event, ev.Reserved):
                self._call_start_times[event.call] = event.at
            elif isinstance(event, ev.Settled) and event.call in self._call_start_times:
                self._call_seconds.append(event.at - self._call_start_times.pop(event.call))

    def collect_snapshot(self) -> MetricsSnapshot:
        """Return the current metrics, and clear the recorded durations."""
        graph = self._state.graph
        role_accounts = self._state.ledger.get_accounts_by_dimension("role")
        snapshot = MetricsSnapshot(
            run_id=self._state.start_event.run_id,
            queue_depths={"ready": graph.scheduler.count_ready_tasks("executor"), "merge": len(graph.merging_tasks)},
            task_counts={status: graph.status_counts[status] for status in ALLOWED_TRANSITIONS},
            tokens_by_role={role: account.tokens for role, account in role_accounts.items()},
            attempt_seconds=list(self._attempt_seconds),
            call_seconds=list(self._call_seconds),
        )
        self._attempt_seconds.clear()
        self._call_seconds.clear()
        return snapshot
