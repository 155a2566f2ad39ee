"""The result types that `Swarm.run` returns and `--json` prints."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from swarm_ray.blackboard import queries
from swarm_ray.blackboard.mutation_queries import get_mutation_report
from swarm_ray.core.ledger import Account, AccountDimension, Ledger
from swarm_ray.core.state import RunState, RunStatus
from swarm_ray.core.task_state import TaskState
from swarm_ray.reporting.candidates import CandidateResult, get_claim_model, list_candidate_results
from swarm_ray.reporting.event_text import get_known_cost_usd
from swarm_ray.reporting.evidence import get_task_evidence, is_task_unchanged
from swarm_ray.reporting.warnings import list_run_warnings
from swarm_ray.schema import events as ev
from swarm_ray.schema.activity import Activity
from swarm_ray.schema.mutation import MutationReport
from swarm_ray.verification.evidence import EvidenceLevel

EXIT_CODES: dict[RunStatus, int] = {"succeeded": 0, "running": 0, "failed": 1, "cancelled": 1, "paused": 3}
DETACHED_MESSAGE = "No command here follows the run, but it may still be running, and spending, on its cluster."


class TaskResult(Struct, frozen=True):
    """The outcome of one task. Timestamps are Unix seconds, and the usage fields are as in `Usage`.

    A `cancelled` task has the status "skipped". `evidence`, `fixed_tests` and `own_tests` are as in `Evidence`.
    `unchanged` means that its model completed it without changing a file.
    """

    name: str
    status: Literal["pending", "running", "completed", "failed", "skipped"]
    verified: bool
    attempts: int
    node: str | None
    started_at: float | None
    finished_at: float | None
    error: str | None
    cancelled: bool = False
    total_tokens: int = 0
    cached_tokens: int = 0
    usd: float | None = None
    evidence: EvidenceLevel | None = "none"
    fixed_tests: tuple[str, ...] = ()
    own_tests: tuple[str, ...] = ()
    unchanged: bool = False
    model: str | None = None  # That of its last attempt.
    candidates: tuple[CandidateResult, ...] = ()


class MergeQueueStatus(Struct, frozen=True):
    """The `tasks` that wait to be merged, in order, and the tasks of each of the `batches` that are being tested."""

    tasks: tuple[str, ...] = ()
    batches: tuple[tuple[str, ...], ...] = ()


class Usage(Struct, frozen=True):
    """Token usage and cost.

    `cached_tokens` are included in `input_tokens`, and `reasoning_tokens` in `output_tokens`. `usd` is None
    unless every call has a price.
    """

    total_tokens: int
    by_role: dict[str, int]
    by_tier: dict[str, int]
    usd: float | None
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    estimated_tokens: int
    by_member: dict[str, int]
    by_task: dict[str, int]
    by_model: dict[str, int]


class Result(Struct, frozen=True):
    """The outcome of a run.

    `reason` is the cause of a failure or pause, and `question` is its oldest open question.

    `pull_request` is the URL of the pull request that holds `branch`.
    `answer` is set if the goal was only a question. `activities` lists the current activities of a live run.
    `warnings` lists the limitations of the run's verification and of its delivered changes. `mutation` is None
    unless the final tree was measured.
    """

    run_id: str
    status: RunStatus | Literal["pending"]  # Only a run of a group can be pending.
    tasks: list[TaskResult]
    usage: Usage
    reason: str
    cause: ev.EndCause
    question: str | None
    delivered: list[str] | None
    branch: str | None
    events: list[ev.Event]
    answer: str | None = None
    activities: list[Activity] = []
    warnings: list[str] = []
    pull_request: str | None = None
    merge_queue: MergeQueueStatus = MergeQueueStatus()
    mutation: MutationReport | None = None

    @classmethod
    def from_state(cls, state: RunState, events: list[ev.Event], *, is_live: bool, is_remote: bool = False) -> Result:
        end_event = infer_end_event(state, is_live=is_live, is_remote=is_remote)
        delivery = state.current_delivery
        return cls(
            run_id=state.start_event.run_id,
            status=end_event.status if end_event else "running",
            tasks=[_build_task_result(task_state, state, is_live) for task_state in state.graph.tasks.values()],
            usage=build_usage(state.ledger),
            reason=end_event.reason if end_event else "",
            cause=end_event.cause if end_event else "",
            question=next((event.question for event in state.open_questions), None),
            delivered=list(delivery.paths) if delivery else None,
            branch=(delivery and delivery.branch) or None,
            pull_request=(delivery and delivery.pull_request) or None,
            events=events,
            answer=queries.get_answer(state) or None,
            warnings=list_run_warnings(state),
            merge_queue=MergeQueueStatus(
                tasks=tuple(state.graph.merging_tasks),
                batches=tuple(batch.tasks for batch in state.graph.testing_batches.values() if not end_event),
            ),
            mutation=get_mutation_report(state),
        )

    @property
    def exit_code(self) -> int:
        return 2 if self.cause == "setup" else EXIT_CODES["paused" if self.status == "pending" else self.status]

    def as_dict(self) -> dict[str, Any]:
        """Return every field but `events`, as JSON values."""
        return {name: msgspec.to_builtins(getattr(self, name)) for name in self.__struct_fields__ if name != "events"}

    def __repr__(self) -> str:
        return f"<Result {self.run_id} {self.status}: {len(self.tasks)} tasks, {self.usage.total_tokens} tokens>"


def infer_end_event(state: RunState, *, is_live: bool, is_remote: bool) -> ev.Ended | None:
    """Return the run's end event, or None while it is live.

    A run with neither an end event nor a driver counts as paused: detached if `is_remote`, since a remote run
    continues without a driver, and otherwise crashed.
    """
    if state.end_event or is_live:
        return state.end_event
    if is_remote:
        return ev.Ended("paused", DETACHED_MESSAGE, "detached")
    return ev.Ended("paused", "The run was cut off.", "crash")


def _build_task_result(task_state: TaskState, state: RunState, is_live: bool) -> TaskResult:
    account = state.ledger.accounts.get(("task", task_state.name)) or Account()
    status = "running" if task_state.status == "merging" else task_state.status
    evidence = get_task_evidence(task_state)
    return TaskResult(
        name=task_state.name,
        status="pending" if status == "running" and not is_live else status,
        verified=task_state.is_verified,
        attempts=task_state.attempt_count,
        node=task_state.claims[-1].node if task_state.claims else None,
        started_at=task_state.claims[0].started_at if task_state.claims else None,
        finished_at=task_state.finished_at,
        error=task_state.error,
        cancelled=task_state.is_cancelled,
        total_tokens=account.tokens,
        cached_tokens=account.cached,
        usd=get_known_cost_usd(account),
        evidence=evidence.level,
        fixed_tests=evidence.fixed_tests,
        own_tests=evidence.own_tests,
        unchanged=is_task_unchanged(task_state),
        model=get_claim_model(state, task_state, task_state.claims[-1]) if task_state.claims else None,
        candidates=list_candidate_results(state, task_state),
    )


def build_usage(ledger: Ledger) -> Usage:
    def count_tokens_by(dimension: AccountDimension) -> dict[str, int]:
        return {name: account.tokens for name, account in ledger.get_accounts_by_dimension(dimension).items()}

    total = ledger.total
    return Usage(
        total_tokens=total.tokens,
        by_role=count_tokens_by("role"),
        by_tier=count_tokens_by("tier"),
        usd=get_known_cost_usd(total),
        calls=total.calls,
        input_tokens=total.input,
        output_tokens=total.output,
        cached_tokens=total.cached,
        reasoning_tokens=total.reasoning,
        estimated_tokens=total.estimated,
        by_member=count_tokens_by("member"),
        by_task=count_tokens_by("task"),
        by_model=count_tokens_by("model"),
    )
