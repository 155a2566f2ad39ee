"""Deliver a run's work as a branch, and push that branch as a pull request. The caller holds the workspace lock."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from swarm_ray.core.state import RunState
from swarm_ray.reporting import change_description
from swarm_ray.reporting.event_text import format_count, format_list
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import escape_control_characters
from swarm_ray.workspace import Repo, branch
from swarm_ray.workspace.forge import select_forge
from swarm_ray.workspace.git import Git
from swarm_ray.workspace.remote import Remote, RemoteBranches

UNCOMMITTED_FILES_KIND = "uncommitted_files"
UNPUSHED_COMMITS_KIND = "unpushed_commits"
MAX_LISTED_PATHS = 100
MAX_LISTED_COMMITS = 10


def get_default_branch(state: RunState) -> str:
    """Return the `branch` setting, else the branch that the run already has, else a new name."""
    return state.settings.branch or state.branch_name or f"swarm/{state.start_event.run_id}"


@dataclass(frozen=True)
class BranchDelivery:
    """The delivery of the run `state` from the store `repo` to the branch `name` of `user_git`."""

    state: RunState
    repo: Repo
    user_git: Git
    name: str

    @classmethod
    def from_state(cls, state: RunState, workspace: Path, environ: Mapping[str, str], name: str = "") -> BranchDelivery:
        """Raise `SwarmError` if `name` is invalid."""
        user_git = branch.open_user_git(workspace, environ)
        name = name or get_default_branch(state)
        branch.validate_branch_name(user_git, name)
        return cls(state, Repo.from_workspace(workspace), user_git, name)

    async def write_branch(self) -> ev.Delivered:
        """Create or extend the branch. Return a new `Delivered` event, or the previous one if nothing is new."""
        state = self.state
        start_event = state.start_event
        head = state.deliverable_commit
        previous = self._find_previous_delivery()
        if previous and previous.head == head:
            return previous
        tip = await self._write_commits()
        if not tip:
            raise SwarmError("The repository has no commit and the run changed no file, so there can be no branch.")
        allow_existing = previous is not None or self.name == start_event.continued_branch
        await asyncio.to_thread(branch.update_branch, self.user_git, self.name, tip, allow_existing=allow_existing)
        changes = await self.repo.list_changes(start_event.snapshot, head)
        delivered = ev.Delivered(
            head=head,
            old=start_event.snapshot,
            new=head,
            paths=tuple(change.path for change in changes),
            branch=self.name,
            branch_commit=tip,
            deleted=tuple(change.path for change in changes if change.status == "deleted"),
        )
        state.emit_event(delivered)
        return delivered

    async def list_uncommitted_paths(self) -> list[str]:
        """Return the user's uncommitted and untracked files that a push of the branch would publish."""
        tip = await self._write_commits()
        published_commit = next((item.branch_commit for item in self.state.deliveries if item.pull_request), "")
        return branch.list_uncommitted_paths(self.user_git, tip, published_commit) if tip else []

    async def describe_unpushed_commits(self) -> str:
        """Query the remote, and return a listing of the user's commits that a push would publish, or "" if none."""
        tip = await self._write_commits()
        remote, remote_branches, _ = await asyncio.to_thread(self._query_remote)
        return describe_unpushed_commits(remote, remote_branches, tip) if tip else ""

    async def publish_branch(self, delivered: ev.Delivered, allowed_kinds: Collection[str]) -> ev.Delivered:
        """Push the branch that `write_branch` returned as `delivered`, and open or update its pull request.

        `allowed_kinds` are in addition to the run's `allow` setting.
        Raises `SwarmError` if a step fails. Each step can be repeated, and the local branch is kept.
        """
        state = self.state
        if delivered.pull_request or not (delivered.paths or state.start_event.continued_branch):
            return delivered
        allowed_kinds = {*allowed_kinds, *state.settings.allow}
        try:
            remote, base_branch, commit_listing = await asyncio.to_thread(self._push_branch, allowed_kinds)
            if commit_listing:
                state.emit_event(ev.Noticed("published", f"The push also published {commit_listing}"))
            url = await asyncio.to_thread(self._open_pull_request, remote, base_branch)
        except SwarmError as error:
            raise SwarmError(f"It is on the local branch {self.name}, with no pull request yet. {error}") from None
        delivered = replace(delivered, pull_request=url)
        state.emit_event(delivered)
        return delivered

    def _query_remote(self) -> tuple[Remote, RemoteBranches, str]:
        """Return the remote, its copies of the branch and the base branch, and the name of the base branch."""
        base_branch = self.state.start_event.base_branch or branch.get_current_branch(self.user_git)
        if base_branch == self.name:
            base_branch = ""
        remote = Remote.select(self.user_git, base_branch)
        return remote, remote.list_branches(self.name, base_branch), base_branch

    def _push_branch(self, allowed_kinds: Collection[str]) -> tuple[Remote, str, str]:
        """Return the remote, the base branch if the remote has it, and a listing of the user's commits in the push."""
        state = self.state
        remote, remote_branches, base_branch = self._query_remote()
        tip = branch.get_branch_tip(self.user_git, self.name)
        remote_tip = remote_branches.tips.get(self.name, "")
        own_commits = {tip, *(delivery.branch_commit for delivery in state.deliveries)}
        is_own_branch = remote_tip in own_commits or self.name == state.start_event.continued_branch
        validate_push_target(remote, remote_branches, self.name, allow_existing=is_own_branch)
        if UNCOMMITTED_FILES_KIND not in allowed_kinds:
            request_uncommitted_files_consent(branch.list_uncommitted_paths(self.user_git, tip, remote_tip), None)
        commit_listing = describe_unpushed_commits(remote, remote_branches, tip)
        if UNPUSHED_COMMITS_KIND not in allowed_kinds:
            request_unpushed_commits_consent(commit_listing, None)
        if not (remote_tip and branch.is_ancestor(self.user_git, tip, remote_tip)):
            remote.push_branch(self.name)
        return remote, base_branch if base_branch in remote_branches.tips else "", commit_listing

    def _open_pull_request(self, remote: Remote, base_branch: str) -> str:
        """Open the branch's pull request, or update the open one, and return its URL."""
        state = self.state
        forge = select_forge(remote)
        redact = Redactor(state, self.user_git.cwd)
        if pull_request := next((item for item in forge.list_pull_requests(self.name) if item.is_open), None):
            forge.update_body(pull_request.url, change_description.format_body(state, redact, pull_request.body))
            return pull_request.url
        return forge.create_pull_request(
            self.name,
            base_branch,
            change_description.format_title(state, redact),
            change_description.format_body(state, redact),
        )

    def _find_previous_delivery(self) -> ev.Delivered | None:
        """Return the run's latest delivery to the branch, unless the branch has been deleted since."""
        previous = next((item for item in reversed(self.state.deliveries) if item.branch == self.name), None)
        return previous if previous and branch.get_branch_tip(self.user_git, self.name) else None

    async def _write_commits(self) -> str:
        """Write the run's commits to the user's repository without changing a ref, and return the last one."""
        state = self.state
        start_event = state.start_event
        if previous := self._find_previous_delivery():
            previous_tip = previous.branch_commit or branch.get_branch_tip(self.user_git, self.name)
            base = branch.BranchBase(previous_tip, previous.head, is_committed=True)
        else:
            base = branch.BranchBase(
                start_event.users_head,
                start_event.snapshot,
                is_committed=bool(start_event.continued_branch),
                task_file=state.plan_file,
                timestamp=start_event.at,
                withheld_patterns=start_event.withheld_patterns,
            )
        redact = Redactor(state, self.user_git.cwd)
        commits = change_description.list_branch_commits(state, base.store_commit, state.deliverable_commit, redact)
        return await branch.write_commits(self.repo, self.user_git, base, commits)


