"""A pool of named actors that executes any number of runs at once. A warm cluster reuses it for later runs."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import monotonic
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from swarm_ray import __version__
from swarm_ray.actors import actor_classes, node_discovery
from swarm_ray.actors.nodes import SLOTS_PER_EXECUTOR, NodeRegistry
from swarm_ray.actors.reservations import PlacementGroupManager
from swarm_ray.blackboard.messages import DisconnectedError, LaunchSpec, PlacementResult, StatusUpdate
from swarm_ray.blackboard.resources import WORKSPACE_NODE_RESOURCE, PoolConfig, ResourceRequirements
from swarm_ray.schema.settings import RoleName
from swarm_ray.utils.errors import SwarmError

RECONNECT_DELAY_SECONDS = 0.1
_WORKSPACE_NODE_ROLES: tuple[RoleName, ...] = ("leader", "pm", "auditor", "monitor")


@dataclass
class _ActorRecord:
    actor: Any
    node_id: str
    startup: asyncio.Future[None]


@dataclass
class _ActiveRun:
    launch: LaunchSpec
    last_executor_available_at: float
    slot_demand: int = 0


class ActorPool:
    """A blackboard and its workers.

    `role_requirements` are the resources that each actor of a role reserves. Only executors run on nodes other
    than the workspace node.
    """

    def __init__(self, role_requirements: Mapping[RoleName, ResourceRequirements]) -> None:
        self.role_requirements = role_requirements
        self.namespace = f"swarm-ray-{secrets.token_hex(4)}"
        self._nodes = NodeRegistry(ray.get_runtime_context().get_node_id())
        self._nodes.update_alive_nodes(node_discovery.get_alive_node_resources())
        self._actors: dict[str, _ActorRecord] = {}
        self._executor_numbers = count(1)
        self._runs: dict[str, _ActiveRun] = {}  # By launch id.
        self._blackboard = self._create_actor(actor_classes.Blackboard, "blackboard", self._nodes.workspace_node_id, ())
        self._transport = actor_classes.RayTransport(self._blackboard)
        try:
            for role in _WORKSPACE_NODE_ROLES:
                self._start_on_workspace_node(role)
        except SwarmError:
            self.kill_actors()
            raise
        self._scale_executors(1, PoolConfig(dict(role_requirements)))

    async def preload_actors(self) -> None:
        """Start idle executors, and import the model SDKs in the actors that call models."""
        self._scale_executors(2 * SLOTS_PER_EXECUTOR, PoolConfig())
        await asyncio.gather(*(record.startup for record in self._actors.values()))
        model_roles = ("executor", "leader", "auditor")
        actors = [record.actor for name, record in self._actors.items() if name.startswith(model_roles)]
        await asyncio.gather(*(actor.preload_libraries.remote() for actor in actors))

    async def execute_run(self, launch_id: str, launch: LaunchSpec) -> str:
        """Execute the run until it ends or pauses. `launch_id` must be unique.

        Return the error that prevented recording the end of the run, or "". `launch` is sent again whenever the
        blackboard restarts.
        """
        reservations = PlacementGroupManager(
            self._nodes, launch.pool_config, partial(self._report_placement, launch_id)
        )
        status: StatusUpdate | None = None
        run = self._runs[launch_id] = _ActiveRun(launch, monotonic())
        try:
            while not (status and status.is_finished):
                self._raise_startup_errors()
                try:
                    if status is None:
                        await self._transport("open_run", launch_id, launch)
                    status = await self._transport("call_service", launch_id, "wait_for_status_update", status)
                except DisconnectedError:
                    status = None
                    reservations.release_reservations()
                    await asyncio.sleep(RECONNECT_DELAY_SECONDS)
                    continue
                if status and not status.is_finished:
                    self._reconcile_actors(run, status, reservations)
        finally:
            del self._runs[launch_id]
            reservations.release_reservations()
            with suppress(DisconnectedError):
                await self._transport("close_run", launch_id)
        return status.error

    async def send_user_command(self, launch_id: str, run_id: str, command: str, *args: str) -> None:
        """Send `command` to the blackboard, retrying until it has opened the run after a start or restart."""
        while True:
            try:
                await self._transport("call_service", launch_id, "handle_user_command", run_id, command, *args)
            except DisconnectedError:
                self._raise_startup_errors()
                await asyncio.sleep(RECONNECT_DELAY_SECONDS)
            else:
                return

    def kill_actors(self) -> None:
        for name in list(self._actors):
            self._kill_actor(name)

    def _reconcile_actors(self, run: _ActiveRun, status: StatusUpdate, reservations: PlacementGroupManager) -> None:
        """Adjust actors and reservations to the demand in `status` and to the nodes that are alive.

        Raise `SwarmError` if tasks are ready and no node has had capacity for an executor within the node wait timeout.
        """
        pool_config = run.launch.pool_config
        run.slot_demand = status.slot_demand
        nodes = self._nodes
        nodes.update_alive_nodes(node_discovery.get_alive_node_resources())
        for name in [name for name, record in self._actors.items() if record.node_id not in nodes.alive_nodes]:
            self._kill_actor(name)
        self._scale_executors(max(sum(other.slot_demand for other in self._runs.values()), 1), pool_config)
        if status.is_advisor_required and "advisor" not in self._actors:
            self._start_on_workspace_node("advisor")
        reservations.reconcile_reservations(status.requested_reservations)
        if pool_config.can_autoscale:
            reservations.request_nodes(nodes.count_missing_nodes(status.ready_slot_demand, pool_config.max_executors))
        requirements = tuple(({"CPU": 1.0} | dict(self.role_requirements.get("executor", ()))).items())
        if nodes.executor_counts.total() or not status.ready_slot_demand:
            run.last_executor_available_at = monotonic()
        elif monotonic() - run.last_executor_available_at >= reservations.get_node_wait_timeout(requirements):
            shortage = nodes.describe_resource_shortage(requirements)
            raise SwarmError(f"No node can fit an executor {shortage} See roles.executor.resources.")

    async def _report_placement(self, launch_id: str, placement: PlacementResult) -> None:
        """Send `placement` to the blackboard, first starting an executor on its node if there is none."""
        if placement.node_id:
            self._nodes.update_alive_nodes(node_discovery.get_alive_node_resources())
            if placement.node_id in self._nodes.find_nodes_with_capacity(
                self.role_requirements.get("executor", ())
            ) and (not self._nodes.executor_counts[placement.node_id]):
                self._start_executor(placement.node_id)
        with suppress(DisconnectedError):
            await self._transport("call_service", launch_id, "apply_placement_result", placement)

    def _scale_executors(self, slot_demand: int, pool_config: PoolConfig) -> None:
        while node_id := self._nodes.select_executor_node(slot_demand, pool_config):
            self._start_executor(node_id)

    def _start_executor(self, node_id: str) -> None:
        self._nodes.executor_counts[node_id] += 1
        self._start_worker("executor", f"executor-{next(self._executor_numbers)}", node_id)

    def _start_on_workspace_node(self, role: RoleName) -> None:
        requirements = self.role_requirements.get(role, ())
        nodes = self._nodes
        if not nodes.find_nodes_with_capacity((*requirements, (WORKSPACE_NODE_RESOURCE, 1))):
            raise SwarmError(
                f"The {role} works on the node that holds the workspace, which cannot fit "
                f"roles.{role}.resources {nodes.describe_resource_shortage(requirements)}"
            )
        self._start_worker(role, role, nodes.workspace_node_id)

    def _start_worker(self, role: RoleName, name: str, node_id: str) -> None:
        self._create_actor(
            actor_classes.ACTOR_CLASS_BY_ROLE[role],
            name,
            node_id,
            self.role_requirements.get(role, ()),
            name,
            self._blackboard,
        )

    def _create_actor(
        self, actor_class: type, name: str, node_id: str, requirements: ResourceRequirements, *args: Any
    ) -> Any:
        resources = dict(requirements)
        remote_class: Any = ray.remote(actor_class)
        actor = remote_class.options(
            name=name,
            namespace=self.namespace,
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", None),
            memory=resources.pop("memory", None),
            resources=resources,
            max_restarts=-1,
            max_concurrency=10_000,  # Pending long polls must never reach this limit.
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            enable_task_events=False,
        ).remote(*args)
        self._nodes.reserve_resources(node_id, requirements)
        self._actors[name] = _ActorRecord(
            actor, node_id, asyncio.ensure_future(_verify_actor_startup(name, actor, node_id))
        )
        return actor

    def _kill_actor(self, name: str) -> None:
        record = self._actors.pop(name)
        if not record.startup.cancel():
            record.startup.exception()  # Mark it as retrieved, or asyncio logs it.
        ray.kill(record.actor)

    def _raise_startup_errors(self) -> None:
        for record in self._actors.values():
            if record.startup.done():
                record.startup.result()


async def _verify_actor_startup(name: str, actor: Any, node_id: str) -> None:
    """Wait for `actor` to start. Raise `SwarmError` if it fails or runs another swarm-ray version."""
    try:
        version = await actor.get_version.options(max_task_retries=-1).remote()
    except ActorUnschedulableError:
        return  # Its node has left the cluster, which the next `_reconcile_actors` detects.
    except RayError as error:
        raise SwarmError(f"The actor {name} could not start on {_get_node_address(node_id)}: {error}") from None
    if version != __version__:
        raise SwarmError(
            f"{_get_node_address(node_id)} has swarm-ray {version}, and this run {__version__}. Install the same."
        )


def _get_node_address(node_id: str) -> str:
    return str(node_discovery.get_node_info(node_id)["NodeManagerAddress"])
