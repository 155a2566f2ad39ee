"""The comparison of a task's candidates, for results, reports and the CLI."""

from typing import Literal

from msgspec import Struct

from swarm_ray.core.candidates import find_best_claim
from swarm_ray.core.ledger import Account
from swarm_ray.core.objective import parse_objective
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import Claim, TaskState
from swarm_ray.models.model_selection import select_model_candidates
from swarm_ray.reporting.event_text import get_known_cost_usd
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError

type CandidateStatus = Literal["selected", "passed", "failed", "stopped", "unfinished"]
_STATUS_BY_OUTCOME: dict[str | None, CandidateStatus] = {
    "passed": "passed",
    "failed": "failed",
    "blocked": "failed",
    "iterated": "failed",
    "stopped": "stopped",
}


class CandidateResult(Struct, frozen=True):
    """One candidate of a task. The diff from `base` to `commit` is its latest change, or its best by the objective.

    `model` is the last one that it used, and `metric` its best value of the objective. `breaks_suite`,
    `failed_test_count` and `changed_line_count` are as in `CandidateScore`, and None unless finalists were compared.
    """

    number: int
    model: str | None
    status: CandidateStatus
    attempts: int
    metric: str | None
    breaks_suite: bool | None
    failed_test_count: int | None
    changed_line_count: int | None
    total_tokens: int
    usd: float | None
    base: str | None
    commit: str | None


def get_claim_model(state: RunState, task_state: TaskState, claim: Claim) -> str | None:
    """Return the model of `claim`, or None if its task calls none."""
    task = task_state.task
    if not task.needs_model:
        return None
    role: Literal["advisor", "executor"] = "advisor" if task.assignee == "advisor" else "executor"
    choices = select_model_candidates(state.settings, role, task.assignee, claim.model)
    return choices[0][0].name if choices else None


def list_candidate_results(state: RunState, task_state: TaskState) -> tuple[CandidateResult, ...]:
    """Return the candidates of `task_state` that have started, or nothing if there are fewer than two."""
    numbers = sorted({claim.candidate for claim in task_state.claims} - {0}) if task_state.has_candidates else []
    return tuple(_build_result(state, task_state, number) for number in numbers) if len(numbers) > 1 else ()


def get_candidate_commits(state: RunState, task_name: str, number: int | None) -> tuple[str, str]:
    """Return the base and the commit of a task's latest change, or of its candidate `number`.

    Raises `SwarmError` if there is no such task, candidate or change.
    """
    task_state = state.graph.get_task_state(task_name)
    change: ev.AttemptResult | CandidateResult | None = task_state.latest_result
    if number is not None:
        results = {result.number: result for result in list_candidate_results(state, task_state)}
        if not (change := results.get(number)):
            numbers = ", ".join(map(str, results)) or "none"
            raise SwarmError(f'Task "{task_name}" has no candidate {number}. Its candidates: {numbers}.')
    if not (change and change.base and change.commit):
        raise SwarmError(f'Task "{task_name}" has no result yet.')
    return change.base, change.commit


def _build_result(state: RunState, task_state: TaskState, number: int) -> CandidateResult:
    own_state = task_state.filter_candidate(number)
    last_claim = own_state.claims[-1]
    best = find_best_claim(own_state) if task_state.task.objective else None
    change = (best or last_claim).result or own_state.checkpoint
    scores = task_state.scores if len(task_state.scores) > 1 else ()
    score = next((score for score in scores if task_state.claims[score.epoch - 1].candidate == number), None)
    account = state.ledger.accounts.get(("candidate", f"{number}/{task_state.name}")) or Account()
    status = _STATUS_BY_OUTCOME.get(last_claim.outcome, "unfinished")
    if number == task_state.winner:
        status = "selected"
    elif best:
        status = "passed"
    elif task_state.winner is not None and status == "unfinished":
        status = "stopped"
    objective = task_state.task.objective
    return CandidateResult(
        number=number,
        model=get_claim_model(state, task_state, last_claim),
        status=status,
        attempts=own_state.attempt_count,
        metric=parse_objective(objective).format_value(best.result.metrics) if best and best.result else None,
        breaks_suite=score.breaks_suite if score else None,
        failed_test_count=score.failed_test_count if score else None,
        changed_line_count=score.changed_line_count if score else None,
        total_tokens=account.tokens,
        usd=get_known_cost_usd(account),
        base=change.base if change else None,
        commit=change.commit if change else None,
    )
