"""Held-out files in the store: a commit of their own, which is an ancestor of no commit that a model can read."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from swarm_ray.policy.byproducts import is_disposable_path
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.path_patterns import is_glob, is_path_in_scope
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.git import EXECUTABLE_MODE, REGULAR_MODE, Blob, Git
from swarm_ray.workspace.merge import commit_edits
from swarm_ray.workspace.snapshot import commit_snapshot_tree

MIN_COPY_BYTES = 20  # Shorter content, such as that of an `__init__.py`, matches by coincidence.
MIN_PARTIAL_COPY_RATIO = 0.8
_SEARCHED_LINE_COUNT = 3


class HeldOutCopy(NamedTuple):
    """The readable file `path` has most lines of the file `held_out_path`, or all of them if `is_complete`."""

    path: str
    held_out_path: str
    is_complete: bool


def resolve_held_out_files(workspace: Path, entries: Sequence[str]) -> tuple[dict[str, Path], list[str]]:
    """Return the source file of each held-out path, and the patterns that cover those paths.

    An entry outside `workspace` is mapped to its base name in the root. Raises `SwarmError` if an entry matches no
    file, or if such a mapping collides with another file.
    """
    sources: dict[str, Path] = {}
    patterns: list[str] = []
    for entry in entries:
        absolute_path = Path(os.path.normpath(workspace / os.path.expanduser(entry)))  # noqa: PTH111
        if workspace.is_relative_to(absolute_path) or {".git", ".swarm"} & set(Path(entry).parts):
            raise SwarmError(f'held_out.files has "{entry}". Name only the files or directories of the checks.')
        is_inside = absolute_path.is_relative_to(workspace)
        root = workspace if is_inside else Path(absolute_path.anchor)
        pattern = str(absolute_path.relative_to(root))
        matches = sorted(root.glob(pattern.replace("[", "[[]"))) if is_glob(entry) else [absolute_path]
        files = {
            path: file
            for match in matches
            for file in _iter_files(match)
            if not is_disposable_path(path := str(file.relative_to(workspace if is_inside else match.parent)))
            if not path.startswith(".swarm/")
        }
        if not files:
            raise SwarmError(f'held_out.files has "{entry}", which matches no file. Paths are relative to {workspace}.')
        for path, file in files.items():
            if sources.setdefault(path, file) != file or (not is_inside and os.path.lexists(workspace / path)):
                raise SwarmError(f"The held-out file {file} is copied to {path}, which already exists. Rename one.")
        patterns += [pattern] if is_inside else files
    return sources, patterns


def _iter_files(path: Path) -> Iterator[Path]:
    return filter(Path.is_file, [path, *sorted(path.rglob("*"))])


@wrap_in_thread
def commit_held_out_files(git: Git, sources: Mapping[str, Path]) -> str:
    """Return a parentless commit with the content of each of `sources`. Raises `SwarmError` if one is unreadable."""
    blobs = {}
    for path, file in sources.items():
        try:
            blob_id = git.run_for_text("hash-object", "-w", "--stdin", stdin=file.read_bytes())
        except OSError as error:
            raise SwarmError(f"The held-out file {file} cannot be read: {error.strerror}.") from None
        blobs[path] = Blob(EXECUTABLE_MODE if file.stat().st_mode & 0o100 else REGULAR_MODE, blob_id)
    return _commit_without_parents(git, "--empty", blobs)


def remove_withheld_paths(git: Git, commit: str, patterns: Sequence[str]) -> str:
    """Return `commit` if it has no file that `patterns` match, or else a parentless commit of its other files."""
    paths = [path for path in git.list_files(commit) if is_path_in_scope(patterns, path)] if patterns else []
    return _commit_without_parents(git, commit, dict.fromkeys(paths)) if paths else commit


def _commit_without_parents(git: Git, base_tree: str, edits: Mapping[str, Blob | None]) -> str:
    with tempfile.TemporaryDirectory() as temporary_directory:
        git = git.with_env(GIT_INDEX_FILE=Path(temporary_directory, "index"))
        git.run("read-tree", base_tree)
        git.stage_blobs(edits)
        return commit_snapshot_tree(git, git.run_for_text("write-tree"))


@wrap_in_thread
def add_held_out_files(git: Git, commit: str, held_out_commit: str) -> str:
    """Return a child of `commit` that also has the files of `held_out_commit`."""
    return commit_edits(git, [commit], git.list_blobs(held_out_commit), "Add the held-out files")


@wrap_in_thread
def find_held_out_copies(git: Git, snapshot: str, held_out_commit: str) -> list[HeldOutCopy]:
    """Return the files of `snapshot` that repeat a file of `held_out_commit`, ignoring indentation and line order."""
    copies = []
    for held_out_path, (_, content) in read_commit_files(git, held_out_commit).items():
        lines = split_distinct_lines(content)
        total_bytes = sum(map(len, lines))
        if total_bytes < MIN_COPY_BYTES:
            continue
        longest_lines = b"\n".join(sorted(sorted(lines), key=len)[-_SEARCHED_LINE_COUNT:])
        matches = git.run("grep", "-alzF", "-f", "-", snapshot, "--", stdin=longest_lines, allowed_exit_codes=(0, 1))
        for match in matches.split(b"\0")[:-1]:
            path = os.fsdecode(match).removeprefix(f"{snapshot}:")
            copied_bytes = sum(map(len, lines & split_distinct_lines(git.read_file(snapshot, path) or b"")))
            if copied_bytes >= MIN_PARTIAL_COPY_RATIO * total_bytes:
                copies.append(HeldOutCopy(path, held_out_path, is_complete=copied_bytes == total_bytes))
    return copies


def read_commit_files(git: Git, commit: str) -> dict[str, tuple[Blob, bytes]]:
    """Return the blob and the content of each file of `commit`, by path."""
    blobs = git.list_blobs(commit)
    contents = git.read_blobs([blob.id for blob in blobs.values()])
    return {path: (blob, content) for (path, blob), content in zip(blobs.items(), contents, strict=True)}


def split_distinct_lines(content: bytes) -> set[bytes]:
    """Return the distinct non-blank lines of `content`, stripped. NUL, invalid in a pattern, also ends a line."""
    return {line.strip() for line in content.replace(b"\0", b"\n").splitlines()} - {b""}
