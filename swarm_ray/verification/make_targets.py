"""Making the result of a check that runs `make` independent of the modification times in a checkout."""

import os
import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from swarm_ray.policy.check_references import MAKEFILE_NAMES
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.workspace import Checkout, Repo
from swarm_ray.workspace.file_metadata import BACKDATED_MTIME

_MAKE_COMMAND_PATTERN = re.compile(r"(?<![\w.-])g?make(?![\w./-])")
MAX_MAKEFILE_DIRECTORIES = 20
REBUILT_TARGETS_HINT = (
    "The check fails once `make` has generated {} again. Change the sources of a generated file, not the file itself."
)
_DIRECTORY_MARKER = "# swarm-ray directory: "
_RULE_PATTERN = re.compile(r"([^#\s:=][^:=]*)::?(?: ([^=|]*)(?:\|.*)?)?")
_has_makefile_by_snapshot: dict[tuple[Path, str], bool] = {}


async def may_run_make(repo: Repo, snapshot: str, commands: Sequence[str]) -> bool:
    """Return whether `commands` name `make`, or `snapshot` has a makefile, which any script may run."""
    key = (repo.path, snapshot)
    if key not in _has_makefile_by_snapshot:
        paths = await repo.list_files(snapshot)
        _has_makefile_by_snapshot[key] = any(posixpath.basename(path) in MAKEFILE_NAMES for path in paths)
    return _has_makefile_by_snapshot[key] or any(map(_MAKE_COMMAND_PATTERN.search, commands))


async def run_checks_with_fresh_targets(
    *,
    repo: Repo,
    checkout: Checkout,
    snapshot: str,
    commit: str,
    read_output: Callable[[str], Awaitable[str]],
    run_checks: Callable[[], Awaitable[CheckResults]],
) -> CheckResults:
    """Call `run_checks` so that `make` rebuilds each committed target whose prerequisites differ from `snapshot`.

    A target that itself differs is up to date after delivery, and rebuilt in a fresh build. The checks must pass in
    both states, so they then run twice. `read_output` runs a command in `checkout` and returns its complete output.
    """
    changed_paths = {change.path for change in await repo.list_changes(snapshot, commit)}
    files = set(await repo.list_files(commit)) if changed_paths else set()
    directories = sorted({posixpath.dirname(path) for path in files if posixpath.basename(path) in MAKEFILE_NAMES})
    if not directories:
        return await run_checks()
    database = await read_output(build_database_command(directories[:MAX_MAKEFILE_DIRECTORIES]))
    rules = await wrap_in_thread(lambda: list(parse_rules(database, files)))()
    edited_targets = {target for target, _ in rules if target in changed_paths}
    stale_targets = {target for target, prerequisites in rules if not changed_paths.isdisjoint(prerequisites)}

    _set_modification_times(checkout.path, stale_targets, BACKDATED_MTIME)
    _set_modification_times(checkout.path, edited_targets, None)
    checks = await run_checks()
    if checks[-1].exit_code or not edited_targets:
        return checks
    await checkout.reset_to_commit(commit, is_for_checks=True)
    _set_modification_times(checkout.path, stale_targets | edited_targets, BACKDATED_MTIME)
    *passed_checks, last_check = await run_checks()
    if last_check.exit_code:
        hint = REBUILT_TARGETS_HINT.format(", ".join(sorted(edited_targets)[:5]))
        last_check = replace(last_check, output=f"{last_check.output}\n{hint}".lstrip())
    return (*passed_checks, last_check)


def build_database_command(directories: Sequence[str]) -> str:
    """Return a command that prints the rules of the makefile in each of `directories`, and builds no goal."""
    return "\n".join(
        f"echo {shlex.quote(_DIRECTORY_MARKER + directory)}; "
        f"LC_ALL=C make -pq -C {shlex.quote(f'./{directory}')} .DEFAULT 2>/dev/null || :"
        for directory in directories
    )


def parse_rules(database: str, files: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each of `files` that a rule in `database` generates, with its prerequisites.

    `database` is the output of `build_database_command`. A pattern rule applies if its prerequisites are in `files`.
    """
    directory = ""
    rule = None
    for line in database.splitlines():
        if line.startswith(_DIRECTORY_MARKER):
            directory = line.removeprefix(_DIRECTORY_MARKER)
        elif line.startswith("\t"):  # Only a rule with a recipe generates its target.
            if rule and rule[2]:
                targets, prerequisites = (
                    [posixpath.normpath(posixpath.join(directory, name)) for name in names.split()]
                    for names in rule.groups()
                )
                for target in targets:
                    yield from _match_rule(target, prerequisites, files)
            rule = None
        elif not line.startswith("#"):
            rule = _RULE_PATTERN.fullmatch(line)


def _match_rule(target: str, prerequisites: list[str], files: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    prefix, wildcard, suffix = target.partition("%")
    if not wildcard:
        if target in files:
            yield target, prerequisites
        return
    for path in files:
        if path.startswith(prefix) and path.endswith(suffix):
            stem = path.removeprefix(prefix).removesuffix(suffix)
            paths = [prerequisite.replace("%", stem, 1) for prerequisite in prerequisites]
            if paths and path not in paths and all(prerequisite in files for prerequisite in paths):
                yield path, paths


def _set_modification_times(tree: Path, paths: Collection[str], seconds: int | None) -> None:
    """Set the modification time of the regular files among `paths` to `seconds`, or to now if that is None."""
    for path in paths:
        file = tree.resolve() / path
        if file.resolve() == file and file.is_file():
            os.utime(file, None if seconds is None else (seconds, seconds))
