"""Track each node's resources, minus what one actor pool's actors reserve, and place executors."""

from collections import Counter
from functools import cache
from math import ceil, inf
from pathlib import Path

import yaml

from swarm_ray.blackboard.resources import (
    WORKSPACE_NODE_RESOURCE,
    PoolConfig,
    ResourceRequirements,
    format_resources,
    has_capacity,
    subtract_resources,
)

SLOTS_PER_EXECUTOR = 4
type NodeResources = dict[str, float]


class NodeRegistry:
    """The nodes known to one actor pool. Only the workspace node has `WORKSPACE_NODE_RESOURCE`."""

    def __init__(self, workspace_node_id: str) -> None:
        self.workspace_node_id = workspace_node_id
        self.alive_nodes: dict[str, NodeResources] = {}
        self.removed_nodes: dict[str, NodeResources] = {}
        self.executor_counts: Counter[str] = Counter()
        self._reserved_resources: dict[str, ResourceRequirements] = {}

    def update_alive_nodes(self, alive_nodes: dict[str, NodeResources]) -> None:
        for node_id in self.alive_nodes.keys() - alive_nodes.keys():
            self.removed_nodes[node_id] = self.alive_nodes[node_id]
            del self.executor_counts[node_id]
        self.alive_nodes = {
            node_id: resources | {WORKSPACE_NODE_RESOURCE: 1.0 if node_id == self.workspace_node_id else 0.0}
            for node_id, resources in alive_nodes.items()
        }

    def get_available_resources(self, node_id: str) -> NodeResources:
        resources = self.alive_nodes[node_id]
        for requirement in self._reserved_resources.get(node_id, ()):
            resources = subtract_resources(resources, (requirement,))
        return resources

    def reserve_resources(self, node_id: str, requirements: ResourceRequirements) -> None:
        self._reserved_resources[node_id] = self._reserved_resources.get(node_id, ()) + requirements

    def find_nodes_with_capacity(self, requirements: ResourceRequirements) -> list[str]:
        return [
            node_id for node_id in self.alive_nodes if has_capacity(self.get_available_resources(node_id), requirements)
        ]

    def can_provision_node(self, requirements: ResourceRequirements) -> bool:
        """Return whether a node that satisfies `requirements` was ever alive, or the autoscaler can start one.

        A cluster with no CPU at all is assumed to scale from zero workers, under an autoscaler of unknown node types.
        """
        if WORKSPACE_NODE_RESOURCE in dict(requirements):
            return False
        if not any(resources.get("CPU") for resources in self.alive_nodes.values()):
            return True
        return any(
            has_capacity(resources, requirements)
            for resources in (*self.removed_nodes.values(), *load_autoscaler_node_types())
        )

    def describe_resource_shortage(self, requirements: ResourceRequirements) -> str:
        max_available = [
            (name, max(self.get_available_resources(node_id).get(name, 0) for node_id in self.alive_nodes))
            for name, _ in requirements
        ]
        qualifier = ", beside what the roles reserve," if any(self._reserved_resources.values()) else ""
        return (
            f"({format_resources(requirements)}). "
            f"The most that any node has{qualifier} is ({format_resources(max_available)})."
        )

    def select_executor_node(self, slot_demand: int, pool_config: PoolConfig) -> str | None:
        """Return the node for one more executor, or None if none is needed or no node has capacity.

        Every node gets one executor first. More are added as `slot_demand` requires.
        """
        executor_count = self.executor_counts.total()
        requirements = pool_config.role_requirements.get("executor", ())
        if executor_count >= min(slot_demand, pool_config.max_executors):
            return None
        candidates = [
            node_id
            for node_id in self.find_nodes_with_capacity(requirements)
            if self._can_host_executor(node_id, requirements, pool_config.max_task_requirements)
        ]
        node_id = min(
            candidates,
            key=lambda candidate: (
                self.executor_counts[candidate] / self.alive_nodes[candidate]["CPU"],
                candidate != self.workspace_node_id,
            ),
            default=None,
        )
        return (
            node_id
            if node_id
            and (not self.executor_counts[node_id] or executor_count < ceil(slot_demand / SLOTS_PER_EXECUTOR))
            else None
        )

    def count_missing_nodes(self, ready_slot_demand: int, max_executors: int) -> int:
        """Return how many more nodes, of the largest present size, `ready_slot_demand` would utilize."""
        cpu_counts = [resources["CPU"] for resources in self.alive_nodes.values() if resources.get("CPU")]
        missing_cpus = min(ceil(ready_slot_demand / SLOTS_PER_EXECUTOR), max_executors) - sum(cpu_counts)
        return ceil(missing_cpus / max(cpu_counts, default=missing_cpus)) if missing_cpus > 0 else 0

    def _can_host_executor(
        self, node_id: str, requirements: ResourceRequirements, max_task_requirements: ResourceRequirements
    ) -> bool:
        """Return whether the node `node_id` has a CPU for another executor.

        If the node already has an executor, it must retain capacity for `max_task_requirements` after reserving
        `requirements`.
        """
        if self.executor_counts[node_id] >= self.alive_nodes[node_id].get("CPU", 0):
            return False
        shared_requirements = tuple(
            requirement for requirement in max_task_requirements if requirement[0] in dict(requirements)
        )
        return not self.executor_counts[node_id] or has_capacity(
            subtract_resources(self.get_available_resources(node_id), requirements), shared_requirements
        )


@cache
def load_autoscaler_node_types() -> list[NodeResources]:
    """Return the resources of each node type that the autoscaler can start.

    They are read from the file that `ray up` writes on the head node. Unspecified memory counts as unlimited.
    """
    config_path = Path.home() / "ray_bootstrap_config.yaml"
    node_types = (
        yaml.safe_load(config_path.read_bytes()).get("available_node_types", {}) if config_path.exists() else {}
    )
    scalable_types = [
        node_type for node_type in node_types.values() if node_type.get("max_workers", 1) and node_type.get("resources")
    ]
    return [{"memory": inf} | node_type["resources"] for node_type in scalable_types]
