"""The line-by-line merge of one text file, with the conflicts in which both sides only insert lines."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swarm_ray.policy.insertions import join_prose_insertions
from swarm_ray.workspace.git import SYMLINK_MODE, Blob, Git

_MAX_CONFLICT_EXIT_CODE = 127  # `git merge-file` exits with the number of conflicts, up to this.
_LABELS = ("already merged", "base", "this task")
_MARKER_SIZE = 97  # Longer than the conflict markers and heading underlines that a file may contain.
# A conflict in diff3 style whose base section is empty.
_INSERTION_PATTERN = re.compile(
    rb"(?ms)^<{N} [^\n]*\n((?:(?!\|{N})[^\n]*\n)*)\|{N} [^\n]*\n={N}\r?\n(.*?)^>{N} [^\n]*\n".replace(
        b"N", b"%d" % _MARKER_SIZE
    )
)


class Insertion(NamedTuple):
    """The lines that each side inserts at the same position."""

    ours: bytes
    theirs: bytes


@dataclass(frozen=True)
class FileMerge:
    """A merged file. If `has_only_insertions`, `segments` is its text, with an `Insertion` for each conflict."""

    mode: str
    content_with_markers: bytes
    segments: Sequence[bytes | Insertion]
    has_only_insertions: bool

    @property
    def insertions(self) -> list[Insertion]:
        return [segment for segment in self.segments if isinstance(segment, Insertion)]

    def resolve_insertions(self, resolve: Callable[[bytes, bytes], bytes]) -> bytes:
        """Return the file's content, with `resolve(ours, theirs)` in place of each insertion."""
        return b"".join(resolve(*segment) if isinstance(segment, Insertion) else segment for segment in self.segments)

    def join_prose(self) -> bytes:
        return self.resolve_insertions(join_prose_insertions)


def merge_file(git: Git, base: Blob | None, ours: Blob, theirs: Blob) -> FileMerge | None:
    """Merge the versions of a file. Return None if one is a symlink or binary."""
    if SYMLINK_MODE in (base and base.mode, ours.mode, theirs.mode):
        return None
    mode = theirs.mode if base and ours.mode == base.mode else ours.mode
    our_content, their_content, *base_content = git.read_blobs([blob.id for blob in (ours, theirs, base) if blob])
    contents = [our_content, b"".join(base_content), their_content]
    if (result := _run_merge_file(git, contents)) is None:
        return None
    content, conflict_count = result
    if not conflict_count:
        return FileMerge(mode, content, [content], has_only_insertions=True)
    # Without a final newline, appending a line would also modify the previous one.
    newline = b"\r\n" if b"\r\n" in our_content else b"\n"
    contents = [text + newline if text and not text.endswith(b"\n") else text for text in contents]
    diff3_content, conflict_count = _run_merge_file(git, contents, "--diff3", f"--marker-size={_MARKER_SIZE}") or result
    parts = _INSERTION_PATTERN.split(diff3_content)
    segments: list[bytes | Insertion] = [parts[0]]
    for index in range(1, len(parts), 3):
        segments += [Insertion(parts[index], parts[index + 1]), parts[index + 2]]
    return FileMerge(mode, content, segments, len(parts) // 3 == conflict_count < _MAX_CONFLICT_EXIT_CODE)


def _run_merge_file(git: Git, contents: Sequence[bytes], *options: str) -> tuple[bytes, int] | None:
    """Merge `contents`, in the order of `_LABELS`. Return the result and its conflict count, or None if binary."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = []
        for label, content in zip(_LABELS, contents, strict=True):
            input_file = Path(temporary_directory, label)
            input_file.write_bytes(content)
            arguments += ["-L", label, str(input_file)]
        result = git.run_unchecked("merge-file", "--stdout", *options, *arguments)
    return (result.stdout, result.returncode) if 0 <= result.returncode <= _MAX_CONFLICT_EXIT_CODE else None
