import random
from collections import Counter

import pytest

from swarm_ray.core.replan import replace_planned_tasks, retry_failed_tasks
from swarm_ray.core.task_graph import MAX_ADDED_TASK_DEPTH, MAX_ADDED_TASKS, MAX_MERGE_CONFLICTS
from swarm_ray.core.task_state import MAX_EXECUTOR_LOSSES
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.utils.errors import RefusedError, SwarmError
from swarm_ray.utils.path_patterns import has_scope_overlap, is_path_in_scope
from tests.core.states import claim_all_tasks, complete_task, fail_attempt, get_task_statuses, make_state, replay_events


def test_tasks_are_claimed_by_priority_then_critical_path():
    state = make_state(
        {"name": "short", "estimated_seconds": 5},
        {"name": "head of a chain", "estimated_seconds": 1},
        {"name": "tail", "estimated_seconds": 9, "blocked_by": "head of a chain"},
        {"name": "long but idle", "estimated_seconds": 99, "priority": "P2"},
        {"name": "urgent", "estimated_seconds": 1, "priority": "P0"},
    )
    assert claim_all_tasks(state) == ["urgent", "head of a chain", "short", "long but idle"]


def test_task_is_ready_when_its_own_blockers_complete():
    state = make_state("a", "slow", {"name": "b", "blocked_by": "a"})
    claim_all_tasks(state)
    complete_task(state, "a")
    assert claim_all_tasks(state) == ["b"]


@pytest.mark.parametrize(
    ("first_fields", "second_fields", "is_concurrent"),
    [
        ({"writable_files": "src/"}, {"writable_files": "src/a.py"}, True),
        ({"writable_files": "src/*.py"}, {"writable_files": "src/*.js"}, True),
        ({"writable_files": "."}, {}, True),
        ({"also_writable": "test_a.py"}, {"also_writable": "test_b.py"}, True),
        ({"also_writable": "test_a.py"}, {"also_writable": "test_a.py"}, True),
        ({"locks": "db"}, {"locks": ["cache", "db"]}, False),
        ({"host_ports": 5432}, {"host_ports": 5432}, False),
        ({"assignee": "api-dev"}, {"assignee": "api-dev"}, False),
        ({"assignee": "api-dev"}, {"assignee": "frontend"}, True),
    ],
)
def test_conflicting_tasks_run_sequentially(first_fields, second_fields, is_concurrent):
    state = make_state({"name": "first"} | first_fields, {"name": "second"} | second_fields)

    assert claim_all_tasks(state) == (["first", "second"] if is_concurrent else ["first"])
    complete_task(state, "first")
    assert claim_all_tasks(state) == ([] if is_concurrent else ["second"])


def test_plan_level_host_port_acts_as_lock():
    assert claim_all_tasks(make_state("a", "b", plan=Plan(host_ports=5432))) == ["a"]


@pytest.mark.parametrize(
    ("scope", "path", "expected"),
    [
        ("src", "src/a/b.py", True),
        ("src", "srcs/a.py", False),
        ("*.py", "pkg/a.py", False),
        ("**/*.py", "a.py", True),
        ("app/[id]/*.tsx", "app/[id]/page.tsx", True),
        ("app/[id]/*.tsx", "app/i/page.tsx", False),
    ],
)
def test_scope_matching_agrees_with_scope_overlap(scope, path, expected):
    assert is_path_in_scope([scope], path) is expected
    assert has_scope_overlap([scope], [path]) is expected
    assert has_scope_overlap([path], [scope]) is expected


def test_failure_skips_only_dependent_tasks():
    state = make_state(
        {"name": "a", "max_attempts": 2},
        {"name": "b", "blocked_by": "a"},
        {"name": "c", "blocked_by": "b"},
        "independent",
    )
    for _ in range(2):
        claim_all_tasks(state)
        fail_attempt(state, "a", error="boom")
    assert get_task_statuses(state) == {"a": "failed", "b": "skipped", "c": "skipped", "independent": "running"}
    assert state.graph.tasks["a"].attempt_count == 2
    assert state.graph.tasks["a"].error == "boom"


def test_commands_with_stale_epoch_are_ignored():
    state = make_state("a")
    claim_all_tasks(state)
    state.graph.release_leases("lost")
    claim_all_tasks(state)
    state.graph.submit_attempt("a", 1, ev.AttemptResult("snapshot", "late"))
    state.graph.record_merges([ev.Merged("a", 1, "snapshot", "late")])
    assert get_task_statuses(state) == {"a": "running"}
    assert state.graph.head_commit == "snapshot"
    assert state.graph.tasks["a"].attempt_count == 1


def test_merge_conflict_retries_exclusively_without_using_an_attempt():
    state = make_state({"name": "a", "command": "x"}, {"name": "b", "command": "x"})
    claim_all_tasks(state)
    state.graph.submit_attempt("a", 1, ev.AttemptResult("snapshot", "mine"))
    state.graph.record_conflict("a", 1, ("shared.py",))
    assert claim_all_tasks(state) == []
    complete_task(state, "b")
    assert claim_all_tasks(state) == ["a"]
    assert state.graph.tasks["a"].attempt_count == 1


@pytest.mark.parametrize(
    ("reason", "limit"), [("lost", MAX_EXECUTOR_LOSSES), ("conflict", MAX_MERGE_CONFLICTS), ("iterated", 5)]
)
def test_non_failure_return_reasons_have_separate_limits(reason, limit):
    state = make_state({"name": "a", "max_attempts": 1})
    for _ in range(limit):
        assert claim_all_tasks(state) == ["a"]
        fail_attempt(state, "a", reason)
    assert get_task_statuses(state) == {"a": "failed"}
    assert state.graph.tasks["a"].attempt_count == 1


