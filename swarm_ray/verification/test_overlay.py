"""Runs checks on new code with exactly the tests of its base, to detect a test that was weakened or mocked."""

import posixpath
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from swarm_ray.policy.test_files import TestOverlay, is_test_path
from swarm_ray.schema import events as ev
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.test_reports import compare_test_reports, list_failing_tests
from swarm_ray.verification.test_reports.outcomes import decode_outcomes
from swarm_ray.workspace import Repo
from swarm_ray.workspace.git import Blob
from swarm_ray.workspace.merge import commit_edits

type Edits = dict[str, Blob | None]


async def find_overlay_failure(
    repo: Repo,
    overlay: TestOverlay,
    commit: str,
    own_checks: Sequence[ev.CheckResult],
    run_checks: Callable[[str], Awaitable[Sequence[ev.CheckResult]]],
) -> ev.CheckResult | None:
    """Return a failed check if tests that are acceptable in `own_checks` fail in their earlier version, or else None.

    `own_checks` are the results on `commit`. `run_checks` runs the same commands on the commit that it is given.
    """
    reported_files = {test_id.partition("::")[0] for check in own_checks for test_id in decode_outcomes(check.tests)}
    if not (own_checks and (overlay.commit_by_path or reported_files)):
        return None
    earlier_files, new_files = await _list_test_files(repo, overlay, commit)
    if new_files and (earlier_files or reported_files - new_files.keys()):
        # A runner stops if a file on its command line is missing, so such a file is emptied and not deleted.
        commands = " ".join(check.command for check in own_checks)
        contents = {path: b"" for path in new_files if posixpath.basename(path) in commands}
        edits = earlier_files | {path: blob if path in contents else None for path, blob in new_files.items()}
        checks = await run_checks(await _commit_overlay(repo, commit, edits, contents))
        failure = _find_new_failure(own_checks, checks)
        if failure and _has_independent_failure(failure, new_files):
            return _annotate_failure(failure, edits)
        if not failure and (not checks[-1].exit_code or (checks[-1].tests and checks[-1].tests.passed)):
            return None
    if not earlier_files:
        return None
    # The new files stay if the checks need them, as a build that lists them does.
    failure = _find_new_failure(own_checks, await run_checks(await _commit_overlay(repo, commit, earlier_files, {})))
    return failure and _annotate_failure(failure, earlier_files)


@wrap_in_thread
def _list_test_files(repo: Repo, overlay: TestOverlay, commit: str) -> tuple[Edits, Edits]:
    """Return the earlier versions of the extended test files, and the unapproved test modules that `commit` adds."""
    earlier_commits = {overlay.base_commit, *overlay.commit_by_path.values()}
    deltas = {earlier_commit: repo.git.diff_trees(earlier_commit, commit) for earlier_commit in earlier_commits}
    earlier_files = {path: deltas[key][path].old for path, key in overlay.commit_by_path.items() if path in deltas[key]}
    return earlier_files, {
        path: delta.new
        for path, delta in deltas[overlay.base_commit].items()
        if delta.old is None and is_test_path(posixpath.basename(path))
        if path not in earlier_files and path not in overlay.approved_paths
    }


@wrap_in_thread
def _commit_overlay(repo: Repo, commit: str, edits: Edits, contents: dict[str, bytes]) -> str:
    return commit_edits(repo.git, [commit], edits, "Restore the earlier tests", contents)


def _has_independent_failure(check: ev.CheckResult, removed_paths: Collection[str]) -> bool:
    """Return whether tests fail in `check`, and its output names none of `removed_paths`, as an import error would."""
    # An emptied file may itself fail to load.
    test_ids = " ".join(test_id for test_id in list_failing_tests(check) if test_id not in removed_paths)
    patterns = (re.compile(rf"\b{re.escape(PurePosixPath(path).stem)}\b") for path in removed_paths)
    return bool(test_ids) and all(pattern.search(test_ids) or not pattern.search(check.output) for pattern in patterns)


def _annotate_failure(failure: ev.CheckResult, edits: Edits) -> ev.CheckResult:
    headline = f"This check fails without the additions to {', '.join(list(edits)[:10])}."
    return replace(failure, exit_code=failure.exit_code or 1, output=f"{headline} {failure.output}")


def _find_new_failure(
    own_checks: Sequence[ev.CheckResult], overlay_checks: Sequence[ev.CheckResult]
) -> ev.CheckResult | None:
    """Return the first of `overlay_checks` that has a failure which its counterpart in `own_checks` lacks."""
    for own_check, overlay_check in zip(own_checks, overlay_checks, strict=False):
        if failing_tests := compare_test_reports(own_check, overlay_check).newly_failing:
            return replace(
                overlay_check, output=f"Failing tests: {', '.join(failing_tests[:10])}.\n{overlay_check.output}"
            )
        if overlay_check.exit_code and not own_check.exit_code and not _selects_only_new_tests(overlay_check):
            return replace(overlay_check, output=f"Its output:\n{overlay_check.output}")
    return None


def _selects_only_new_tests(overlay_check: ev.CheckResult) -> bool:
    """Return whether the runner found none of the selected tests, as with `pytest test_a.py::test_new`."""
    report = overlay_check.tests
    return report is not None and not (report.passed or report.failed or report.is_incomplete)
