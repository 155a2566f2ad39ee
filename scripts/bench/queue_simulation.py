"""Drives the product's `MergeQueue` in simulated time, on a machine with a core for every concurrent suite run."""

import heapq
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import count

from swarm_ray.core.merge_queue import Change, MergeQueue, QueueEntry
from swarm_ray.schema import events as ev
from swarm_ray.schema.settings import Settings


def simulate_merge_queue(
    blockers: Mapping[str, Sequence[str]], task_seconds: Mapping[str, float], suite_seconds: float
) -> float:
    """Return the seconds until every task is merged, with default settings and no failure or conflict."""
    settings = Settings()
    queue = MergeQueue("", settings.merge_window)
    sorter = TopologicalSorter(blockers)
    sorter.prepare()
    ready_names: list[str] = []
    running_count = 0
    testing_entries: set[QueueEntry] = set()
    completions: list[tuple[float, int, str | QueueEntry]] = []  # A heap of the ends of tasks and of suite runs.
    sequence_numbers = count()
    now = 0.0
    while sorter.is_active():
        ready_names += sorter.get_ready()
        while ready_names and running_count < settings.slots:
            name = ready_names.pop(0)
            heapq.heappush(completions, (now + task_seconds[name], next(sequence_numbers), name))
            running_count += 1
        while change := queue.get_next_change():
            queue.append_entry(change.name)
        for entry in queue.schedule_tests(running_count):
            if entry not in testing_entries:
                testing_entries.add(entry)
                heapq.heappush(completions, (now + suite_seconds, next(sequence_numbers), entry))
        now, _, completed = heapq.heappop(completions)
        if isinstance(completed, str):
            running_count -= 1
            queue.waiting_changes.append(Change(completed, 1, ev.AttemptResult("", completed)))
        else:
            completed.status = "passed"
            merged_entries, _ = queue.pop_decided_entries()
            sorter.done(*(entry.change.name for entry in merged_entries))
    return now
