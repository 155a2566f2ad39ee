"""Resolve a group's workspace arguments: directories, git URLs, and files that list both."""

import asyncio
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from swarm_ray.store.groups import GroupEntry
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.git_urls import is_git_url
from swarm_ray.utils.text import to_single_line

CLONES_DIRECTORY_NAME = "swarm-clones"
_URL_CREDENTIALS_PATTERN = re.compile(r"https?://[^/]*@|\w+://[^/]*:[^/]*@")

type WorkspaceSource = str | os.PathLike[str]


def normalize_source(source: WorkspaceSource, base_directory: Path = Path()) -> str:
    """Return a git URL unchanged, or else the absolute path of `source`."""
    text = os.fspath(source)
    return text if is_git_url(text) else os.path.realpath(base_directory / os.path.expanduser(text))  # noqa: PTH111


def build_entries(sources: Iterable[str], clone_directory: Path) -> list[GroupEntry]:
    """Return an entry for each directory and URL in the normalized `sources`, or in the files among them.

    Raise `SwarmError` if there is none, or if one is missing, repeated, inside another or contains credentials.
    """
    entries: dict[str, GroupEntry] = {}
    for location, source in _expand_list_files(sources):
        if _URL_CREDENTIALS_PATTERN.match(source):
            raise SwarmError(f"{location}A git URL contains credentials. Use a credential helper or SSH instead.")
        if source in entries:
            raise SwarmError(f"{location}The workspace {source} is given twice.")
        if is_git_url(source):
            name = re.sub(r"[^\w.-]", "_", re.split("[/:]", source.rstrip("/"))[-1].removesuffix(".git")).strip(".")
            is_taken = any(entry.workspace == str(clone_directory / name) for entry in entries.values())
            path = clone_directory / (f"{name}-{len(entries) + 1}" if is_taken or not name else name)
            entries[source] = GroupEntry(str(path), url=source)
        elif Path(source).is_dir():
            entries[source] = GroupEntry(source)
        else:
            raise SwarmError(f"{location}The workspace {source} is neither an existing directory nor a git URL.")
    if not entries:
        raise SwarmError("No workspace is given. List one directory or git URL on each line.")
    for source, entry in entries.items():
        if not entry.url and (outer := next((path for path in Path(source).parents if str(path) in entries), None)):
            raise SwarmError(f"The workspace {source} is inside the workspace {outer}. Give only one of them.")
    return list(entries.values())


def _expand_list_files(sources: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each directory or URL, preceded by its "file:line: " location if a file lists it."""
    for source in sources:
        path = Path(source)
        if is_git_url(source) or not path.is_file():
            yield "", source
            continue
        content = path.read_bytes()
        if b"\0" in content:
            raise SwarmError(f"{path} is not UTF-8 text. List one directory or git URL on each line.")
        for line_number, line in enumerate(content.decode("utf-8-sig", "surrogateescape").splitlines(), 1):
            if text := re.sub(r"(^|\s)#.*", "", line).strip():
                yield f"{path}:{line_number}: ", normalize_source(text, path.parent)


async def clone_repository(url: str, workspace: Path, environ: Mapping[str, str]) -> None:
    """Clone `url` to `workspace` atomically, with the user's git configuration. Raise `SwarmError` if git fails."""
    workspace.parent.mkdir(parents=True, exist_ok=True)
    (workspace.parent / ".gitignore").write_text("*\n", "utf-8")
    partial_path = workspace.with_name(f".{workspace.name}.partial")
    shutil.rmtree(partial_path, ignore_errors=True)
    process = await asyncio.create_subprocess_exec(
        *("git", "clone", "--quiet", "--", url, partial_path),
        env={**environ, "GIT_TERMINAL_PROMPT": "0"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,  # Without a terminal, ssh fails instead of prompting.
    )
    try:
        _, stderr = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
    if process.returncode:
        raise SwarmError(f"git cannot clone {url}: {to_single_line(stderr.decode(errors='replace'), 500)}")
    partial_path.rename(workspace)
