"""Emit the events that start a run or resume it."""

import hashlib
import os
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from swarm_ray.api import preflight
from swarm_ray.api.held_out import (
    check_held_out_copies,
    inherit_held_out_checks,
    is_history_safe,
    read_withheld_patterns,
    refresh_held_out_files,
    reject_withheld_inputs,
    store_held_out_files,
)
from swarm_ray.api.issues import expand_issue_goal
from swarm_ray.api.run_driver import GroupContext, QuestionCallback, RunDriver
from swarm_ray.api.starting_point import check_outer_dependencies, resolve_starting_point
from swarm_ray.blackboard import queries
from swarm_ray.config import PlanFile, load_plan, load_settings
from swarm_ray.config.plans import parse_plan_file
from swarm_ray.config.settings import apply_settings_edits
from swarm_ray.config.settings_layers import resolve_path
from swarm_ray.config.validation import collect_plan_warnings
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.replan import replace_planned_tasks, retry_failed_tasks
from swarm_ray.core.state import RunState
from swarm_ray.models.images import load_image
from swarm_ray.pipeline.definitions import load_pipeline
from swarm_ray.sandbox import Backend
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Image
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.store import RunDirectory, StateDirectory
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace import HistorySource, Repo
from swarm_ray.workspace.branch import open_user_git, validate_branch_name
from swarm_ray.workspace.secret_index import find_snapshot_credentials

type PlanSource = str | os.PathLike[str] | Plan | Task | Mapping[str, Any] | Iterable[Any]
type ImagePaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
MAX_PLAN_IMAGES = 20
_IN_MEMORY_PLAN_PATH = Path("<plan>")
_PLAN_FILE_FIELDS = ("plan_file", "plan_digest", "plan_settings")


@dataclass(frozen=True, repr=False)
class SwarmOptions:
    """The constructor arguments of `Swarm`. It has no generated `repr`, since `environ` holds API keys."""

    flags: dict[str, Any]
    workspace: Path | None
    config_path: Path | None
    environ: Mapping[str, str]
    approve: preflight.ApprovalCallback | None = None
    ask: QuestionCallback | None = None
    attended: bool = False
    tools: Mapping[str, Sequence[Callable[..., Any]]] | None = None
    group_context: GroupContext | None = None


def read_plan(source: PlanSource | None, goal: str | None, workspace: Path | None, images: ImagePaths = ()) -> PlanFile:
    """Load and validate the plan from `source`. A `goal` overrides the plan's own, and `images` are added to it."""
    plan_file = _load_plan_source(source, goal, workspace)
    if not (paths := tuple(dict.fromkeys((*plan_file.plan.images, *resolve_image_paths(images))))):
        return plan_file
    if len(paths) > MAX_PLAN_IMAGES:
        raise SwarmError(f"A run takes at most {MAX_PLAN_IMAGES} images, and {len(paths)} were given.")
    return replace(plan_file, plan=plan_file.plan.model_copy(update={"images": paths}))


def resolve_image_paths(images: ImagePaths) -> list[str]:
    """Return the absolute paths of `images`, which are relative to the working directory."""
    paths = [images] if isinstance(images, str | os.PathLike) else images
    return [resolve_path(os.fspath(path), Path.cwd()) for path in paths]


def _load_plan_source(source: PlanSource | None, goal: str | None, workspace: Path | None) -> PlanFile:
    if isinstance(source, str | os.PathLike):
        plan_file = load_plan(Path(source), workspace)
        return replace(plan_file, plan=plan_file.plan.model_copy(update={"goal": goal})) if goal else plan_file
    if source is None and not (goal and goal.strip()):
        raise SwarmError("There is nothing to run. Give a task file, or a goal.")
    return parse_plan_file(_to_plan_dict(source) | ({"goal": goal} if goal else {}), _IN_MEMORY_PLAN_PATH, workspace)


