"""Seeded task graphs, WfCommons traces, and bounds on their makespan."""

import heapq
import random
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import Any, NamedTuple


class Node(NamedTuple):
    """A task. `prompt` is sent to the scripted model; a task with no prompt does no work."""

    name: str
    parents: tuple[str, ...] = ()
    seconds: float = 0
    prompt: str = ""


Graph = list[Node]  # Parents come before their children.


def build_chain(task_count: int) -> Graph:
    return build_layered_graph(task_count, 1)


def build_layered_graph(task_count: int, width: int, seed: int = 1) -> Graph:
    """Return layers of `width` tasks, each task having one to three parents in the previous layer."""
    rng = random.Random(seed)
    graph = []
    for index in range(task_count):
        layer = index // width
        previous_layer = range((layer - 1) * width, layer * width) if layer else range(0)
        parents = rng.sample(previous_layer, min(len(previous_layer), rng.randint(1, 3)))
        graph.append(Node(f"t{index}", tuple(f"t{parent}" for parent in sorted(parents))))
    return graph


def build_skewed_graph(task_count: int, width: int, seed: int = 1) -> Graph:
    """Return a layered graph with log-normal durations, so a few tasks take ten times the median."""
    rng = random.Random(seed)
    return [node._replace(seconds=rng.lognormvariate(0, 1)) for node in build_layered_graph(task_count, width, seed)]


def parse_trace(trace: dict[str, Any]) -> Graph:
    """Return the graph of a WfCommons instance (schema 1.5)."""
    workflow = trace["workflow"]
    parents = {task["id"]: task["parents"] for task in workflow["specification"]["tasks"]}
    seconds = {task["id"]: task["runtimeInSeconds"] for task in workflow["execution"]["tasks"]}
    names = {task_id: f"t{index}" for index, task_id in enumerate(TopologicalSorter(parents).static_order())}
    return [
        Node(name, tuple(names[parent] for parent in parents[task_id]), seconds[task_id])
        for task_id, name in names.items()
    ]


def scale_durations(graph: Graph, slots: int, bound: float) -> Graph:
    """Scale `graph` to a lower bound of `bound` seconds, making each task one delayed model call."""
    factor = bound / compute_lower_bound(graph, slots)
    return [node._replace(seconds=node.seconds * factor, prompt=f"wait={node.seconds * factor:.6f}") for node in graph]


def assign_prompts(graph: Graph, prompt: str) -> Graph:
    """Give every task `prompt`, with `{}` replaced by the task's name."""
    return [node._replace(prompt=prompt.format(node.name)) for node in graph]


def build_agent_graph(agent_count: int, prompt: str) -> Graph:
    """Return `agent_count` independent tasks with the same `prompt`."""
    return assign_prompts(build_layered_graph(agent_count, agent_count), prompt)


def compute_lower_bound(graph: Graph, slots: int) -> float:
    """Return the larger of the critical path and the total duration divided by `slots`."""
    return max(
        *_compute_path_weights(graph, lambda node: node.seconds).values(), sum(node.seconds for node in graph) / slots
    )


def simulate_ideal_makespan(graph: Graph, slots: int, *, use_durations: bool = True) -> float:
    """Return the makespan of a zero-overhead list scheduler that starts the longest remaining path first.

    Without `use_durations`, the length of a path is its task count.
    """
    path_weights = _compute_path_weights(graph, lambda node: node.seconds if use_durations else 1)
    priorities = {node.name: (-path_weights[node.name], index) for index, node in enumerate(graph)}
    sorter = TopologicalSorter({node.name: node.parents for node in graph})
    sorter.prepare()
    ready: list[tuple[float, int]] = []
    running: list[tuple[float, str]] = []
    now = 0.0
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, priorities[name])
        while ready and len(running) < slots:
            node = graph[heapq.heappop(ready)[1]]
            heapq.heappush(running, (now + node.seconds, node.name))
        now = running[0][0]
        while running and running[0][0] == now:
            sorter.done(heapq.heappop(running)[1])
    return now


def convert_to_tasks(
    graph: Graph, *, include_estimates: bool = False, include_checks: bool = False
) -> list[dict[str, Any]]:
    """Return `graph` as swarm-ray tasks. With `include_checks`, each must write `<name>.txt`."""
    return [
        {"name": node.name, "blocked_by": list(node.parents)}
        | ({"description": node.prompt} if node.prompt else {})
        | ({"estimated_seconds": node.seconds} if include_estimates else {})
        | ({"verification_commands": [f"test -f {node.name}.txt"]} if include_checks else {})
        for node in graph
    ]


def _compute_path_weights(graph: Graph, get_weight: Callable[[Node], float]) -> dict[str, float]:
    """Return, for each task, the weight of the heaviest path that starts at it."""
    path_weights = {node.name: 0.0 for node in graph}
    for node in reversed(graph):
        path_weights[node.name] += get_weight(node)
        for parent in node.parents:
            path_weights[parent] = max(path_weights[parent], path_weights[node.name])
    return path_weights
