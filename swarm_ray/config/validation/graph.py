"""Validation rules for task dependencies. Tasks are identified by index, and no function recurses."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from swarm_ray.config.validation.problems import ValidationProblem, format_task_location, quote_text
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import suggest_closest_match

type AdjacencyList = list[list[int]]
type PathRead = tuple[int, str]  # A task's index, and a path that it reads.

_MAX_SUGGESTIONS = 30
_SUGGESTION_WINDOW = 100


def find_graph_problems(new_tasks: Sequence[Task], existing_tasks: Sequence[Task]) -> Iterator[ValidationProblem]:
    """Yield duplicate names, unknown blockers, cycles, and reads of an artifact that no dependency orders."""
    tasks = [*existing_tasks, *new_tasks]
    index_by_name = {task.name: index for index, task in enumerate(tasks)}
    if len(index_by_name) < len(tasks):
        yield from _find_duplicate_names(tasks, existing_tasks)
    yield from _find_unknown_blockers(new_tasks, index_by_name)
    blockers = [[index_by_name[name] for name in task.blocked_by if name in index_by_name] for task in tasks]
    dependents: AdjacencyList = [[] for _ in tasks]
    for index, blocker_indexes in enumerate(blockers):
        for blocker in blocker_indexes:
            dependents[blocker].append(index)
    order, cycles = _sort_topologically(blockers, dependents)
    for cycle in cycles:
        yield _describe_cycle([tasks[index].name for index in cycle])
    yield from _find_unordered_reads(tasks, len(existing_tasks), order, blockers, dependents)


def _find_duplicate_names(tasks: Sequence[Task], existing_tasks: Sequence[Task]) -> Iterator[ValidationProblem]:
    existing_names = {task.name for task in existing_tasks}
    for name, count in Counter(task.name for task in tasks).items():
        if count > 1 and name in existing_names:
            yield ValidationProblem(
                format_task_location(name), "already exists in this run. Give the new task another name."
            )
        elif count > 1:
            yield ValidationProblem(
                format_task_location(name), f"is defined {count} times. Duplicate names are not allowed: rename them."
            )


def _find_unknown_blockers(tasks: Sequence[Task], index_by_name: dict[str, int]) -> Iterator[ValidationProblem]:
    unknown_blockers = [(task, name) for task in tasks for name in task.blocked_by if name not in index_by_name]
    names = sorted(index_by_name) if unknown_blockers else []
    for count, (task, name) in enumerate(unknown_blockers):
        # Comparing with every name would take seconds per mistake in a large plan.
        start = max(0, min(bisect(names, name) - _SUGGESTION_WINDOW, len(names) - 2 * _SUGGESTION_WINDOW))
        candidates = (
            candidate for candidate in names[start : start + 2 * _SUGGESTION_WINDOW] if candidate != task.name
        )
        if "," in name and all(part.strip() in index_by_name for part in name.split(",")):
            hint = " Write several names as a list."
        else:
            hint = suggest_closest_match(name[:120], candidates) if count < _MAX_SUGGESTIONS else ""
        hint = hint or " Add that task or remove the name."
        yield ValidationProblem(
            format_task_location(task.name), f"is blocked by {quote_text(name)}, which does not exist.{hint}"
        )


def _sort_topologically(blockers: AdjacencyList, dependents: AdjacencyList) -> tuple[list[int], AdjacencyList]:
    """Return all task indexes, in topological order, and disjoint cycles.

    Each cycle is removed to find the next.
    """
    blocker_counts = [len(blocker_indexes) for blocker_indexes in blockers]
    is_ordered = [False] * len(blockers)
    order: list[int] = []
    cycles: AdjacencyList = []

    def extend_order(ready: list[int]) -> None:
        for index in ready:
            is_ordered[index] = True
        for index in ready:
            order.append(index)
            for dependent in dependents[index]:
                blocker_counts[dependent] -= 1
                if not blocker_counts[dependent] and not is_ordered[dependent]:
                    is_ordered[dependent] = True
                    ready.append(dependent)

    extend_order([index for index, count in enumerate(blocker_counts) if not count])
    walk: list[int] = []
    positions: dict[int, int] = {}
    for start in range(len(blockers)):
        while not is_ordered[start]:
            if walk and is_ordered[walk[-1]]:
                del positions[walk.pop()]
                continue
            next_index = next(blocker for blocker in blockers[walk[-1]] if not is_ordered[blocker]) if walk else start
            if next_index in positions:
                cycles.append(walk[positions[next_index] :])
                extend_order(list(cycles[-1]))
            else:
                positions[next_index] = len(walk)
                walk.append(next_index)
    return order, cycles


def _describe_cycle(names: list[str]) -> ValidationProblem:
    location = format_task_location(names[0])
    if len(names) == 1:
        return ValidationProblem(
            location, 'is blocked by itself, which is a cycle. Remove its name from its "blocked_by".'
        )
    quoted_names = [quote_text(name) for name in [*names, names[0]]]
    if len(quoted_names) > 20:
        quoted_names[10:-5] = [f"({len(quoted_names) - 15:,} more)"]
    return ValidationProblem(
        location, f"is in a cycle, each blocked by the next: {' -> '.join(quoted_names)}. Remove one of these links."
    )


def _find_unordered_reads(
    tasks: Sequence[Task], first_new_index: int, order: list[int], blockers: AdjacencyList, dependents: AdjacencyList
) -> Iterator[ValidationProblem]:
    """Yield a problem for each task that reads an artifact but runs neither after nor before a task that produces it.

    A task that runs before the producer reads the file's existing content.
    """
    reads = [
        (index, path.rstrip("/"))
        for index in range(first_new_index, len(tasks))
        for path in tasks[index].read_only_files
    ]
    producers = _find_producers(tasks, {path for _, path in reads}) if reads else {}
    reads = [
        (index, path)
        for index, path in reads
        if path in producers and producers[path].isdisjoint([index, *blockers[index]])
    ]
    reads = _filter_unreached_reads(reads, producers, order, dependents)
    reads = _filter_unreached_reads(reads, producers, reversed(order), blockers)
    producer_names = {path: quote_text(tasks[min(producers[path])].name) for path in {path for _, path in reads}}
    for index, path in reads:
        producer = producer_names[path]
        text = (
            f"reads {quote_text(path)}, an artifact of {producer}, but does not depend on it. "
            f'Add {producer} to "blocked_by".'
        )
        yield ValidationProblem(format_task_location(tasks[index].name), text)


def _find_producers(tasks: Sequence[Task], paths: set[str]) -> dict[str, set[int]]:
    """Map each of `paths` to the tasks with an artifact at or below it or else at its nearest ancestor."""
    producers_by_artifact: dict[str, set[int]] = defaultdict(set)
    for index, task in enumerate(tasks):
        for artifact in task.expected_artifacts:
            producers_by_artifact[artifact.rstrip("/")].add(index)
    producers: dict[str, set[int]] = defaultdict(set)
    for artifact, indexes in producers_by_artifact.items():
        for path in _iterate_path_and_ancestors(artifact):
            if path in paths:
                producers[path] |= indexes
    for path in paths - producers.keys():
        if directory := next(
            (ancestor for ancestor in _iterate_path_and_ancestors(path) if ancestor in producers_by_artifact), None
        ):
            producers[path] = producers_by_artifact[directory]
    return producers


def _iterate_path_and_ancestors(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _filter_unreached_reads(
    reads: list[PathRead], producers: dict[str, set[int]], order: Iterable[int], successors: AdjacencyList
) -> list[PathRead]:
    """Return the `reads` that no producer reaches through `successors`.

    One pass in `order` propagates the paths produced so far, as a bit mask.
    """
    if not reads:
        return []
    bit_by_path = {path: bit for bit, path in enumerate(dict.fromkeys(path for _, path in reads))}
    produced_bits: dict[int, list[int]] = defaultdict(list)
    read_paths: dict[int, list[str]] = defaultdict(list)
    for path, bit in bit_by_path.items():
        for index in producers[path]:
            produced_bits[index].append(bit)
    for index, path in reads:
        read_paths[index].append(path)
    incoming_masks: dict[int, int] = {}
    unreached_reads: list[PathRead] = []
    for index in order:
        mask = incoming_masks.pop(index, 0)
        unreached_reads += [(index, path) for path in read_paths.get(index, ()) if not mask >> bit_by_path[path] & 1]
        for bit in produced_bits.get(index, ()):
            mask |= 1 << bit
        for successor in successors[index] if mask else ():
            incoming_masks[successor] = incoming_masks[successor] | mask if successor in incoming_masks else mask
    return sorted(unreached_reads)