def _to_plan_dict(source: object) -> dict[str, Any]:
    match source:
        case None:
            return {}
        case Plan():
            return source.model_dump(exclude_unset=True, mode="json")
        case Task():
            return {"tasks": [source]}
        case Mapping():
            return dict(source)
        case Iterable() if not isinstance(source, bytes):
            return {"tasks": list(source)}
    raise SwarmError(f"A plan is a path, a Plan, a dict or tasks. This one is of the type {type(source).__name__}.")


def load_validated_settings(plan_file: PlanFile, options: SwarmOptions) -> tuple[Settings, Backend]:
    """Load the settings for `plan_file`, and run the preflight checks. Return them with the sandbox backend."""
    for path in plan_file.plan.images:
        load_image(Path(path))
    settings = load_settings(
        options.flags,
        plan_file.workspace,
        options.environ,
        plan_file=plan_file,
        config_path=options.config_path,
        approve=options.approve,
    )
    return _run_preflight_checks(
        plan_file.plan, preflight.get_default_pipeline(plan_file.plan), settings, plan_file.workspace, options
    )


async def create_run(
    plan_file: PlanFile,
    settings: Settings,
    sandbox: Backend,
    previous: RunState | None,
    options: SwarmOptions,
    driver: RunDriver,
) -> RunDirectory:
    """Snapshot the workspace and store a new run. `previous` is the run that it follows, if any."""
    plan_file = inherit_held_out_checks(await expand_issue_goal(plan_file, options.environ), previous)
    state_directory = StateDirectory.from_workspace(plan_file.workspace)
    plan, images = await wrap_in_thread(_load_or_inherit_images)(plan_file.plan, previous, state_directory)
    driver.start_cluster(settings)
    repo = Repo(state_directory.git_directory)
    is_workspace_explicit = options.workspace is not None or plan.workspace is not None
    dependency_warnings = check_outer_dependencies(plan_file, settings, is_workspace_explicit=is_workspace_explicit)
    held_out = await store_held_out_files(plan, plan_file.workspace, plan_file.path, settings, options.environ)
    withheld_patterns = held_out.patterns + (() if settings.trust_plan else read_withheld_patterns(plan_file.workspace))
    starting_point = await resolve_starting_point(
        plan_file, settings, previous, options.environ, options.approve, withheld_patterns
    )
    snapshot, settings = starting_point.snapshot, starting_point.settings
    reject_withheld_inputs(plan, plan_file.workspace, starting_point.withheld_patterns)
    held_out_warnings = await check_held_out_copies(plan, plan_file.workspace, snapshot.commit, held_out.commit)
    if held_out.commit and sandbox.name == "none":
        held_out_warnings.append("Without a sandbox, a model's commands can read the held-out files.")
    run_directory = state_directory.allocate_run_directory()
    state = RunState(clock=time.time)
    start_event = ev.Started(
        run_id=run_directory.id,
        plan=_get_plan_header(plan),
        settings=await driver.serve_local_models(settings),
        snapshot=snapshot.commit,
        ignore_rules=snapshot.ignore_rules,
        users_head=snapshot.user_head_commit,
        sandbox=sandbox.name,
        guarantees=dict(sandbox.guarantees),
        pipeline=preflight.get_default_pipeline(plan),
        background=starting_point.background,
        continued_branch=starting_point.continued_branch,
        base=starting_point.base,
        base_branch=starting_point.base_branch,
        held_out_commit=held_out.commit,
        withheld_patterns=starting_point.withheld_patterns,
        is_history_safe=await is_history_safe(
            plan,
            workspace=plan_file.workspace,
            snapshot=snapshot,
            held_out=held_out,
            withheld_patterns=starting_point.withheld_patterns,
            previous=previous,
        ),
        **_describe_plan_file(plan_file),
    )
    state.emit_event(start_event)
    for warning in (*dependency_warnings, *starting_point.warnings, *held_out_warnings):
        state.emit_event(ev.Noticed("warning", warning))
    if plan.tasks:
        state.emit_event(ev.TasksAdded(plan.tasks, by=USER_ADDRESS))
        warnings = [*plan_file.notes, *collect_plan_warnings(plan), preflight.get_budget_warning(plan, settings)]
        for text in filter(None, warnings):
            state.emit_event(ev.Noticed("warning", text))
    if start_event.history_commit and not settings.remote_address:  # This overlaps with the cluster's startup.
        exposed_patterns = state.plan.merge_grants(state.graph.env_and_file_grants).expose
        await repo.import_history(snapshot, HistorySource(plan_file.workspace, tuple(exposed_patterns)))
    # Indexed while the cluster starts, so that no task waits for it.
    await wrap_in_thread(find_snapshot_credentials)(repo.path, snapshot.commit)
    state_directory.create_run(run_directory, state.unsaved_events, images)
    return run_directory


