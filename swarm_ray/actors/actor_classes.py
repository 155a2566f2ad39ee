"""The Ray actor classes: thin wrappers around `blackboard` and `roles` that rebuild their state on restart.

Each actor imports its implementation in `__init__`, so the host imports no implementation and each actor imports only
its own.
"""

import asyncio
import os
from collections.abc import Awaitable
from typing import Any, ClassVar

import ray
from loguru import logger
from ray.exceptions import RayError, RayTaskError

from swarm_ray import __version__
from swarm_ray.actors.dashboard import RayDashboardReporter
from swarm_ray.actors.logs import configure_stderr_logging
from swarm_ray.blackboard.messages import DisconnectedError, WorkerIdentity
from swarm_ray.schema.settings import RoleName
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.garbage_collection import freeze_imported_objects


class RayTransport:
    """Call methods of the blackboard actor. Raise `DisconnectedError` if Ray cannot reach it."""

    def __init__(self, blackboard: Any) -> None:
        self._blackboard = blackboard

    async def __call__(self, method: str, *args: Any) -> Any:
        try:
            result = await self._blackboard.call_method.remote(method, *args)
        except RayTaskError:
            raise
        except RayError as error:
            raise DisconnectedError(str(error)) from None
        if isinstance(result, SwarmError | DisconnectedError):
            raise result
        return result


class Blackboard:
    """The actor that runs the `RunRegistry`."""

    def __init__(self) -> None:
        with freeze_imported_objects():
            from swarm_ray.blackboard.run_registry import RunRegistry
        configure_stderr_logging()
        self._registry = RunRegistry(ray.get_runtime_context().get_node_id())

    async def call_method(self, method: str, *args: Any) -> Any:
        """Return the result of `method`, or its expected error: Ray takes milliseconds to format a raised one."""
        try:
            return await getattr(self._registry, method)(*args)
        except (SwarmError, DisconnectedError) as error:
            return error

    def __repr__(self) -> str:
        return "blackboard"

    async def get_version(self) -> str:
        return __version__


class WorkerActor:
    """The base of the actors that run one role's worker loop. Ray's dashboard shows each subclass's name."""

    role: ClassVar[RoleName]

    def __init__(self, name: str, blackboard: Any) -> None:
        with freeze_imported_objects():
            from swarm_ray.roles.worker_process import serve_runs
        configure_stderr_logging()
        identity = WorkerIdentity(name, self.role, ray.get_runtime_context().get_node_id(), os.getpid())
        self._name = name
        self._dashboard = RayDashboardReporter()
        worker_loop = serve_runs(identity, RayTransport(blackboard), self._dashboard)
        self._worker_task = asyncio.get_running_loop().create_task(_exit_on_failure(name, worker_loop))

    def __repr__(self) -> str:
        return self._name

    async def get_version(self) -> str:
        return __version__

    async def track_activity(self, title: str) -> None:
        """Stay pending until the activity `title` ends, so that Ray's dashboard lists it as a running task."""
        await self._dashboard.wait_for_activity_end(title)

    async def preload_libraries(self) -> None:
        """Import the most common model SDK ahead of the first model call."""
        from swarm_ray import models

        await asyncio.to_thread(models.preload_sdks, ())


async def _exit_on_failure(name: str, worker_loop: Awaitable[None]) -> None:
    """Await `worker_loop`. If it raises, exit the process so that Ray restarts the actor."""
    try:
        await worker_loop
    except Exception:
        logger.exception("Worker {} failed, and exits so that Ray restarts it", name)
        os._exit(1)


class Leader(WorkerActor):
    role = "leader"


class PM(WorkerActor):
    role = "pm"


class Executor(WorkerActor):
    role = "executor"


class Auditor(WorkerActor):
    role = "auditor"


class Advisor(WorkerActor):
    role = "advisor"


class Monitor(WorkerActor):
    role = "monitor"


ACTOR_CLASS_BY_ROLE = {actor_class.role: actor_class for actor_class in WorkerActor.__subclasses__()}
