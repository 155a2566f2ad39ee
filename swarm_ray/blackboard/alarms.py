"""The monitor's alarms: stalled tasks, repeated tool calls and long queues."""

from collections.abc import Iterator

from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.schema import events as ev

STALL_THRESHOLD_SECONDS = 300
REPEATED_STEP_THRESHOLD = 4
MERGE_QUEUE_LENGTH_THRESHOLD = 32
BACKLOG_PER_SLOT_THRESHOLD = 4
BACKLOG_GRACE_PERIOD_SECONDS = 60


def detect_alarms(state: RunState) -> list[ev.Noticed]:
    """Return a notice for each current alarm. Each has a key, so the state records it only once."""
    alarms: list[ev.Noticed] = []
    for task_state in state.graph.running_tasks.values():
        alarms += _detect_stall(state, task_state)
        alarms += _detect_repetition(state, task_state)
    return [*alarms, *_detect_long_merge_queue(state), *_detect_backlog(state)]


def _detect_stall(state: RunState, task_state: TaskState) -> Iterator[ev.Noticed]:
    """Yield a notice if no model call has ended for the stall threshold and for twice the task's estimate."""
    name = task_state.name
    calls = state.recent_calls_by_task.get(name)
    last_progress_time = calls[-1].at if calls else task_state.claims[-1].started_at
    idle_seconds = state.clock() - last_progress_time
    if idle_seconds > max(STALL_THRESHOLD_SECONDS, 2 * (task_state.task.estimated_seconds or 0)):
        text = f'"{name}" has shown no progress for {idle_seconds / 60:.0f} minutes.'
        yield ev.Noticed("stall", text, name, f"stall {name} {last_progress_time}")


def _detect_repetition(state: RunState, task_state: TaskState) -> Iterator[ev.Noticed]:
    """Yield a notice if the task's last model calls all made the same tool calls, other than `edit_file`."""
    name = task_state.name
    calls = list(state.recent_calls_by_task.get(name, ()))
    steps = [call.actions for call in calls if call.candidate == calls[-1].candidate][-REPEATED_STEP_THRESHOLD:]
    if len(steps) < REPEATED_STEP_THRESHOLD or len(set(steps)) > 1:
        return
    actions = steps[0]
    if actions and not actions[0].startswith("edit_file"):
        text = f'"{name}" has repeated one step {REPEATED_STEP_THRESHOLD} times: {actions[0]}'
        yield ev.Noticed("repeat", text, name, f"repeat {name} {task_state.epoch}")


def _detect_long_merge_queue(state: RunState) -> Iterator[ev.Noticed]:
    queue_length = len(state.graph.merging_tasks)
    if queue_length > MERGE_QUEUE_LENGTH_THRESHOLD:
        yield ev.Noticed("queue", f"{queue_length} verified tasks are waiting to be merged.", key="merge queue")


def _detect_backlog(state: RunState) -> Iterator[ev.Noticed]:
    """Yield a notice if all slots are busy and many tasks are ready, once the grace period has passed."""
    slot_count = state.settings.slots
    elapsed_seconds = state.clock() - state.start_event.at
    if state.graph.lease_count >= slot_count and elapsed_seconds > BACKLOG_GRACE_PERIOD_SECONDS:
        ready_count = state.graph.scheduler.count_ready_tasks("executor")
        if ready_count > BACKLOG_PER_SLOT_THRESHOLD * slot_count:
            text = f"{ready_count} tasks are ready and all {slot_count} slots are busy. More --slots may be faster."
            yield ev.Noticed("queue", text, key="backlog")
