"""Separates a plan's held-out files from the workspace when a run starts or resumes."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from swarm_ray.config import PlanFile
from swarm_ray.config.guidance import RULE_FILENAMES
from swarm_ray.core.state import RunState
from swarm_ray.sandbox.environment import get_search_path
from swarm_ray.sandbox.toolchains import SYSTEM_DIRECTORIES, find_toolchain_paths
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import Settings
from swarm_ray.store import StateDirectory
from swarm_ray.store.log import EventLog
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.path_patterns import has_scope_overlap, is_path_in_scope
from swarm_ray.utils.text import escape_control_characters
from swarm_ray.workspace import Repo, Snapshot
from swarm_ray.workspace.held_out_files import commit_held_out_files, find_held_out_copies, resolve_held_out_files
from swarm_ray.workspace.held_out_history import can_show_history

_HELD_OUT_INPUT_ERROR = "{} is held out, so no model may see it. Remove it from `{}`."


@dataclass(frozen=True)
class HeldOutFiles:
    """The `commit` of the held-out files, or "", and the `patterns` of the paths that no model may read or write."""

    commit: str = ""
    patterns: tuple[str, ...] = ()


def inherit_held_out_checks(plan_file: PlanFile, previous: RunState | None) -> PlanFile:
    """Return `plan_file` with the held-out checks of the run `previous`, unless it has its own."""
    if plan_file.plan.held_out or not (previous and previous.plan.held_out):
        return plan_file
    return replace(plan_file, plan=plan_file.plan.model_copy(update={"held_out": previous.plan.held_out}))


def read_withheld_patterns(workspace: Path) -> tuple[str, ...]:
    """Return the patterns that the latest readable run in `workspace` withheld. A model's plan cannot lift them."""
    state_directory = StateDirectory.from_workspace(workspace)
    for run_id in reversed(state_directory.list_run_ids()):
        database_path = state_directory.get_run_directory(run_id).database_path
        with suppress(SwarmError, sqlite3.Error, msgspec.DecodeError), closing(EventLog(database_path)) as log:
            if isinstance(start_event := next(iter(log.read_events()), None), ev.Started):
                return start_event.withheld_patterns
    return ()


def count_workspace_failures(state: RunState, workspace: Path) -> int:
    """Return how often the held-out checks of `state` have failed in all the readable runs of `workspace`."""
    state_directory = StateDirectory.from_workspace(workspace)
    failure_count = 0
    for run_directory in map(state_directory.get_run_directory, state_directory.list_run_ids()):
        if run_directory.held_out_log_path.exists():
            with (
                suppress(SwarmError, sqlite3.Error, msgspec.DecodeError),
                closing(EventLog(run_directory.database_path)) as log,
            ):
                other_state = RunState(log.read_events())
                if _identify_checks(other_state) == _identify_checks(state):
                    failure_count += sum(1 for result in other_state.held_out_results if not result.passed)
    return failure_count


def _identify_checks(state: RunState) -> tuple[str, tuple[str, ...]]:
    return state.held_out_commit, state.plan.held_out.commands if state.plan.held_out else ()


async def store_held_out_files(
    plan: Plan, workspace: Path, plan_path: Path, settings: Settings, environ: Mapping[str, str]
) -> HeldOutFiles:
    """Commit the held-out files of `plan`. Its task file, `plan_path`, is withheld too, since it has the commands.

    Raises `SwarmError` if a file is missing, or if a model could read it through the rest of `plan` or `settings`.
    """
    if not plan.held_out:
        return HeldOutFiles()
    workspace = workspace.resolve()
    sources, patterns = resolve_held_out_files(workspace, plan.held_out.files)
    exposed_patterns = [pattern for grants in (plan, *plan.tasks) for pattern in grants.expose]
    if has_scope_overlap(exposed_patterns, patterns):
        raise SwarmError("`expose` and held_out.files overlap, so commands could read a held-out file. Narrow one.")
    rule_files = {(workspace / rule).resolve() for rule in (*RULE_FILENAMES, *plan.rules)}
    readable_paths = _find_readable_host_paths(settings, workspace, environ)
    for path, source in sources.items():
        file = source.resolve()
        if file in rule_files:
            raise SwarmError(f"The held-out file {source} is also read as rules, which every model gets. Remove one.")
        if str(file) in plan.images:
            raise SwarmError(_HELD_OUT_INPUT_ERROR.format(file, "images"))
        if not file.is_relative_to(workspace) and not readable_paths.isdisjoint([file, *file.parents]):
            raise SwarmError(
                f"The held-out file {file} is readable in the sandbox, since it is in a system directory, a toolchain "
                "on PATH or an agent's `reads`. Move it."
            )
        outer_path = source.parents[path.count("/") - 1] if "/" in path else source
        if not source.is_relative_to(workspace) and any(str(outer_path) in text for text in plan.held_out.commands):
            raise SwarmError(f"held_out.commands cannot read {outer_path}. Use its copy, ./{outer_path.name}.")
    if plan_path.is_file() and plan_path.resolve().is_relative_to(workspace):
        patterns.append(str(plan_path.resolve().relative_to(workspace)))
    return HeldOutFiles(await commit_held_out_files(Repo.from_workspace(workspace).git, sources), tuple(patterns))


