"""The events of a run. State, status, reports and resume are all computed by replaying them.

Events are also the storage format, including each `tag` and field name. A new event, or a new field with a default, is
compatible. Any other change needs a migration in the store.
"""

import json
from collections.abc import Callable
from typing import Any, Literal, Union

import msgspec
from msgspec import Struct
from pydantic import BaseModel

from swarm_ray.schema.chat import TokenUsage
from swarm_ray.schema.plan import Grants, Plan, Task
from swarm_ray.schema.settings import Member, Settings

EndStatus = Literal["succeeded", "failed", "paused", "cancelled"]
InterruptionCause = Literal["interrupt", "crash", "detached"]
EndCause = Literal[
    "",
    "setup",
    "budget",
    "provider",
    "question",
    "timeout",
    "rules",
    "disk",
    "delivery",
    "dependencies",
    InterruptionCause,
]
ReturnReason = Literal["failed", "blocked", "iterated", "conflict", "lost", "paused", "stopped"]
ClaimKind = Literal["attempt", "candidate", "baseline", "selection"]
TaskOrigin = Literal["plan", "added", "fix"]
FailureKind = Literal["environment", "imports", "contract", "test", "logic", "unknown"]


class TestReport(Struct, frozen=True, omit_defaults=True):
    """The tests that one command ran.

    - `passed`, `failed`, `skipped`: the number of tests with each outcome. An expected failure counts as skipped.
    - `outcomes`: each test's id and outcome, compressed; empty if the runner gave only a summary.
    - `is_incomplete`: whether a runner crashed or stopped before its last test.
    - `has_other_failure`: whether another command of a suite failed, or did not run because tests failed.
    - `missing_grant`: a sentence that names the grant without which tests were skipped, or empty.
    """

    passed: int = 0
    failed: int = 0
    skipped: int = 0
    outcomes: str = ""
    is_incomplete: bool = False
    has_other_failure: bool = False
    missing_grant: str = ""


class CheckResult(Struct, frozen=True, omit_defaults=True):
    """The result of one verification command.

    `output` is the output of `command`, and `seconds` is its duration. `missing_tool` names the program that it failed
    to find, if any. `tests` is None if `command` ran no known test runner.
    """

    command: str
    exit_code: int
    output: str = ""
    seconds: float = 0
    missing_tool: str = ""
    tests: TestReport | None = None


class AttemptResult(Struct, frozen=True, omit_defaults=True):
    """The result of one attempt at a task.

    - `base`, `commit`: the commit that it started from and the one that it produced; equal if nothing changed.
    - `summary`: the executor's final message.
    - `error`: why it failed, or empty.
    - `checks`: the results of its verification commands.
    - `changed`: the paths that it changed or, after a merge conflict, the conflicting paths.
    - `dropped`: the paths that it wrote but that were excluded from `commit`.
    - `metrics`: the values that a loop's checks printed.
    - `extended_tests`: the existing test files that it only added to.
    - `approved_paths`: the protected files that it changed with the user's approval.
    - `base_checks`: the results of its checks on `base`, without output. Empty if they were not run there.
    - `old_code_checks`: the same on `base` with the test files of `commit`, if it changed both tests and code.
    - `is_history_rejected`: whether the provider refused its conversation, which therefore cannot continue.
    """

    base: str
    commit: str
    summary: str = ""
    error: str = ""
    checks: tuple[CheckResult, ...] = ()
    changed: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    extended_tests: tuple[str, ...] = ()
    approved_paths: tuple[str, ...] = ()
    is_history_rejected: bool = False
    base_checks: tuple[CheckResult, ...] = ()
    old_code_checks: tuple[CheckResult, ...] = ()


class CandidateScore(Struct, frozen=True, omit_defaults=True):
    """How the result of the lease `epoch` compares with those of a task's other finalists.

    - `breaks_suite`: whether a test of the project's suite that passed before the change now fails.
    - `failed_against`: the epochs of the finalists whose tests it fails, and `failed_test_count` how many tests.
    - `changed_line_count`, `changed_character_count`: the size of its change outside test files.
    """

    epoch: int
    breaks_suite: bool = False
    failed_against: tuple[int, ...] = ()
    failed_test_count: int = 0
    changed_line_count: int = 0
    changed_character_count: int = 0


class Event(Struct, tag_field="kind", omit_defaults=True, kw_only=True):
    """The base class of events. Each concrete subclass declares the `tag` that is stored as its `kind`.

    `at` is the Unix time of the event. `by` names the member, role or user that caused it, and may be empty.
    """

    at: float = 0
    by: str = ""

    @property
    def kind(self) -> str:
        """The tag that identifies this event's type in stored and printed JSON."""
        return str(self.__struct_config__.tag)


