"""A run's progress as plain lines."""

import time
from collections.abc import Iterator

from loguru import logger

from swarm_ray.api import Run
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.reporting.activity import format_activity_line, get_last_output_lines
from swarm_ray.reporting.event_text import describe_event, format_budget, format_progress, format_usage
from swarm_ray.schema import events as ev

LARGE_PLAN_TASK_COUNT = 200
SUMMARY_INTERVAL_SECONDS = 2
MAX_LINES_PER_UPDATE = 200
LONG_ACTIVITY_SECONDS = 60
MAX_LONG_ACTIVITY_LINES = 5

type EventTypes = tuple[type[ev.Event], ...]

_ALWAYS_SHOWN_EVENT_TYPES: EventTypes = (
    ev.Noticed,
    ev.Failed,
    ev.Diagnosed,
    ev.MemberAdded,
    ev.Amended,
    ev.Noted,
    ev.Cancelled,
)
TASK_OUTCOME_EVENT_TYPES: EventTypes = (ev.Completed, ev.Returned, ev.Proposed, ev.Selected, ev.Skipped, ev.Reopened)


class PlainProgress:
    """Logs a line per event. Above `LARGE_PLAN_TASK_COUNT` tasks, a periodic summary replaces per-task lines."""

    progress_event_types: EventTypes = (*TASK_OUTCOME_EVENT_TYPES, ev.Claimed, ev.PhaseStarted)

    def __init__(self, run: Run) -> None:
        self.run = run
        self._next_event_index = _find_last_boundary_index(run.events)
        self._has_shown_dashboard = False
        self._last_summary = (time.monotonic(), "")
        self._last_activity_report_time = time.monotonic()
        logger.info(self._format_heading())

    def update_display(self) -> None:
        self.run.refresh()
        if lines := [*self._format_dashboard_line(), *self._format_new_events(), *self._format_periodic_summary()]:
            logger.info("\n".join(lines))

    def close(self) -> None:
        """Release the terminal until the next update."""

    def _format_heading(self) -> str:
        start = self.run.state.start_event
        settings = self.run.state.settings
        return (
            f"Run        {self.run.id} in {self.run.workspace}\n"
            f"Model      {', '.join(settings.model_names) or 'none'}\n"
            f"Budget     {format_budget(settings.budget)}\n"
            f"Sandbox    {start.sandbox if settings.sandbox == 'auto' else settings.sandbox}"
        )

    def _format_dashboard_line(self) -> Iterator[str]:
        if (cluster := self.run.cluster) and cluster.dashboard_url and not self._has_shown_dashboard:
            self._has_shown_dashboard = True
            token = f" (its token is in {cluster.token_file})" if cluster.token_file.exists() else ""
            yield f"Dashboard  {cluster.dashboard_url}{token}"

    def _format_new_events(self) -> Iterator[str]:
        new_events = self.run.events[self._next_event_index :]
        self._next_event_index = len(self.run.events)
        shown_types = (
            _ALWAYS_SHOWN_EVENT_TYPES
            if len(self.run.state.graph.tasks) > LARGE_PLAN_TASK_COUNT
            else _ALWAYS_SHOWN_EVENT_TYPES + self.progress_event_types
        )
        shown_events = [
            event for event in new_events if isinstance(event, shown_types) or self._is_addressed_to_user(event)
        ]
        for event in shown_events[:MAX_LINES_PER_UPDATE]:
            if isinstance(event, ev.Recorded):
                yield f"\n{event.value['data']['text']}\n"
            elif text := describe_event(event):
                yield f"{time.strftime('%H:%M:%S', time.localtime(event.at))}  {text}"
        if len(shown_events) > MAX_LINES_PER_UPDATE:
            yield f"And {len(shown_events) - MAX_LINES_PER_UPDATE:,} more: see `swarm-ray logs`."

    def _is_addressed_to_user(self, event: ev.Event) -> bool:
        match event:
            case ev.Sent():
                return event.to == USER_ADDRESS
            case ev.TasksAdded():
                return event.by != USER_ADDRESS
            case ev.Recorded(value={"step": "plan", "data": {"text": str()}}):
                settings = self.run.state.settings
                return settings.yes or settings.pipeline == "plan"  # Otherwise it comes as a question.
        return False

    def _format_long_activities(self) -> Iterator[str]:
        """Once per `LONG_ACTIVITY_SECONDS`, yield a line for each activity that has lasted half that long."""
        if time.monotonic() - self._last_activity_report_time < LONG_ACTIVITY_SECONDS:
            return
        self._last_activity_report_time = time.monotonic()
        cutoff = time.time() - LONG_ACTIVITY_SECONDS / 2
        activities = [activity for activity in self.run.get_activities() if activity.started_at < cutoff]
        for activity in activities[:MAX_LONG_ACTIVITY_LINES]:
            text = " | ".join([format_activity_line(activity), *get_last_output_lines(activity, 1)])
            yield f"{time.strftime('%H:%M:%S')}  {text}"

    def _format_periodic_summary(self) -> Iterator[str]:
        yield from self._format_long_activities()
        state = self.run.state
        last_summary_time, last_summary_text = self._last_summary
        if (
            len(state.graph.tasks) > LARGE_PLAN_TASK_COUNT
            and time.monotonic() - last_summary_time > SUMMARY_INTERVAL_SECONDS
        ):
            text = f"{format_progress(state.graph.status_counts)}; {format_usage(state.ledger.total)}."
            self._last_summary = (time.monotonic(), text)
            if text != last_summary_text:
                yield f"{time.strftime('%H:%M:%S')}  {text}"


def _find_last_boundary_index(events: list[ev.Event]) -> int:
    """Return the index of the last `Resumed` or `Ended` event, or 0 if there is none."""
    latest_first = reversed(range(len(events)))
    return next((index for index in latest_first if isinstance(events[index], ev.Resumed | ev.Ended)), 0)
