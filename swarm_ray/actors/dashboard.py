"""Report a worker's activities to Ray's dashboard, and the run's metrics to Prometheus."""

import asyncio
from collections import Counter
from collections.abc import Collection
from functools import cached_property

import ray
from ray.util import metrics

from swarm_ray.blackboard.metrics import MetricsSnapshot
from swarm_ray.utils.text import to_single_line

HISTOGRAM_BOUNDARIES_SECONDS: list[float] = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]
MAX_TITLE_CHARACTERS = 120
MAX_DISPLAYED_ACTIVITIES = 64


class RayDashboardReporter:
    """Show each attempt as a Ray task.

    The dashboard reads an actor's `repr` only once, so the actor calls itself with the attempt's title as the
    task name.
    """

    def __init__(self) -> None:
        self._activity_end_events: dict[str, asyncio.Event] = {}
        self._actor = ray.get_runtime_context().current_actor

    def set_activities(self, titles: Collection[str]) -> None:
        """Display exactly `titles`, up to `MAX_DISPLAYED_ACTIVITIES`."""
        for title in self._activity_end_events.keys() - titles:
            self._activity_end_events.pop(title).set()
        for title in list(set(titles) - self._activity_end_events.keys())[
            : MAX_DISPLAYED_ACTIVITIES - len(self._activity_end_events)
        ]:
            self._activity_end_events[title] = asyncio.Event()
            self._actor.track_activity.options(
                name=to_single_line(title, MAX_TITLE_CHARACTERS), enable_task_events=True
            ).remote(title)

    async def wait_for_activity_end(self, title: str) -> None:
        if end_event := self._activity_end_events.get(title):
            await end_event.wait()

    def publish_metrics(self, snapshot: MetricsSnapshot) -> None:
        self._metrics.record_snapshot(snapshot)

    @cached_property
    def _metrics(self) -> _PrometheusMetrics:
        return _PrometheusMetrics()


class _PrometheusMetrics:
    def __init__(self) -> None:
        self._queue_depth_gauge = metrics.Gauge(
            "swarm_queue_depth", "Tasks that wait for a slot or a merge.", ("run", "queue")
        )
        self._task_count_gauge = metrics.Gauge("swarm_tasks", "Tasks in each state.", ("run", "state"))
        self._token_counter = metrics.Counter("swarm_tokens", "Tokens spent.", ("run", "role"))
        self._attempt_histogram = metrics.Histogram(
            "swarm_attempt_seconds", "Seconds from a claim to its result.", HISTOGRAM_BOUNDARIES_SECONDS, ("run",)
        )
        self._call_histogram = metrics.Histogram(
            "swarm_model_call_seconds",
            "Seconds from a call's reservation to its settlement.",
            HISTOGRAM_BOUNDARIES_SECONDS,
            ("run",),
        )
        self._published_tokens: Counter[tuple[str, str]] = Counter()

    def record_snapshot(self, snapshot: MetricsSnapshot) -> None:
        run_tags = {"run": snapshot.run_id}
        for queue, depth in snapshot.queue_depths.items():
            self._queue_depth_gauge.set(depth, run_tags | {"queue": queue})
        for state, count in snapshot.task_counts.items():
            self._task_count_gauge.set(count, run_tags | {"state": state})
        for role, tokens in snapshot.tokens_by_role.items():
            if (increment := tokens - self._published_tokens[snapshot.run_id, role]) > 0:
                self._published_tokens[snapshot.run_id, role] = tokens
                self._token_counter.inc(increment, run_tags | {"role": role})
        for histogram, samples in (
            (self._attempt_histogram, snapshot.attempt_seconds),
            (self._call_histogram, snapshot.call_seconds),
        ):
            for seconds in samples:
                histogram.observe(seconds, run_tags)
