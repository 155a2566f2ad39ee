"""Finds the credentials in a snapshot's own files.

The store caches their offsets, never their values, so one process scans a snapshot and the next run only its changes.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import msgspec

from swarm_ray.policy.secret_files import find_project_credentials
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.workspace.git import Git, GitError, open_store

CHUNK_BYTES = 1 << 20
# Every process keeps the fragments of each credential in memory, and a data file can have millions.
MAX_CREDENTIALS_PER_LARGE_FILE = 2000
_OVERLAP_BYTES = 16 << 10  # More than the longest private key.
_BATCH_BYTES = 32 << 20
_OWN_RULES_VERSION = 2  # Increase it when `find_project_credentials` finds more, to invalidate stored indexes.

type SpansByBlob = dict[str, list[tuple[int, int]]]


class SecretIndex(msgspec.Struct, frozen=True):
    """The byte offsets of the credentials in `commit`, by blob id, as found with the rules of `rules_version`."""

    commit: str = ""
    rules_version: str = ""
    spans_by_blob: SpansByBlob = {}


@lru_cache(maxsize=8)
def find_snapshot_credentials(store_path: Path, commit: str) -> tuple[str, ...]:
    """Return the credentials in the text files of `commit`. Blocks. Raises `GitError` if the store lacks `commit`."""
    git = open_store(store_path)
    index_path = store_path / "secret-index.json"
    rules_version = f"{version('kingfisher-secret-scanner')}+{_OWN_RULES_VERSION}"
    with acquire_inheritable_lock(index_path.with_suffix(".lock")):
        index = SecretIndex()
        with suppress(OSError, msgspec.DecodeError):
            index = msgspec.json.decode(index_path.read_bytes(), type=SecretIndex)
        if (index.commit, index.rules_version) != (commit, rules_version):
            previous_index = index if index.rules_version == rules_version else SecretIndex()
            index = SecretIndex(commit, rules_version, _scan_commit(git, commit, previous_index))
            write_file_atomically(index_path, msgspec.json.encode(index))
    blobs = zip(git.read_blobs(list(index.spans_by_blob)), index.spans_by_blob.values(), strict=True)
    return tuple(sorted({os.fsdecode(content[start:end]) for content, spans in blobs for start, end in spans}))


def _scan_commit(git: Git, commit: str, previous_index: SecretIndex) -> SpansByBlob:
    files = _read_blob_ids_and_sizes(git, commit)
    previous_files = {}
    if previous_index.commit and not git.run_unchecked("cat-file", "-e", previous_index.commit).returncode:
        previous_files = _read_blob_ids_and_sizes(git, previous_index.commit)
    blob_ids = {blob_id for blob_id, _ in files.values()}
    spans_by_blob = {blob_id: spans for blob_id, spans in previous_index.spans_by_blob.items() if blob_id in blob_ids}
    changed_files = {path: file for path, file in files.items() if previous_files.get(path) != file}
    small_files = {path: file for path, file in changed_files.items() if file[1] <= CHUNK_BYTES}
    for path, content in _iter_contents(git, small_files):
        if b"\0" not in content and (spans := _find_spans(path, content)):
            spans_by_blob[files[path][0]] = list(spans.values())
    for path in changed_files.keys() - small_files.keys():
        if spans := _scan_large_blob(git, path, files[path][0]):
            spans_by_blob[files[path][0]] = list(spans.values())
    return spans_by_blob


def _find_spans(path: str, content: bytes, offset: int = 0) -> dict[bytes, tuple[int, int]]:
    """Map each credential in `content`, which starts at `offset` of the file `path`, to its byte offsets."""
    values = map(os.fsencode, find_project_credentials(path, os.fsdecode(content)))
    return {
        value: (offset + start, offset + start + len(value)) for value in values if (start := content.find(value)) >= 0
    }


def _scan_large_blob(git: Git, path: str, blob_id: str) -> dict[bytes, tuple[int, int]]:
    """Return `_find_spans` of a blob's overlapping chunks, up to the first that is binary."""
    spans: dict[bytes, tuple[int, int]] = {}
    with tempfile.TemporaryFile(dir=git.cwd) as stream:
        if (result := git.run_unchecked("cat-file", "blob", blob_id, stdout=stream)).returncode:
            raise GitError(f"Could not scan {path} for credentials: {result.stderr.decode(errors='replace').strip()}")
        stream.seek(0)
        overlap = b""
        while len(spans) < MAX_CREDENTIALS_PER_LARGE_FILE and (chunk := stream.read(CHUNK_BYTES)):
            if b"\0" in chunk:
                break
            content = overlap + chunk + stream.readline(_OVERLAP_BYTES)
            spans |= _find_spans(path, content, stream.tell() - len(content))
            overlap = content[-_OVERLAP_BYTES:]
    return dict(islice(spans.items(), MAX_CREDENTIALS_PER_LARGE_FILE))


def _read_blob_ids_and_sizes(git: Git, commit: str) -> dict[str, tuple[str, int]]:
    """Map each file of `commit` to its blob id and size."""
    return {path: (blob.id, size) for path, blob, size in git.iter_tree_entries(commit) if size is not None}


def _iter_contents(git: Git, files: Mapping[str, tuple[str, int]]) -> Iterator[tuple[str, bytes]]:
    """Yield each path of `files` with its content, reading about `_BATCH_BYTES` at a time."""
    batches: dict[int, list[str]] = {}
    total_bytes = 0
    for path, (_, size) in files.items():
        total_bytes += size
        batches.setdefault(total_bytes // _BATCH_BYTES, []).append(path)
    for paths in batches.values():
        yield from zip(paths, git.read_blobs([files[path][0] for path in paths]), strict=True)
