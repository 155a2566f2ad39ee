"""The rules for candidates, escalation and objectives, on a state in memory."""

import pytest

from swarm_ray.config.trusted_settings import describe_sensitive_settings
from swarm_ray.config.validation import PlanError, parse_plan
from swarm_ray.core.candidates import MAX_SELECTION_LOSSES, has_used_all_iterations, list_finalists
from swarm_ray.core.objective import parse_objective
from swarm_ray.core.replan import retry_failed_tasks
from swarm_ray.core.task_state import MAX_EXECUTOR_LOSSES
from swarm_ray.models.model_selection import require_configured_models
from swarm_ray.roles.selection import rank_scores
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.schema.settings import Settings
from swarm_ray.utils.errors import RefusedError
from tests.core.states import claim_all_tasks, make_state, replay_events

TASK = {"name": "t", "description": "Work.", "candidates": 2, "verification_commands": ["check"]}
LOOP = TASK | {"task_type": "loop", "objective": "maximize score", "max_iterations": 2}


def start_claims(state):
    """Start every claim that can start, and return the kind and the candidate of each open claim."""
    claim_all_tasks(state)
    return [(claim.kind, claim.candidate) for claim in state.graph.tasks["t"].open_claims]


def end_claim(state, candidate, outcome, changed=("a",), **metrics):
    [claim] = state.graph.tasks["t"].filter_candidate(candidate).open_claims
    error = "" if outcome == "passed" else f"error {claim.epoch}"
    result = ev.AttemptResult("snapshot", f"commit {claim.epoch}", error=error, changed=changed, metrics=metrics)
    if outcome == "passed":
        state.graph.submit_attempt("t", claim.epoch, result)
    else:
        state.graph.release_claim("t", claim.epoch, outcome, result)


def test_no_attempt_starts_after_a_candidate_has_passed():
    state = make_state(TASK)
    start_claims(state)

    end_claim(state, 1, "passed")
    assert start_claims(state) == [("candidate", 2)]
    end_claim(state, 2, "failed")

    assert start_claims(state) == [("selection", 0)]
    assert replay_events(state).graph.tasks == state.graph.tasks


def test_candidate_without_changes_eliminates_no_other():
    state = make_state(TASK)
    start_claims(state)

    end_claim(state, 1, "passed", changed=())
    end_claim(state, 2, "failed")

    assert start_claims(state) == [("candidate", 2)]


def test_task_fails_only_when_every_candidate_has_and_retry_reopens_all():
    state = make_state(TASK | {"max_attempts": 1})
    start_claims(state)

    end_claim(state, 1, "failed")
    assert state.graph.tasks["t"].status == "running"
    end_claim(state, 2, "blocked")
    assert state.graph.tasks["t"].error == "No candidate passed. error 2"
    retry_failed_tasks(state.graph)

    assert start_claims(state) == [("candidate", 1), ("candidate", 2)]


def test_finalist_is_merged_if_the_selection_keeps_failing():
    state = make_state(TASK)
    start_claims(state)
    end_claim(state, 1, "passed", changed=())
    end_claim(state, 2, "passed")

    for _ in range(MAX_SELECTION_LOSSES):
        assert start_claims(state) == [("selection", 0)]
        end_claim(state, 0, "lost")

    assert state.graph.tasks["t"].status == "merging"
    assert state.graph.tasks["t"].winner == 2
    assert "could not be compared" in state.notices[-1].text
    assert replay_events(state).graph.tasks == state.graph.tasks


@pytest.mark.parametrize(("first_outcome", "expected_claims"), [("passed", [("selection", 0)]), ("blocked", [])])
def test_candidate_that_keeps_losing_its_executor_is_eliminated(first_outcome, expected_claims):
    state = make_state(TASK)
    start_claims(state)
    end_claim(state, 1, first_outcome)

    for _ in range(MAX_EXECUTOR_LOSSES):
        start_claims(state)
        end_claim(state, 2, "lost")

    assert start_claims(state) == expected_claims
    assert expected_claims or state.graph.tasks["t"].error.startswith("Its executor was lost")


def test_edit_outdates_a_passed_candidate():
    state = make_state(TASK)
    start_claims(state)
    end_claim(state, 1, "passed")
    state.graph.release_leases("paused")

    state.graph.update_task(Task(**TASK | {"verification_commands": ["stricter"]}), "user")

    assert start_claims(state) == [("candidate", 1), ("candidate", 2)]


