"""The public `Plan` and `Task` types.

Their fields are stored as tuples but accept any sequence. These declarations expose the sequence parameter types to
type checkers.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from swarm_ray.schema import plan

__all__ = ["Plan", "Task"]


class GrantFields(TypedDict, total=False):
    network: bool
    host_ports: Sequence[int] | int
    env: Mapping[str, str]
    pass_env: Sequence[str]
    expose: Sequence[str]


class TaskFields(GrantFields, total=False):
    description: str
    command: str
    blocked_by: Sequence[str]
    expected_artifacts: Sequence[str]
    writable_files: Sequence[str] | None
    also_writable: Sequence[str]
    read_only_files: Sequence[str]
    verification_commands: Sequence[str]
    recheck: bool | None
    locks: Sequence[str]
    task_type: Literal["regular", "gate", "loop"]
    max_iterations: int
    exit_condition: str
    objective: str
    priority: plan.Priority
    estimated_seconds: float | None
    assignee: str | None
    max_attempts: int
    model: str | None
    escalate_to: str | None
    escalate_after: int | None
    candidates: int | Sequence[str] | None
    timeout_seconds: float
    resources: plan.Resources | Mapping[str, Any] | None


class PlanFields(GrantFields, total=False):
    goal: str
    tasks: Sequence[plan.Task | Mapping[str, Any]]
    workspace: str | None
    setup_commands: Sequence[str]
    verification_commands: Sequence[str]
    held_out: plan.HeldOut | Mapping[str, Any] | None
    acceptance: Sequence[str]
    assumptions: Sequence[str]
    budget: plan.Budget | Mapping[str, float] | None
    pipeline: str | None
    rules: Sequence[str]
    images: Sequence[str]


if TYPE_CHECKING:

    class Task(plan.Task):
        def __init__(self, *, name: str, **fields: Unpack[TaskFields]) -> None: ...

    class Plan(plan.Plan):
        def __init__(self, **fields: Unpack[PlanFields]) -> None: ...

else:
    Task, Plan = plan.Task, plan.Plan
