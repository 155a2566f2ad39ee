"""Pull requests and issues, through the user's own `gh` or `glab`. swarm-ray never reads their credentials."""

import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec
from msgspec import Struct

from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import to_single_line
from swarm_ray.workspace.remote import Remote, parse_host

COMMAND_TIMEOUT_SECONDS = 120
_GITLAB_HOST_VARIABLES = ("GITLAB_HOST", "GITLAB_URI", "GL_HOST")


class Issue(Struct, frozen=True):
    title: str
    body: str


class PullRequest(Struct, frozen=True):
    url: str
    body: str
    is_open: bool
    is_merged: bool


class _GitHubRecord(Struct, rename="camel"):
    url: str = ""
    title: str = ""
    body: str = ""
    state: str = ""
    is_cross_repository: bool = False


class _GitLabRecord(Struct):
    web_url: str = ""
    title: str = ""
    description: str | None = None
    state: str = ""
    source_project_id: int = 0
    target_project_id: int = 0


@dataclass(frozen=True, repr=False)
class Forge(ABC):
    """A code host's client, run in `workspace` with `env`. With no `repository_url`, it uses the only remote.

    Every method raises `SwarmError` if the client is not installed, or fails.
    """

    program: ClassVar[str]
    workspace: Path
    env: Mapping[str, str]
    repository_url: str = ""

    @abstractmethod
    def read_issue(self, url: str) -> Issue: ...

    @abstractmethod
    def list_pull_requests(self, branch: str) -> list[PullRequest]:
        """Return the pull requests from `branch`, newest first, except those from a fork's branch of that name."""

    @abstractmethod
    def create_pull_request(self, branch: str, base_branch: str, title: str, body: str) -> str:
        """Open a pull request into `base_branch`, or the default branch if that is empty, and return its URL."""

    @abstractmethod
    def update_body(self, url: str, body: str) -> None: ...

    def _run_command(self, *args: str, stdin: str = "") -> str:
        if not (executable := shutil.which(self.program, path=self.env.get("PATH"))):
            raise SwarmError(f"`{self.program}` is not on PATH. Install it, then run `{self.program} auth login`.")
        description = f"`{self.program} {args[0]} {args[1]}`"
        try:
            result = subprocess.run(
                [executable, *args, *(("--repo", self.repository_url) if self.repository_url else ())],
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=self.workspace,
                env={name: value for name, value in self.env.items() if name not in ("CLICOLOR_FORCE", "GH_FORCE_TTY")},
                timeout=COMMAND_TIMEOUT_SECONDS,
                start_new_session=True,
            )
        except (subprocess.TimeoutExpired, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else f"no response in {COMMAND_TIMEOUT_SECONDS} s"
            raise SwarmError(f"{description} failed: {reason}.") from None
        if result.returncode:
            raise SwarmError(f"{description} failed: {to_single_line(result.stderr or result.stdout, 600)}")
        return result.stdout

    def _run_for_json[T](self, result_type: type[T], *args: str) -> T:
        try:
            return msgspec.json.decode(self._run_command(*args).strip() or "[]", type=result_type)
        except msgspec.DecodeError as error:
            raise SwarmError(f"`{self.program} {args[0]} {args[1]}` printed unexpected output: {error}") from None

    def _run_for_url(self, *args: str, stdin: str = "") -> str:
        urls = [word for word in self._run_command(*args, stdin=stdin).split() if word.startswith("http")]
        if not urls:
            raise SwarmError(f"`{self.program} {args[0]} {args[1]}` printed no URL.")
        return urls[-1]


class GitHub(Forge):
    program = "gh"

    def read_issue(self, url: str) -> Issue:
        record = self._run_for_json(_GitHubRecord, "issue", "view", url, "--json", "title,body")
        return Issue(record.title, record.body)

    def list_pull_requests(self, branch: str) -> list[PullRequest]:
        options = ("--head", branch, "--state", "all", "--json", "url,body,state,isCrossRepository")
        return [
            PullRequest(record.url, record.body, is_open=record.state == "OPEN", is_merged=record.state == "MERGED")
            for record in self._run_for_json(list[_GitHubRecord], "pr", "list", *options)
            if not record.is_cross_repository
        ]

    def create_pull_request(self, branch: str, base_branch: str, title: str, body: str) -> str:
        options = ("--head", branch, "--title", title, *(("--base", base_branch) if base_branch else ()))
        return self._run_for_url("pr", "create", *options, "--body-file", "-", stdin=body)

    def update_body(self, url: str, body: str) -> None:
        self._run_command("pr", "edit", url, "--body-file", "-", stdin=body)


class GitLab(Forge):
    program = "glab"

    def read_issue(self, url: str) -> Issue:
        record = self._run_for_json(_GitLabRecord, "issue", "view", url, "--output", "json")
        return Issue(record.title, record.description or "")

    def list_pull_requests(self, branch: str) -> list[PullRequest]:
        options = ("--source-branch", branch, "--all", "--output", "json")
        return [
            PullRequest(
                record.web_url,
                record.description or "",
                is_open=record.state == "opened",
                is_merged=record.state == "merged",
            )
            for record in self._run_for_json(list[_GitLabRecord], "mr", "list", *options)
            if record.source_project_id == record.target_project_id
        ]

    def create_pull_request(self, branch: str, base_branch: str, title: str, body: str) -> str:
        options = ("--source-branch", branch, *(("--target-branch", base_branch) if base_branch else ()))
        return self._run_for_url("mr", "create", *options, "--title", title, "--description", body, "--yes")

    def update_body(self, url: str, body: str) -> None:
        self._run_command("mr", "update", url.rpartition("/")[2], "--description", body, "--yes")

    def read_api_host(self, host: str) -> str:
        """Return the API host that `glab auth login` stored for `host`, or "" if there is none."""
        return self._run_command("config", "get", "api_host", "--host", host).strip()


def select_forge(remote: Remote) -> Forge:
    """Return `GitLab` if the name of the remote's host, the environment or `glab` identifies it, else `GitHub`."""
    git = remote.git
    is_gitlab = "gitlab" in remote.host or remote.host in _parse_hosts(git.env, _GITLAB_HOST_VARIABLES)
    if remote.host and not (is_gitlab or "github" in remote.host or remote.host in _parse_hosts(git.env, ("GH_HOST",))):
        with suppress(SwarmError):
            is_gitlab = bool(GitLab(git.cwd, git.env).read_api_host(remote.host))
    return (GitLab if is_gitlab else GitHub)(git.cwd, git.env, "" if remote.is_only_remote else remote.repository_url)


def list_configured_hosts(env: Mapping[str, str]) -> set[str]:
    """Return the hosts that `env` names for `gh` and `glab`."""
    return _parse_hosts(env, ("GH_HOST", *_GITLAB_HOST_VARIABLES))


def _parse_hosts(env: Mapping[str, str], names: tuple[str, ...]) -> set[str]:
    return {parse_host(value if "://" in value else f"https://{value}") for name in names if (value := env.get(name))}
