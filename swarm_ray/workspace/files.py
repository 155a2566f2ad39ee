"""The operations behind a model's file tools.

Each result has a bounded size, and each refusal states the corrective action.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path

import regex

from swarm_ray.policy.base_tree import FileEdit
from swarm_ray.policy.byproducts import is_disposable_path
from swarm_ray.policy.secret_masking import EMPTY_SECRET_MASKER, SecretMasker
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.utils.errors import RefusedError, suggest_closest_match
from swarm_ray.utils.path_patterns import is_glob, is_path_in_scope, split_path
from swarm_ray.utils.text import replace_surrogates
from swarm_ray.workspace.commit_reader import create_base_reader
from swarm_ray.workspace.file_pages import MAX_PAGE_CHARACTERS, format_page
from swarm_ray.workspace.file_text import FileText, mask_invalid_bytes, restore_invalid_bytes
from swarm_ray.workspace.partial_writes import reject_elision, reject_truncated_copy
from swarm_ray.workspace.text_matching import find_unique_match

MAX_FILE_BYTES = 20_000_000
MAX_LIST_ENTRIES = 300
MAX_SEARCH_MATCHES = 100
MAX_MATCH_CHARACTERS = 240
SEARCH_TIMEOUT_SECONDS = 5.0


class FileOperations:
    """Reads, writes and searches the files under one directory. A refused operation raises `RefusedError`."""

    def __init__(
        self, root: Path, workspace: Path, write_policy: WritePolicy | None, secrets: SecretMasker = EMPTY_SECRET_MASKER
    ) -> None:
        """Operate on `root`, read-only if `write_policy` is None.

        An absolute path inside `workspace` refers to the same relative path in `root`.
        """
        self._root = root.resolve()
        self._root_prefix = f"{self._root}/"  # `Path.relative_to` costs more than reading a file does.
        self._root_aliases = (self._root, root.absolute(), workspace.absolute(), workspace.resolve())
        self._write_policy = write_policy
        self._masker = secrets

    def read_bytes(self, path: str) -> bytes:
        """Return the content of `path`. Secrets are not masked."""
        with _convert_errors_to_refusals(path):
            file = self._resolve_existing_path(path)
            if not file.is_file():
                raise RefusedError(f"{path} is a directory." if file.is_dir() else f"{path} is not a regular file.")
            if (size := file.stat().st_size) > MAX_FILE_BYTES:
                raise RefusedError(f"{path} is too large to open, at {size:,} bytes. Use a command on it.")
            return file.read_bytes()

    def read_text(self, path: str) -> str:
        """Return the whole text of `path` for a model, with secrets masked and U+FFFD for each non-UTF-8 byte."""
        with _convert_errors_to_refusals(path):
            return mask_invalid_bytes(self._masker.mask_secrets(self._read_file_text(path).text))

    def read_file(
        self, path: str, start_line: int | None = None, end_line: int | None = None, start_column: int | None = None
    ) -> str:
        """Return one page of lines `start_line` to `end_line` (1-based, inclusive), from `start_column` on."""
        return format_page(path, self.read_text(path), start_line, end_line, start_column)

    def write_file(self, path: str, content: str) -> str:
        """Create or replace `path`, keeping its byte-order mark, line endings and masked secrets.

        Raises `RefusedError` if the file is not UTF-8 text, or if `content` is an abbreviated copy of it.
        """
        with _convert_errors_to_refusals(path):
            file = self._resolve_path(path)
            is_readable = file.is_file() and file.stat().st_size <= MAX_FILE_BYTES
            original = FileText.from_bytes(file.read_bytes() if is_readable else b"")
            if not original.is_utf8 or "\0" in original.text:
                raise RefusedError(
                    f"{path} is not UTF-8 text, so rewriting it would corrupt its bytes. Use edit_file or a command."
                )
            masked_text = self._masker.mask_secrets(original.text)
            reject_truncated_copy(path, masked_text, content)
            reject_elision(path, masked_text, content)
            content.encode()  # Reject lone surrogates, which `encode_text` would write as raw bytes.
            content = self._masker.restore_secrets(content, original.text)
            data = original.encode_text(original.restore_line_endings(original.text, content))
            return f"Wrote {self.write_bytes(path, data)}."

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the single occurrence of `old` in `path` with `new`. Line endings need not match."""
        if not old:
            raise RefusedError("`old` is empty. Give the text to replace, or use write_file for a whole file.")
        with _convert_errors_to_refusals(path):
            original = self._read_file_text(path)
            text = self._masker.mask_secrets(original.text)
            start, end = find_unique_match(path, mask_invalid_bytes(text), old)
            reject_elision(path, old, new)
            new.encode()  # Reject lone surrogates, which `encode_text` would write as raw bytes.
            if not original.is_utf8:
                new = restore_invalid_bytes(path, text[start:end], new)
            edited = text[:start] + original.restore_line_endings(text[start:end], new) + text[end:]
            data = original.encode_text(self._masker.restore_secrets(edited, original.text))
            return f"Edited {self.write_bytes(path, data)}."

    def write_bytes(self, path: str, data: bytes) -> str:
        """Write exactly `data` to `path` if the write policy allows it, and return the file's relative path."""
        with _convert_errors_to_refusals(path):
            return self._write_file_if_allowed(self._resolve_path(path), data)

    def list_parent_directories(self, path: str) -> list[str]:
        """Return the existing directories below the root that contain or equal `path`, outermost first."""
        relative_path = self._strip_root_prefix(path) if path.startswith("/") else path
        segments = split_path(relative_path)
        if relative_path.startswith("/") or ".." in segments:
            return []
        directories = ("/".join(segments[:depth]) for depth in range(1, len(segments) + 1))
        return list(takewhile(lambda directory: (self._root / directory).is_dir(), directories))

    def list_files(self, path: str = ".") -> str:
        """List the files under `path`; if there are more than `MAX_LIST_ENTRIES`, list only its direct children."""
        with _convert_errors_to_refusals(path):
            directory = self._resolve_existing_path(path)
            names = sorted(islice(self._iter_files(directory), MAX_LIST_ENTRIES + 1))
            if len(names) <= MAX_LIST_ENTRIES:
                return replace_surrogates("\n".join(names)) or "(No files.)"
            names = sorted(
                self._get_relative_path(child) + ("/" if child.is_dir() else "") for child in directory.iterdir()
            )
            names = [name for name in names if not is_disposable_path(name)]
        shown_count = min(len(names), MAX_LIST_ENTRIES)
        note = f"(Too many files to list. Shown: {shown_count} of this directory's {len(names)} entries.)"
        return replace_surrogates("\n".join([*names[:MAX_LIST_ENTRIES], note]))

    def search_files(self, pattern: str, path: str = ".") -> str:
        """Return the lines under `path` that match the regular expression `pattern`, or its literal text if invalid."""
        try:
            compiled_pattern = regex.compile(pattern, regex.MULTILINE)
        except regex.error:
            compiled_pattern = regex.compile(regex.escape(pattern))
        matches: list[str] = []
        character_count = 0
        with _convert_errors_to_refusals(path):
            try:
                for match in self._iter_matches(compiled_pattern, self._resolve_existing_path(path)):
                    character_count += len(match) + 1
                    if len(matches) == MAX_SEARCH_MATCHES or character_count > MAX_PAGE_CHARACTERS:
                        matches.append("(There are more. Narrow the pattern or the path.)")
                        break
                    matches.append(match)
            except TimeoutError:
                matches.append("(The search timed out. Simplify the pattern or narrow the path.)")
        return replace_surrogates("\n".join(matches)) or "(No matches.)"

    def has_path(self, path: str) -> bool:
        """Return whether `path` is an existing file or directory, or a glob that matches a file."""
        try:
            with _convert_errors_to_refusals(path):
                if not is_glob(path):
                    return (self._root / self._strip_root_prefix(path)).exists() and self._resolve_path(path).exists()
                pattern = self._strip_root_prefix(path)
                literal_prefix = re.split(r"[^/]*[*?]", pattern)[0]
                return any(
                    is_path_in_scope([pattern], name) for name in self._iter_files(self._resolve_path(literal_prefix))
                )
        except RefusedError:
            return False

    def _iter_matches(self, pattern: regex.Pattern[str], search_root: Path) -> Iterator[str]:
        """Yield "path:line: text" for each matching line. Raises `TimeoutError` after `SEARCH_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + SEARCH_TIMEOUT_SECONDS
        for name in self._iter_files(search_root):
            file = self._root / name
            if file.is_symlink() or not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
                continue
            data = file.read_bytes()
            if b"\0" in data:
                continue
            text = self._masker.mask_secrets(data.decode("utf-8-sig", "replace")).replace("\r\n", "\n")
            position = 0
            line_number = 1
            while position < len(text):
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                if not (match := pattern.search(text, position, timeout=remaining_seconds, concurrent=True)):
                    break
                line_number += text.count("\n", position, match.start())
                line_start = text.rfind("\n", 0, match.start()) + 1
                position = text.find("\n", match.start()) + 1 or len(text)
                is_long_line = position - line_start > MAX_MATCH_CHARACTERS
                start = max(line_start, match.start() - MAX_MATCH_CHARACTERS // 2) if is_long_line else line_start
                yield f"{name}:{line_number}: {text[start : min(position, start + MAX_MATCH_CHARACTERS)].rstrip()}"
                line_number += 1

    def _iter_files(self, search_root: Path) -> Iterator[str]:
        """Yield the relative paths of the files and symlinks under `search_root`, skipping caches and dependencies."""
        if search_root.is_file():
            yield self._get_relative_path(search_root)
        for directory, subdirectories, names in os.walk(search_root):
            symlinks = [name for name in subdirectories if Path(directory, name).is_symlink()]
            subdirectories[:] = sorted(name for name in subdirectories if not is_disposable_path(name))
            prefix = f"{directory}/".removeprefix(self._root_prefix)
            yield from (prefix + name for name in sorted(names + symlinks) if not is_disposable_path(name))

    def _read_file_text(self, path: str) -> FileText:
        data = self.read_bytes(path)
        if b"\0" in data:
            raise RefusedError(f"{path} is a binary file of {len(data):,} bytes. Use a command on it.")
        return FileText.from_bytes(data)

    def _write_file_if_allowed(self, file: Path, data: bytes) -> str:
        """Write `data` to `file` if the write policy allows it, and return the file's relative path."""
        name = self._get_relative_path(file)
        if self._write_policy is None:
            raise RefusedError(f"{name} cannot be changed: this checkout is read-only.")
        if file.exists() and not file.is_file():
            raise RefusedError(f"{name} is not a regular file. Name a file to write.")
        base = create_base_reader(self._root)
        if (
            is_disposable_path(name)
            and not self._write_policy.is_expected_artifact(name)
            and base.read_file(name) is None
        ):
            raise RefusedError(f"{name} belongs to a cache or to installed dependencies, which are never kept.")
        refusal = self._write_policy.get_refusal_reason(FileEdit(name, lambda: data), base)
        if refusal and data != base.read_file(name):
            raise RefusedError(refusal)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        self._write_policy.record_explicit_write(name)
        return name

    def _resolve_existing_path(self, path: str) -> Path:
        file = self._resolve_path(path)
        if not file.exists():
            siblings = (
                [self._get_relative_path(child) for child in file.parent.iterdir()] if file.parent.is_dir() else []
            )
            raise RefusedError(
                replace_surrogates(
                    f"{path} does not exist.{suggest_closest_match(self._get_relative_path(file), siblings)}"
                )
            )
        return file

    def _resolve_path(self, path: str) -> Path:
        """Return the real path of `path`. Raises `RefusedError` if it is outside the root, or in .git or .swarm."""
        file = Path(os.path.realpath(self._root / self._strip_root_prefix(path)))
        if not f"{file}/".startswith(self._root_prefix):
            raise RefusedError(f"{path} is outside the workspace. Use a path inside it, relative to its root.")
        if {".git", ".swarm"} & {*split_path(self._get_relative_path(file).lower())}:
            raise RefusedError(f"{path} cannot be accessed: .git and .swarm are not part of the project.")
        return file

    def _strip_root_prefix(self, path: str) -> str:
        if not path.startswith("/"):
            return path
        requested_path = Path(path)
        return next(
            (
                str(requested_path.relative_to(alias))
                for alias in self._root_aliases
                if requested_path.is_relative_to(alias)
            ),
            path,
        )

    def _get_relative_path(self, file: Path) -> str:
        return str(file)[len(self._root_prefix) :] or "."


@contextmanager
def _convert_errors_to_refusals(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusedError(f"{path[:200]}: {error.strerror}.") from error
    except ValueError as error:  # A NUL in the path, or half a surrogate pair.
        raise RefusedError(f"{path[:200]!r}: {error}.") from error