def validate_push_target(remote: Remote, remote_branches: RemoteBranches, name: str, *, allow_existing: bool) -> None:
    """Raise `SwarmError` if `name` is the default branch of `remote`, or exists there without `allow_existing`."""
    if name in remote_branches.tips and (name == remote_branches.default_name or not allow_existing):
        raise SwarmError(f'The branch "{name}" already exists on {remote.name}. Choose another name with --branch.')


def describe_unpushed_commits(remote: Remote, remote_branches: RemoteBranches, tip: str) -> str:
    """Return the end of a sentence that lists the user's commits that a push of `tip` publishes, or "" if none."""
    remote_tips = filter(None, [remote_branches.default_tip, *remote_branches.tips.values()])
    if not (commits := branch.list_unpushed_commits(remote.git, tip, remote.name, remote_tips)):
        return ""
    count = format_count(len(commits), "unpushed commit")
    return escape_control_characters(f"{count} of yours: {format_list(commits, MAX_LISTED_COMMITS)}.")


def request_uncommitted_files_consent(paths: list[str], approve: Callable[[str], bool] | None) -> None:
    """Raise `SwarmError` unless `paths` is empty, or `approve` consents to publishing those uncommitted files."""
    if not paths:
        return
    listing = describe_uncommitted_paths(paths)
    if not (approve and approve(f"The pull request would {listing}\nPublish them?")):
        raise SwarmError(
            f"The pull request would {listing}\n"
            f"To publish them, pass --allow {UNCOMMITTED_FILES_KIND}. Otherwise commit, stash or ignore them, "
            "and start the run again."
        )


def request_unpushed_commits_consent(commit_listing: str, approve: Callable[[str], bool] | None) -> None:
    """Raise `SwarmError` unless `commit_listing` is empty, or `approve` consents to publishing those commits."""
    message = f"The pull request would also publish {commit_listing}"
    if commit_listing and not (approve and approve(f"{message}\nContinue?")):
        raise SwarmError(
            f"{message}\nTo publish them, pass --allow {UNPUSHED_COMMITS_KIND}. "
            "Otherwise start from a pushed commit, or use --deliver branch."
        )


def describe_uncommitted_paths(paths: list[str]) -> str:
    return escape_control_characters(
        f"publish your uncommitted or untracked files: {format_list(paths, MAX_LISTED_PATHS)}."
    )
