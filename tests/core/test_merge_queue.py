"""The pure merge queue, driven with the task graph through random failures, flakes, conflicts and crashes."""

import random
from collections import Counter

import pytest

from swarm_ray.core.merge_queue import Change, MergeQueue, select_split_indexes
from swarm_ray.schema import events as ev
from tests.core.states import make_state, replay_events


class QueueSimulation:
    """A commit is the names of its changes, each with its epoch, joined by spaces.

    A commit fails if it contains all changes of one of `defects`. Only the change of a first claim has a defect or a
    conflict. A flaky test delays a verdict, because triage runs it again.
    """

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        names = [f"t{index}" for index in range(rng.randint(2, 24))]
        tasks = [
            {"name": name, "blocked_by": rng.sample(names[:index], min(index, rng.choice([0, 0, 1, 2])))}
            for index, name in enumerate(names)
        ]
        changes = [f"{name}@1" for name in names]
        self.defects = [{*rng.sample(changes, rng.randint(1, 2))} for _ in range(rng.randint(0, 4))]
        self.conflicts = [{*rng.sample(changes, 2)} for _ in range(rng.randint(0, 3))]
        self.state = make_state(*tasks)
        self.graph = self.state.graph
        self.passed_commits = {"snapshot"}
        self.restart_queue()

    def restart_queue(self):
        """Rebuild the queue from the replayed log, as after a crash."""
        graph = replay_events(self.state).graph
        self.queue = MergeQueue(graph.head_commit, self.rng.choice([1, 3, 64]))
        self.queue.waiting_changes = [
            Change(name, task_state.epoch, task_state.latest_result) for name, task_state in graph.merging_tasks.items()
        ]
        self.testing_entries = []

    def claim_task(self):
        if self.graph.claim_task("executor", "node"):
            assert self.graph.head_commit in self.passed_commits

    def submit_change(self):
        if self.graph.running_tasks:
            task_state = self.rng.choice([*self.graph.running_tasks.values()])
            result = ev.AttemptResult("snapshot", f"{task_state.name}@{task_state.epoch}")
            self.graph.submit_attempt(task_state.name, task_state.epoch, result)
            self.queue.waiting_changes.append(
                Change(task_state.name, task_state.epoch, result, self.rng.random() < 0.2)
            )

    def finish_test(self):
        is_flaky = self.rng.random() < 0.2
        if self.testing_entries and not is_flaky:
            entry = self.rng.choice(self.testing_entries)
            entry.status = "failed" if contains_any(entry.commit, self.defects) else "passed"
            if entry.status == "passed":
                self.passed_commits.add(entry.commit)

    def advance_queue(self):
        merged_entries, rejected_entries = self.queue.pop_decided_entries()
        if merged_entries:
            self.graph.record_merges(
                [ev.Merged(item.change.name, item.change.epoch, item.parent, item.commit) for item in merged_entries]
            )
        assert self.queue.head_commit == self.graph.head_commit
        assert self.graph.head_commit in self.passed_commits
        for entry in rejected_entries:
            change = entry.change
            commit = f"{self.graph.head_commit} {change.result.commit}"
            if entry.conflict_paths:
                assert contains_any(commit, self.conflicts)
                self.graph.record_conflict(change.name, change.epoch, entry.conflict_paths)
            else:
                assert contains_any(commit, self.defects)
                self.graph.record_queue_failure(change.name, change.epoch, "It breaks the suite.")
        while change := self.queue.get_next_change():
            commit = f"{self.queue.tip_commit} {change.result.commit}"
            if contains_any(commit, self.conflicts):
                self.queue.append_entry(self.queue.tip_commit, (change.name,))
            else:
                self.queue.append_entry(commit)
        self.testing_entries = self.queue.schedule_tests(len(self.graph.running_tasks))


def contains_any(commit, change_sets):
    return any(changes <= {*commit.split()} for changes in change_sets)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_head_always_passes_and_only_culprits_are_rejected(first_seed):
    for seed in range(first_seed, first_seed + 100):
        simulation = QueueSimulation(seed)
        graph = simulation.graph
        actions = [simulation.claim_task, simulation.submit_change, simulation.finish_test, simulation.restart_queue]

        for _ in range(5000):
            if graph.is_idle:
                break
            simulation.rng.choices(actions, [20, 15, 8, 0.5])[0]()
            simulation.advance_queue()

        assert Counter(merge.task for merge in graph.merges) == Counter(list(graph.tasks)), seed
        assert not contains_any(graph.head_commit, simulation.defects), seed


def make_queue(change_count):
    queue = MergeQueue("head", 64)
    append_changes(queue, change_count)
    return queue


def append_changes(queue, change_count):
    for _ in range(change_count):
        name = str(len(queue.entries))
        queue.waiting_changes.append(Change(name, 1, ev.AttemptResult("head", name)))
        queue.append_entry(name)


def list_scheduled_commits(queue, running_task_count):
    return [entry.commit for entry in queue.schedule_tests(running_task_count)]


def test_speculative_batch_starts_once_it_outnumbers_running_tasks():
    queue = make_queue(2)
    assert list_scheduled_commits(queue, 8) == ["1"]

    append_changes(queue, 3)

    assert list_scheduled_commits(queue, 4) == ["1"]
    assert list_scheduled_commits(queue, 3) == ["1", "4"]


@pytest.mark.parametrize("status", ["testing", "failed"])
def test_pass_does_not_override_batch_ahead_of_it(status):
    queue = make_queue(3)
    queue.entries[1].status = status
    queue.entries[2].status = "passed"

    assert queue.pop_decided_entries() == ([], [])
    assert "2" not in list_scheduled_commits(queue, 0)


def test_change_keeps_its_locks_while_batch_behind_it_runs_its_checks():
    queue = MergeQueue("head", 64)
    queue.waiting_changes.append(Change("locked", 1, ev.AttemptResult("head", "locked"), has_locks=True))
    queue.append_entry("locked")
    append_changes(queue, 1)
    locked_entry, later_entry = queue.entries
    locked_entry.status, later_entry.status = "passed", "testing"
    assert queue.pop_decided_entries() == ([], [])

    later_entry.status = "failed"

    assert queue.pop_decided_entries() == ([locked_entry], [later_entry])


def test_failed_batch_is_split_in_parallel():
    queue = make_queue(10)
    [tip_entry] = queue.schedule_tests(0)

    tip_entry.status = "failed"

    assert list_scheduled_commits(queue, 0) == ["1", "3", "5", "7"]


@pytest.mark.parametrize("candidate_count", range(12))
def test_split_indexes_are_distinct_and_in_range(candidate_count):
    indexes = select_split_indexes(candidate_count)

    assert indexes == sorted({*indexes} & {*range(candidate_count)})
    assert len(indexes) == min(candidate_count, 4)
