"""Imports the history of the user's HEAD for checkouts, and caches it in the store.

A cache entry is a directory with packs and a manifest. It is published by a rename and never modified, so entries and
checkouts share packs through hard links, and any entry can be evicted and imported again.
"""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from loguru import logger

from swarm_ray.policy.byproducts import is_disposable_path
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.path_patterns import is_path_in_scope
from swarm_ray.workspace import ignore
from swarm_ray.workspace.filtered_history import write_filtered_history
from swarm_ray.workspace.git import Git, GitError, create_isolated_git, fsync_path, write_git_directory
from swarm_ray.workspace.large_objects import link_loose_objects, link_or_copy_file, list_large_objects
from swarm_ray.workspace.snapshot import Snapshot
from swarm_ray.workspace.user_repository import UserRepository, open_user_repository

MAX_COMMIT_COUNT = 5000
_REDUCED_COMMIT_COUNT = 100
_MAX_ENTRY_COUNT = 4  # Of each kind of imported history. One snapshot is kept, since each may hold all files.
_MAX_PACK_COUNT = 30
_MANIFEST_NAME = "manifest.json"
_OBJECT_ID_LENGTH = 40  # The store uses SHA-1.


@dataclass(frozen=True)
class HistorySource:
    """The `workspace` whose history is imported, and the patterns of the files that the run exposes."""

    workspace: Path
    exposed_patterns: tuple[str, ...] = ()


class History(msgspec.Struct, frozen=True):
    """The manifest of a cache entry. `shallow_commits` are those whose parents are absent.

    An imported history also lists the user's `commits` that it includes, and the `paths` that any of them contains. If
    it is filtered, `commits` contains only the newest commit, and `filter_key` identifies the excluded content.
    """

    head: str
    shallow_commits: tuple[str, ...] = ()
    commits: tuple[str, ...] = ()
    paths: tuple[bytes, ...] = ()
    filter_key: str = ""


class HistoryTransfer(msgspec.Struct, frozen=True):
    """A `history` for another node. `files` maps each object file's path to its content, or None if the node has it."""

    history: History
    files: dict[str, bytes | None]


