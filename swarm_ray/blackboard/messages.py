"""The messages and interfaces between the actor pool, the blackboard and the workers."""

import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct, field

from swarm_ray.blackboard import queries
from swarm_ray.blackboard.metrics import MetricsSnapshot
from swarm_ray.blackboard.resources import PoolConfig, ResourceRequirements
from swarm_ray.core.continuation import Feedback
from swarm_ray.core.state import RunState
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import Phase, StepResult
from swarm_ray.schema.plan import Grants, Plan, Task
from swarm_ray.schema.settings import RoleName, Settings

NOTIFICATION_ID = 0  # The `request_id` of a request that gets no response.


class DisconnectedError(Exception):
    """The blackboard is unreachable or has closed the session. The worker discards its work and joins again."""


class Transport(Protocol):
    """A connection to the blackboard, over Ray or in memory."""

    async def __call__(self, method: str, *args: Any) -> Any:
        """Call `method` of the `BlackboardService` at most once. Raises `DisconnectedError` if it is unreachable."""


class DashboardReporter(Protocol):
    """Reports a worker's activities and the run's metrics to the cluster's dashboard."""

    def set_activities(self, titles: Collection[str], /) -> None: ...

    def publish_metrics(self, snapshot: MetricsSnapshot, /) -> None: ...


class GroupSpec(Struct, frozen=True):
    """The group that a run belongs to. `settings` hold the joint budget and slots.

    `driver_id` identifies one period in which a driver holds the lock in `directory`.
    """

    driver_id: str
    directory: Path
    settings: Settings

    @classmethod
    def create(cls, directory: Path, settings: Settings) -> GroupSpec:
        return cls(secrets.token_hex(8), directory, settings)


class LaunchSpec(Struct, frozen=True):
    """The parameters that the blackboard requires to open a stored run.

    `environ` holds the user's API keys and is never stored. `attended` means that a user answers questions. If
    `workspace` is a copy of a directory on another machine, `original_workspace` is its path there.
    """

    workspace: Path
    run_directory: Path
    environ: dict[str, str]
    attended: bool = False
    serialized_tools: bytes = b""
    pool_config: PoolConfig = field(default_factory=PoolConfig)
    original_workspace: Path | None = None
    group: GroupSpec | None = None

    def __repr__(self) -> str:
        """Omit `environ`, so that API keys never reach a log."""
        return f"LaunchSpec({self.run_directory.name})"


class WorkerIdentity(Struct, frozen=True):
    """`pid` is the worker's process on its node, or 0 if it shares the blackboard's process."""

    name: str
    role: RoleName
    node_id: str
    pid: int = 0


class RunConfig(Struct, frozen=True):
    """The part of the run's state that every worker caches. It is sent again whenever it changes."""

    start_event: ev.Started
    plan: Plan
    settings: Settings
    setup_commit: str
    generation: int
    shared_checks: tuple[str, ...]  # The verification commands that apply to every task.
    has_mail: bool  # Workers need not ask for mail until the first message is sent.
    env_and_file_grants: Grants  # The variables and paths whose secrets are hidden from every role.
    approved_paths: tuple[str, ...] = ()  # The protected files that the user has let the leader assign to tasks.

    @classmethod
    def from_state(cls, state: RunState) -> RunConfig:
        return cls(
            start_event=state.start_event,
            plan=state.plan,
            settings=state.settings,
            setup_commit=state.setup_commit,
            generation=state.generation,
            shared_checks=queries.get_shared_checks(state),
            has_mail=bool(state.mailboxes.messages),
            env_and_file_grants=state.plan.merge_grants(state.graph.env_and_file_grants),
            approved_paths=tuple(path for amendment in state.amendments for path in amendment.approved_paths),
        )


class JoinResponse(Struct, frozen=True):
    """A new session. `is_local` means that the worker is on the workspace's node."""

    session_token: str
    launch_spec: LaunchSpec
    run_config: RunConfig
    is_local: bool
    needs_model: bool


class HandlerRequest(Struct, frozen=True):
    """A call of a handler, such as "mail.send_mail". An empty `handler_name` cancels the request `request_id`."""

    request_id: int
    handler_name: str = ""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


