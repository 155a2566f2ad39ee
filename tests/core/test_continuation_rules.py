"""The rules for the conversation, files and feedback of a task's next claim, and for cancelling a task."""

import pytest

from swarm_ray.core.continuation import get_feedback, get_starting_commits
from swarm_ray.core.task_state import MAX_EXECUTOR_LOSSES
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import TokenUsage
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import RefusedError
from tests.core.states import claim_all_tasks, fail_attempt, get_task_statuses, make_state, replay_events

MODEL_TASK = {"name": "a", "description": "Do it.", "max_attempts": 9}


def claim_and_checkpoint_task(state, commit="saved"):
    claim_all_tasks(state)
    state.graph.record_checkpoint(ev.Checkpointed("a", state.graph.tasks["a"].epoch, "snapshot", commit))


def count_conversations(state):
    return len({claim.conversation_id for claim in state.graph.tasks["a"].claims})


@pytest.mark.parametrize("reason", ["failed", "iterated", "paused", "lost"])
def test_next_claim_continues_conversation_on_last_checkpoint(reason):
    state = make_state(MODEL_TASK)
    claim_and_checkpoint_task(state)
    fail_attempt(state, "a", reason)
    claim_all_tasks(state)

    task_state = state.graph.tasks["a"]
    assert count_conversations(state) == 1
    assert get_starting_commits(task_state, "head") == ("snapshot", "saved")
    assert (get_feedback(task_state) is None) is (reason in ("paused", "lost"))
    assert replay_events(state).graph.tasks == state.graph.tasks


def test_command_starts_without_checkpoint_after_failure():
    state = make_state({"name": "a", "command": "false"})
    claim_all_tasks(state)
    fail_attempt(state, "a")

    assert get_starting_commits(state.graph.tasks["a"], "head") == ("head", "head")


def test_feedback_is_pending_until_checkpoint_stores_it():
    state = make_state(MODEL_TASK)
    claim_and_checkpoint_task(state)
    fail_attempt(state, "a", error="It broke.")
    claim_all_tasks(state)
    state.graph.release_leases("lost")

    assert get_feedback(state.graph.tasks["a"]).error == "It broke."

    claim_and_checkpoint_task(state)

    assert get_feedback(state.graph.tasks["a"]) is None


def test_stale_checkpoint_is_ignored():
    state = make_state(MODEL_TASK)
    claim_and_checkpoint_task(state)
    state.graph.release_leases("lost")

    assert not state.graph.record_checkpoint(ev.Checkpointed("a", 1, "snapshot", "late"))
    assert state.graph.tasks["a"].checkpoint.commit == "saved"


@pytest.mark.parametrize(("second_error", "expected_count"), [("2 failed in 0.31s", 2), ("1 failed in 0.12s", 1)])
def test_only_same_failure_starts_new_conversation(second_error, expected_count):
    state = make_state(MODEL_TASK)
    for error in ("2 failed in 0.12s", second_error):
        claim_and_checkpoint_task(state)
        fail_attempt(state, "a", error=error)
    claim_all_tasks(state)

    assert count_conversations(state) == expected_count


@pytest.mark.parametrize(
    ("new_conversation", "assignee", "expected_count"), [(False, None, 1), (True, None, 2), (False, "other", 2)]
)
def test_leader_or_new_member_starts_new_conversation(new_conversation, assignee, expected_count):
    state = make_state(MODEL_TASK)
    claim_and_checkpoint_task(state)
    fail_attempt(state, "a", "blocked")
    diagnosis = ev.Diagnosed("a", new_conversation=new_conversation)
    state.graph.record_diagnosis(diagnosis, Task(**MODEL_TASK, assignee=assignee))
    claim_all_tasks(state)

    assert count_conversations(state) == expected_count
    assert get_starting_commits(state.graph.tasks["a"], "head") == ("snapshot", "saved")


def test_log_without_checkpoints_continues_only_paused_conversation():
    state = make_state(MODEL_TASK)
    for reason in ("failed", "paused"):
        claim_all_tasks(state)
        fail_attempt(state, "a", reason, commit=reason)
    claim_all_tasks(state)

    task_state = state.graph.tasks["a"]
    assert [claim.conversation_id for claim in task_state.claims] == ["task/1/a", "task/2/a", "task/2/a"]
    assert get_starting_commits(task_state, "head") == ("snapshot", "paused")
    assert get_feedback(task_state) is None


def test_lost_executors_that_made_progress_do_not_fail_task():
    state = make_state(MODEL_TASK)
    for call_id in range(2 * MAX_EXECUTOR_LOSSES):
        claim_all_tasks(state)
        state.emit_event(ev.Reserved(call_id, "executor", "model", TokenUsage(1, 1), task="a"))
        state.emit_event(ev.Settled(call_id, TokenUsage(1, 1), task="a"))
        state.graph.release_leases("lost")

    assert get_task_statuses(state) == {"a": "pending"}


def test_task_is_cancelled_after_its_dependents_and_never_reopened():
    state = make_state("a", {"name": "b", "blocked_by": "a"})
    claim_all_tasks(state)
    with pytest.raises(RefusedError, match='"b" waits for "a"'):
        state.graph.cancel_task("a", "", "leader")

    for name in "ba":
        state.graph.cancel_task(name, "Not needed.", "leader")
    state.graph.submit_attempt("a", 1, None)
    state.graph.reopen_tasks({}, "user")

    assert get_task_statuses(state) == {"a": "skipped", "b": "skipped"}
    assert state.graph.is_idle


def test_running_task_cannot_be_edited():
    state = make_state("a")
    claim_all_tasks(state)

    with pytest.raises(RefusedError, match="only a pending task"):
        state.graph.edit_pending_task(Task(name="a", command="true"), "leader")
