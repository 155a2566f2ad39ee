"""The files that a new run starts from: the workspace, or the branch of the run that it follows."""

import asyncio
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from swarm_ray.api import preflight
from swarm_ray.api.branch_delivery import (
    UNCOMMITTED_FILES_KIND,
    UNPUSHED_COMMITS_KIND,
    describe_unpushed_commits,
    request_uncommitted_files_consent,
    request_unpushed_commits_consent,
    validate_push_target,
)
from swarm_ray.blackboard import queries
from swarm_ray.config import PlanFile
from swarm_ray.core.state import RunState
from swarm_ray.pipeline.definitions import load_pipeline
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.schema.settings import Settings
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import escape_control_characters
from swarm_ray.workspace import Repo, Snapshot, branch
from swarm_ray.workspace.forge import select_forge
from swarm_ray.workspace.git import Git
from swarm_ray.workspace.outer_dependencies import find_outer_dependency
from swarm_ray.workspace.remote import Remote

MAX_DIFF_CHARACTERS = 12_000


@dataclass(frozen=True)
class StartingPoint:
    """A run's `snapshot`, its final `settings`, and `warnings` for the user. The other fields are as in `Started`."""

    snapshot: Snapshot
    settings: Settings
    warnings: tuple[str, ...] = ()
    background: str = ""
    base: str = ""
    base_branch: str = ""
    continued_branch: str = ""
    withheld_patterns: tuple[str, ...] = ()


async def resolve_starting_point(
    plan_file: PlanFile,
    settings: Settings,
    previous: RunState | None,
    environ: Mapping[str, str],
    approve: Callable[[str], bool] | None,
    withheld_patterns: tuple[str, ...] = (),
) -> StartingPoint:
    """Take the snapshot of a run that follows `previous`, if that is set, and check that it can be delivered.

    The snapshot omits `withheld_patterns`, and the paths that `previous` withheld.
    Raises `SwarmError` if its branch or pull request cannot be created, or if a required consent is missing.
    """
    workspace = plan_file.workspace
    repo = Repo.from_workspace(workspace)
    point = None
    if previous and previous.branch_name:
        point = await _continue_branch(repo, branch.open_user_git(workspace, environ), previous, settings)
    elif previous:
        preflight.check_follow_up(plan_file.plan, settings)
    point = point or StartingPoint(await repo.create_snapshot(workspace), settings)
    inherited_patterns = previous.start_event.withheld_patterns if previous else ()
    point = await _withhold_paths(point, repo, tuple(dict.fromkeys((*withheld_patterns, *inherited_patterns))))
    if previous:
        point = await _add_follow_up_context(point, repo, plan_file, previous)
    pipeline_name = settings.pipeline or preflight.get_default_pipeline(plan_file.plan)
    if point.settings.deliver not in ("branch", "pr") or not load_pipeline(pipeline_name).executes:
        return point
    user_git = branch.open_user_git(workspace, environ)
    if settings.branch and settings.branch != point.continued_branch:
        branch.reject_existing_branch(user_git, settings.branch)
    if not point.continued_branch:
        point = replace(point, base_branch=branch.get_current_branch(user_git))
    if settings.deliver == "pr":
        remote_tip, commit_listing = await asyncio.to_thread(_check_forge_access, user_git, point)
        if commit_listing:
            if UNPUSHED_COMMITS_KIND not in settings.allow:
                request_unpushed_commits_consent(commit_listing, approve)
                point = _allow_kind(point, UNPUSHED_COMMITS_KIND)
            point = replace(point, warnings=(*point.warnings, f"The pull request will also publish {commit_listing}"))
        if UNCOMMITTED_FILES_KIND not in settings.allow and (
            paths := await _list_uncommitted_paths(repo, user_git, point, plan_file, remote_tip)
        ):
            request_uncommitted_files_consent(paths, approve)
            point = _allow_kind(point, UNCOMMITTED_FILES_KIND)
    return point


def check_outer_dependencies(plan_file: PlanFile, settings: Settings, *, is_workspace_explicit: bool) -> list[str]:
    """Raise `SwarmError` if models would work in one package of a repository without a sibling that it needs.

    If the user named the workspace, return the message as a warning instead.
    """
    plan = plan_file.plan
    if plan.tasks and not any(task.needs_model for task in plan.tasks):
        return []
    commands = [settings.test_command or "", *plan.setup_commands, *plan.verification_commands]
    commands += [command for task in plan.tasks for command in (task.command, *task.verification_commands)]
    if not (dependency := find_outer_dependency(plan_file.workspace, commands)):
        return []
    message = escape_control_characters(
        f"{dependency.source} needs {dependency.repository_root / dependency.target}, which is outside the workspace, "
        "so commands cannot read it. To work on the whole repository, with paths and commands relative to its root, "
        f"pass --workspace {shlex.quote(str(dependency.repository_root))}"
    )
    if not is_workspace_explicit:
        raise SwarmError(f"{message}\nTo work on this directory alone, pass --workspace .")
    return [message]


def _allow_kind(point: StartingPoint, kind: str) -> StartingPoint:
    return replace(point, settings=point.settings.model_copy(update={"allow": (*point.settings.allow, kind)}))


async def _withhold_paths(point: StartingPoint, repo: Repo, patterns: tuple[str, ...]) -> StartingPoint:
    """Remove `patterns` from the snapshot, and from the base, whose extra files a delivery would delete."""
    return replace(
        point,
        snapshot=replace(point.snapshot, commit=await repo.remove_withheld_paths(point.snapshot.commit, patterns)),
        base=point.base and await repo.remove_withheld_paths(point.base, patterns),
        withheld_patterns=patterns,
    )


