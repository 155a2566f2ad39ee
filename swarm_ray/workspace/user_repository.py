"""Reads the commits of the user's repository without its config, refs, hooks or remotes, so nothing is ever fetched."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from swarm_ray.workspace.git import (
    SAFE_DIRECTORY_OPTIONS,
    Blob,
    Git,
    GitError,
    create_isolated_git,
    write_git_directory,
)
from swarm_ray.workspace.large_objects import link_loose_objects, list_large_objects

_MAX_FILTERED_COMMIT_COUNT = 1000  # Rewriting a commit is much slower than copying it.
MAX_PACK_BYTES = 256 << 20
_SHA256_ID_LENGTH = 64
_SHA256_CONFIG = "[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"
_LOG_FORMAT = "%H%x00author %an <%ae> %ad%ncommitter %cn <%ce> %cd%x00%B"


@dataclass
class LoggedCommit:
    """A commit and its `edits` to its first parent. `signatures` are its `author` and `committer` lines."""

    id: str
    signatures: str
    message: str
    edits: dict[str, Blob | None]


@dataclass(frozen=True)
class UserRepository:
    """The commits reachable from `head`. `prefix` is the workspace's relative path: empty, or ending in "/"."""

    git: Git
    head: str
    prefix: str
    shallow_commits: frozenset[str]

    def list_commits(self, limit: int) -> dict[str, list[str]]:
        """Map each of the newest `limit` commits to its parents."""
        lines = self.git.run_for_text("rev-list", "--parents", f"--max-count={limit}", self.head, "--").splitlines()
        return {commit: parents for commit, *parents in map(str.split, lines)}

    def list_paths(self, commits: Iterable[str], boundary_commits: Iterable[str]) -> set[str]:
        """Return the paths that `commits` change, and all the paths of `boundary_commits`."""
        options = ("--stdin", "--no-commit-id", "--root", "-r", "-c", "-z", "--name-only", "--no-renames")
        output = self.git.run("diff-tree", *options, stdin=_join_lines(commits))
        return set(filter(None, os.fsdecode(output).split("\0"))).union(*map(self.git.list_files, boundary_commits))

    def pack_commits(self, commits: list[str], known_commit: str, objects_directory: Path, store_objects: Path) -> None:
        """Write `commits` and their files, except those of `known_commit`, as a pack in `objects_directory`.

        A large file that the objects directory `store_objects` has is linked from there instead.
        Raises `GitError` if an object is missing, or if several `commits` need more than `MAX_PACK_BYTES`.
        """
        # Trees are listed rather than commits, because git walks all ancestors as soon as a revision is excluded.
        trees = [f"{commit}^{{tree}}" for commit in commits] + ([f"^{known_commit}^{{tree}}"] if known_commit else [])
        object_list = _join_lines(commits) + self.git.run("rev-list", "--objects", "--stdin", stdin=_join_lines(trees))
        sizes = self.git.run("cat-file", "--batch-check=%(objectsize:disk)", stdin=_strip_paths(object_list))
        if len(commits) > 1 and sum(map(int, sizes.split())) > MAX_PACK_BYTES:
            raise GitError(f"{len(commits)} commits need more than {MAX_PACK_BYTES} bytes.")
        lines = object_list.splitlines(keepends=True)
        large_ids = list_large_objects(store_objects).intersection(line[:40].decode() for line in lines)
        link_loose_objects(large_ids, store_objects, objects_directory)
        object_list = b"".join(line for line in lines if line[:40].decode() not in large_ids)
        options = ("--window=2", "--compression=1", "--delta-base-offset", "--non-empty", "-q")
        self.git.with_env(GIT_OBJECT_DIRECTORY=objects_directory, GIT_ALTERNATE_OBJECT_DIRECTORIES="objects").run(
            "pack-objects", *options, str(objects_directory / "pack/pack"), stdin=object_list
        )

    def read_first_parent_log(self, limit: int) -> list[LoggedCommit]:
        """Return the newest first-parent commits that change the workspace, oldest first, with paths relative to it.

        The edits of the oldest commit are its whole tree.
        """
        path_options = (f"--relative={self.prefix}", self.head, "--", self.prefix) if self.prefix else (self.head, "--")
        records = iter(
            self.git.run_for_records(
                *("log", "--first-parent", "--diff-merges=first-parent", "--raw", "--no-abbrev", "--no-renames", "-z"),
                *("--date=raw", f"--format={_LOG_FORMAT}", f"--max-count={min(limit, _MAX_FILTERED_COMMIT_COUNT)}"),
                *path_options,
            )
        )
        commits: list[LoggedCommit] = []
        for record in records:
            if record.lstrip().startswith(":"):
                _, mode, _, blob_id, status = record.split()
                commits[-1].edits[next(records)] = None if status == "D" else Blob(mode, blob_id)
            else:
                commits.append(LoggedCommit(record.strip(), next(records), next(records), {}))
        if commits:
            commits[-1].edits = {**self.git.list_blobs(f"{commits[-1].id}:{self.prefix}")}
        return commits[::-1]


@contextmanager
def open_user_repository(workspace: Path, head: str) -> Iterator[UserRepository]:
    """Yield a temporary repository that shares the objects of the repository containing `workspace`."""

    def query_path(*args: str) -> str:
        return create_isolated_git(workspace).run_for_text(*SAFE_DIRECTORY_OPTIONS, "rev-parse", *args)

    common_directory = (workspace / query_path("--git-common-dir")).resolve()
    shallow_file = common_directory / "shallow"
    shallow_commits = shallow_file.read_text().split() if shallow_file.is_file() else []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_git_directory(directory, "ref: refs/heads/none", "bare = true\nfsync = objects,pack-metadata")
        if len(head) == _SHA256_ID_LENGTH:
            (directory / "config").write_text(_SHA256_CONFIG)
        (directory / "objects/info/alternates").write_bytes(os.fsencode(common_directory / "objects") + b"\n")
        if shallow_commits:
            (directory / "shallow").write_bytes(_join_lines(shallow_commits))
        git = create_isolated_git(directory).with_env(GIT_DIR=directory, GIT_LITERAL_PATHSPECS="1")
        yield UserRepository(git, head, query_path("--show-prefix"), frozenset(shallow_commits))


def _strip_paths(object_list: bytes) -> bytes:
    """Return only the object ids from the output of `git rev-list --objects`."""
    return re.sub(rb" .*", b"", object_list)


def _join_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
