"""The rules for a task with several `candidates` or an `objective`: which claims start, which stop, and which can win.

Each candidate is a sequence of claims on the task, with its own conversation, files and attempts. When none can
continue, one "selection" claim ranks the finalists. From then on the task is the winner's, like any other task.

With an objective, a "baseline" claim first measures the unchanged files. Each candidate then makes one attempt per
iteration, starting from the best result so far.
"""

from msgspec import Struct
from msgspec.structs import replace

from swarm_ray.core.exit_conditions import apply_exit_condition, parse_condition
from swarm_ray.core.objective import parse_objective
from swarm_ray.core.task_state import MAX_EXECUTOR_LOSSES, Claim, TaskState
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.schema.settings import Settings

MIN_GRACE_PERIOD_SECONDS = 30
MAX_SELECTION_LOSSES = 3
_ATTEMPT_OUTCOMES = ("passed", "iterated", "failed", "blocked")


class ClaimSpec(Struct, frozen=True):
    """A claim that can start. `candidate` counts from 1, and is 0 for a baseline or a selection."""

    kind: ev.ClaimKind
    candidate: int = 0


def count_candidates(task: Task, settings: Settings) -> int:
    if not task.needs_model or task.assignee == "advisor":
        return 1
    candidates = task.candidates or settings.candidates
    return candidates if isinstance(candidates, int) else len(candidates)


def select_model_name(task: Task, settings: Settings, candidate: int, failure_count: int) -> str:
    """Return the model of `candidate` after `failure_count` failed attempts, or "" for that of its role or member."""
    if not (task.needs_model and candidate):
        return ""
    escalation_model = task.escalate_to or settings.escalate_to
    if escalation_model and failure_count >= (task.escalate_after or settings.escalate_after):
        return escalation_model
    candidates = task.candidates or (1 if task.model or task.assignee else settings.candidates)
    return (task.model or "") if isinstance(candidates, int) else candidates[(candidate - 1) % len(candidates)]


def is_blocked(candidate_state: TaskState, settings: Settings) -> bool:
    """Return whether a candidate has reported that it is blocked, and no escalation model takes over from it."""
    claim = next((claim for claim in reversed(_list_attempts(candidate_state)) if claim.outcome == "blocked"), None)
    if claim is None:
        return False
    failure_count = candidate_state.failure_count
    next_model = select_model_name(candidate_state.task, settings, claim.candidate, failure_count)
    return next_model == claim.model or failure_count >= candidate_state.attempt_limit


def needs_selection(task_state: TaskState, settings: Settings) -> bool:
    """Return whether a selection must precede the merge of this task."""
    task = task_state.task
    return task_state.winner is None and (
        task_state.has_candidates or bool(task.objective) or count_candidates(task, settings) > 1
    )


def list_startable_claims(task_state: TaskState, settings: Settings) -> list[ClaimSpec]:
    """Return the claims that can start now. If there are none and no claim is open, the task has failed."""
    if not needs_selection(task_state, settings):
        return [] if task_state.open_claims else [ClaimSpec("attempt", task_state.winner or 1)]
    task = task_state.task
    if task.objective and task.verification_commands and not _find_baseline(task_state):
        return [] if task_state.open_claims else [ClaimSpec("baseline")]
    states = {number: task_state.filter_candidate(number) for number in range(1, count_candidates(task, settings) + 1)}
    states = {number: state for number, state in states.items() if not _has_withdrawn(state, settings)}
    numbers = (_list_iterating_candidates if task.objective else _list_continuing_candidates)(task_state, states)
    if specs := [ClaimSpec("candidate", number) for number in numbers if not states[number].open_claims]:
        return specs
    return [ClaimSpec("selection")] if not task_state.open_claims and list_finalists(task_state) else []


def list_finalists(task_state: TaskState) -> list[Claim]:
    """Return the claims whose result can be merged. With an objective, that is at most the best one."""
    task = task_state.task
    if not task.objective:
        last_claims = {claim.candidate: claim for claim in task_state.claims if claim.candidate}.values()
        return [
            claim for claim in last_claims if claim.outcome == "passed" and claim.epoch > task_state.changed_at_epoch
        ]
    claims = _rank_measured_claims(task_state)
    if not any(claim.candidate for claim in claims):
        return []
    return [claim for claim in claims if _meets_exit_condition(task, claim)][:1]


