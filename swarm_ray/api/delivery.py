"""Deliver a run's work to the workspace, and undo a delivery. The caller holds the workspace lock."""

from collections.abc import Mapping
from pathlib import Path

from loguru import logger

from swarm_ray.api.branch_delivery import UNCOMMITTED_FILES_KIND, UNPUSHED_COMMITS_KIND, BranchDelivery
from swarm_ray.api.deletions import reject_unapproved_deletions
from swarm_ray.blackboard import queries
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import RunState
from swarm_ray.policy.byproducts import is_likely_generated_file
from swarm_ray.reporting.event_text import format_list
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError
from swarm_ray.workspace import (
    MergeConflict,
    Repo,
    deliver_changes,
    exclude_reverted_changes,
    merge_with_workspace,
)

MAX_VERIFICATION_ROUNDS = 3

logger.disable("swarm_ray")  # Every part of the API that can log, from `Swarm` to `Run.apply`, imports this module.


async def deliver_run_if_succeeded(state: RunState, workspace: Path, environ: Mapping[str, str]) -> None:
    """Deliver a run that has succeeded, according to its `deliver` setting. If delivery fails, pause the run."""
    if not (
        state.accepted_commit
        and state.end_event
        and (state.status == "succeeded" or state.end_event.cause == "delivery")
    ):
        return
    try:
        if (mode := state.settings.deliver) != "none":
            await apply_changes(state, workspace, environ, branch=mode == "branch", pull_request=mode == "pr")
    except (SwarmError, OSError) as error:
        state.emit_event(ev.Ended("paused", f"The work passed its checks, but is not delivered. {error}", "delivery"))
    else:
        _end_delivery_pause(state)


async def apply_changes(
    state: RunState,
    workspace: Path,
    environ: Mapping[str, str],
    *,
    partial: bool = False,
    merge: bool = False,
    branch: bool | str = False,
    pull_request: bool = False,
    allow_deletions: bool = False,
    allow_uncommitted_files: bool = False,
    allow_unpushed_commits: bool = False,
) -> ev.Delivered:
    """Deliver the run's work, and return the `Delivered` event: the previous one, if nothing is left to deliver.

    If the user has edited other files, the checks first run on both together. `partial` skips that, and allows a run
    that has not succeeded. `merge` also merges edits to the same files. `allow_deletions` allows deleting
    untracked files that no task's write scope names.

    `branch`, which is true or a name, delivers to a git branch instead. `pull_request` also pushes that branch and
    opens a pull request. `allow_uncommitted_files` lets it publish the uncommitted work that the run started from,
    and `allow_unpushed_commits` the user's own commits that the remote lacks.

    Raise `SwarmError` if the work cannot be delivered.
    """
    if not (state.accepted_commit or partial):
        raise SwarmError(
            f"Run {state.start_event.run_id} has not succeeded. `apply --partial` takes its verified work so far."
        )
    if branch or pull_request:
        if merge:
            raise SwarmError("--merge writes to the workspace, so it cannot be combined with a branch.")
        delivery = BranchDelivery.from_state(state, workspace, environ, branch if isinstance(branch, str) else "")
        delivered = await delivery.write_branch()
        await _report_changed_dependencies(state, delivery.repo, delivered)
        if pull_request:
            consents = {UNCOMMITTED_FILES_KIND: allow_uncommitted_files, UNPUSHED_COMMITS_KIND: allow_unpushed_commits}
            delivered = await delivery.publish_branch(delivered, [kind for kind in consents if consents[kind]])
        _end_delivery_pause(state)
        return delivered
    repo = Repo.from_workspace(workspace)
    head = new_commit = state.deliverable_commit
    old_commit = state.workspace_commit
    if previous := state.last_workspace_delivery:
        old_commit = await exclude_reverted_changes(repo, workspace, old_commit, previous.head)
        if head == old_commit:
            return previous
    if not allow_deletions:
        await reject_unapproved_deletions(state, repo, workspace, old_commit, head)
    if merge:
        old_commit, new_commit = await _merge_and_verify_changes(state, repo, workspace, environ, old_commit, head)
        result = await deliver_changes(repo, workspace, old_commit, new_commit)
    else:
        if not partial and old_commit != head:
            await _verify_with_workspace_edits(state, repo, workspace, environ, old_commit, head)
        result = await deliver_changes(repo, workspace, old_commit, head)
        if partial and old_commit != head:
            await _warn_about_unchecked_edits(state, workspace, head)
    delivered = ev.Delivered(
        head=head,
        old=old_commit,
        new=new_commit,
        paths=result.changed_paths,
        modes=result.removed_path_modes,
        deleted=tuple(
            change.path for change in await repo.list_changes(old_commit, new_commit) if change.status == "deleted"
        ),
    )
    await _report_changed_dependencies(state, repo, delivered)
    state.emit_event(delivered)
    _end_delivery_pause(state)
    return delivered


