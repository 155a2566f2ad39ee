"""Three-way merges without a work tree, so that their cost depends on the change and not on the project."""

import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from swarm_ray.policy.insertions import is_changelog_path, is_prose_path
from swarm_ray.workspace.file_merge import FileMerge, merge_file
from swarm_ray.workspace.git import COMMITTER_EMAIL, COMMITTER_NAME, Blob, Git, encode_commit_message

_BASE_STAGE, _OUR_STAGE, _THEIR_STAGE = "123"


@dataclass(frozen=True)
class MergeConflict:
    paths: tuple[str, ...]


@dataclass
class TreeMerge:
    """The result of a merge: `tree` with `edits` applied.

    A text file in `conflicts` has conflict markers. In any other conflict our version is kept, unless we deleted the
    file. `file_merges` has the conflicts in which both sides modified a text file.
    """

    tree: str
    edits: dict[str, Blob | None] = field(default_factory=dict)
    new_contents: dict[str, bytes] = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)
    file_merges: dict[str, FileMerge] = field(default_factory=dict)

    def create_commit(
        self, git: Git, parents: Sequence[str], message: str, resolutions: Mapping[str, bytes] | None = None
    ) -> str:
        """Commit the result. `resolutions` replaces the content of files in `file_merges`."""
        if not self.edits:
            return git.commit_tree(self.tree, message, *parents)
        contents = {**self.new_contents, **(resolutions or {})}
        return commit_edits(git, parents, self.edits, message, contents, tree=self.tree)


def merge_three_way(git: Git, base: str, ours: str, theirs: str, message: str) -> str | MergeConflict:
    """Merge the changes from `base` to `theirs` into `ours`. Return the merge commit, or the conflicting paths."""
    merge = merge_trees(git, *attach_to_base(git, base, ours, theirs))
    if merge.conflicts:
        return MergeConflict(tuple(merge.conflicts))
    return merge.create_commit(git, [ours, theirs], message)


def attach_to_base(git: Git, base: str, ours: str, theirs: str) -> tuple[str, str]:
    """Return commits with the trees of `ours` and `theirs` whose merge base is `base`."""
    if git.run_for_text("merge-base", "--all", ours, theirs, allowed_exit_codes=(0, 1)) == base:
        return ours, theirs
    return git.commit_tree(f"{ours}^{{tree}}", "Ours", base), git.commit_tree(f"{theirs}^{{tree}}", "Theirs", base)


def merge_trees(git: Git, ours: str, theirs: str, *, joins_prose: bool = False) -> TreeMerge:
    """Merge the commits `ours` and `theirs`, following renames.

    With `joins_prose`, lines that both sides insert at one position of a prose file are all kept.
    """
    tree, *records = _run_merge_tree(git, ours, theirs)
    merge = TreeMerge(tree)
    stages_by_path: dict[str, dict[str, Blob]] = defaultdict(dict)
    displaced_paths = set()
    for record in records:
        header, _, name = record.partition("\t")
        mode, blob_id, stage = header.split()
        # Git renames a file to `path~commit` if the other side has a directory or a symlink at `path`.
        path = re.sub(f"~({ours}|{theirs})$", "", name)
        if path != name:
            merge.edits[name] = None
            displaced_paths.add(path)
        stages_by_path[path][stage] = Blob(mode, blob_id)
    for path, stages in sorted(stages_by_path.items()):
        base_blob, our_blob, their_blob = map(stages.get, (_BASE_STAGE, _OUR_STAGE, _THEIR_STAGE))
        is_displaced = path in displaced_paths
        if (
            our_blob
            and their_blob
            and not is_displaced
            and (file_merge := merge_file(git, base_blob, our_blob, their_blob))
        ):
            # Two new files are not one document, unless it is a list of entries.
            is_prose = joins_prose and (is_prose_path(path) if base_blob else is_changelog_path(path))
            is_resolved = file_merge.has_only_insertions and (is_prose or (base_blob and not file_merge.insertions))
            merge.edits[path] = Blob(file_merge.mode, "")
            merge.new_contents[path] = file_merge.join_prose() if is_resolved else file_merge.content_with_markers
            if is_resolved:
                continue
            if base_blob:
                merge.file_merges[path] = file_merge
        elif our_blob or (base_blob and their_blob and not is_displaced):
            merge.edits[path] = our_blob or their_blob
        merge.conflicts.append(path)
    return merge


def _run_merge_tree(git: Git, ours: str, theirs: str) -> list[str]:
    """Return the id of the merged tree, followed by the index records of the paths that git left unmerged."""
    result = git.run_unchecked(
        "-c", "merge.directoryRenames=false", "merge-tree", "--write-tree", "--no-messages", "-z", ours, theirs
    )
    if result.returncode in (0, 1) and result.stdout:
        return list(filter(None, os.fsdecode(result.stdout).split("\0")))
    return _merge_in_index(git, ours, theirs)


def _merge_in_index(git: Git, ours: str, theirs: str) -> list[str]:
    """Do the work of `_run_merge_tree` without rename detection, for git before 2.38."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        git = git.with_env(GIT_INDEX_FILE=Path(temporary_directory, "index"))
        git.run("read-tree", "-i", "-m", "--aggressive", git.run_for_text("merge-base", ours, theirs), ours, theirs)
        records = git.run_for_records("ls-files", "--unmerged", "-z")
        git.stage_blobs(dict.fromkeys(record.partition("\t")[2] for record in records))
        return [git.run_for_text("write-tree"), *records]


def commit_edits(
    git: Git,
    parents: Sequence[str],
    edits: Mapping[str, Blob | None],
    message: str,
    new_contents: Mapping[str, bytes] | None = None,
    *,
    tree: str = "",
) -> str:
    """Create a commit of `tree`, or else the tree of the first of `parents`, with `edits` applied.

    `new_contents` has the content of each path in `edits` whose blob is not stored yet.
    """
    committer = f"{COMMITTER_NAME} <{COMMITTER_EMAIL}> {int(time.time())} +0000"
    commands = [
        f"commit refs/merge\nmark :1\ncommitter {committer}\n".encode(),
        encode_import_data(encode_commit_message(message)),
        f"from {parents[0]}\n".encode(),
        *(f"merge {parent}\n".encode() for parent in parents[1:]),
        f'M 040000 {tree} ""\n'.encode() if tree else b"",
        *(os.fsencode(f"D {quote_import_path(path)}\n") for path, blob in edits.items() if blob is None),
    ]
    for path, blob in edits.items():
        if blob and new_contents and path in new_contents:
            commands.append(os.fsencode(f"M {blob.mode} inline {quote_import_path(path)}\n"))
            commands.append(encode_import_data(new_contents[path]))
        elif blob:
            commands.append(os.fsencode(f"M {blob.mode} {blob.id} {quote_import_path(path)}\n"))
    commands.append(b"\nget-mark :1\nreset refs/merge\n")  # The reset leaves no ref to write, and so no stale lock.
    return git.run_for_text("fast-import", "--quiet", stdin=b"".join(commands))


def encode_import_data(content: bytes) -> bytes:
    """Return the `data` command of `git fast-import` for `content`."""
    return b"data %d\n%s\n" % (len(content), content)


def quote_import_path(path: str) -> str:
    """Quote `path` for `git fast-import`."""
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