type EventEmitter = Callable[[Event], None]


# Run lifecycle


class Started(Event, tag="started"):
    """The run was created. This is always the first event.

    - `run_id`: the name of the run's directory.
    - `plan`: the plan without its tasks, which follow as `TasksAdded`.
    - `settings`: the merged settings.
    - `snapshot`: the commit that holds the workspace as it was at the start.
    - `ignore_rules`: the gitignore patterns that applied to the snapshot.
    - `sandbox`, `guarantees`: the sandbox backend, and whether it provides each named guarantee.
    - `pipeline`: the pipeline's name or path.
    - `plan_file`, `plan_digest`, `plan_settings`: the task file's path, hash and own settings, by which a resume
      detects edits.
    - `background`: context from the run that this one follows, for the planning prompt.
    - `users_head`: the HEAD commit of the user's own repository, if there is one.
    - `continued_branch`: the earlier run's branch, if the snapshot holds its tip. `users_head` is then that tip.
    - `base`: the commit that held the workspace's files, if the snapshot is of a branch that is not checked out.
    - `base_branch`: the branch that a pull request targets, if it was known at the start.
    - `held_out_commit`: the commit of the held-out files, if the plan has held-out checks.
    - `withheld_patterns`: the paths that are omitted from the snapshot, and that no task may write.
    - `is_history_safe`: whether the user's git history was searched for the withheld files, and reveals none.
    """

    run_id: str
    plan: Plan
    settings: Settings
    snapshot: str
    ignore_rules: str
    sandbox: str = ""
    guarantees: dict[str, bool] = {}
    pipeline: str = "dag"
    plan_file: str = ""
    plan_digest: str = ""
    plan_settings: dict[str, Any] = {}
    background: str = ""
    users_head: str = ""
    continued_branch: str = ""
    base: str = ""
    base_branch: str = ""
    held_out_commit: str = ""
    withheld_patterns: tuple[str, ...] = ()
    is_history_safe: bool = False

    @property
    def history_commit(self) -> str:
        """The user's commit whose history checkouts show, or "" if that history may reveal a withheld file."""
        return self.users_head if self.is_history_safe or not self.withheld_patterns else ""


class Resumed(Event, tag="resumed"):
    """The run was resumed with `plan` and `settings`. `plan_*` and `held_out_commit` are as in `Started`.

    With `retry`, the accepted commit, open questions and non-lasting records are discarded, so those steps run again.
    With `replaces_checks`, the final checks that the leader added are discarded.
    """

    plan: Plan
    settings: Settings
    retry: bool = False
    plan_file: str = ""
    plan_digest: str = ""
    plan_settings: dict[str, Any] = {}
    replaces_checks: bool = False
    held_out_commit: str = ""


class Ended(Event, tag="ended"):
    """The run stopped with `status`.

    `reason` is text for the user, and `cause` is its machine-readable category.

    `needs` is the budget, as (tokens, USD), that is required for the calls that paused the run.
    """

    status: EndStatus
    reason: str = ""
    cause: EndCause = ""
    needs: tuple[float, float] = (0, 0)


class PhaseStarted(Event, tag="phase_started"):
    """The pipeline entered the phase named `phase`."""

    phase: str


class Recorded(Event, tag="recorded"):
    """A step's result `value` was saved under `key`, so that a resume does not incur the step's cost again.

    A `lasting` record is kept when a failed run is retried.
    """

    key: str
    value: dict[str, Any]
    lasting: bool = False


class HeldOutChecked(Event, tag="held_out_checked"):
    """The held-out checks ran on `commit`. Each of `tested_tasks` made more of them pass on the accepted work."""

    commit: str
    passed: bool
    tested_tasks: tuple[str, ...] = ()


class Accepted(Event, tag="accepted"):
    """`commit` passed the final gate and the leader approved it."""

    commit: str


class Delivered(Event, tag="delivered"):
    """The run's work up to the commit `head` was applied to the workspace, or written to `branch` if that is set.

    The change is the diff from `old` to `new`, and affects `paths`. `modes` maps each removed path to its permission
    bits, for undo. `deleted` is the subset of `paths` that was removed. `branch_commit` is the copy of `head` in the
    user's repository. A pushed branch has a second event, with the URL of its `pull_request`.
    """

    head: str
    old: str
    new: str
    paths: tuple[str, ...]
    branch: str = ""
    modes: dict[str, int] = {}
    deleted: tuple[str, ...] = ()
    branch_commit: str = ""
    pull_request: str = ""


class Undone(Event, tag="undone"):
    """The most recent delivery to the workspace was reverted."""


class Asked(Event, tag="asked"):
    """The run asked the user `question`. `key` identifies it across resumes."""

    key: str
    question: str


