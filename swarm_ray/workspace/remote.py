"""The remote of the user's repository to which a branch is pushed."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from swarm_ray.utils.errors import SwarmError
from swarm_ray.workspace.git import Git

_HOST_PATTERN = re.compile(r"[\w+]+://(?:[^/]*@)?([\w.-]*)|(?:[^/:]*@)?([\w.-]+):")


class RemoteBranches(NamedTuple):
    """The commit of each requested branch that exists, and the name and commit of the default branch, or ""."""

    tips: dict[str, str]
    default_name: str
    default_tip: str


@dataclass(frozen=True)
class Remote:
    """The remote `name` of `git`. `url` is its configured URL, and `is_only_remote` is true if there is no other."""

    git: Git
    name: str
    url: str
    is_only_remote: bool

    @classmethod
    def select(cls, git: Git, base_branch: str) -> Remote:
        """Return the remote that `git push` would use on `base_branch`. Raises `SwarmError` if there is none."""
        names = git.run_for_text("remote").split()
        keys = (f"branch.{base_branch}.pushRemote", "remote.pushDefault", f"branch.{base_branch}.remote")
        candidates = [*(_read_config(git, key) for key in keys), "origin", *(names if len(names) == 1 else ())]
        if not (name := next((candidate for candidate in candidates if candidate in names), None)):
            raise SwarmError(f'{git.cwd} has no remote named "origin" to push to. Add one, or use --deliver branch.')
        return cls(git, name, _read_config(git, f"remote.{name}.url"), is_only_remote=len(names) == 1)

    @property
    def host(self) -> str:
        """The host name in `url`, or "" for a local path."""
        return parse_host(self.url)

    @property
    def repository_url(self) -> str:
        """`url` without the credentials that an HTTP URL can contain."""
        return re.sub(r"^(https?://)[^/]*@", r"\1", self.url)

    def list_branches(self, *names: str) -> RemoteBranches:
        """Query the remote for the branches `names`. Raises `GitError` if it is unreachable."""
        refs = [f"refs/heads/{name}" for name in names if name]
        output = self.git.run_for_text("ls-remote", "--symref", "--", self._get_push_location(), "HEAD", *refs)
        entries = [line.split("\t") for line in output.splitlines()]
        return RemoteBranches(
            {ref.removeprefix("refs/heads/"): commit for commit, ref in entries if ref in refs},
            next((target.removeprefix("ref: refs/heads/") for target, _ in entries if target.startswith("ref: ")), ""),
            next((commit for commit, ref in entries if ref == "HEAD" and not commit.startswith("ref: ")), ""),
        )

    def fetch_branch(self, name: str) -> None:
        """Download the commits of the branch `name`, and change no local branch."""
        options = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc")
        self.git.run("fetch", *options, "--", self._get_push_location(), f"refs/heads/{name}")

    def push_branch(self, name: str) -> None:
        """Push the local branch `name`, and no other ref. Raises `GitError` unless the push is a fast-forward."""
        lfs_directory = self.git.cwd / self.git.run_for_text("rev-parse", "--git-common-dir") / "lfs/objects"
        if _read_config(self.git, "filter.lfs.clean") and any(lfs_directory.glob("*/*/*")):
            self.git.run("lfs", "push", self.name, name)  # Normally the pre-push hook uploads these.
        ref = f"refs/heads/{name}"
        self.git.run("push", "--no-follow-tags", "--recurse-submodules=no", "--", self.name, f"{ref}:{ref}")

    def _get_push_location(self) -> str:
        """Return the push URL if it differs from the fetch URL, and otherwise the remote's name."""
        push_url = self.git.run_for_text("remote", "get-url", "--push", self.name)
        return self.name if push_url == self.git.run_for_text("remote", "get-url", self.name) else push_url


def parse_host(url: str) -> str:
    """Return the lower-case host name of an HTTP, SSH or scp-style `url`, or "" for a local path."""
    match = _HOST_PATTERN.match(url)
    return (match[1] or match[2] or "").lower() if match else ""


def _read_config(git: Git, key: str) -> str:
    return git.run_for_text("config", "--get", key, allowed_exit_codes=(0, 1))
