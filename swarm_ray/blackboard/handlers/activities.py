"""Requests that report running commands."""

from swarm_ray.blackboard.handlers.base import ANY_ROLE, HandlerGroup
from swarm_ray.schema.activity import Activity


class ActivityHandlers(HandlerGroup):
    group_name = "activities"
    permission = ANY_ROLE

    async def report_command(self, command_id: float, elapsed_seconds: float, activity: Activity) -> None:
        """Replace the previous report of `command_id`. `elapsed_seconds` is relative, since nodes' clocks differ."""
        self._run.activity_tracker.record_command(self._session.token, command_id, elapsed_seconds, activity)

    async def wait_for_command(self, command: str) -> None:
        """Wait until a worker reports that `command` is running. A short command is never reported."""
        await self._run.wait_until(lambda: self._run.activity_tracker.is_command_running(command))
