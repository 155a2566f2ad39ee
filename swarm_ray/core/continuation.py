"""Selects the conversation, files and undelivered feedback for a task's next claim."""

import re
from typing import Any

from msgspec import Struct

from swarm_ray.core.task_state import Claim, TaskState
from swarm_ray.schema import events as ev

_REJECTED_OUTCOMES = ("failed", "blocked", "iterated", "conflict")
# Durations and memory addresses differ between two runs of the same failing check.
_VOLATILE_TEXT_PATTERN = re.compile(r"\b[\d.]+ ?m?s\b|\bduration_ms:? [\d.]+|\b0x[0-9a-f]+")


class Feedback(Struct, frozen=True):
    """The changes to a task since its last checkpoint.

    The feedback becomes the next message of the conversation. `reason` and `error` describe the rejection of the last
    result, if any. `edited_fields` maps each changed field of the task to its new value.
    """

    reason: ev.ReturnReason | None = None
    error: str = ""
    diagnoses: tuple[ev.Diagnosed, ...] = ()
    edited_fields: dict[str, Any] = {}
    question: str = ""  # Replaces all other feedback.
    # After a conflict, the claim starts from the rejected commit, which lacks `dropped_paths` of `checkpoint_commit`.
    checkpoint_commit: str = ""
    dropped_paths: tuple[str, ...] = ()


def select_conversation_id(task_state: TaskState, model: str = "") -> str:
    """Return the conversation that the next claim, on `model`, continues, or "" if it must start a new one."""
    checkpoint = task_state.checkpoint
    if checkpoint is None or not task_state.task.needs_model or model != task_state.claims[-1].model:
        return ""
    if task_state.latest_result and task_state.latest_result.is_history_rejected:
        return ""
    is_restart_requested = any(
        diagnosis.new_conversation for diagnosis in task_state.diagnoses[checkpoint.diagnosis_count :]
    )
    if is_restart_requested or checkpoint.task.assignee != task_state.task.assignee or _is_failure_repeated(task_state):
        return ""
    return task_state.claims[-1].conversation_id


def get_feedback(task_state: TaskState) -> Feedback | None:
    """Return the feedback that no checkpoint has stored yet, or None if the conversation was only interrupted."""
    checkpoint = task_state.checkpoint
    if checkpoint is None and task_state.get_paused_claim():
        return None
    claim = _find_rejected_claim(task_state)
    diagnoses = task_state.diagnoses[checkpoint.diagnosis_count :] if checkpoint else ()
    edited_fields = {}
    if checkpoint and checkpoint.task is not task_state.task:
        old_fields = checkpoint.task.model_dump(mode="json")
        new_fields = task_state.task.model_dump(mode="json")
        edited_fields = {name: value for name, value in new_fields.items() if value != old_fields[name]}
    if not (claim or diagnoses or edited_fields):
        return None
    return Feedback(
        reason=claim.outcome if claim and claim.outcome != "passed" else None,
        error=claim.result.error if claim and claim.result else "",
        diagnoses=diagnoses,
        edited_fields=edited_fields,
        checkpoint_commit=checkpoint.commit if checkpoint else "",
        dropped_paths=claim.result.dropped
        if checkpoint and claim and claim.result and claim.outcome == "conflict"
        else (),
    )


def get_starting_commits(task_state: TaskState, head_commit: str) -> tuple[str, str]:
    """Return the base of the task's change, and the commit that holds the files from which a claim starts.

    A model task resumes from its most recent files. A command task starts from a clean checkout, except that a loop
    task keeps the files of its last iteration.
    """
    if task_state.checkpoint and task_state.task.needs_model:
        claim = _find_rejected_claim(task_state)
        if claim and claim.result and claim.outcome == "conflict":
            return claim.result.base, claim.result.commit
        return task_state.checkpoint.base, task_state.checkpoint.commit
    kept_outcomes = (*_REJECTED_OUTCOMES, "paused") if task_state.task.needs_model else ("iterated",)
    for claim in reversed(task_state.claims):
        if claim.result and claim.outcome in kept_outcomes:
            return claim.result.base, claim.result.commit
        if claim.outcome == "conflict":
            break
    return head_commit, head_commit


def is_attempt_interrupted(task_state: TaskState) -> bool:
    """Return whether the last checkpoint belongs to an attempt that has not ended."""
    return task_state.checkpoint is not None and _find_rejected_claim(task_state) is None


def count_used_turns(task_state: TaskState) -> int:
    """Return the number of model calls since the last rejected result, which a pause or a crash does not reset."""
    turn_count = 0
    for claim in reversed(task_state.claims):
        if claim.outcome in _REJECTED_OUTCOMES or claim.outcome == "passed":
            break
        turn_count += claim.model_call_count
    return turn_count


def _find_rejected_claim(task_state: TaskState) -> Claim | None:
    """Return the last claim whose result was rejected, unless a later claim has stored a checkpoint."""
    first_epoch = task_state.checkpoint.epoch if task_state.checkpoint else 0
    claims = (claim for claim in reversed(task_state.claims) if claim.epoch >= first_epoch)
    return next((claim for claim in claims if claim.outcome in _REJECTED_OUTCOMES), None)


def _is_failure_repeated(task_state: TaskState) -> bool:
    """Return whether the last claim failed with the same error as the previous failure in its conversation."""
    last_claim = task_state.claims[-1]
    errors = [
        _VOLATILE_TEXT_PATTERN.sub("", claim.result.error)
        for claim in task_state.claims
        if claim.result and claim.outcome == "failed" and claim.conversation_id == last_claim.conversation_id
    ]
    return last_claim.outcome == "failed" and len(errors) > 1 and errors[-1] == errors[-2]
