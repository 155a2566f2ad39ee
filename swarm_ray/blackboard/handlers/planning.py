"""The leader's requests: changing the plan, diagnosing failed tasks and accepting the result."""

from collections.abc import Sequence

from swarm_ray.blackboard.handlers.base import HandlerGroup, Permission, override_permission
from swarm_ray.blackboard.handlers.mail import make_role_subscriber
from swarm_ray.core.task_state import TaskState
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.schema.settings import Member
from swarm_ray.utils.errors import RefusedError

_DIAGNOSIS_PERMISSION = Permission(("leader",), "decides about failures")


class PlanningHandlers(HandlerGroup):
    group_name = "planning"
    permission = Permission(("leader",), "plans")

    @override_permission(Permission(("leader",), "drives the pipeline"))
    async def start_phase(self, phase_name: str) -> None:
        self._state.emit_event(ev.PhaseStarted(phase_name, by=self._caller.name))

    async def add_tasks(self, tasks: Sequence[Task], origin: ev.TaskOrigin, triggered_by: Sequence[str]) -> None:
        """Add `tasks` to the graph. Raises `RefusedError` for a new task once a commit has been accepted.

        `triggered_by` names the tasks or members whose mail or failure led to `tasks`. If the leader is answering mail,
        the senders of the unanswered mail that it has read are also triggers. The depth of the triggers determines the
        depth of `tasks`, which the graph limits.
        """
        graph = self._state.graph
        if self._state.accepted_commit and any(task.name not in graph.tasks for task in tasks):
            raise RefusedError("The final commit has been accepted. List further work in your recommendations.")
        trigger_names = set(triggered_by)
        if self._session.is_answering_mail:
            trigger_names |= self._state.mailboxes.get_senders(
                make_role_subscriber(self._caller.role), self._session.unanswered_mail_offset
            )
        trigger_depths = (
            task_state.depth
            for task_state in graph.tasks.values()
            if task_state.claims and (task_state.name in trigger_names or task_state.task.assignee in trigger_names)
        )
        parent_depth = max(trigger_depths, default=0)
        graph.add_tasks(tasks, self._caller.name, origin, parent_depth if origin == "plan" else parent_depth + 1)

    async def cancel_task(self, name: str, reason: str) -> None:
        """Cancel a pending or running task.

        Raises `RefusedError` if the task has any other status, or if another task depends on it.
        """
        self._state.graph.cancel_task(name, reason, self._caller.name)

    async def edit_pending_task(self, task: Task) -> None:
        """Replace the task of the same name with `task`. Raises `RefusedError` unless the existing task is pending."""
        self._state.graph.edit_pending_task(task, self._caller.name)

    @override_permission(Permission(("leader",), "adds members"))
    async def add_member(self, name: str, member: Member) -> None:
        self._state.add_member(name, member, self._caller.name)

    @override_permission(_DIAGNOSIS_PERMISSION)
    async def wait_for_failed_task(self) -> TaskState:
        """Wait for a failed task that has no diagnosis yet, and return the oldest."""
        graph = self._state.graph
        return await self._run.wait_until(lambda: next(iter(graph.undiagnosed_tasks.values()), None))

    @override_permission(_DIAGNOSIS_PERMISSION)
    async def record_diagnosis(self, diagnosis: ev.Diagnosed, retry_task: Task | None) -> None:
        """Record why a task failed. If `retry_task` is given, it replaces the task and gets one more attempt."""
        diagnosis.by = self._caller.name
        self._state.graph.record_diagnosis(diagnosis, retry_task)

    @override_permission(Permission(("leader",), "accepts a commit"))
    async def accept_commit(self, commit: str) -> bool:
        """Accept a `commit` that passed the gate. Return False if `commit` is no longer the head or tasks remain."""
        graph = self._state.graph
        if not graph.is_idle or graph.head_commit != commit:
            return False
        self._state.emit_event(ev.Accepted(commit, by=self._caller.name))
        return True
