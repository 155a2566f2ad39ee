"""A git diff as a list of files, each with its own line counts and its own size limit."""

import re
from dataclasses import dataclass

from swarm_ray.reporting.redaction import Redactor
from swarm_ray.web.json_types import JsonObject

MAX_DIFF_CHARACTERS = 300_000
MAX_FILE_CHARACTERS = 5_000_000
_FILE_HEADER_PATTERN = re.compile(r"^diff --git ", re.MULTILINE)
_PATHS_PATTERN = re.compile(r'("?)a/(.*)\1 \1b/\2\1')
_RENAME_PATTERN = re.compile(r"^rename to (.*)", re.MULTILINE)
_METADATA_PATTERN = re.compile(r"^(?:new file|deleted file|rename from .*|new mode .*|Binary)", re.MULTILINE)


@dataclass(frozen=True)
class FileDiff:
    """The change to one file. `note` is git's metadata, such as "new file", and `hunks` starts at the first `@@`."""

    path: str
    note: str
    hunks: str

    def serialize(self, redactor: Redactor, limit: int = MAX_FILE_CHARACTERS) -> JsonObject:
        """Return the counts for the whole file, and as many complete lines as fit in `limit` characters."""
        text = redactor(self.hunks, 100 * MAX_FILE_CHARACTERS)
        shown_text = text if len(text) <= limit else text[: text.rfind("\n", 0, limit) + 1]
        return {
            "path": redactor(self.path),
            "note": redactor(self.note),
            "added": self.hunks.count("\n+"),
            "removed": self.hunks.count("\n-"),
            "text": shown_text,
            "omitted_line_count": text.count("\n", len(shown_text)),
        }


def split_diff(diff: str) -> list[FileDiff]:
    files = []
    for section in _FILE_HEADER_PATTERN.split(diff)[1:]:
        header, separator, hunks = section.partition("\n@@")
        paths, _, metadata = header.partition("\n")
        if rename := _RENAME_PATTERN.search(metadata):
            path = rename[1]
        else:
            path = match[2] if (match := _PATHS_PATTERN.fullmatch(paths)) else paths
        files.append(FileDiff(path, ", ".join(_METADATA_PATTERN.findall(metadata)), separator[1:] + hunks))
    return files


def serialize_diff(diff: str, redactor: Redactor) -> list[JsonObject]:
    """Return every file of `diff`. They share `MAX_DIFF_CHARACTERS`, so that only the largest are truncated."""
    files = split_diff(diff)
    rows: dict[int, JsonObject] = {}
    remaining_characters = MAX_DIFF_CHARACTERS
    for index in sorted(range(len(files)), key=lambda index: len(files[index].hunks)):
        rows[index] = files[index].serialize(redactor, remaining_characters // (len(files) - len(rows)))
        remaining_characters -= len(rows[index]["text"])
    return [rows[index] for index in range(len(files))]
