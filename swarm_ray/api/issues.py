"""Replace a goal that is an issue's URL with the text of that issue."""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from swarm_ray.config import PlanFile
from swarm_ray.reporting.issue_goal import format_issue_goal
from swarm_ray.utils.errors import SwarmError
from swarm_ray.workspace.branch import open_user_git
from swarm_ray.workspace.remote import parse_host

_ISSUE_URL_PATTERN = re.compile(
    r"(?P<url>https?://[\w.:-]+(?:/[\w.-]+){2,}?(?P<gitlab>/-)?/(?:issues|work_items)/\d+)/?(?:[?#]\S*)?"
)


async def expand_issue_goal(plan_file: PlanFile, environ: Mapping[str, str]) -> PlanFile:
    """Return `plan_file` with the issue's text as its goal, if it has no tasks and its goal is an issue's URL.

    Raises `SwarmError` if the issue cannot be read, or if the user has not configured its host.
    """
    plan = plan_file.plan
    if plan.tasks or not (match := _ISSUE_URL_PATTERN.fullmatch(plan.goal.strip())):
        return plan_file
    from swarm_ray.workspace import forge

    url = match["url"]
    env = {**os.environ, **environ}
    # The clients send the token in their environment to any host that a URL names.
    known_hosts = {"github.com", *_list_remote_hosts(plan_file.workspace, environ)}
    known_hosts |= forge.list_configured_hosts(env) or {"gitlab.com"}
    if parse_host(url) not in known_hosts:
        raise SwarmError(
            f"The issue {url} is not on the host of a remote of this repository. "
            f"To read it anyway, set {'GITLAB_HOST' if match['gitlab'] else 'GH_HOST'} to its host."
        )
    client = (forge.GitLab if match["gitlab"] else forge.GitHub)(plan_file.workspace, env)
    issue = await asyncio.to_thread(client.read_issue, url)
    return replace(plan_file, plan=plan.model_copy(update={"goal": format_issue_goal(url, issue.title, issue.body)}))


def _list_remote_hosts(workspace: Path, environ: Mapping[str, str]) -> set[str]:
    with suppress(SwarmError):  # The workspace is not a repository, or has no remote.
        records = open_user_git(workspace, environ).run_for_records(
            "config", "-z", "--get-regexp", r"^remote\..*\.url$"
        )
        return {parse_host(record.partition("\n")[2]) for record in records}
    return set()