def _load_or_inherit_images(
    plan: Plan, previous: RunState | None, state_directory: StateDirectory
) -> tuple[Plan, Sequence[Image]]:
    """Return `plan` and its images. If it has none, it gets those that the run `previous` stored."""
    if plan.images or not (previous and previous.start_event.plan.images):
        return plan, [load_image(Path(path)) for path in plan.images]
    previous_directory = state_directory.get_run_directory(previous.start_event.run_id)
    return plan.model_copy(update={"images": previous.start_event.plan.images}), previous_directory.read_plan_images()


async def prepare_resume(
    state: RunState,
    workspace: Path,
    answer: str | None,
    source: PlanSource | None,
    options: SwarmOptions,
    driver: RunDriver,
) -> None:
    """Emit the events that resume a stored run. A run that only awaits delivery starts no cluster."""
    if source and state.accepted_commit:
        raise SwarmError("This run's work has been signed off. Start a new run for the edited plan.")
    source = source or (None if state.accepted_commit else find_edited_plan_file(state, workspace))
    edited_file = inherit_held_out_checks(read_plan(source, None, workspace), state) if source else None
    stored_image_names = {Path(path).name for path in state.start_event.plan.images}
    if edited_file and any(Path(path).name not in stored_image_names for path in edited_file.plan.images):
        raise SwarmError("A run keeps the images that it started with. Start a new run to use others.")
    settings = _load_resumed_settings(state, edited_file, workspace, options)
    plan_file_fields = (
        _describe_plan_file(edited_file) if edited_file else {name: getattr(state, name) for name in _PLAN_FILE_FIELDS}
    )
    if (end_event := state.end_event) and (end_event.status == "succeeded" or end_event.cause == "delivery"):
        if settings != state.settings:
            state.emit_event(
                ev.Resumed(state.plan, settings, held_out_commit=state.held_out_commit, **plan_file_fields)
            )
            state.emit_event(ev.Ended(end_event.status, end_event.reason, end_event.cause))
        return
    state.release_orphaned_resources()
    if edited_file and edited_file.plan.tasks:
        replace_planned_tasks(state.graph, edited_file.plan.tasks)
    header = _get_plan_header(edited_file.plan if edited_file else state.plan)
    full_plan = header.model_copy(update={"tasks": tuple(queries.list_tasks(state))})
    if not load_pipeline(settings.pipeline or state.start_event.pipeline).asks:
        # The stored `yes` was set by `_run_preflight_checks`, not by the user.
        settings = settings.model_copy(update={"yes": bool(options.flags.get("yes"))})
    settings, _ = _run_preflight_checks(full_plan, state.start_event.pipeline, settings, workspace, options)
    held_out_commit = await refresh_held_out_files(state, full_plan, workspace, settings, options.environ)
    if answer is not None:
        state.answer_question(answer)
    driver.start_cluster(settings)
    retry = bool(edited_file) or state.status in ("failed", "cancelled")
    replaces_checks = edited_file is not None and (
        bool(edited_file.plan.tasks) or header.verification_commands != state.start_event.plan.verification_commands
    )
    settings = await driver.serve_local_models(settings)
    state.emit_event(
        ev.Resumed(
            header,
            settings,
            retry,
            replaces_checks=replaces_checks,
            held_out_commit=held_out_commit,
            **plan_file_fields,
        )
    )
    if retry:
        retry_failed_tasks(state.graph)