class ResponseBatch(Struct, frozen=True):
    """Pairs of a request id and its result or exception. `run_config` is None if it is unchanged."""

    results: list[tuple[int, Any]]
    run_config: RunConfig | None
    is_shutting_down: bool


class StatusUpdate(Struct, frozen=True):
    """The run's status and resource demand, from which the actor pool decides which actors to start.

    `slot_demand` counts the slots that all remaining tasks could fill, and `ready_slot_demand` only unblocked ones.
    """

    is_finished: bool
    error: str = ""
    is_advisor_required: bool = False
    slot_demand: int = 0
    ready_slot_demand: int = 0
    requested_reservations: dict[int, ResourceRequirements] = {}


class PlacementResult(Struct, frozen=True):
    """The status of a reservation: its node, the reason for a delay, or the reason for its rejection."""

    reservation_id: int
    node_id: str = ""
    gpu_ids: str = ""
    wait_reason: str = ""
    rejection_reason: str = ""


class UpstreamTask(Struct, frozen=True):
    """The result of a completed dependency, for the prompt of a task that it blocked."""

    name: str
    summary: str
    artifacts: tuple[str, ...]
    changed_paths: tuple[str, ...]


class TaskPromptContext(Struct, frozen=True):
    """The run state that goes into a task's prompt."""

    conversation_id: str
    previous_conversation_ids: tuple[str, ...]
    upstream_tasks: tuple[UpstreamTask, ...]
    failed_attempts: tuple[ev.AttemptResult, ...]
    iterations: tuple[ev.AttemptResult, ...]
    diagnoses: tuple[ev.Diagnosed, ...]
    notes: tuple[ev.Noted, ...]
    instruction: str
    peer_names: tuple[str, ...]
    acceptance_criteria: tuple[str, ...] = ()
    user_answers: tuple[tuple[str, str], ...] = ()  # (question, answer) pairs.
    user_messages: tuple[str, ...] = ()  # Those sent to the leader or the PM, which no task receives as mail.
    loop_progress: str = ""  # Set if the claim starts from the best iteration of a loop with an objective.
    candidate_count: int = 1


class Lease(Struct, frozen=True):
    """A worker's exclusive right to run `task`, valid while `epoch` is the task's current one.

    The result is a change to `base_commit`. The checkout starts at `start_commit`, which differs from it when earlier
    work is carried over. `is_resumed` means that the conversation continues from an earlier lease.

    If there is `feedback`, the worker reapplies the changes onto `head_commit` and notifies the model.
    `used_turn_count` is the number of turns, out of `max_turns`, that the attempt has used, and `conflict_marker_paths`
    are the paths that have contained conflict markers.
    """

    task: Task
    epoch: int
    attempt: int
    base_commit: str
    start_commit: str
    is_resumed: bool = False
    prompt_context: TaskPromptContext | None = None
    feedback: Feedback | None = None
    head_commit: str = ""
    used_turn_count: int = 0
    conflict_marker_paths: tuple[str, ...] = ()
    is_user_task: bool = False  # Whether the user wrote the task, and so approved its write scope.
    is_stash_restored: bool = False  # Whether `start_commit` includes files that the model had stashed.
    kind: ev.ClaimKind = "attempt"
    candidate: int = 0  # The candidate's number, or 0 if the task has no candidates.
    model: str = ""  # Overrides the model of the role or member.
    finalists: dict[int, ev.AttemptResult] = {}  # For a selection: the results to rank, by epoch.


class CheckRequest(Struct, frozen=True):
    """A request to a worker to run the checks of `task` on `commit`."""

    check_id: int
    task: Task
    commit: str
    is_background: bool


type CheckOutcome = tuple[ev.CheckResult, ...] | Exception


class CallAdmission(Struct, frozen=True):
    """Permission to make one model call. The caller must add `mail` to its prompt."""

    call_id: int
    model: str
    max_output_tokens: int
    mail: str = ""


class PhaseRequest(Struct, frozen=True):
    """A request to run one phase and record its result under `key`.

    `outcomes` holds the latest result of each earlier phase, by phase name.
    """

    key: str
    phase: Phase
    round: int
    outcomes: dict[str, StepResult]
    verdict: str = ""
