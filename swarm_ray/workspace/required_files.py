"""Finding the files that an attempt's change requires, although they are ignored or look generated."""

import re
import sqlite3
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path, PurePosixPath

from swarm_ray.schema.plan import Task
from swarm_ray.workspace.commit_reader import CommitReader

MAX_INSPECTED_BYTES = 256 * 2**20
_SOURCE_PATTERN = re.compile(r"\.(py|[cm]?[jt]sx?|vue|svelte|rb|php|go|rs|java|kt|cs|swift|lua|sh|[ch](pp)?|cc|s?css)$")
_OUTPUT_DIRECTORY_PATTERN = re.compile(r"(^|/)(dist|build|out|target|coverage|htmlcov|vendor)/")
_DATABASE_PATTERN = re.compile(r"\.(db|sqlite3?)$")
_IMPORT_PATTERN = re.compile(r"\b(import|from|require\w*|include\w*|source|use|using|mod|load)\b|^\s*(\. |\"\S+\"$)")
_MIGRATION_PATTERN = re.compile(r"migrat|alembic", re.IGNORECASE)
_PACKAGE_STEMS = ("__init__", "index", "mod")
_SQLITE_SIGNATURE = b"SQLite format 3\0"


def find_imported_sources(
    tree: Path,
    base: CommitReader,
    dropped_paths: Collection[str],
    changed_paths: Collection[str],
    is_explicit_write: Callable[[str], bool],
) -> set[str]:
    """Return the source files among `dropped_paths` that a new line of `changed_paths` imports, also indirectly.

    A file that a command wrote is omitted if it looks like build output.
    """
    candidates = {
        path
        for path in filter(_SOURCE_PATTERN.search, dropped_paths)
        if is_explicit_write(path) or not _OUTPUT_DIRECTORY_PATTERN.search(path)
    }
    if not candidates:
        return set()
    sources = [PurePosixPath(path) for path in (*base.files, *changed_paths) if _SOURCE_PATTERN.search(path)]
    source_keys = {source.with_suffix("").parts[1:] for source in sources if source.parts[0] == "src"}
    candidates = {
        path
        for path in candidates
        if is_explicit_write(path) or PurePosixPath(path).with_suffix("").parts[1:] not in source_keys
    }
    imported_paths: set[str] = set()
    importers = list(filter(_SOURCE_PATTERN.search, changed_paths))
    while importers and candidates:
        importer = importers.pop()
        new_lines = set(_read_file(tree / importer).splitlines()) - set((base.read_file(importer) or b"").splitlines())
        for line in filter(_IMPORT_PATTERN.search, (line.decode(errors="replace") for line in new_lines)):
            words = set(re.findall(r"[\w-]+", line))
            matches = {path for path in candidates if _is_module_imported(words, importer, path)}
            candidates -= matches
            imported_paths |= matches
            importers += matches
    return imported_paths


def find_migrated_databases(
    tree: Path, base: CommitReader, touched_paths: Collection[str], changed_paths: Collection[str], task: Task
) -> set[str]:
    """Return the existing databases among `touched_paths` that the attempt migrated, rather than only used.

    That is so if the SQLite schema changed, if the task's command or one of `changed_paths` is named as a migration,
    or if its description asks to migrate that file.
    """
    databases = set(filter(_DATABASE_PATTERN.search, touched_paths))
    if databases and any(map(_MIGRATION_PATTERN.search, (task.command, *changed_paths))):
        return databases
    return {
        path
        for path in databases
        if (PurePosixPath(path).name in task.description and _MIGRATION_PATTERN.search(task.description))
        or _read_schema(_read_file(tree / path)) != _read_schema(base.read_file(path) or b"")
    }


def _is_module_imported(words: set[str], importer: str, path: str) -> bool:
    """Return whether an import statement in `importer` that consists of `words` refers to the file `path`."""
    module = PurePosixPath(path)
    if module.parent.name in words:
        return module.stem in words or module.stem in _PACKAGE_STEMS or module.suffix == ".go"
    return module.stem in words and module.parent == PurePosixPath(importer).parent


def _read_file(file: Path) -> bytes:
    """Return the content of `file`, or nothing if it is a symlink, unreadable or over `MAX_INSPECTED_BYTES`."""
    try:
        is_readable = file.is_file(follow_symlinks=False) and file.stat().st_size <= MAX_INSPECTED_BYTES
        return file.read_bytes() if is_readable else b""
    except OSError:
        return b""


def _read_schema(content: bytes) -> set[tuple[object, ...]] | None:
    """Return the schema and the user version of the SQLite database `content`, or None if it is not one."""
    if not content.startswith(_SQLITE_SIGNATURE):
        return None
    try:
        with closing(sqlite3.connect(":memory:")) as connection:
            # Bytes 18 and 19 select the journal mode. An in-memory database cannot use a write-ahead log.
            connection.deserialize(content[:18] + b"\1\1" + content[20:])
            return {*connection.execute("SELECT sql FROM sqlite_master"), *connection.execute("PRAGMA user_version")}
    except sqlite3.Error:
        return None
