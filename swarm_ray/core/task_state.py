"""The status of one task, its legal transitions, and the history of its claims."""

from collections import Counter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from swarm_ray.schema.events import AttemptResult, CandidateScore, ClaimKind, Diagnosed, ReturnReason, TaskOrigin
from swarm_ray.schema.plan import Task

MAX_EXECUTOR_LOSSES = 10

TaskStatus = Literal["pending", "running", "merging", "completed", "failed", "skipped"]
ClaimOutcome = ReturnReason | Literal["passed"]

ALLOWED_TRANSITIONS: dict[TaskStatus, tuple[TaskStatus, ...]] = {
    "pending": ("running", "failed", "skipped"),
    "running": ("pending", "merging", "completed"),
    "merging": ("pending", "completed"),
    "completed": (),
    "failed": ("pending",),
    "skipped": ("pending",),
}


class Claim(Struct):
    """One lease on a task. An attempt spans several claims if it is paused, is lost or has a merge conflict.

    `epoch` numbers the task's claims and `attempt` its attempts, both from 1. `worker_name` is the executor with the
    lease, on the machine `node`. `ended_at`, `outcome` and `result` are None until the lease ends.
    `model_call_count` counts the calls that received a response. `kind`, `candidate` and `model` are as in `Claimed`.
    """

    epoch: int
    attempt: int
    worker_name: str
    node: str
    started_at: float
    conversation_id: str
    ended_at: float | None = None
    outcome: ClaimOutcome | None = None
    result: AttemptResult | None = None
    model_call_count: int = 0
    kind: ClaimKind = "attempt"
    candidate: int = 1
    model: str = ""


class Checkpoint(Struct, frozen=True):
    """The last saved files of a task: `commit`, a change to `base`, stored under the lease `epoch`.

    The conversation already contains the task definition `task` and the first `diagnosis_count` diagnoses.
    `conflict_marker_paths` lists every path that has received conflict markers. `has_stash` means that `commit`
    includes files that were stashed.
    """

    epoch: int
    base: str
    commit: str
    task: Task
    diagnosis_count: int
    conflict_marker_paths: tuple[str, ...]
    has_stash: bool = False


class TaskState(Struct):
    """A task's definition and progress.

    - `origin`, `depth`, `added_by`: from the `TasksAdded` event that created it.
    - `attempt_limit`: the `failure_count` at which the task fails. Reopening can raise it.
    - `reopened_at_epoch`, `changed_at_epoch`: the epoch when it was last reopened, and last edited.
    - `checks_changed_at_epoch`: the epoch when its command or checks last changed, which outdates earlier metrics.
    - `has_candidates`: whether it has had a claim of a kind other than "attempt".
    - `checkpoint`: the latest one, or that of the `winner`. `candidate_checkpoints` has each candidate's, by number.
    - `winner`, `scores`: the selected candidate, or 0 if no iteration beat the baseline; and the finalists, best first.
    - `fix_round_count`: the number of diagnoses since the user last reopened it.
    - `error`: why it failed or was skipped.
    - `has_outdated_checks`: the run changed dependencies, and its checks ran on the old ones.
    - `has_held_out_evidence`: the held-out checks pass, and its merge made more of them pass.
    """

    task: Task
    origin: TaskOrigin
    depth: int
    attempt_limit: int
    added_by: str = ""
    status: TaskStatus = "pending"
    claims: tuple[Claim, ...] = ()
    reopened_at_epoch: int = 0
    changed_at_epoch: int = 0
    diagnoses: tuple[Diagnosed, ...] = ()
    fix_round_count: int = 0
    finished_at: float | None = None
    error: str | None = None
    checkpoint: Checkpoint | None = None
    is_cancelled: bool = False
    checks_changed_at_epoch: int = 0
    has_candidates: bool = False
    candidate_checkpoints: dict[int, Checkpoint] = {}
    winner: int | None = None
    scores: tuple[CandidateScore, ...] = ()
    has_outdated_checks: bool = False
    has_held_out_evidence: bool = False

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def epoch(self) -> int:
        """The number of the latest lease, or 0 if the task was never claimed."""
        return self.claims[-1].epoch if self.claims else 0

    @property
    def open_claims(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.outcome is None]

    @property
    def attempt_count(self) -> int:
        return self.claims[-1].attempt if self.claims else 0

    @property
    def failure_count(self) -> int:
        """The number of claims that consumed an attempt: those of the winner, or the most of any candidate.

        Pauses, losses, conflicts and loop iterations consume none.
        """
        numbers = [claim.candidate for claim in self.claims if claim.outcome in ("failed", "blocked")]
        if self.winner is not None:
            return numbers.count(self.winner)
        return max(Counter(filter(None, numbers)).values(), default=0) if self.has_candidates else len(numbers)

    @property
    def latest_result(self) -> AttemptResult | None:
        return self.claims[-1].result if self.claims else None

    @property
    def is_verified(self) -> bool:
        """Whether the task completed and at least one check ran on its result, with every grant that its tests need."""
        if self.has_outdated_checks:
            return False
        checks = self.latest_result.checks if self.status == "completed" and self.latest_result else ()
        return bool(checks) and not any(check.tests and check.tests.missing_grant for check in checks)

    @property
    def iteration_results(self) -> list[AttemptResult]:
        """The results of the loop iterations that did not meet the exit condition."""
        return [claim.result for claim in self.claims if claim.result and claim.outcome == "iterated"]

    @property
    def conflicted_paths(self) -> tuple[str, ...]:
        """The paths in this task's earlier merge conflicts."""
        return tuple(
            path
            for claim in self.claims
            if claim.result and claim.outcome == "conflict"
            for path in claim.result.changed
        )

    def filter_candidate(self, number: int) -> TaskState:
        """Return a read-only view of this state with only the claims and the checkpoint of the candidate `number`."""
        if not self.has_candidates and number == 1:
            return self
        claims = tuple(claim for claim in self.claims if claim.candidate == number)
        return replace(self, claims=claims, checkpoint=self.candidate_checkpoints.get(number))

    def count_model_call(self) -> None:
        """Add one to the `model_call_count` of the last claim."""
        if self.claims:
            self.claims[-1].model_call_count += 1

    def count_outcomes(self, reason: ReturnReason) -> int:
        """Return how many claims ended with `reason` since the task was last reopened."""
        return sum(1 for claim in self._list_claims_since_reopening() if claim.outcome == reason)

    def _list_claims_since_reopening(self) -> list[Claim]:
        claims = (claim for claim in self.claims if claim.epoch > self.reopened_at_epoch)
        return [claim for claim in claims if self.winner in (None, claim.candidate)]

    def count_losses_without_progress(self) -> int:
        """Return how many executors were lost since the task was reopened or last received a model's response."""
        loss_count = 0
        for claim in reversed(self._list_claims_since_reopening()):
            if claim.model_call_count:
                break
            if claim.outcome == "lost":
                loss_count += 1
        return loss_count

    def get_paused_claim(self) -> Claim | None:
        """Return the last ended claim if it was paused with a result and the task is unedited.

        A log without checkpoints stores the files of a paused conversation in that result.
        """
        last_ended_claim = next((claim for claim in reversed(self.claims) if claim.outcome), None)
        return (
            last_ended_claim
            if last_ended_claim
            and last_ended_claim.outcome == "paused"
            and last_ended_claim.result
            and last_ended_claim.epoch > self.changed_at_epoch
            else None
        )