def _find_readable_host_paths(settings: Settings, workspace: Path, environ: Mapping[str, str]) -> set[Path]:
    """Return the system directories, the toolchains on PATH, and the `reads` of the external agents."""
    home_directory = Path(environ.get("HOME") or Path.home())
    bin_directories = [path for path in get_search_path(environ) if not path.is_relative_to(workspace)]
    paths = {*SYSTEM_DIRECTORIES, *find_toolchain_paths(bin_directories, [workspace, home_directory])}
    if reads := [path for member in settings.members.values() if member.agent for path in member.agent.reads]:
        from swarm_ray.agent.external.catalog import resolve_path  # Deferred: few runs have an external agent.

        paths.update(resolve_path(path, workspace, environ).resolve() for path in reads)
    return paths


async def is_history_safe(
    plan: Plan,
    *,
    workspace: Path,
    snapshot: Snapshot,
    held_out: HeldOutFiles,
    withheld_patterns: Sequence[str],
    previous: RunState | None,
) -> bool:
    """Return whether checkouts may show the user's git history, although the run has `withheld_patterns`.

    That requires a search for the text of every withheld file, by this run or by the run `previous`.
    """
    searched_patterns = set(held_out.patterns)
    if previous and previous.start_event.is_history_safe:
        searched_patterns.update(previous.start_event.withheld_patterns)
    if not (plan.held_out and withheld_patterns and snapshot.user_head_commit):
        return False
    return searched_patterns.issuperset(withheld_patterns) and await can_show_history(
        Repo.from_workspace(workspace).git,
        workspace=workspace,
        snapshot=snapshot,
        held_out_commit=held_out.commit,
        commands=plan.held_out.commands,
        withheld_patterns=withheld_patterns,
    )


def reject_withheld_inputs(plan: Plan, workspace: Path, withheld_patterns: Sequence[str]) -> None:
    """Raise `SwarmError` if an image or a rule of `plan` matches `withheld_patterns`, which may be an earlier run's."""
    root = workspace.resolve()
    for key, entries in (("images", plan.images), ("rules", plan.rules)):
        for path in ((root / entry).resolve() for entry in entries):
            if path.is_relative_to(root) and is_path_in_scope(withheld_patterns, str(path.relative_to(root))):
                raise SwarmError(_HELD_OUT_INPUT_ERROR.format(path, key))


async def check_held_out_copies(plan: Plan, workspace: Path, snapshot: str, held_out_commit: str) -> list[str]:
    """Return a warning for each copy of a held-out file in `snapshot`.

    Raises `SwarmError` for a complete copy, unless `allow_copies` is set.
    """
    if not plan.held_out:
        return []
    warnings = []
    for copy in await find_held_out_copies(Repo.from_workspace(workspace).git, snapshot, held_out_commit):
        extent = "all" if copy.is_complete else "most"
        text = escape_control_characters(
            f"Models can read {copy.path}, which has {extent} of the text of the held-out file {copy.held_out_path}."
        )
        if copy.is_complete and not plan.held_out.allow_copies:
            raise SwarmError(f"{text} Remove it, add it to held_out.files, or set held_out.allow_copies.")
        warnings.append(text)
    return warnings


async def refresh_held_out_files(
    state: RunState, plan: Plan, workspace: Path, settings: Settings, environ: Mapping[str, str]
) -> str:
    """Return a commit of the current held-out files, for a resume with `plan`.

    Raises `SwarmError` if `plan` holds out a path that the run did not withhold from its start.
    """
    held_out = await store_held_out_files(plan, workspace, workspace / state.plan_file, settings, environ)
    if new_patterns := sorted(set(held_out.patterns) - {*state.start_event.withheld_patterns, state.plan_file}):
        raise SwarmError(f"This run did not hold out {new_patterns[0]} from its start. Start a new run to do that.")
    return held_out.commit
