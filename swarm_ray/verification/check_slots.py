"""The limit on how many lists of checks run at once, and the locks that serialize conflicting checks."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from swarm_ray.core.scheduler import get_task_locks
from swarm_ray.schema.plan import Grants, Task


class CheckSlots:
    """`slot_count` slots, and as many again for background checks. Each running list of checks needs a checkout."""

    def __init__(self, slot_count: int) -> None:
        self._slots = asyncio.Semaphore(slot_count)
        self._background_slots = asyncio.Semaphore(slot_count)
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def acquire_slot(
        self, task: Task, shared_grants: Grants, *, is_background: bool = False
    ) -> AsyncIterator[None]:
        """Hold a slot and the locks of `task`."""
        async with AsyncExitStack() as stack:
            if is_background:  # Before the locks, so that few background checks can be ahead in a lock's queue.
                await stack.enter_async_context(self._background_slots)
            for name in sorted(get_task_locks(task, shared_grants)):
                await stack.enter_async_context(self._locks[name])
            if not is_background:
                await stack.enter_async_context(self._slots)
            yield
