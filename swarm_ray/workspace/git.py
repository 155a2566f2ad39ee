"""A wrapper for the git program, isolated from the user's configuration, hooks, attributes and GIT_* variables."""

import io
import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.overlay_mount import get_join_argv

COMMITTER_NAME = "swarm-ray"
COMMITTER_EMAIL = "swarm-ray@localhost"
SYMLINK_MODE = "120000"
REGULAR_MODE = "100644"
EXECUTABLE_MODE = "100755"
SUBMODULE_MODE = "160000"
SAFE_DIRECTORY_OPTIONS = ("-c", "safe.directory=*")
DISABLE_HOOKS_OPTIONS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=")

_MAX_PATHSPEC_COUNT = 20  # Git matches each pathspec against each index entry.
# info/attributes takes precedence over every .gitattributes, so no file is ever converted or filtered.
_ATTRIBUTES = "* -text !eol !crlf !filter !ident !working-tree-encoding !diff !merge\n"
_CONFIG_TEMPLATE = """\
[core]
repositoryFormatVersion = 0
fileMode = true
protectNTFS = false
quotePath = false
looseCompression = 1
{}
[gc]
auto = 0
[index]
version = 4
"""
# Git before 2.36 supports only fsyncObjectFiles; later versions accept it with a deprecation warning.
_FSYNC_SETTINGS = "fsync = committed,loose-object\nfsyncObjectFiles = true"
_ISOLATED_ENV = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": COMMITTER_NAME,
    "GIT_AUTHOR_EMAIL": COMMITTER_EMAIL,
    "GIT_COMMITTER_NAME": COMMITTER_NAME,
    "GIT_COMMITTER_EMAIL": COMMITTER_EMAIL,
}


class GitError(SwarmError):
    """The git executable is missing or a git command failed, for example because the disk is full."""


class Blob(NamedTuple):
    """A file in a git tree: its mode and its object id."""

    mode: str
    id: str


class Delta(NamedTuple):
    """The versions of one path in two trees. None means that the path is absent."""

    old: Blob | None
    new: Blob | None


