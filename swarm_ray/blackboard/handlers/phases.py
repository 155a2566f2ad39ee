"""Requests by which one role delegates work to another: pipeline phases, and tasks for the executors."""

from collections.abc import Sequence

from swarm_ray.blackboard.handlers.base import ANY_ROLE, HandlerGroup
from swarm_ray.blackboard.handlers.mail import make_role_subscriber
from swarm_ray.blackboard.messages import PhaseRequest
from swarm_ray.core.permissions import can_dispatch_role
from swarm_ray.schema.pipeline import StepResult
from swarm_ray.schema.settings import RoleName
from swarm_ray.utils.errors import RefusedError

_COORDINATING_ROLES = ("leader", "pm")


class PhaseHandlers(HandlerGroup):
    group_name = "phases"
    permission = ANY_ROLE  # The handlers check the `roles.<role>.dispatches` setting, which differs between runs.

    async def delegate_phase(self, role: RoleName, request: PhaseRequest) -> StepResult:
        """Delegate a phase to `role` unless its result is recorded, and return that result.

        Raises `RefusedError` if the caller may not dispatch `role`.
        """
        if record := self._state.records.get(request.key):
            return StepResult.model_validate(record.value)
        caller_role = self._caller.role
        if not can_dispatch_role(self._state.settings, caller_role, role):
            raise RefusedError(f"The {caller_role} may not dispatch the {role}: see roles.{caller_role}.dispatches.")
        self._run.phase_requests[request.key] = role, request
        if role == "advisor":
            self._run.is_advisor_required = True
        try:
            record = await self._run.wait_until(lambda: self._state.records.get(request.key))
        finally:
            self._run.phase_requests.pop(request.key, None)
        return StepResult.model_validate(record.value)

    async def wait_for_phase_request(self, started_keys: Sequence[str]) -> PhaseRequest:
        """Wait for a request to the caller's role that has no result yet and is not in `started_keys`."""

        def find_request() -> PhaseRequest | None:
            for role, request in self._run.phase_requests.values():
                is_new = request.key not in started_keys and request.key not in self._state.records
                if role == self._caller.role and is_new:
                    return request
            return None

        return await self._run.wait_until(find_request)

    async def dispatch_tasks(self) -> None:
        """Let executors claim tasks until the graph is idle and the leader and the PM have answered their mail.

        Raises `RefusedError` if the caller may not dispatch executors.
        """
        caller_role = self._caller.role
        if not can_dispatch_role(self._state.settings, caller_role, "executor"):
            raise RefusedError(f"The {caller_role} may not dispatch executors: see roles.{caller_role}.dispatches.")
        self._run.active_dispatch_count += 1
        try:
            await self._run.wait_until(lambda: self._state.graph.is_idle and not self._has_unanswered_mail())
        finally:
            self._run.active_dispatch_count -= 1

    def _has_unanswered_mail(self) -> bool:
        """Return whether the leader or the PM has mail that is unread or being answered, which may add tasks."""
        is_answering = any(
            session.is_answering_mail and session.identity.role in _COORDINATING_ROLES
            for session in self._run.sessions.values()
        )
        return is_answering or any(
            self._state.mailboxes.has_unread_direct_mail(make_role_subscriber(role)) for role in _COORDINATING_ROLES
        )
