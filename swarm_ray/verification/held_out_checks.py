"""Runs the held-out checks. Their output goes to a log file for the user, and never to an event or a prompt."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TextIO

from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.command_observer import CommandKind
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.verification.outcome_comparator import OutcomeComparator
from swarm_ray.workspace.held_out_files import add_held_out_files

MAX_MEASURED_MERGES = 8


class _OutputLogger:
    """A `CommandObserver` that writes each command and its complete output to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def on_command_start(self, kind: CommandKind, command: str) -> None:
        self._stream.write(f"$ {command}\n")

    def on_output(self, text: str) -> None:
        self._stream.write(text)

    def on_command_end(self) -> None:
        self._stream.write("\n")


class HeldOutChecker:
    """Runs the plan's `held_out.commands` with the files of `held_out_commit`, bypassing the result cache."""

    def __init__(self, node: NodeEnvironment, held_out_commit: str) -> None:
        assert node.plan.held_out
        self._node = node
        self._held_out_commit = held_out_commit
        self._task = Task(
            name="held-out checks",
            verification_commands=node.plan.held_out.commands,
            timeout_seconds=node.plan.held_out.timeout_seconds,
        )
        self._comparator = OutcomeComparator(node, self._run_checks, node.snapshot)
        self._results_by_commit: dict[str, CheckResults] = {}

    async def verify_commit(self, commit: str, log_path: Path) -> bool:
        """Return whether the checks pass on `commit`, and write their output to `log_path`.

        They also fail if no test passes, or if a test that runs on the snapshot is skipped or missing.
        """
        log_path.parent.mkdir(exist_ok=True)
        with log_path.open("w", encoding="utf-8", errors="replace") as log:
            results = self._results_by_commit[commit] = await self._run_checks(self._task, commit, _OutputLogger(log))
            last_check = (await self._comparator.run_checks(self._task, commit, known_results=results))[-1]
            if last_check.exit_code:
                log.write(
                    f"`{last_check.command}` failed with exit code {last_check.exit_code}:\n{last_check.output}\n"
                )
                return False
            if empty_check := next((check for check in results if check.tests and not check.tests.passed), None):
                log.write(f"`{empty_check.command}` exited with 0, but no test passed in it.\n")
                return False
        return True

    async def list_tested_tasks(self, merges: Sequence[ev.Merged]) -> tuple[str, ...]:
        """Return the tasks among the last `MAX_MEASURED_MERGES` `merges` that made more of the checks pass."""
        merges = merges[-MAX_MEASURED_MERGES:]
        commits = [merges[0].parent, *(merge.commit for merge in merges)] if merges else []
        scores = [await self._count_passes(commit) for commit in commits]
        return tuple(merge.task for merge, (old, new) in zip(merges, pairwise(scores), strict=True) if new > old)

    async def _count_passes(self, commit: str) -> tuple[int, int]:
        """Return the number of commands that pass on `commit` up to the first failure, and of their passing tests."""
        results = self._results_by_commit.get(commit) or await self._run_checks(self._task, commit)
        passed_commands = [check for check in results if not check.exit_code]
        return len(passed_commands), sum(check.tests.passed for check in results if check.tests)

    async def _run_checks(self, task: Task, commit: str, logger: _OutputLogger | None = None) -> CheckResults:
        node = self._node
        await node.fetch_commit(commit)
        await node.fetch_commit(self._held_out_commit)
        combined_commit = await add_held_out_files(node.repo.git, commit, self._held_out_commit)
        async with node.open_environment(combined_commit, task, observer=logger) as environment:
            environment.commit_without_held_out_files = commit
            return await environment.run_checks(task.verification_commands, task.timeout_seconds)
