"""Detecting tests that skip in the sandbox for lack of a file or variable, and would run in the user's shell."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from swarm_ray.policy.secret_files import is_credential_path
from swarm_ray.sandbox.hints import VARIABLE_NAME_PATTERN
from swarm_ray.schema import events as ev
from swarm_ray.verification.test_reports.outcomes import TestResult

_DOTENV_VARIABLE_PATTERN = re.compile(r"(?m)^(?:export )?(\w+) *=")
# These describe the shell session, and a test that skips without them does not lack a grant.
_SESSION_VARIABLE_PATTERN = re.compile(r"(?:XDG|SSH|TERM|DBUS|WAYLAND|PYTEST|CONDA|VIRTUAL|GITHUB|SWARM|RAY)_\w+")
_SKIP_PATTERN = re.compile(r"(?i)skip|runIf")
MAX_SOURCE_BYTES = 2**20


def describe_missing_grant(
    report: ev.TestReport,
    results: Sequence[TestResult],
    *,
    workspace: Path,
    tree: Path,
    exposed_paths: Collection[Path],
    granted_variables: Collection[str],
    withheld_variables: Collection[str],
) -> str:
    """Return a sentence that names the grant which the skipped tests of `report` need, or "". Blocks on file I/O.

    The evidence is a file or variable named in a skip's reason or condition. If most tests are skipped, a withheld
    dotenv file is evidence enough. `results` is empty if the runner gave only counts.
    """
    skipped = [result for result in results if result.outcome == "skipped"]
    reasons = "\n".join({result.skip_reason for result in skipped})
    evidence = "\n".join([reasons, *(_read_skip_conditions(tree, path) for path in _list_source_paths(skipped))])
    words = set(re.findall(r"\w+", evidence))
    total_count = report.passed + report.failed + report.skipped
    prefix = f"{report.skipped} of {total_count} tests were skipped"
    for path in _list_credential_files(workspace, _list_source_paths(skipped)):
        if os.path.lexists(tree / path) or any(map(path.is_relative_to, exposed_paths)):
            continue
        text = _read_text(workspace / path) if ".env" in path.name else ""
        defined_variables = set(_DOTENV_VARIABLE_PATTERN.findall(text))
        variables = defined_variables - set(granted_variables)
        is_named = re.search(rf"(?<!\w){re.escape(path.name)}(?![\w.]\w)", evidence)
        if is_named or variables & words or (variables and 2 * report.skipped > total_count):
            return f"{prefix}, and commands do not see your {path}: add it to `expose`."
    for name in sorted(set(VARIABLE_NAME_PATTERN.findall(evidence)).intersection(withheld_variables)):
        if not _SESSION_VARIABLE_PATTERN.fullmatch(name):
            return f"{prefix}, and commands do not get your variable {name}: add it to `pass_env`."
    return ""


def _list_credential_files(workspace: Path, test_paths: Collection[str]) -> list[Path]:
    """Return the credential files in `workspace` and in the directories above `test_paths`, as relative paths."""
    directories = {Path(), *(directory for path in test_paths for directory in Path(path).parents)}
    paths = (
        directory / file.name
        for directory in directories
        if not directory.is_absolute() and ".." not in directory.parts
        for file in (workspace / directory).glob("*")
    )
    return sorted(path for path in paths if is_credential_path(str(path)) and (workspace / path).is_file())


def _list_source_paths(results: Sequence[TestResult]) -> set[str]:
    return {result.id.partition("::")[0] for result in results}


def _read_skip_conditions(tree: Path, relative_path: str) -> str:
    """Return the lines of a test file that mention skipping, each with its adjacent lines."""
    with suppress(OSError, ValueError):
        path = (tree / relative_path).resolve()
        if path.is_relative_to(tree.resolve()) and path.is_file():
            lines = _read_text(path).splitlines()
            return "\n".join(
                "\n".join(lines[max(index - 1, 0) : index + 2])
                for index, line in enumerate(lines)
                if _SKIP_PATTERN.search(line)
            )
    return ""


def _read_text(path: Path) -> str:
    with suppress(OSError), path.open(errors="replace") as file:
        return file.read(MAX_SOURCE_BYTES)
    return ""