class Answered(Event, tag="answered"):
    """The question identified by `key` received `answer`."""

    key: str
    answer: str


class Amended(Event, tag="amended"):
    """Plan-level `grants`, `setup_commands` and `verification_commands` were added.

    Grants and setup commands always have the user's approval. If `commit` is set, setup runs on it from now on.
    `rerun_setup` enables the setting of that name. `removed_checks` are the leader's own, dropped with a task.
    `test_command` is the detected test suite, which applies unless the setting of that name is set.
    """

    grants: Grants | None = None
    setup_commands: tuple[str, ...] = ()
    verification_commands: tuple[str, ...] = ()
    commit: str = ""
    rerun_setup: bool = False
    removed_checks: tuple[str, ...] = ()
    approved_paths: tuple[str, ...] = ()  # Protected files that the user lets a task change if its scope names them.
    test_command: str = ""


class MemberAdded(Event, tag="member_added"):
    """An executor called `name`, with the profile `member`, joined the team."""

    name: str
    member: Member


class Noticed(Event, tag="noticed"):
    """A notice for the user: `text` in the category `topic`, about `task` if that is set.

    A notice with a `key` is emitted at most once per run. After one of the topic "unverified", no completed task
    counts as verified.
    """

    topic: Literal[
        "warning",
        "unverified",
        "budget",
        "provider",
        "breach",
        "stall",
        "repeat",
        "queue",
        "mail",
        "assumption",
        "dependencies",
        "verification",
        "flaky",
        "published",
    ]
    text: str
    task: str = ""
    key: str = ""


class Briefed(Event, tag="briefed"):
    """The prompt for `task` included the skills named in `skills`."""

    task: str
    skills: tuple[str, ...]


# Task graph


class TaskGraphEvent(Event):
    """The base class of the events that `TaskGraph` applies.

    In subclasses, `task` is a task's name and `epoch` is the number of one of its leases, counted from 1.
    """


class TasksAdded(TaskGraphEvent, tag="tasks_added"):
    """`tasks` were added. `origin` is "plan", "added" (during the run) or "fix" (to repair a failure).

    `depth` is the length of the chain of added tasks that led to these.
    """

    tasks: tuple[Task, ...]
    origin: TaskOrigin = "plan"
    depth: int = 0


class TaskChanged(TaskGraphEvent, tag="task_changed"):
    """The definition of `task` was replaced by `to`."""

    task: str
    to: Task


class TaskRemoved(TaskGraphEvent, tag="task_removed"):
    """`task` was removed from the graph."""

    task: str


class Claimed(TaskGraphEvent, tag="claimed"):
    """The executor `by`, on the machine `node`, acquired lease number `epoch` on `task`.

    `conversation` is the id of the earlier conversation that the lease continues, if any. `model` is set if it
    overrides that of the role or member. `claim_kind` and `candidate` are explained in `core.candidates`.
    """

    task: str
    epoch: int
    node: str = ""
    conversation: str = ""
    model: str = ""
    claim_kind: ClaimKind = "attempt"
    candidate: int = 1


class Proposed(TaskGraphEvent, tag="proposed"):
    """The candidate with the lease `epoch` produced the verified result `work`, which waits for the selection."""

    task: str
    epoch: int
    work: AttemptResult


class Selected(TaskGraphEvent, tag="selected"):
    """The lease `epoch` ranked the finalists of `task`. The first of `scores` won, and belongs to `candidate`."""

    task: str
    epoch: int
    candidate: int
    scores: tuple[CandidateScore, ...]


class Checkpointed(TaskGraphEvent, tag="checkpointed"):
    """The files of `task` were those of `commit`, a change to `base`, after the first `message_count` messages.

    `conflicts` lists the paths that received conflict markers when the work was moved onto `base`. `has_stash` means
    that the checkout had a git stash, whose files `commit` includes.
    """

    task: str
    epoch: int
    base: str
    commit: str
    message_count: int = 0
    conflicts: tuple[str, ...] = ()
    has_stash: bool = False


class Returned(TaskGraphEvent, tag="returned"):
    """The lease `epoch` ended without completing `task`. `setback` is the reason, and `work` the result, if any."""

    task: str
    epoch: int
    setback: ReturnReason
    work: AttemptResult | None = None


class Submitted(TaskGraphEvent, tag="submitted"):
    """The lease `epoch` produced the verified result `work`, and `task` now waits to be merged."""

    task: str
    epoch: int
    work: AttemptResult


class BatchUpdated(TaskGraphEvent, tag="batch_updated"):
    """The merge queue's test of `commit`, which adds the results of `tasks` to the head, reached `status`."""

    commit: str
    tasks: tuple[str, ...]
    status: Literal["testing", "passed", "failed", "cancelled"]


