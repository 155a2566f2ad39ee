"""Requests to the run's result cache, which all nodes share."""

from swarm_ray.blackboard.handlers.base import ANY_ROLE, HandlerGroup
from swarm_ray.verification.result_cache import CacheEntry, CacheRequest


class ResultHandlers(HandlerGroup):
    group_name = "results"
    permission = ANY_ROLE

    async def acquire_entry(self, request: CacheRequest) -> CacheEntry | None:
        """Return the cached entry, waiting for it if a live worker is running its command.

        If there is none, return None: the caller must run the command, and then call `release_entry`.
        """
        table = self._run.result_table
        key = request.key, request.rerun_number
        earlier_entry = table.entries.get(key)

        def is_unowned() -> bool:
            return key not in table.owners or table.owners[key][0] not in self._run.sessions

        while not (entry := table.find_entry(request, earlier_entry)):
            if is_unowned():
                table.owners[key] = self._session.token, request.request_id
                return None
            await self._run.wait_until(is_unowned)
        return entry

    async def release_entry(self, request: CacheRequest, entry: CacheEntry | None) -> None:
        """Store `entry` unless it is None, and wake the requests that wait for it."""
        table = self._run.result_table
        key = request.key, request.rerun_number
        if entry:
            table.store_entry(request, entry)
        if table.owners.get(key) == (self._session.token, request.request_id):
            del table.owners[key]
