"""Commits a few edits to the store without starting git, which costs more than writing the objects does."""

import hashlib
import os
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from swarm_ray.workspace.git import COMMITTER_EMAIL, COMMITTER_NAME, Blob, Git, encode_commit_message

_TREE_MODE = b"40000"
_OBJECT_ID_BYTES = 20
_COMPRESSION_LEVEL = 1

type TreeEntries = dict[bytes, tuple[bytes, bytes]]  # The mode and the binary object id, by name.


def write_blob(git: Git, content: bytes) -> str:
    return _write_object(git, "blob", content)


def write_tree(git: Git, tree_id: str, edits: Mapping[str, Blob | None]) -> str:
    """Return the id of the tree `tree_id` with `edits` applied. A file replaces a directory, and the reverse."""
    return _write_object(git, "tree", _encode_tree(_apply_edits(git, tree_id, edits)))


def write_commit(git: Git, tree_id: str, message: str, parent_ids: Sequence[str]) -> str:
    """Return the id of a new commit of `tree_id`."""
    identity = f"{COMMITTER_NAME} <{COMMITTER_EMAIL}> {int(time.time())} +0000"
    parents = "".join(f"parent {parent_id}\n" for parent_id in parent_ids)
    header = f"tree {tree_id}\n{parents}author {identity}\ncommitter {identity}\n\n"
    return _write_object(git, "commit", header.encode() + encode_commit_message(message))


def _apply_edits(git: Git, tree_id: str | None, edits: Mapping[str, Blob | None]) -> TreeEntries:
    """Return the entries of `tree_id`, or of an empty tree, after `edits`. Changed subtrees are stored."""
    entries = _decode_tree(git.read_object("tree", tree_id)) if tree_id else {}
    edits_by_directory: dict[bytes, dict[str, Blob | None]] = defaultdict(dict)
    for path, blob in edits.items():
        name, _, subpath = path.partition("/")
        if subpath:
            edits_by_directory[os.fsencode(name)][subpath] = blob
        elif blob:
            entries[os.fsencode(name)] = blob.mode.encode(), bytes.fromhex(blob.id)
        else:
            entries.pop(os.fsencode(name), None)
    for directory, directory_edits in edits_by_directory.items():
        mode, object_id = entries.get(directory, (b"", b""))
        if children := _apply_edits(git, object_id.hex() if mode == _TREE_MODE else None, directory_edits):
            entries[directory] = _TREE_MODE, bytes.fromhex(_write_object(git, "tree", _encode_tree(children)))
        elif mode == _TREE_MODE:
            del entries[directory]
    return entries


def _decode_tree(content: bytes) -> TreeEntries:
    entries = {}
    offset = 0
    while offset < len(content):
        id_offset = content.index(b"\0", offset) + 1
        mode, _, name = content[offset : id_offset - 1].partition(b" ")
        offset = id_offset + _OBJECT_ID_BYTES
        entries[name] = mode.lstrip(b"0"), content[id_offset:offset]
    return entries


def _encode_tree(entries: TreeEntries) -> bytes:
    names = sorted(entries, key=lambda name: name + b"/" if entries[name][0] == _TREE_MODE else name)
    return b"".join(b"%s %s\0%s" % (entries[name][0], name, entries[name][1]) for name in names)


def _write_object(git: Git, object_type: str, content: bytes) -> str:
    """Store an object and return its id. As in git, it becomes visible only after its content is on disk."""
    data = b"%s %d\0%s" % (object_type.encode(), len(content), content)
    object_id = hashlib.sha1(data, usedforsecurity=False).hexdigest()
    path = Path(git.env["GIT_DIR"], "objects", object_id[:2], object_id[2:])
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        temporary_path = path.with_name(f"tmp_obj_{secrets.token_hex(6)}")  # `git prune` deletes it after a failure.
        with os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444), "wb") as stream:
            stream.write(zlib.compress(data, _COMPRESSION_LEVEL))
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    return object_id
