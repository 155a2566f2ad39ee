"""Checks made before a run starts any process or spends any tokens. Each raises `SwarmError` on failure."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from swarm_ray import models
from swarm_ray.config import has_consent, record_consent
from swarm_ray.config.validation import parse_plan
from swarm_ray.core.candidates import select_model_name
from swarm_ray.core.permissions import validate_dispatch_chain
from swarm_ray.models.default_budget import apply_default_budget
from swarm_ray.models.estimate import estimate_plan
from swarm_ray.models.model_selection import get_executor_price, select_model_candidates
from swarm_ray.pipeline.definitions import BUILTIN_PIPELINES, load_pipeline
from swarm_ray.sandbox import Backend, SandboxUnavailableError, select_backend
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import RoleName, Settings
from swarm_ray.utils.errors import SwarmError

type ApprovalCallback = Callable[[str], bool]
_UNCONFINED_CONSENT_KEY = "run unconfined"


def get_default_pipeline(plan: Plan) -> str:
    return "dag" if plan.tasks and not plan.acceptance else "swarm"


def check_team(plan: Plan, pipeline_name: str, settings: Settings, workspace: Path) -> Settings:
    """Validate the pipeline, members and tools. Return `settings` with the pipeline's members added."""
    pipeline = load_pipeline(pipeline_name)
    validate_dispatch_chain(settings)
    if external_members := [member for member, member_settings in pipeline.members.items() if member_settings.agent]:
        raise SwarmError(
            f'The pipeline "{pipeline_name}" gives {external_members[0]} an `agent`. '
            "Only your settings can: move it there."
        )
    members = pipeline.members | settings.members
    if pipeline_name not in BUILTIN_PIPELINES or any(
        agent_settings.tools for agent_settings in (*settings.roles.values(), *settings.members.values())
    ):
        from swarm_ray.agent.tools import validate_tool_settings
        from swarm_ray.pipeline.engine import validate_pipeline

        validate_pipeline(pipeline_name, pipeline)
        validate_tool_settings(settings.model_copy(update={"members": members}))
    steps = {phase.step for phase in pipeline.phases}
    if not plan.tasks and not steps & {"plan", "tasks"}:
        raise SwarmError(
            f'The pipeline "{pipeline_name}" runs given tasks, and there are none. For a goal, use "swarm".'
        )
    if "tasks" in steps and not plan.goal:
        raise SwarmError(f'The pipeline "{pipeline_name}" needs a goal.')
    if any(task.assignee for task in plan.tasks):
        parse_plan(plan, workspace, members=members)
    return settings.model_copy(update={"members": members})


def check_follow_up(plan: Plan, settings: Settings) -> None:
    """Reject a follow-up run with no planning phase. It is not called if the earlier run has a branch to continue.

    Only the planning phase receives the context of the earlier run.
    """
    pipeline_name = settings.pipeline or get_default_pipeline(plan)
    if plan.tasks or all(phase.step != "plan" for phase in load_pipeline(pipeline_name).phases):
        reason = "the tasks are given" if plan.tasks else f'the pipeline "{pipeline_name}" has its own tasks'
        raise SwarmError(
            "--from briefs the leader for planning a goal, or continues a branch. "
            f"Here there is no branch, and {reason}. Omit --from."
        )


def check_models(
    plan: Plan, pipeline: str, settings: Settings, environ: Mapping[str, str], approve: ApprovalCallback | None
) -> Settings:
    """Validate the models. Return `settings` with their default budget, and the suggested model if it was approved."""
    task_models = tuple(dict.fromkeys(name for task in plan.tasks for name in task.model_names))
    settings = settings.model_copy(update={"task_models": task_models})
    unmetered_members = {name for name, member in settings.members.items() if member.agent and not member.agent.metered}
    required_agents = [
        (role, member)
        for role, member in _list_required_agents(plan, pipeline, settings)
        if member not in unmetered_members
    ]
    if not all(select_model_candidates(settings, role, member) for role, member in required_agents):
        suggested_model = models.suggest_default_model(environ)
        if not (
            suggested_model and (settings.yes or (approve and approve(f"No model is set. Use {suggested_model}?")))
        ):
            hint = f" Your API key works with --model {suggested_model}" if suggested_model else ""
            raise SwarmError(f"No model is set.{hint}\n{models.MODEL_SELECTION_HELP}")
        settings = settings.model_copy(update={"model": suggested_model})
    for spec in map(settings.build_model_spec, settings.model_names):
        if not is_local_model(spec.name):
            models.validate_model_spec(spec, environ)
        if settings.budget.usd and not settings.budget.is_default and models.get_max_price(spec) is None:
            raise SwarmError(
                f"The budget has a money limit, but no price is known for {spec.name}. Set "
                f'models."{spec.name}".price to {{input: ..., output: ...}}, in dollars per million tokens.'
            )
    return apply_default_budget(settings)


def check_external_agents(plan: Plan, settings: Settings, workspace: Path, environ: Mapping[str, str]) -> None:
    """Validate the external agents that could be assigned a task.

    On a remote cluster, each node checks for the installed program itself.
    """
    assignees = {task.assignee for task in plan.tasks if task.needs_model}
    for name, member in settings.members.items():
        if member.agent is None or (plan.tasks and name not in assignees):
            continue
        from swarm_ray.agent.external import catalog

        if member.tools is not None or member.mcp_servers:
            raise SwarmError(f"members.{name}: an `agent` brings its own tools. Remove `tools` and `mcp_servers`.")
        agent = catalog.apply_catalog_defaults(name, member.agent)
        if not settings.remote_address:
            catalog.check_installation(name, agent, workspace, environ)
        if agent.metered and (candidates := select_model_candidates(settings, "executor", name)):
            catalog.select_format_name(name, agent, candidates[0][0])


def check_sandbox(
    settings: Settings, environ: Mapping[str, str], approve: ApprovalCallback | None
) -> tuple[Settings, Backend]:
    """Return the settings and the selected sandbox backend.

    macOS has no sandbox to install, so on macOS a stored consent replaces `--sandbox none`.
    """
    try:
        return settings, select_backend(settings.sandbox)
    except SandboxUnavailableError:
        if sys.platform == "linux" or settings.sandbox != "auto":
            raise
        if not has_consent(_UNCONFINED_CONSENT_KEY, environ):
            if not (approve and approve("There is no sandbox here. Let models' commands run with your own rights?")):
                raise
            record_consent(_UNCONFINED_CONSENT_KEY, environ)
    return settings.model_copy(update={"sandbox": "none"}), select_backend("none")


def get_budget_warning(plan: Plan, settings: Settings) -> str | None:
    tasks = [task.model_copy(update={"blocked_by": ()}) for task in plan.tasks if task.needs_model]
    price = get_executor_price(settings) if tasks and settings.budget.usd else None
    return estimate_plan(tasks, settings.slots, price, settings).get_budget_warning(settings)


def is_local_model(model: str) -> bool:
    return model.startswith("local:")


def _list_required_agents(plan: Plan, pipeline: str, settings: Settings) -> set[tuple[RoleName, str | None]]:
    """Return the (role, member name) pairs that need a model."""
    required_agents: set[tuple[RoleName, str | None]] = {
        ("advisor", None) if task.assignee == "advisor" else ("executor", task.assignee)
        for task in plan.tasks
        if task.needs_model and not select_model_name(task, settings, candidate=1, failure_count=0)
    }
    steps = {phase.step for phase in load_pipeline(pipeline).phases}
    if not plan.tasks:
        required_agents |= {("leader", None), ("executor", None)}
    if steps & {"review", "verify"}:
        required_agents.add(("auditor", None))
    return required_agents