def test_candidates_take_turns_to_hold_a_lock():
    state = make_state(TASK | {"locks": ["database"]})

    assert start_claims(state) == [("candidate", 1)]
    end_claim(state, 1, "passed")
    assert start_claims(state) == [("candidate", 2)]


def test_cancellation_revokes_every_lease():
    state = make_state(TASK)
    start_claims(state)

    state.graph.cancel_task("t", "", "user")

    assert state.graph.revoked_leases == [("t", 1), ("t", 2)]
    assert state.graph.lease_count == 0


def test_each_candidate_escalates_after_its_own_failures():
    state = make_state(TASK | {"candidates": ["a", "b"]}, escalate_to="strong", escalate_after=2)
    for _ in range(2):
        start_claims(state)
        end_claim(state, 1, "failed")
    start_claims(state)

    assert [claim.model for claim in state.graph.tasks["t"].claims] == ["a", "b", "a", "strong"]


@pytest.mark.parametrize("candidate_count", [1, 2])
def test_blocked_model_is_escalated_once(candidate_count):
    state = make_state(TASK | {"candidates": candidate_count, "model": "cheap", "escalate_to": "strong"})
    for _ in range(2):
        for _kind, number in start_claims(state):
            end_claim(state, number, "blocked")

    assert state.graph.tasks["t"].status == "failed"
    assert [claim.model for claim in state.graph.tasks["t"].filter_candidate(1).claims] == ["cheap", "strong"]


def test_iteration_waits_for_every_candidate_and_best_survives_a_higher_limit():
    state = make_state(LOOP | {"max_iterations": 1, "exit_condition": "score > 5"})
    assert start_claims(state) == [("baseline", 0)]
    end_claim(state, 0, "passed", score=1)
    start_claims(state)
    end_claim(state, 1, "iterated", score=4)
    assert start_claims(state) == [("candidate", 2)]
    end_claim(state, 2, "failed", score=9)
    assert state.graph.tasks["t"].error == "1 iterations were not enough. error 2"
    assert has_used_all_iterations(state.graph.tasks["t"])

    state.graph.update_task(Task(**LOOP | {"max_iterations": 3, "exit_condition": "score > 3"}), "user")

    assert [claim.epoch for claim in list_finalists(state.graph.tasks["t"])] == [2]


def test_objective_compares_values_in_one_unit():
    objective = parse_objective("minimize time")

    assert objective.compute_loss({"time[ms]": 900}) < objective.compute_loss({"time[s]": 1})


def test_ranking_prefers_suite_then_tests_then_size():
    expected = (
        ev.CandidateScore(5, changed_line_count=1),
        ev.CandidateScore(4, changed_line_count=9),
        ev.CandidateScore(3),
        ev.CandidateScore(2, failed_against=(4,), changed_line_count=1),
        ev.CandidateScore(1, breaks_suite=True, changed_line_count=1),
    )

    assert rank_scores(expected[::-1]) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"candidates": 0}, "a count from 1 to 16"),
        ({"candidates": []}, "a count from 1 to 16"),
        ({"command": "true"}, "calls no model"),
        ({"model": "a", "candidates": ["b"]}, "Keep one of them"),
        ({"escalate_to": "a", "max_attempts": 1}, "no attempt left"),
        ({"objective": "minimize loss"}, "is not a loop"),
        ({"objective": "reduce loss", "task_type": "loop"}, "minimize NAME"),
    ],
)
def test_invalid_fields_are_rejected_with_their_cause(fields, message, tmp_path):
    with pytest.raises(PlanError, match=message):
        parse_plan([TASK | fields], tmp_path)


def test_only_the_user_can_introduce_a_model(tmp_path):
    with pytest.raises(RefusedError, match="Choose from: cheap"):
        require_configured_models(Settings(model="cheap"), [Task(name="t", escalate_to="openai:other")])

    values = {"escalate_to": "openai:other", "candidates": "3"}
    assert describe_sensitive_settings(values, tmp_path) == ['escalate_to: "openai:other"']


@pytest.mark.parametrize(("outcomes", "expected"), [(["iterated"], True), (["lost"] * MAX_EXECUTOR_LOSSES, False)])
def test_failed_loop_has_used_all_iterations_only_at_max_iterations(outcomes, expected):
    state = make_state(LOOP | {"candidates": 1, "objective": "", "exit_condition": "score > 5"})

    for outcome in ["iterated", *outcomes]:
        start_claims(state)
        end_claim(state, 1, outcome)

    assert state.graph.tasks["t"].status == "failed"
    assert has_used_all_iterations(state.graph.tasks["t"]) == expected