def report_ignored_plan_edit(state: RunState, workspace: Path) -> None:
    """Report a task file edited after the work was accepted.

    Raise `SwarmError` if the resume has nothing else to do; otherwise emit a warning.
    """
    if state.accepted_commit and (plan_file := find_edited_plan_file(state, workspace)):
        text = (
            f"Your edit to {plan_file} was not read, since the work of run {state.start_event.run_id} "
            f"has been signed off. Start a new run for it: swarm-ray run {shlex.quote(str(plan_file))}"
        )
        if (
            state.status == "succeeded"
            and not state.unsaved_events
            and (state.current_delivery or state.settings.deliver == "none")
        ):
            raise SwarmError(text)
        state.emit_event(ev.Noticed("warning", text))


def _run_preflight_checks(
    plan: Plan, pipeline: str, settings: Settings, workspace: Path, options: SwarmOptions
) -> tuple[Settings, Backend]:
    pipeline = settings.pipeline or pipeline
    settings = preflight.check_team(plan, pipeline, settings, workspace)
    settings = preflight.check_models(plan, pipeline, settings, options.environ, options.approve)
    preflight.check_external_agents(plan, settings, workspace, options.environ)
    if settings.deliver in ("branch", "pr"):
        validate_branch_name(open_user_git(workspace, options.environ), settings.branch or "swarm")
    if not load_pipeline(pipeline).asks:  # Set last: an earlier `yes` would approve a suggested model.
        settings = settings.model_copy(update={"yes": True})
    return preflight.check_sandbox(settings, options.environ, options.approve)


def _load_resumed_settings(
    state: RunState, edited_file: PlanFile | None, workspace: Path, options: SwarmOptions
) -> Settings:
    stored_settings = state.settings
    if edited_file and (file_settings := _describe_plan_file(edited_file)["plan_settings"]) != state.plan_settings:
        new_settings = load_settings(
            options.flags,
            workspace,
            options.environ,
            plan_file=edited_file,
            config_path=options.config_path,
            approve=options.approve,
        )
        stored_settings = apply_settings_edits(stored_settings, state.plan_settings, file_settings, new_settings)
    settings = load_settings(
        options.flags, workspace, options.environ, config_path=options.config_path, stored_settings=stored_settings
    )
    if settings.pipeline not in (state.settings.pipeline, state.start_event.pipeline):
        raise SwarmError("A run keeps its pipeline. Start a new run to use another.")
    return settings


def find_edited_plan_file(state: RunState, workspace: Path) -> Path | None:
    """Return the run's task file if the user has edited it. A version that the run delivered does not count."""
    path = workspace / state.plan_file
    was_delivered = any(
        workspace / delivered_path == path for delivery in state.deliveries for delivered_path in delivery.paths
    )
    return None if was_delivered or _hash_file(path) in ("", state.plan_digest) else path


def _describe_plan_file(plan_file: PlanFile) -> dict[str, Any]:
    """Return the `_PLAN_FILE_FIELDS` of a `Started` or `Resumed` event.

    A path inside the workspace is stored as relative, so that a copy of the project reads its own file.
    """
    digest = _hash_file(plan_file.path)
    path = plan_file.path.resolve()
    name = path.relative_to(plan_file.workspace) if path.is_relative_to(plan_file.workspace) else path
    values = (digest and str(name), digest, to_jsonable_python(plan_file.settings))
    return dict(zip(_PLAN_FILE_FIELDS, values, strict=True))


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _get_plan_header(plan: Plan) -> Plan:
    """Return `plan` without its tasks and `network`. The settings hold `network`, so that a flag can override it."""
    return plan.model_copy(update={"tasks": (), "network": False})