async def undo_delivery(state: RunState, workspace: Path) -> ev.Delivered:
    """Revert the last delivery to the workspace, and return its event. Raise `SwarmError` if there is none."""
    if not state.deliveries:
        raise SwarmError(
            f"Run {state.start_event.run_id} has no delivery to undo. `swarm-ray undo RUN` names another run."
        )
    delivery = state.last_workspace_delivery
    if delivery is None:
        raise SwarmError(f"That delivery only made a branch. To drop it: git branch -D {state.deliveries[-1].branch}")
    await deliver_changes(Repo.from_workspace(workspace), workspace, delivery.new, delivery.old, delivery.modes)
    state.emit_event(ev.Undone(by=USER_ADDRESS))
    return delivery


async def warn_about_workspace_edits(state: RunState, workspace: Path) -> None:
    """Warn about files edited since the run started.

    A resumed run keeps its original snapshot, which does not include those edits.
    """
    delivered_commits = (delivery.head for delivery in reversed(state.deliveries) if not delivery.branch)
    if state.end_event is None and (
        edited_paths := await _list_edited_sources(next(delivered_commits, state.workspace_commit), state, workspace)
    ):
        text = (
            f"The tasks do not see your edits since the run began: {format_list(edited_paths)}. "
            "If they need those, start a new run. `swarm-ray apply --partial` first keeps the work that passed."
        )
        state.emit_event(ev.Noticed("warning", text))


async def _warn_about_unchecked_edits(state: RunState, workspace: Path, delivered_commit: str) -> None:
    if edited_paths := await _list_edited_sources(delivered_commit, state, workspace):
        text = (
            f"The checks ran without your edits since the run began: {format_list(edited_paths)}. "
            "Run them again yourself."
        )
        state.emit_event(ev.Noticed("warning", text))


async def _report_changed_dependencies(state: RunState, repo: Repo, delivered: ev.Delivered) -> None:
    if manifests := await repo.list_changed_manifests(delivered.old, delivered.new, delivered.paths):
        text = f"Dependencies changed in {format_list(manifests)}: install them before you use the work."
        state.emit_event(ev.Noticed("dependencies", text, key=f"{delivered.head} {text}"))


async def _list_workspace_edits(commit: str, state: RunState, workspace: Path) -> list[str]:
    """Return the paths at which `workspace` differs from `commit`, except the task file."""
    repo = Repo.from_workspace(workspace)
    snapshot = (await repo.create_snapshot(workspace)).commit
    snapshot = await repo.remove_withheld_paths(snapshot, state.start_event.withheld_patterns)
    changes = await repo.list_changes(commit, snapshot)
    return [change.path for change in changes if change.path != state.plan_file]


async def _list_edited_sources(commit: str, state: RunState, workspace: Path) -> list[str]:
    """Return `_list_workspace_edits` without generated files, such as the log of a running program."""
    try:
        paths = await _list_workspace_edits(commit, state, workspace)
    except SwarmError, OSError:  # An unreadable file must not block a resume or a partial delivery.
        return []
    return [path for path in paths if not is_likely_generated_file(path)]


def _end_delivery_pause(state: RunState) -> None:
    """Mark the run as succeeded, if it was paused only by a failed delivery."""
    if state.end_event and state.end_event.cause == "delivery":
        state.emit_event(ev.Ended("succeeded"))


async def _merge_and_verify_changes(
    state: RunState, repo: Repo, workspace: Path, environ: Mapping[str, str], old_commit: str, new_commit: str
) -> tuple[str, str]:
    """Merge the run's work with the user's edits, and run the checks. Return the workspace and merged commits.

    Edits made while the checks run are checked too. Raise `SwarmError` on a conflict or if the checks do not pass.
    """
    from swarm_ray.api.combined_verification import verify_combined_commit

    for _ in range(MAX_VERIFICATION_ROUNDS):
        merged = await merge_with_workspace(
            repo, workspace, old_commit, new_commit, state.start_event.withheld_patterns
        )
        if isinstance(merged, MergeConflict):
            raise SwarmError(f"Your edits conflict with the run's in: {', '.join(merged.paths)}. Nothing was written.")
        await verify_combined_commit(state, workspace, environ, *merged)
        if not (edited_paths := await _list_edited_sources(merged[0], state, workspace)):
            return merged
    raise SwarmError(f"{format_list(edited_paths)} kept changing while the checks ran. Nothing was written.")


async def _verify_with_workspace_edits(
    state: RunState, repo: Repo, workspace: Path, environ: Mapping[str, str], old_commit: str, new_commit: str
) -> None:
    """If the user has edited other files than the run did, verify both together. Raise `SwarmError` if that fails."""
    if not (queries.get_gate_check_lists(state)[1] or state.plan.held_out):
        return
    if edited_paths := set(await _list_workspace_edits(old_commit, state, workspace)):
        run_paths = {change.path for change in await repo.list_changes(old_commit, new_commit)}
        unverified_paths = edited_paths.intersection(await _list_workspace_edits(new_commit, state, workspace))
        # `deliver_changes` refuses to overwrite the user's version of one of `run_paths`.
        if unverified_paths and unverified_paths.isdisjoint(run_paths):
            await _merge_and_verify_changes(state, repo, workspace, environ, old_commit, new_commit)