def build_winning_result(task_state: TaskState, winner: Claim) -> ev.AttemptResult:
    """Return the result to submit for `winner`. With an objective, its `base_checks` are those of the baseline."""
    assert winner.result
    result = replace(winner.result, error="")
    if (baseline := _find_baseline(task_state)) and baseline.result and baseline.result.base == result.base:
        checks = apply_exit_condition(task_state.task.exit_condition, baseline.result.checks)
        return replace(result, base_checks=tuple(replace(check, output="") for check in checks))
    return result


def find_best_claim(task_state: TaskState) -> Claim | None:
    """Return the claim with the best value of the task's objective so far, which may be the baseline."""
    return next(iter(_rank_measured_claims(task_state)), None)


def list_overdue_claims(task_state: TaskState, settings: Settings, now: float) -> list[Claim]:
    """Return the open claims that have used up their grace period since the first candidate passed.

    The period is the time that all candidates would take in sequence at the speed of that one, as on a model server
    that answers one call at a time. It is at least `MIN_GRACE_PERIOD_SECONDS`.
    """
    if task_state.task.objective or not (finalists := _list_finalists_with_changes(task_state)):
        return []
    first = min(finalists, key=lambda claim: claim.ended_at or 0)
    claims = task_state.filter_candidate(first.candidate).claims
    work_seconds = sum((claim.ended_at or now) - claim.started_at for claim in claims)
    grace_seconds = max(MIN_GRACE_PERIOD_SECONDS, work_seconds * count_candidates(task_state.task, settings))
    return [
        claim
        for claim in task_state.open_claims
        if claim.kind == "candidate" and now - max(claim.started_at, first.ended_at or 0) > grace_seconds
    ]


def has_mergeable_candidate(task_state: TaskState) -> bool:
    """Return whether a candidate has passed with a change, so that the task can complete without the others."""
    return (
        task_state.winner is None and not task_state.task.objective and bool(_list_finalists_with_changes(task_state))
    )


def select_default_finalist(task_state: TaskState) -> Claim | None:
    """Return the finalist that wins without a comparison, if losing the open selection reaches the limit."""
    claims = (claim for claim in task_state.claims if claim.epoch > task_state.reopened_at_epoch)
    loss_count = sum(1 for claim in claims if claim.kind == "selection" and claim.outcome == "lost")
    if loss_count + 1 < MAX_SELECTION_LOSSES:
        return None
    return next(iter(_list_finalists_with_changes(task_state) or list_finalists(task_state)), None)


def has_used_all_iterations(task_state: TaskState) -> bool:
    """Return whether a candidate of the failed task was still iterating when it reached `max_iterations`."""
    claims = [claim for claim in _list_attempts(task_state) if claim.candidate]
    if not task_state.task.objective:
        states = (task_state.filter_candidate(claim.candidate) for claim in claims)
        return any(state.count_outcomes("iterated") >= task_state.task.max_iterations for state in states)
    if task_state.winner is not None:  # Before the selection, a failed attempt is an iteration too.
        claims = claims[-1:]
    return any(claim.outcome == "iterated" for claim in claims)


def describe_no_winner(task_state: TaskState) -> str:
    """Return the error of a task that has no finalist and no candidate that can continue."""
    task = task_state.task
    results = [claim.result for claim in task_state.claims if claim.candidate and claim.result and claim.result.error]
    best = find_best_claim(task_state) if task.objective else None
    if best and best.result and best.result.error:
        results.append(best.result)
    headline = f"{task.max_iterations} iterations were not enough." if task.objective else "No candidate passed."
    return f"{headline} {results[-1].error if results else ''}".strip()