class Merged(TaskGraphEvent, tag="merged"):
    """The result of lease `epoch` on `task` was merged, which moved the head from `parent` to `commit`."""

    task: str
    epoch: int
    parent: str
    commit: str


class Published(TaskGraphEvent, tag="published"):
    """The PM committed a report at `path`, which moved the head from `parent` to `commit`."""

    path: str
    parent: str
    commit: str


class Completed(TaskGraphEvent, tag="completed"):
    """`task` completed under lease `epoch`. `work` is its result if there was nothing to merge."""

    task: str
    epoch: int
    work: AttemptResult | None = None


class Failed(TaskGraphEvent, tag="failed"):
    """`task` failed with `error`, and gets no more attempts unless it is reopened."""

    task: str
    error: str


class Skipped(TaskGraphEvent, tag="skipped"):
    """`task` cannot run, because its dependency `blocker` failed or was skipped."""

    task: str
    blocker: str


class Cancelled(TaskGraphEvent, tag="cancelled"):
    """`by` cancelled `task` for `reason`. It is skipped, and is never reopened."""

    task: str
    reason: str = ""


class Diagnosed(TaskGraphEvent, tag="diagnosed"):
    """The failure of `task` was triaged: `failure` is its category and `hypothesis` its suspected cause.

    With `new_conversation`, the next attempt keeps the files but not the conversation.
    """

    task: str
    failure: FailureKind = "unknown"
    hypothesis: str = ""
    new_conversation: bool = False


class Reopened(TaskGraphEvent, tag="reopened"):
    """The failed or skipped `task` is pending again, with `attempts` more attempts.

    If `attempts` is 0, the task's attempt limit is unchanged.
    """

    task: str
    attempts: int = 0


# Ledger


class LedgerEvent(Event):
    """The base class of the events that `Ledger` applies."""


class Reserved(LedgerEvent, tag="reserved"):
    """Budget was reserved for the model call with the id `call`.

    `tokens` and `usd` are upper bounds; `usd` is None if the model has no price. `role`, `model`, `tier`, `task` and
    `by` select the accounts to charge, as does `candidate` if it is not 0.
    """

    call: int
    role: str
    model: str
    tokens: TokenUsage
    usd: float | None = None
    tier: str = ""
    task: str = ""
    candidate: int = 0


class Settled(LedgerEvent, tag="settled"):
    """The model call with the id `call`, made for `task`, ended and cost `tokens` and `usd`.

    `basis` is the source of these figures: "reported" by the provider, "estimated" locally, "lost" (no response, so the
    whole reservation is charged) or "unbilled" (nothing is charged). `actions` are the reply's tool calls, each as its
    name and its main argument. `candidate` is that of the reservation.
    """

    call: int
    tokens: TokenUsage
    usd: float | None = None
    basis: Literal["reported", "estimated", "lost", "unbilled"] = "reported"
    task: str = ""
    actions: tuple[str, ...] = ()
    candidate: int = 0


# Mail


class MailEvent(Event):
    """The base class of the events that `Mailboxes` applies."""


class Sent(MailEvent, tag="sent"):
    """`by` sent `text` to the address `to`. `via` names the role that relayed it, if any.

    `key` identifies the tool call that sent it. A message with a `key` is sent at most once.
    """

    to: str
    text: str
    via: str = ""
    key: str = ""


class Seen(MailEvent, tag="seen"):
    """The cursor named `reader` advanced. `counts` maps each address to the number of its messages read so far."""

    reader: str
    counts: dict[str, int]


class Noted(MailEvent, tag="noted"):
    """`by` added `text` to the shared notes."""

    text: str


def list_event_types(base: type[Event]) -> list[type[Event]]:
    """Return the concrete event classes under `base`, which are the leaves of its class hierarchy."""
    return [event_type for subclass in base.__subclasses__() for event_type in list_event_types(subclass)] or [base]


def _dump_model(value: BaseModel) -> Any:
    return value.model_dump(mode="json", exclude_defaults=isinstance(value, Task))


def _load_model(model: type[BaseModel], data: Any) -> BaseModel:
    return model.model_validate(data)


def encode_json(value: Any) -> bytes:
    """Return an event or a chat message as JSON, in its stored form."""
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # Such as a non-UTF-8 file name. It is only displayed, so "?" can replace it.
        return json.dumps(msgspec.to_builtins(value, enc_hook=_dump_model), ensure_ascii=False).encode(errors="replace")


_encoder = msgspec.json.Encoder(enc_hook=_dump_model)
decode_event: Callable[[bytes | str], Event] = msgspec.json.Decoder(
    Union[*list_event_types(Event)], dec_hook=_load_model
).decode
