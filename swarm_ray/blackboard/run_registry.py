"""The runs that one blackboard process serves, each through its own `BlackboardService`."""

import asyncio
from collections.abc import Set
from typing import Any

from swarm_ray.blackboard.group_limits import GroupLimits
from swarm_ray.blackboard.messages import DisconnectedError, GroupSpec, LaunchSpec
from swarm_ray.blackboard.service import BlackboardService


class RunRegistry:
    """The methods that the blackboard actor exposes. A launch id identifies one execution of a run."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._services: dict[str, BlackboardService] = {}
        self._change_event = asyncio.Event()
        self._groups: dict[str, GroupLimits] = {}  # By driver id.
        self._group_lock = asyncio.Lock()  # Held from the loading of a joint ledger until the run has joined it.

    async def open_run(self, launch_id: str, launch_spec: LaunchSpec) -> None:
        """Open a run, and announce it to the workers. Do nothing if `launch_id` is already open."""
        if launch_id in self._services:
            return
        service = BlackboardService(self._node_id)
        if launch_spec.group:
            async with self._group_lock:
                await service.open_run(launch_spec, await self._load_group(launch_spec.group))
        else:
            await service.open_run(launch_spec)
        self._services[launch_id] = service
        self._notify_workers()

    async def close_run(self, launch_id: str) -> None:
        """Discard a run and its API keys. An unfinished run is aborted, and its log is left as after a crash."""
        if service := self._services.pop(launch_id, None):
            self._notify_workers()
            await service.abort_run()

    async def wait_for_launch_ids(self, known_ids: Set[str]) -> set[str]:
        """Return the ids of the open runs, once they differ from `known_ids`."""
        while self._services.keys() == known_ids:
            await self._change_event.wait()
        return set(self._services)

    async def call_service(self, launch_id: str, method: str, *args: Any) -> Any:
        """Call `method` of a run's `BlackboardService`. Raises `DisconnectedError` if `launch_id` is not open."""
        if launch_id not in self._services:
            raise DisconnectedError("The run is not open.")
        return await getattr(self._services[launch_id], method)(*args)

    async def _load_group(self, spec: GroupSpec) -> GroupLimits:
        """Return the limits of the group `spec`, and discard those of other groups that have no open run."""
        group = self._groups.get(spec.driver_id) or GroupLimits(spec)
        self._groups = {key: other for key, other in self._groups.items() if other.open_runs} | {spec.driver_id: group}
        await group.load_ledger()
        return group

    def _notify_workers(self) -> None:
        self._change_event.set()
        self._change_event.clear()