@dataclass(frozen=True)
class Git:
    """Runs git synchronously, with a fixed working directory and environment."""

    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict)
    lock_descriptors: tuple[int, ...] = ()  # Inherited, so that the locks stay held if git outlives a killed parent.

    def with_env(self, **env: str | Path) -> Git:
        return replace(self, env={**self.env, **{name: str(value) for name, value in env.items()}})

    def with_work_tree(self, work_tree: Path, index_path: Path, *lock_descriptors: int) -> Git:
        """Return a copy that uses `work_tree` and `index_path`, and whose processes inherit `lock_descriptors`."""
        return replace(
            self.with_env(GIT_WORK_TREE=work_tree, GIT_INDEX_FILE=index_path),
            cwd=work_tree,
            lock_descriptors=self.lock_descriptors + lock_descriptors,
        )

    def run_unchecked(
        self, *args: str, stdin: bytes = b"", stdout: IO[bytes] | int = subprocess.PIPE
    ) -> subprocess.CompletedProcess[bytes]:
        """Run git and return its result, whatever the exit code. Raises `GitError` if git cannot start."""
        try:
            return subprocess.run(
                [*get_join_argv(self.cwd), "git", *DISABLE_HOOKS_OPTIONS, *args],
                input=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                cwd=self.cwd,
                env={"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C", **self.env},
                pass_fds=self.lock_descriptors,
                start_new_session=True,  # The run handles Ctrl-C: SIGINT must not interrupt git during a write.
            )
        except OSError as error:
            advice = "" if shutil.which("git") else " Install git 2.34 or newer."
            raise GitError(f"Could not start git in {self.cwd}: {error}.{advice}") from error

    def run(self, *args: str, stdin: bytes = b"", allowed_exit_codes: tuple[int, ...] = (0,)) -> bytes:
        """Run git and return its stdout. Raises `GitError` if the exit code is not in `allowed_exit_codes`."""
        result = self.run_unchecked(*args, stdin=stdin)
        if result.returncode not in allowed_exit_codes:
            error_lines = [
                line for line in result.stderr.decode(errors="replace").splitlines() if "deprecated" not in line
            ]
            subcommand = args[2] if args[0] == "-c" else args[0]
            raise GitError(f"git {subcommand} failed in {self.cwd}: {' '.join(error_lines[-5:])}")
        return result.stdout

    def run_for_text(self, *args: str, stdin: bytes = b"", allowed_exit_codes: tuple[int, ...] = (0,)) -> str:
        """Run git and return its stdout as text, without the final newline."""
        return os.fsdecode(self.run(*args, stdin=stdin, allowed_exit_codes=allowed_exit_codes)).removesuffix("\n")

    def run_for_records(
        self, *args: str, stdin: Iterable[str] = (), allowed_exit_codes: tuple[int, ...] = (0,)
    ) -> list[str]:
        """Run a git command whose stdin and stdout are NUL-terminated records, and return the output records."""
        input_bytes = os.fsencode("".join(f"{record}\0" for record in stdin))
        return os.fsdecode(self.run(*args, stdin=input_bytes, allowed_exit_codes=allowed_exit_codes)).split("\0")[:-1]

    def diff_trees(self, old: str, new: str) -> dict[str, Delta]:
        """Return the delta of each path that differs between `old` and `new`. Renames are not detected."""
        if old == new:
            return {}
        records = self.run_for_records("diff-tree", "-r", "-z", "--no-renames", old, new, "--")
        return {path: _parse_delta(header) for header, path in zip(records[::2], records[1::2], strict=True)}

    def list_dirty_files(self, paths: Collection[str] | None = None) -> dict[str, Delta]:
        """Return the delta from the index of each file that may have changed. The ids of new versions are null.

        `paths`, if given, includes every file that may have changed, which avoids scanning the other files.
        """
        if paths is not None and not paths:
            return {}
        pathspecs = [f":(literal){path}" for path in paths] if paths and len(paths) <= _MAX_PATHSPEC_COUNT else []
        records = self.run_for_records("diff-files", "-z", "--ignore-submodules=none", "--", *pathspecs)
        return {path: _parse_delta(header) for header, path in zip(records[::2], records[1::2], strict=True)}

    def get_tree_id(self, commit: str) -> str:
        if content := self._read_loose_object("commit", commit):
            return content.removeprefix(b"tree ").partition(b"\n")[0].decode()
        return self.run_for_text("rev-parse", f"{commit}^{{tree}}")

    def read_object(self, object_type: str, object_id: str) -> bytes:
        return self._read_loose_object(object_type, object_id) or self.run("cat-file", object_type, object_id)

    def _read_loose_object(self, object_type: str, object_id: str) -> bytes | None:
        """Return the content of `object_id` without a subprocess, or None unless it is a loose `object_type`."""
        with suppress(KeyError, OSError, zlib.error):
            data = zlib.decompress(Path(self.env["GIT_DIR"], "objects", object_id[:2], object_id[2:]).read_bytes())
            if data.startswith(f"{object_type} ".encode()):
                return data.partition(b"\0")[2]
        return None

    def list_files(self, commit: str) -> list[str]:
        return self.run_for_records("ls-tree", "-r", "-z", "--name-only", commit)

    def iter_tree_entries(self, commit: str) -> Iterator[tuple[str, Blob, int | None]]:
        """Yield the path, blob and size in bytes of each file in `commit`. The size of a submodule is None."""
        for record in self.run_for_records("ls-tree", "-r", "-l", "-z", commit):
            header, _, path = record.partition("\t")
            mode, _, blob_id, size = header.split()
            yield path, Blob(mode, blob_id), int(size) if size.isdigit() else None

    def list_blobs(self, revision: str) -> dict[str, Blob]:
        """Map each path in the commit or tree `revision` to its mode and object id."""
        entries = (record.split("\t", 1) for record in self.run_for_records("ls-tree", "-r", "-z", revision))
        return {path: Blob(header[:6], header.rpartition(" ")[2]) for header, path in entries}

    def read_file(self, commit: str, path: str) -> bytes | None:
        """Return the content of `path` in `commit`, or None if it is not a file there."""
        result = self.run_unchecked("cat-file", "blob", f"{commit}:{path}")
        return None if result.returncode else result.stdout

    def read_blobs(self, blob_ids: list[str]) -> Iterator[bytes]:
        """Yield the content of each blob in `blob_ids`, using one git process."""
        request = "".join(f"{blob_id}\n" for blob_id in blob_ids).encode()
        output = io.BytesIO(self.run("cat-file", "--batch=%(objectsize)", stdin=request) if blob_ids else b"")
        for size in output:
            yield output.read(int(size) + 1)[:-1]

    def commit_tree(self, tree: str, message: str, *parents: str) -> str:
        """Create a commit of `tree` and return its id."""
        options = [argument for parent in parents for argument in ("-p", parent)]
        return self.run_for_text("commit-tree", tree, *options, stdin=encode_commit_message(message))

    def stage_blobs(self, blobs: Mapping[str, Blob | None]) -> None:
        """Set the index entries for `blobs` without reading the work tree. None removes an entry."""
        removed = [f"0 {'0' * 40}\t{path}" for path, blob in blobs.items() if blob is None]
        written = [f"{blob.mode} {blob.id}\t{path}" for path, blob in blobs.items() if blob]
        if blobs:
            self.run_for_records("update-index", "-z", "--index-info", stdin=removed + written)

    def add_paths(self, paths: list[str]) -> None:
        """Update the index entries for `paths` from the work tree."""
        if paths:
            self.run_for_records("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=paths)


def _parse_delta(header: str) -> Delta:
    """Parse the header of one record of raw `git diff-tree` output."""
    old_mode, new_mode, old, new, status = header[1:].split()
    return Delta(None if status == "A" else Blob(old_mode, old), None if status == "D" else Blob(new_mode, new))


def encode_commit_message(message: str) -> bytes:
    return message.replace("\0", "").encode(errors="replace") + b"\n"


def create_isolated_git(cwd: Path) -> Git:
    return Git(cwd, _ISOLATED_ENV)


def open_store(path: Path) -> Git:
    """Return a `Git` instance for the store at `path`, creating the store atomically.

    Concurrent calls are safe.
    """
    if not (path / "HEAD").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.parent.name == ".swarm" and not (path.parent / ".gitignore").exists():
            (path.parent / ".gitignore").write_text("*\n")
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            staged_store = Path(temporary_directory, "git")
            write_git_directory(staged_store, "ref: refs/heads/none", _FSYNC_SETTINGS)
            for staged_path in [*staged_store.rglob("*"), staged_store]:
                fsync_path(staged_path)
            try:
                staged_store.rename(path)
            except OSError:
                if not (path / "HEAD").exists():
                    raise
        fsync_path(path.parent)
    _reset_config(path)
    return create_isolated_git(path).with_env(GIT_DIR=path)


def _reset_config(store: Path) -> None:
    """Restore the store's own git config.

    A config can name programs to run, and the existing config may have been extracted from an archive with the project.
    """
    config_path = store / "config"
    expected_config = _CONFIG_TEMPLATE.format(_FSYNC_SETTINGS).encode()
    commondir_path = store / "commondir"
    if config_path.is_file() and config_path.read_bytes() == expected_config and not commondir_path.exists():
        return
    if store.is_symlink():
        raise GitError(f"{store} is a link to a repository that swarm-ray did not make. Remove the link.")
    commondir_path.unlink(missing_ok=True)
    write_file_atomically(config_path, expected_config)


def write_git_directory(path: Path, head: str, settings: str = "") -> None:
    """Create a minimal git directory at `path`, with `head` as its HEAD and `settings` added to [core]."""
    for directory in ("objects/info", "objects/pack", "refs", "info"):
        (path / directory).mkdir(parents=True)
    (path / "config").write_text(_CONFIG_TEMPLATE.format(settings))
    (path / "info/attributes").write_text(_ATTRIBUTES)
    (path / "HEAD").write_text(f"{head}\n")


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
