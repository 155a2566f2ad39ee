"""Parse and validate the tasks that the leader's model proposes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from swarm_ray.agent.tools.base import compact_schema
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries
from swarm_ray.config.validation import PlanError, parse_plan
from swarm_ray.config.validation.warnings import MASKED_EXIT_CODE_PATTERN
from swarm_ray.models.model_selection import require_configured_models
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.utils.errors import RefusedError

_DOCUMENTATION_PATH_PATTERN = re.compile(r"\.(md|rst|txt)$|^docs?(/|$)", re.IGNORECASE)
ADVERTISED_TASK_FIELDS = tuple(
    "name description command blocked_by expected_artifacts writable_files read_only_files verification_commands "
    "recheck task_type max_iterations exit_condition objective priority estimated_seconds timeout_seconds assignee "
    "model".split()
)


def _build_task_schema() -> dict[str, Any]:
    all_properties = Task.model_json_schema()["properties"]
    properties = {name: all_properties[name] for name in ADVERTISED_TASK_FIELDS}
    return compact_schema({"type": "object", "properties": properties, "required": ["name"]}, {})


def _decode_json_string(value: Any) -> Any:
    """Decode `value` if it is valid JSON text, which models often send in place of a list or an object."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


# Not validated as a tool argument, so that `parse_plan` can report every problem at once.
RawTask = Annotated[Any, WithJsonSchema(_build_task_schema())]
JSON_STRING_DECODER = BeforeValidator(_decode_json_string)


async def validate_proposed_plan(
    worker: WorkerContext,
    raw_plan: dict[str, Any],
    new_member_names: Sequence[str] = (),
    *,
    replaced_task: Task | None = None,
) -> Plan:
    """Parse `raw_plan` against the run's members and existing tasks, except `replaced_task`, which it redefines.

    Raises `RefusedError` if it is invalid, depends on a cancelled task, or adds a check that masks its exit code.
    """
    replaced_name = replaced_task.name if replaced_task else None
    existing_tasks = [task for task in await worker.blackboard.query(queries.list_tasks) if task.name != replaced_name]
    member_names = [*worker.settings.members, *new_member_names]
    try:
        plan = parse_plan(raw_plan, worker.node.workspace, existing_tasks=existing_tasks, members=member_names)
    except PlanError as error:
        raise RefusedError(str(error)) from None
    require_configured_models(worker.settings, plan.tasks)
    blockers = {name for task in plan.tasks for name in task.blocked_by}
    for name, _ in await worker.blackboard.query(queries.list_cancelled_tasks):
        if name in blockers:
            raise RefusedError(f'"{name}" is cancelled. Remove it from blocked_by.')
    checks = [*plan.verification_commands, *(check for task in plan.tasks for check in task.verification_commands)]
    if replaced_task:
        checks = [check for check in checks if check not in replaced_task.verification_commands]
    if masking_checks := list(filter(MASKED_EXIT_CODE_PATTERN.search, checks)):
        raise RefusedError(
            "\n".join(f"The ending of `{check}` hides its failure. Remove that ending." for check in masking_checks)
        )
    return plan


def list_unchecked_tasks(plan: Plan) -> list[str]:
    """Return the names of the tasks that may change code and have no check, either their own or a dependent's."""
    tasks = {task.name: task for task in plan.tasks}
    covered_names = [task.name for task in plan.tasks if task.verification_commands]
    for name in covered_names:
        covered_names += [
            dependency
            for dependency in tasks[name].blocked_by
            if dependency in tasks and dependency not in covered_names
        ]
    return [task.name for task in plan.tasks if task.name not in covered_names and _may_change_code(task)]


def _may_change_code(task: Task) -> bool:
    paths = task.expected_artifacts + task.declared_writable_paths
    is_documentation_only = bool(paths) and all(map(_DOCUMENTATION_PATH_PATTERN.search, paths))
    return task.needs_model and task.assignee != "advisor" and not is_documentation_only