def test_added_tasks_are_limited_by_depth_and_count():
    graph = make_state("a").graph
    with pytest.raises(RefusedError, match="levels deep"):
        graph.add_tasks([Task(name="deep")], "leader", "added", MAX_ADDED_TASK_DEPTH + 1)
    graph.add_tasks([Task(name=index) for index in range(MAX_ADDED_TASKS)], "leader", "added", 1)
    with pytest.raises(RefusedError, match="at most"):
        graph.add_tasks([Task(name="one more")], "leader", "added", 1)


def test_task_stays_skipped_while_any_blocker_is_failed():
    state = make_state(*({"name": name, "max_attempts": 1} for name in "ab"), {"name": "c", "blocked_by": ["a", "b"]})
    for name in claim_all_tasks(state):
        fail_attempt(state, name)
    state.graph.reopen_tasks({"a": 1}, "leader")
    assert get_task_statuses(state) == {"a": "pending", "b": "failed", "c": "skipped"}
    retry_failed_tasks(state.graph)
    assert set(get_task_statuses(state).values()) == {"pending"}


def test_edited_plan_changes_only_incomplete_tasks():
    state = make_state(
        {"name": "done", "command": "x"}, {"name": "bad", "max_attempts": 1}, {"name": "next", "blocked_by": "bad"}
    )
    claim_all_tasks(state)
    complete_task(state, "done")
    fail_attempt(state, "bad")
    with pytest.raises(SwarmError, match="never repeated"):
        replace_planned_tasks(state.graph, [Task(name="done", command="y")])
    replace_planned_tasks(state.graph, [Task(name="next", blocked_by="new"), Task(name="new")])
    retry_failed_tasks(state.graph)
    assert get_task_statuses(state) == {"done": "completed", "next": "pending", "new": "pending"}
    assert claim_all_tasks(state) == ["new"]


@pytest.mark.parametrize("seed", range(150))
def test_random_command_sequences_preserve_graph_invariants(seed):
    rng = random.Random(seed)
    tasks = [
        {
            "name": f"t{index}",
            "command": "x",
            "blocked_by": [f"t{blocker_index}" for blocker_index in range(index) if rng.random() < 0.15],
            "writable_files": rng.choice([None, None, "a/", "a/b.py", "c/"]),
            "locks": rng.choice([[], [], [], ["db"]]),
            "priority": rng.choice(["P0", "P1", "P2"]),
            "max_attempts": rng.randint(1, 3),
        }
        for index in range(rng.randint(1, 20))
    ]
    state = make_state(*rng.sample(tasks, len(tasks)))
    graph = state.graph
    leases = []

    def claim_next_task():
        if task_state := graph.claim_task(f"executor-{rng.randint(1, 3)}", "node"):
            assert all(graph.tasks[name].status == "completed" for name in task_state.task.blocked_by)
            for other in (*graph.running_tasks.values(), *graph.merging_tasks.values()):
                shared_locks = set(task_state.task.locks) & set(other.task.locks)
                if other is not task_state:
                    assert not shared_locks
            leases.append((task_state.name, task_state.epoch))

    def submit_attempt(name, epoch):
        graph.submit_attempt(
            name, epoch, ev.AttemptResult(graph.head_commit, rng.choice([graph.head_commit, f"{name}@{epoch}"]))
        )

    def merge_result(name, epoch):
        parent = rng.choice([graph.head_commit, graph.head_commit, "stale"])
        graph.record_merges([ev.Merged(name, epoch, parent, f"{name}@{epoch}")])

    def diagnose_failure(name, _):
        graph.record_diagnosis(ev.Diagnosed(name), rng.choice([None, graph.tasks[name].task]))

    lease_actions = [submit_attempt, submit_attempt, merge_result, merge_result, diagnose_failure]
    lease_actions += [lambda *lease: graph.release_claim(*lease, rng.choice(["failed", "blocked", "paused"]))]
    lease_actions += [lambda *lease: graph.record_conflict(*lease, ("a/b.py",))]
    for _ in range(300):
        sample = rng.random()
        if sample < 0.3 or not leases:
            claim_next_task()
        elif sample < 0.33:
            graph.release_leases("lost", f"executor-{rng.randint(1, 3)}")
        else:
            action = rng.choice(lease_actions)
            lease = rng.choice(rng.choice([leases, leases[-4:]]))
            for _ in range(rng.randint(1, 2)):
                action(*lease)
        assert +graph.status_counts == Counter(get_task_statuses(state).values())
    for _ in range(500):
        claim_next_task()
        for lease in leases:
            submit_attempt(*lease)
            merge_result(*lease)
            graph.record_diagnosis(ev.Diagnosed(lease[0]))
        if graph.is_idle:
            break
    assert graph.is_idle
    for event_type in (ev.Completed, ev.Merged):
        assert (
            max(
                Counter(event.task for event in state.unsaved_events if isinstance(event, event_type)).values(),
                default=1,
            )
            == 1
        )
    heads = ["snapshot", *(merge.commit for merge in graph.merges)]
    assert [merge.parent for merge in graph.merges] == heads[:-1]
    replayed_graph = replay_events(state).graph
    assert replayed_graph.tasks == graph.tasks
    assert replayed_graph.head_commit == graph.head_commit
    assert replayed_graph.merges == graph.merges