class HistoryCache:
    """The imported histories in the store that `git` runs in."""

    def __init__(self, git: Git) -> None:
        self._git = git
        self._directory = git.cwd / "history"

    def export_history(
        self, snapshot: Snapshot, source: HistorySource | None, objects_directory: Path | None
    ) -> History:
        """Import the history of `snapshot` if necessary, and link its packs and the snapshot's to `objects_directory`.

        The head is the snapshot itself if `source` is None, or has no history that can be imported.
        """
        with acquire_inheritable_lock(self._git.cwd / "history.lock"):
            entry = self._ensure_snapshot_entry(snapshot, source)
            if objects_directory:
                _link_objects(entry, objects_directory)
            return _read_manifest(entry)

    def list_object_files(self) -> dict[str, Path]:
        """Map the path that each object file has in an entry of any snapshot to one such file."""
        entries = self._directory.glob("snapshot-*")
        return {path: file for entry in entries for path, file in _list_object_files(entry).items()}

    def create_transfer(
        self, snapshot: Snapshot, source: HistorySource, known_paths: Collection[str]
    ) -> HistoryTransfer | None:
        """Return the history of `snapshot`, if it has one, for a node that has the object files `known_paths`."""
        with acquire_inheritable_lock(self._git.cwd / "history.lock"):
            entry = self._ensure_snapshot_entry(snapshot, source)
            if (history := _read_manifest(entry)).head == snapshot.commit:
                return None
            files = _list_object_files(entry)
            contents = {path: None if path in known_paths else file.read_bytes() for path, file in files.items()}
            return HistoryTransfer(history, contents)

    def import_transfer(self, snapshot: Snapshot, transfer: HistoryTransfer | None) -> None:
        """Make `transfer` the history that `export_history` gives for `snapshot` without a source."""
        key = compute_digest(repr((snapshot, None)))
        entry = self._directory / f"snapshot-{key}"
        with acquire_inheritable_lock(self._git.cwd / "history.lock"):
            if entry.exists() and _read_manifest(entry) == (transfer.history if transfer else History(snapshot.commit)):
                return
            known_files = self.list_object_files()

            def write_entry(git: Git) -> History:
                assert transfer
                for path, content in transfer.files.items():
                    file = git.cwd / "objects" / path
                    if content is None:
                        link_or_copy_file(known_files[path], file)
                    else:
                        file.parent.mkdir(exist_ok=True)
                        write_file_atomically(file, content)
                return transfer.history

            outdated_entry = entry.with_name("outdated")  # An earlier run withheld other files from this history.
            force_remove_path(outdated_entry)
            if entry.exists():
                entry.rename(outdated_entry)
                known_files |= _list_object_files(outdated_entry)
            if transfer:
                self._ensure_entry("snapshot", key, write_entry)
            force_remove_path(outdated_entry)

    def _ensure_snapshot_entry(self, snapshot: Snapshot, source: HistorySource | None) -> Path:
        key = compute_digest(repr((snapshot, source)))
        return self._ensure_entry("snapshot", key, partial(self._write_snapshot_entry, snapshot, source))

    def prune_entries(self) -> None:
        """Keep only the latest imported histories, from which the next run imports incrementally."""
        with acquire_inheritable_lock(self._git.cwd / "history.lock"):
            kept_entries = self._list_entries("exact")[:1] + self._list_entries("filtered")[:1]
            for entry in set(self._directory.glob("*")).difference(kept_entries):
                self._remove_entry(entry)

    def _list_entries(self, kind: str) -> list[Path]:
        """Return the entries of `kind`, most recently used first."""
        return sorted(self._directory.glob(f"{kind}-*"), key=lambda entry: entry.stat().st_mtime_ns, reverse=True)

    def _remove_entry(self, entry: Path) -> None:
        force_remove_path(entry.rename(self._directory / f"removed.{entry.name}"))

    def _ensure_entry(self, kind: str, key: str, write_entry: Callable[[Git], History]) -> Path:
        """Return the entry for `key`. If it is missing, `write_entry` fills an empty repository for it."""
        entry = self._directory / f"{kind}-{key}"
        if not entry.exists():
            staged_entry = self._directory / f"staged.{kind}"
            force_remove_path(staged_entry)
            write_git_directory(staged_entry, "ref: refs/heads/none", "fsync = objects,pack-metadata")
            try:
                history = write_entry(create_isolated_git(staged_entry).with_env(GIT_DIR=staged_entry))
                (staged_entry / _MANIFEST_NAME).write_bytes(msgspec.json.encode(history))
                for path in (_MANIFEST_NAME, "objects/pack", "objects", "."):
                    fsync_path(staged_entry / path)
                staged_entry.rename(entry)
            finally:
                force_remove_path(staged_entry)
        os.utime(entry)
        kept_count = 0 if kind == "snapshot" else _MAX_ENTRY_COUNT - 1
        for old_entry in [other for other in self._list_entries(kind) if other != entry][kept_count:]:
            self._remove_entry(old_entry)
        return entry

    def _write_snapshot_entry(self, snapshot: Snapshot, source: HistorySource | None, git: Git) -> History:
        history = History(snapshot.commit)
        revisions = [snapshot.commit]
        if source and snapshot.user_head_commit and (entry := self._import_history(snapshot, source)):
            _link_objects(entry, git.cwd / "objects")
            manifest = _read_manifest(entry)
            history = History(manifest.head, manifest.shallow_commits)
            revisions = [f"{snapshot.commit}^{{tree}}", f"^{history.head}^{{tree}}"]
        (git.cwd / "objects/info/alternates").write_text("../../../objects\n")
        if large_ids := list_large_objects(self._git.cwd / "objects"):
            large_ids &= set(git.run_for_text("rev-list", "--objects", "--no-object-names", *revisions).split())
            link_loose_objects(large_ids, self._git.cwd / "objects", git.cwd / "objects")
        write_pack(git, [*revisions, *(f"^{object_id}" for object_id in large_ids)], git.cwd / "objects")
        return history

    def _import_history(self, snapshot: Snapshot, source: HistorySource) -> Path | None:
        """Return the entry with the history of `snapshot`, or None if even its newest commit is unreadable."""
        for commit_limit in (MAX_COMMIT_COUNT, _REDUCED_COMMIT_COUNT, 1):  # Older files may be missing, or too large.
            try:
                with open_user_repository(source.workspace, snapshot.user_head_commit) as repository:
                    return self._import_commits(snapshot, source, repository, commit_limit)
            except GitError as error:
                logger.debug("Could not import {} commits of {}: {}", commit_limit, source.workspace, error)
        return None

    def _import_commits(
        self, snapshot: Snapshot, source: HistorySource, repository: UserRepository, commit_limit: int
    ) -> Path:
        """Copy the commits unmodified if none of their files is withheld from checkouts; otherwise rewrite them."""
        find_withheld_paths = partial(self._find_excluded_paths, snapshot, source)
        if not repository.prefix and len(repository.head) == _OBJECT_ID_LENGTH:
            parents_by_commit = repository.list_commits(commit_limit)
            key = compute_digest(" ".join(parents_by_commit))
            entry = self._ensure_entry("exact", key, partial(self._write_exact_entry, repository, parents_by_commit))
            if not find_withheld_paths(set(map(os.fsdecode, _read_manifest(entry).paths))):
                return entry
        commits = repository.read_first_parent_log(commit_limit)
        withheld_paths = find_withheld_paths({path for commit in commits for path in commit.edits})
        filter_key = compute_digest(repository.prefix, *sorted(withheld_paths))
        commit_ids = [commit.id for commit in commits]

        def can_extend_history(manifest: History) -> bool:
            return (
                manifest.filter_key == filter_key
                and manifest.commits[0] in commit_ids
                and not find_withheld_paths(set(map(os.fsdecode, manifest.paths)))
            )

        def write_entry(git: Git) -> History:
            previous = self._link_previous_entry("filtered", can_extend_history, git)
            new_commits = commits[commit_ids.index(previous.commits[0]) + 1 :] if previous.head else commits
            paths = {os.fsencode(path) for commit in new_commits for path in commit.edits.keys() - withheld_paths}
            return History(
                head=write_filtered_history(git, repository, new_commits, withheld_paths, previous.head),
                commits=tuple(commit_ids[-1:]),
                paths=tuple(paths.union(previous.paths)),
                filter_key=filter_key,
            )

        # The key includes the rules, because an extended entry also has older commits than `commits`.
        key = compute_digest(filter_key, *commit_ids, repr((snapshot.ignore_rules, source)))
        return self._ensure_entry("filtered", key, write_entry)

    def _link_previous_entry(self, kind: str, can_extend_history: Callable[[History], bool], git: Git) -> History:
        """Link the packs of an entry that `can_extend_history` accepts to `git`. Return its manifest, if any."""
        for entry in self._list_entries(kind):
            manifest = _read_manifest(entry)
            if len(list(entry.glob("objects/pack/*.pack"))) < _MAX_PACK_COUNT and can_extend_history(manifest):
                _link_objects(entry, git.cwd / "objects")
                return manifest
        return History("")

    def _write_exact_entry(
        self, repository: UserRepository, parents_by_commit: dict[str, list[str]], git: Git
    ) -> History:
        """Pack the commits in `parents_by_commit`, reusing the packs of an entry whose head is among them."""
        previous = self._link_previous_entry("exact", lambda manifest: manifest.head in parents_by_commit, git)
        known_commits = set(previous.commits)
        new_commits = [commit for commit in parents_by_commit if commit not in known_commits]
        commits = known_commits.union(new_commits)
        shallow_commits = {
            commit
            for commit in commits
            if (
                not commits.issuperset(parents_by_commit[commit]) or commit in repository.shallow_commits
                if commit in parents_by_commit
                else commit in previous.shallow_commits
            )
        }
        paths = repository.list_paths(new_commits, shallow_commits.intersection(new_commits))
        repository.pack_commits(new_commits, previous.head, git.cwd / "objects", self._git.cwd / "objects")
        return History(
            head=repository.head,
            shallow_commits=tuple(sorted(shallow_commits)),
            commits=tuple(commits),
            paths=tuple({*previous.paths, *map(os.fsencode, paths)}),
        )

    def _find_excluded_paths(self, snapshot: Snapshot, source: HistorySource, paths: set[str]) -> set[str]:
        """Return the `paths` that are exposed, and the ignored ones that `snapshot` omits and that may be secret.

        An ignored file may be secret if it is named like `.env`, or if it exists in the workspace and is not a cache.
        """
        exposed_paths = {path for path in paths if is_path_in_scope(source.exposed_patterns, path)}
        absent_paths = [
            path
            for path in paths.difference(self._git.list_files(snapshot.commit))
            if "/.env" in f"/{path}" or (not is_disposable_path(path) and os.path.lexists(source.workspace / path))
        ]
        return exposed_paths | ignore.match_rules(self._git, snapshot.ignore_rules, absent_paths)


def write_pack(git: Git, revisions: Sequence[str], objects_directory: Path, *, is_durable: bool = True) -> None:
    """Write the objects that `revisions` select as a pack in `objects_directory`."""
    options = () if is_durable else ("-c", "core.fsync=none")
    git.run(
        *options,
        *("pack-objects", "--revs", "--window=0", "--compression=1", "--non-empty", "-q"),
        str(objects_directory / "pack/pack"),
        stdin="".join(f"{revision}\n" for revision in revisions).encode(),
    )


def _read_manifest(entry: Path) -> History:
    return msgspec.json.decode((entry / _MANIFEST_NAME).read_bytes(), type=History)


def _link_objects(entry: Path, objects_directory: Path) -> None:
    (objects_directory / "pack").mkdir(parents=True, exist_ok=True)
    for path, file in _list_object_files(entry).items():
        link_or_copy_file(file, objects_directory / path)


def _list_object_files(entry: Path) -> dict[str, Path]:
    """Return the packs and loose objects of `entry`, by their path in its objects directory."""
    files = (*entry.glob("objects/pack/pack-*"), *entry.glob("objects/??/*"))
    return {f"{file.parent.name}/{file.name}": file for file in files}