async def _continue_branch(repo: Repo, user_git: Git, previous: RunState, settings: Settings) -> StartingPoint | None:
    """Return a starting point at the tip of the branch of `previous`, or None if that branch is merged or deleted."""
    name = previous.branch_name
    start_event = previous.start_event
    is_checked_out = branch.get_current_branch(user_git) == name
    if not (local_tip := branch.get_branch_tip(user_git, name)):
        return None
    if is_checked_out and settings.deliver == "apply" and "deliver" in settings.model_fields_set:
        return None
    tip = local_tip
    if settings.deliver == "pr":
        tip = await asyncio.to_thread(_fetch_newest_tip, Remote.select(user_git, start_event.base_branch), name, tip)
    if not tip or (not is_checked_out and branch.is_ancestor(user_git, tip, "HEAD")):
        return None
    delivery = next((item for item in reversed(previous.deliveries) if item.branch), None)
    delivered = (
        branch.BranchBase(delivery.branch_commit or local_tip, delivery.head)
        if delivery
        else branch.BranchBase(start_event.users_head, start_event.snapshot)
    )
    if "deliver" not in settings.model_fields_set:
        settings = settings.model_copy(update={"deliver": "branch"})
    applied_commit = previous.last_workspace_delivery.head if previous.last_workspace_delivery else ""
    snapshot = await branch.import_branch(repo, user_git, delivered, tip, start_event.ignore_rules)
    return StartingPoint(
        snapshot=snapshot,
        settings=settings,
        warnings=(f"This run starts from the branch {name} at {tip[:10]}, not from the files in the workspace.",),
        base="" if is_checked_out and tip == local_tip else applied_commit or previous.workspace_commit,
        base_branch=start_event.base_branch,
        continued_branch=name,
    )


def _fetch_newest_tip(remote: Remote, name: str, local_tip: str) -> str:
    """Return the newer of the local and remote tips of the branch `name`, or "" if its pull request is merged."""
    pull_requests = select_forge(remote).list_pull_requests(name)
    if pull_requests and pull_requests[0].is_merged:
        return ""
    if not (remote_tip := remote.list_branches(name).tips.get(name)):
        return local_tip
    if branch.is_ancestor(remote.git, remote_tip, local_tip):
        return local_tip
    remote.fetch_branch(name)
    if not branch.is_ancestor(remote.git, local_tip, remote_tip):
        raise SwarmError(f'The branch "{name}" has diverged from its copy on {remote.name}. Merge or reset it first.')
    return remote_tip


async def _add_follow_up_context(
    point: StartingPoint, repo: Repo, plan_file: PlanFile, previous: RunState
) -> StartingPoint:
    """Add the summary and diff of `previous`, with a warning if the snapshot may lack its work."""
    old_commit = await repo.remove_withheld_paths(previous.start_event.snapshot, point.withheld_patterns)
    new_commit = await repo.remove_withheld_paths(previous.deliverable_commit, point.withheld_patterns)
    changed_paths = {change.path for change in await repo.list_changes(old_commit, new_commit)}
    paths_changed_since_start = {change.path for change in await repo.list_changes(old_commit, point.snapshot.commit)}
    has_work = changed_paths <= paths_changed_since_start
    background = queries.render_follow_up_context(previous, has_work=has_work)
    if diff := await repo.get_diff(old_commit, new_commit):
        background += f"\nIts diff:\n{Redactor(previous, plan_file.workspace)(diff, MAX_DIFF_CHARACTERS)}"
    run_id = previous.start_event.run_id
    warning = f"This run starts without some or all of the work of run {run_id}, which is not in the workspace."
    return replace(point, background=background, warnings=point.warnings if has_work else (*point.warnings, warning))


def _check_forge_access(user_git: Git, point: StartingPoint) -> tuple[str, str]:
    """Raise `SwarmError` unless the remote and its forge respond.

    Return the continued branch's remote tip and a listing of the user's unpushed commits. Either can be empty.
    """
    if not point.snapshot.user_head_commit:
        raise SwarmError(f"{user_git.cwd} has no commit for a pull request to start from. Commit and push first.")
    name = point.settings.branch or point.continued_branch
    remote = Remote.select(user_git, point.base_branch)
    select_forge(remote).list_pull_requests(name or point.base_branch or "HEAD")
    remote_branches = remote.list_branches(name, point.continued_branch, point.base_branch)
    validate_push_target(remote, remote_branches, name, allow_existing=name == point.continued_branch)
    commit_listing = describe_unpushed_commits(remote, remote_branches, point.snapshot.user_head_commit)
    return remote_branches.tips.get(point.continued_branch, ""), commit_listing


async def _list_uncommitted_paths(
    repo: Repo, user_git: Git, point: StartingPoint, plan_file: PlanFile, remote_tip: str
) -> list[str]:
    task_file = plan_file.path.resolve()
    base = branch.BranchBase(
        point.snapshot.user_head_commit,
        point.snapshot.commit,
        is_committed=bool(point.continued_branch),
        task_file=str(task_file.relative_to(plan_file.workspace, walk_up=True)),
        withheld_patterns=point.withheld_patterns,
    )
    return branch.list_uncommitted_paths(user_git, await branch.write_commits(repo, user_git, base), remote_tip)