def describe_progress(task_state: TaskState, candidate: int) -> str:
    """Return, for the model of `candidate`, its last iteration's result and the best one, or "" if there is none."""
    best = find_best_claim(task_state)
    if not (best and best.result):
        return ""
    objective = parse_objective(task_state.task.objective)
    lines = []
    if claims := _list_attempts(task_state.filter_candidate(candidate)):
        result = claims[-1].result or ev.AttemptResult("", "")
        value = objective.format_value(result.metrics) if claims[-1].outcome in ("passed", "iterated") else ""
        outcome = f"gave {objective.metric_name}={value}" if value else "failed"
        verdict = "the best so far" if claims[-1] is best else "so its changes were dropped"
        lines.append(f"Your last iteration {outcome}, {verdict}. {result.error}".strip())
    best_value = f"{objective.metric_name}={objective.format_value(best.result.metrics)}"
    lines.append(f"Your checkout holds the best version so far, with {best_value}.")
    if best.candidate not in (0, candidate):
        lines.append(f"Another candidate wrote it, so read the files again. Its summary: {best.result.summary[:1000]}")
    iteration = f"This is iteration {len(claims) + 1} of {task_state.task.max_iterations}"
    return "\n".join([*lines, f"{iteration}. Make one change to {task_state.task.objective}."])


def _list_finalists_with_changes(task_state: TaskState) -> list[Claim]:
    """Return the finalists that changed files. Any other ranks last, so it eliminates no candidate."""
    return [claim for claim in list_finalists(task_state) if claim.result and claim.result.changed]


def _list_continuing_candidates(task_state: TaskState, states: dict[int, TaskState]) -> list[int]:
    """Return the candidates that have not passed and can still win. Once one has passed, no new attempt starts."""
    finalist_numbers = {claim.candidate for claim in list_finalists(task_state)}
    has_winning_change = bool(_list_finalists_with_changes(task_state))
    numbers = []
    for number, state in states.items():
        last_outcome = state.claims[-1].outcome if state.claims else None
        is_eliminated = (
            (has_winning_change and last_outcome in ("failed", "blocked", "iterated", "stopped"))
            or state.failure_count >= state.attempt_limit
            or state.count_outcomes("iterated") >= state.task.max_iterations
        )
        if number not in finalist_numbers and not is_eliminated:
            numbers.append(number)
    return numbers


def _list_iterating_candidates(task_state: TaskState, states: dict[int, TaskState]) -> list[int]:
    """Return the candidates that have not finished the current iteration, if the loop continues."""
    task = task_state.task
    counts = {number: len(_list_attempts(state)) for number, state in states.items()}
    finished_count = min(counts.values(), default=task.max_iterations)
    if finished_count >= task.max_iterations:
        return []
    is_iteration_complete = finished_count == max(counts.values())
    if is_iteration_complete and task.exit_condition and list_finalists(task_state):
        return []
    return [number for number, count in counts.items() if count == finished_count]


def _has_withdrawn(candidate_state: TaskState, settings: Settings) -> bool:
    """Return whether a candidate is blocked, or has lost too many executors."""
    loss_count = candidate_state.count_losses_without_progress()
    return is_blocked(candidate_state, settings) or loss_count >= MAX_EXECUTOR_LOSSES


def _list_attempts(task_state: TaskState) -> list[Claim]:
    """Return the claims that ended an attempt since the task was last reopened."""
    return [
        claim
        for claim in task_state.claims
        if claim.outcome in _ATTEMPT_OUTCOMES and claim.epoch > task_state.reopened_at_epoch
    ]


def _find_baseline(task_state: TaskState) -> Claim | None:
    claims = (claim for claim in _list_attempts(task_state) if claim.epoch > task_state.checks_changed_at_epoch)
    return next((claim for claim in claims if claim.kind == "baseline"), None)


def _rank_measured_claims(task_state: TaskState) -> list[Claim]:
    """Return the claims whose checks passed and printed the metric, best first. Of equals, the earliest is first."""
    objective = parse_objective(task_state.task.objective)
    losses = {
        index: loss
        for index, claim in enumerate(task_state.claims)
        if claim.result and claim.outcome in ("passed", "iterated") and claim.epoch > task_state.checks_changed_at_epoch
        if (loss := objective.compute_loss(claim.result.metrics)) is not None
    }
    return [task_state.claims[index] for index in sorted(losses, key=losses.__getitem__)]


def _meets_exit_condition(task: Task, claim: Claim) -> bool:
    metrics = claim.result.metrics if claim.result else {}
    return not task.exit_condition or parse_condition(task.exit_condition).is_met(metrics)
