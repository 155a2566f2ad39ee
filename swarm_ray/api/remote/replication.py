"""Replicate a run between two machines: its log, its commits, and its input files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from swarm_ray.api.remote.messages import LogOffset, LogSegment
from swarm_ray.blackboard.remote_nodes import MAX_RECORDED_COMMITS
from swarm_ray.config.guidance import RULE_FILENAMES, SKILL_DIRECTORIES
from swarm_ray.core.state import RunState
from swarm_ray.pipeline.definitions import BUILTIN_PIPELINES
from swarm_ray.sandbox.command_spec import CommandSpecBuilder
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message
from swarm_ray.store import EventLog, StateDirectory
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.workspace import Repo

_EMPTY_PACK_BYTES = 32
_decode_message = msgspec.json.Decoder(Message).decode


class LogSegmentReader:
    """Read a log in segments, for a recipient that has it up to `offset` and has `known_commits`."""

    def __init__(self, log: EventLog, repo: Repo, offset: LogOffset, known_commits: Sequence[str]) -> None:
        self._log = log
        self._repo = repo
        self._offset = offset
        self._known_commits = list(known_commits)

    async def read_next_segment(self, files: dict[bytes, bytes]) -> LogSegment | None:
        """Return what was appended since the previous call, with `files`, or None if there is nothing to send."""
        start_offset = self._offset
        events = self._log.read_events(start_offset.event_count)
        messages = self._log.read_messages(start_offset.message_count)
        if not (events or messages or files):
            return None
        self._offset = LogOffset(start_offset.event_count + len(events), start_offset.message_count + len(messages))
        bundles = []
        for commit in find_tip_commits(events):
            bundle = await self._repo.create_bundle(commit, self._known_commits)
            if len(bundle) > _EMPTY_PACK_BYTES:
                bundles.append(bundle)
            self._known_commits = [*self._known_commits[-4 * MAX_RECORDED_COMMITS :], commit]
        encoded = [(conversation_id, ev.encode_json(message)) for conversation_id, message in messages]
        return LogSegment(
            start_offset=start_offset,
            events=[ev.encode_json(event) for event in events],
            messages=encoded,
            bundles=bundles,
            files=files,
        )


def find_tip_commits(events: Iterable[ev.Event]) -> list[str]:
    """Return commits from which every commit that `events` reference is reachable. The head comes first.

    Of each candidate's checkpoints only the last is included, since a resume reads no other. A lease whose `Claimed`
    event precedes `events` counts as a separate candidate.
    """
    head: list[str] = []
    unmerged: dict[tuple[str, int], str] = {}
    checkpoints: dict[tuple[str, int], str] = {}
    candidate_by_lease: dict[tuple[str, int], int] = {}
    held_out: list[str] = []
    for event in events:
        if isinstance(event, ev.Started | ev.Resumed) and event.held_out_commit:
            held_out = [event.held_out_commit]
        match event:
            case ev.Started():
                head = [event.snapshot]
            case ev.Merged():
                head = [event.commit]
                unmerged.pop((event.task, event.epoch), None)
            case ev.Published():
                head = [event.commit]
            case ev.Claimed():
                candidate_by_lease[event.task, event.epoch] = event.candidate
            case ev.Checkpointed():
                checkpoints[event.task, candidate_by_lease.get((event.task, event.epoch), -event.epoch)] = event.commit
            case ev.Submitted() | ev.Returned() | ev.Proposed() if event.work and event.work.commit != event.work.base:
                unmerged[event.task, event.epoch] = event.work.commit
    return [*head, *unmerged.values(), *checkpoints.values(), *held_out]


async def apply_segment(
    segment: LogSegment, log: EventLog, repo: Repo, offset: LogOffset, root: Path | None = None
) -> LogOffset:
    """Append the part of `segment` after `offset` to `log`, and return the new offset.

    Commits are imported first, so the log never references a missing one. Absolute paths are relocated below
    `root`, if it is given.
    """
    events = [
        ev.decode_event(event) for event in segment.events[offset.event_count - segment.start_offset.event_count :]
    ]
    messages = segment.messages[offset.message_count - segment.start_offset.message_count :]
    for bundle in segment.bundles if events else ():
        await repo.import_bundle(bundle)
    events = [_relocate_event_paths(event, root) for event in events] if root else events
    log.append_events(events, [(conversation_id, _decode_message(message)) for conversation_id, message in messages])
    return LogOffset(offset.event_count + len(events), offset.message_count + len(messages))


def _relocate_event_paths(event: ev.Event, root: Path) -> ev.Event:
    """Return `event` with its absolute rule, skill and pipeline paths prefixed by `root`."""

    def relocate_path(path: str) -> str:
        return f"{root}{path}" if path.startswith("/") else path

    if not isinstance(event, ev.Started | ev.Resumed):
        return event
    plan = event.plan
    settings = event.settings
    paths = {
        "skills": tuple(map(relocate_path, settings.skills)),
        "pipeline": settings.pipeline and relocate_path(settings.pipeline),
    }
    return replace(
        event,
        plan=plan.model_copy(update={"rules": tuple(map(relocate_path, plan.rules))}),
        settings=settings.model_copy(update=paths),
    )


def read_input_files(state: RunState, workspace: Path) -> dict[bytes, bytes]:
    """Return the files that a run reads from the user's disk rather than from a commit, by absolute path."""
    settings = state.settings
    state_directory = StateDirectory.from_workspace(workspace)
    files = list_guidance_files(state, workspace) + _filter_workspace_paths(
        workspace, [state_directory.lessons_path, state_directory.backlog_path]
    )
    files += [Path(settings.pipeline)] if settings.pipeline and settings.pipeline not in BUILTIN_PIPELINES else []
    files += _list_exposed_files(state, workspace)
    return read_files(files)


