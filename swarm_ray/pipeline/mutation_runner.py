"""Runs the gate's checks on the mutants of the merged change, on idle capacity and within a time limit."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import mutation_queries, queries
from swarm_ray.policy.test_files import is_test_path
from swarm_ray.schema.mutation import MUTATION_RECORD_PREFIX, MutationRecord, MutationReport
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.text import to_single_line
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.mutants import (
    ChangedLine,
    Mutant,
    SourceChange,
    apply_mutant,
    generate_mutants,
    is_mutable_path,
)
from swarm_ray.verification.mutation_results import (
    Verdict,
    build_mutation_report,
    judge_mutant,
    list_new_failures,
    strip_parameters,
)
from swarm_ray.verification.result_cache import make_rerun_task
from swarm_ray.workspace import Repo
from swarm_ray.workspace.git import EXECUTABLE_MODE, REGULAR_MODE, Blob
from swarm_ray.workspace.merge import commit_edits

MAX_SOURCE_BYTES = 500_000
# A mutant may loop forever, so its timeout is derived from the check's duration on the original code.
TIMEOUT_DURATION_FACTOR = 5
MIN_TIMEOUT_SECONDS = 10
_EXTERNAL_EFFECTS_REASON = (
    "The checks can reach outside the sandbox, where mutated code could do damage. Pass --mutation to run it anyway."
)


async def measure_head_commit(worker: WorkerContext) -> MutationReport:
    """Return the stored report for the head commit, or measure and store it."""
    blackboard = worker.blackboard
    commit, check_lists = await blackboard.query(queries.get_gate_check_lists)
    records = await blackboard.query(mutation_queries.list_mutation_records)
    if report := next((record.report for record in records if record.report.commit == commit), None):
        return report
    repo = worker.node.repo
    is_reusable = bool(records) and not await _has_removed_test_lines(repo, records[-1].report.commit, commit)
    runner = _MutationRunner(worker, commit, records[-1].killed_keys if is_reusable else ())
    timeout = await blackboard.query(mutation_queries.get_mutation_timeout)
    record = await runner.run_mutants([check_list.task for check_list in check_lists], timeout)
    await blackboard.run.save_record(MUTATION_RECORD_PREFIX + commit, msgspec.to_builtins(record), False)
    return record.report


@wrap_in_thread
def _has_removed_test_lines(repo: Repo, old_commit: str, new_commit: str) -> bool:
    """Return whether a test that killed a mutant of `old_commit` may be missing from `new_commit`."""
    records = repo.git.run_for_records("diff-tree", "-r", "-z", "--numstat", old_commit, new_commit, "--")
    rows = (record.split("\t", 2) for record in records)
    return any(removed_count != "0" and is_test_path(path) for _, removed_count, path in rows)


def _find_renamed_paths(repo: Repo, old_commit: str, new_commit: str) -> dict[str, str]:
    """Map the new path of each renamed file to its old path. Blocks."""
    options = ("-r", "-z", "-M", "--diff-filter=R", "--name-status")
    records = repo.git.run_for_records("diff-tree", *options, old_commit, new_commit, "--")
    return dict(zip(records[2::3], records[1::3], strict=True))


class _MutationRunner:
    def __init__(self, worker: WorkerContext, commit: str, killed_keys: Collection[str]) -> None:
        self._worker = worker
        self._commit = commit
        self._killed_keys = set(killed_keys)
        self._changes: dict[str, SourceChange] = {}
        self._blobs: dict[str, Blob] = {}
        self._original_results: list[tuple[Task, CheckResults]] = []
        self._verdicts: dict[Mutant, Verdict] = {}
        self._unnoticed_lines: set[ChangedLine] = set()
        self._reproduced_failures: set[str] = set()
        self._flaky_tests: set[str] = set()
        self._mutant_count = 0

    async def run_mutants(self, tasks: list[Task], timeout: float) -> MutationRecord:
        """Run the checks of `tasks` on as many mutants as fit in `timeout` seconds."""
        started_at = time.monotonic()
        node = self._worker.node
        mutants = await wrap_in_thread(self._load_mutants)(node.repo, node.snapshot, started_at + timeout)
        skip_reason = ""
        if self._worker.settings.mutation is None and any(map(self._has_external_effects, tasks)):
            skip_reason = _EXTERNAL_EFFECTS_REASON
        elif mutants:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout - (time.monotonic() - started_at)):
                    skip_reason = await self._measure_mutants(tasks, mutants)
        report = build_mutation_report(self._commit, mutants, self._verdicts)
        mask_secrets = (await node.load_secret_masker(None)).mask_secrets
        report = replace(
            report,
            survivors=[replace(mutant, description=mask_secrets(mutant.description)) for mutant in report.survivors],
            mutant_count=self._mutant_count,
            seconds=round(time.monotonic() - started_at, 3),
            skip_reason=mask_secrets(skip_reason),
        )
        return MutationRecord(report, sorted(self._killed_keys))

    async def _measure_mutants(self, tasks: list[Task], mutants: list[Mutant]) -> str:
        """Judge `mutants` by the checks of `tasks`, or return why those cannot run on the original code."""
        error_message = ""
        try:
            async with asyncio.TaskGroup() as group:
                for task in tasks:
                    group.create_task(self._run_original_checks(task))
        except* (SwarmError, OSError) as errors:
            error_message = f"The checks could not run: {to_single_line(str(errors.exceptions[0]), 1000)}"
        if error_message:
            return error_message
        self._original_results.sort(key=lambda item: sum(check.seconds for check in item[1]))
        await self._judge_mutants(iter(mutants[:1]))  # If it survives, no other mutant needs to run.
        pending_mutants = iter(mutants[1:])
        async with asyncio.TaskGroup() as group:
            for _ in range(min(self._worker.settings.slots, len(mutants))):
                group.create_task(self._judge_mutants(pending_mutants))
        return ""

    def _has_external_effects(self, task: Task) -> bool:
        grants = self._worker.node.get_grants(task)
        return grants.network or bool(grants.host_ports) or self._worker.settings.sandbox == "none"

    def _load_mutants(self, repo: Repo, snapshot: str, deadline: float) -> list[Mutant]:
        """Read the changed source files, and return their mutants. Blocks.

        Files that are reached after the monotonic time `deadline` are not tokenized, since no mutant will run.
        """
        old_paths = _find_renamed_paths(repo, snapshot, self._commit)
        for path, (old_blob, new_blob) in repo.git.diff_trees(snapshot, self._commit).items():
            if not (new_blob and new_blob.mode in (REGULAR_MODE, EXECUTABLE_MODE) and is_mutable_path(path)):
                continue
            new_content = repo.git.read_file(self._commit, path) or b""
            old_path = path if old_blob else old_paths.get(path)
            old_content = (old_path and repo.git.read_file(snapshot, old_path)) or b""
            texts = (content.decode(errors="surrogateescape") for content in (old_content, new_content))
            if max(len(old_content), len(new_content)) <= MAX_SOURCE_BYTES and (
                change := SourceChange.from_texts(path, *texts, should_tokenize=time.monotonic() < deadline)
            ):
                self._changes[path] = change
                self._blobs[path] = new_blob
        return generate_mutants(self._changes)

    async def _run_original_checks(self, task: Task) -> None:
        """Run the checks of `task` on the original code, and store the results.

        A known failure ends a list early, so the list then also runs without that check.
        """
        results = await self._worker.run_checks(task, self._commit)
        timeout = MIN_TIMEOUT_SECONDS + TIMEOUT_DURATION_FACTOR * max(check.seconds for check in results)
        commands = task.verification_commands
        run_count = len(results)
        overrides = {
            "verification_commands": commands[:run_count],
            "timeout_seconds": min(timeout, task.timeout_seconds),
        }
        self._original_results.append((task.model_copy(update=overrides), results))
        if run_count < len(commands):
            other_commands = commands[: run_count - 1] + commands[run_count:]
            await self._run_original_checks(task.model_copy(update={"verification_commands": other_commands}))

    async def _judge_mutants(self, mutants: Iterator[Mutant]) -> None:
        """Judge each of `mutants`, unless its lines are already known to be unnoticed."""
        for mutant in mutants:
            if self._unnoticed_lines.issuperset(mutant.lines):
                continue
            key = compute_digest(repr([(edit, self._blobs[edit.path].id) for edit in mutant.edits]))
            verdict = self._verdicts[mutant] = "killed" if key in self._killed_keys else await self._run_mutant(mutant)
            if verdict == "killed":
                self._killed_keys.add(key)
            elif verdict == "survived":
                self._unnoticed_lines.update(mutant.lines)

    async def _run_mutant(self, mutant: Mutant) -> Verdict:
        commit = await wrap_in_thread(self._commit_mutant)(mutant)
        if commit is None:
            return "invalid"
        verdict: Verdict = "survived"
        for task, original_checks in self._original_results:
            try:
                verdict = await self._check_mutant(task, original_checks, commit)
            except SwarmError, OSError:  # The mutant may have exhausted the node's memory or disk.
                verdict = "invalid"
            if verdict != "survived":
                break
        self._mutant_count += 1
        return verdict

    async def _check_mutant(self, task: Task, original_checks: CheckResults, commit: str) -> Verdict:
        """Return the verdict of the checks of `task` on the mutant `commit`.

        They run twice unless one of their failures has been reproduced before. A test whose outcomes differ is flaky.
        """
        checks = await self._worker.run_checks(task, commit, is_background=True)
        verdict = judge_mutant(original_checks, checks, self._flaky_tests)
        failures = list_new_failures(original_checks, checks)
        known_failures = failures & self._reproduced_failures
        if verdict != "killed" or not self._flaky_tests.issuperset(map(strip_parameters, known_failures)):
            return verdict
        rerun_task = make_rerun_task(task, 1)
        checks = await self._worker.run_checks(rerun_task, commit, is_background=True)
        rerun_failures = list_new_failures(original_checks, checks)
        self._reproduced_failures |= failures & rerun_failures
        self._flaky_tests.update(map(strip_parameters, failures ^ rerun_failures))
        return judge_mutant(original_checks, checks, self._flaky_tests)

    def _commit_mutant(self, mutant: Mutant) -> str | None:
        """Return a commit of `mutant`, or None if it does not parse. Blocks."""
        if (texts := apply_mutant(mutant, self._changes)) is None:
            return None
        contents = {path: text.encode(errors="surrogateescape") for path, text in texts.items()}
        blobs = {path: self._blobs[path] for path in texts}
        return commit_edits(self._worker.node.repo.git, [self._commit], blobs, "Mutant", contents)
