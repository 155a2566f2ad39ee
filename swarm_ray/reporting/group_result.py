"""The result of a run group, which `SwarmGroup.run` returns and `--json` prints."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from swarm_ray.core.ledger import Ledger
from swarm_ray.core.state import RunStatus
from swarm_ray.reporting.result import EXIT_CODES, Result, Usage, build_usage
from swarm_ray.schema.plan import Budget


class GroupResult(Struct, frozen=True):
    """The outcome of one plan or goal in several workspaces.

    `runs` is parallel to `workspaces`. A run that has not started has an empty `run_id`, and the status "pending", or
    "failed" if it could not start. A deleted run has an empty `run_id` too.
    `usage` is the total, and `budget` the joint limit.
    """

    group_id: str
    status: RunStatus
    usage: Usage
    budget: Budget
    workspaces: list[Path]
    runs: list[Result]

    @property
    def exit_code(self) -> int:
        if self.status == "failed" and not any(run.run_id or run.status == "succeeded" for run in self.runs):
            return 2
        return EXIT_CODES[self.status]

    @property
    def status_counts(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    def get_workspace_names(self) -> list[str]:
        """Return the paths of `workspaces`, relative to their common ancestor."""
        ancestor = os.path.commonpath([workspace.parent for workspace in self.workspaces])
        return [str(workspace.relative_to(ancestor)) for workspace in self.workspaces]

    def as_dict(self) -> dict[str, Any]:
        """Return the result as JSON values. Each run's object also has its `workspace`."""
        return {
            "group_id": self.group_id,
            "status": self.status,
            "usage": msgspec.to_builtins(self.usage),
            "runs": [
                {"workspace": str(workspace)} | run.as_dict()
                for workspace, run in zip(self.workspaces, self.runs, strict=True)
            ],
        }

    def __repr__(self) -> str:
        return f"<GroupResult {self.group_id} {self.status}: {len(self.runs)} runs, {self.usage.total_tokens} tokens>"


def build_unstarted_result(error: str) -> Result:
    """Return the result of a workspace that has no run: failed with `error`, or pending if that is empty."""
    return Result(
        run_id="",
        status="failed" if error else "pending",
        tasks=[],
        usage=build_usage(Ledger()),
        reason=error,
        cause="setup" if error else "",
        question=None,
        delivered=None,
        branch=None,
        events=[],
    )


def combine_statuses(runs: list[Result], *, is_live: bool) -> RunStatus:
    """Return the status of a group whose runs have the results `runs`."""
    statuses = {run.status for run in runs}
    if is_live or "running" in statuses:
        return "running"
    if statuses == {"succeeded"}:
        return "succeeded"
    return "failed" if "failed" in statuses else "cancelled" if "cancelled" in statuses else "paused"