def list_guidance_files(state: RunState, workspace: Path) -> list[Path]:
    """Return the paths of the rules and skills, which are reread before each task."""
    skills = (file for name in SKILL_DIRECTORIES for file in (workspace / name).glob("*/SKILL.md"))
    files = _filter_workspace_paths(workspace, [*(workspace / name for name in RULE_FILENAMES), *skills])
    files += (workspace / rule for rule in state.plan.rules if "://" not in rule)
    files += (file for name in state.settings.skills for file in (workspace / name).glob("*/SKILL.md"))
    return files


def _filter_workspace_paths(workspace: Path, files: list[Path]) -> list[Path]:
    """Drop the `files` that resolve outside `workspace`: as in a local run, a repository's symlink cannot escape."""
    return [file for file in files if file.resolve().is_relative_to(workspace.resolve())]


def read_files(files: Iterable[Path]) -> dict[bytes, bytes]:
    return {os.fsencode(os.path.normpath(file)): file.read_bytes() for file in files if file.is_file()}


def has_exposed_paths(state: RunState) -> bool:
    return bool(state.plan.expose) or any(task_state.task.expose for task_state in state.graph.tasks.values())


def _list_exposed_files(state: RunState, workspace: Path) -> Iterator[Path]:
    spec_builder = CommandSpecBuilder(
        workspace, StateDirectory.from_workspace(workspace).sandbox_directory, {}, supports_mounts=True
    )
    for grants in (
        state.plan,
        *(task_state.task for task_state in state.graph.tasks.values() if task_state.task.expose),
    ):
        for path in spec_builder.list_exposed_paths(grants):
            yield workspace / path
            yield from (file for file in (workspace / path).rglob("*") if not file.is_symlink())


def write_files(root: Path, files: dict[bytes, bytes]) -> set[Path]:
    """Write `files` below `root`, and return their paths. Each write is atomic, since the run may be reading it."""
    written_paths = set()
    for name, content in files.items():
        file = root / os.path.normpath("/" + os.fsdecode(name)).lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(file, content)
        written_paths.add(file)
    return written_paths
