"""Reads JSON and YAML files, with size and depth limits and errors that name the line."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from swarm_ray.config.validation.problems import escape_to_single_line, quote_text
from swarm_ray.utils.errors import SwarmError

MAX_FILE_BYTES = 64 * 2**20
MAX_NESTING_DEPTH = 64
NESTING_LIMIT_MESSAGE = f"is nested over {MAX_NESTING_DEPTH} levels deep, the limit."

_JSON_TOKEN_PATTERN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*+:)?|[{}]')


class DataFileError(SwarmError):
    """A file cannot be read, or is not valid in its format."""


@dataclass
class Document:
    """The text of an input file."""

    path: Path
    text: str
    notes: list[str] = field(default_factory=list)
    """Warnings for the user about content that the parser omitted."""

    @classmethod
    def from_path(cls, path: Path) -> Document:
        """Read `path` as UTF-8. Raises `DataFileError` if reading fails or the file exceeds `MAX_FILE_BYTES`."""
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise cls(path, "").make_error(f"is larger than {MAX_FILE_BYTES >> 20} MiB, the limit.")
            return cls(path, content.decode("utf-8-sig").replace("\r\n", "\n"))
        except OSError as error:
            raise cls(path, "").make_error(f"cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise cls(path, "").make_error("is not UTF-8 text. Save it as UTF-8.", line) from None

    @cached_property
    def data(self) -> Any:
        """The text parsed as JSON or YAML, chosen by the file's suffix or else by its first character."""
        suffix = self.path.suffix.lower()
        if suffix == ".json" or (suffix not in (".yaml", ".yml") and re.match(r"\s*[\[{]", self.text)):
            return self.parse_json(self.text)
        from swarm_ray.config.yaml_loader import parse_yaml

        return parse_yaml(self)

    def make_error(self, text: str, line: int = 0, column: int = 0) -> DataFileError:
        """Return an error with the message `text`, prefixed by the path and any `line` and `column`."""
        position = (f", line {line}" if line else "") + (f", column {column}" if column else "")
        return DataFileError(escape_to_single_line(f"{self.path}{position}: {text}"))

    def parse_json(self, text: str, first_line: int = 1) -> Any:
        """Parse `text`, a part of the document that starts at `first_line`. Blank text gives None.

        Raises `DataFileError` for invalid JSON, a duplicate key, or nesting beyond `MAX_NESTING_DEPTH`.
        """

        def build_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            result = dict(pairs)
            if len(result) < len(pairs):
                raise _make_duplicate_key_error(text)
            return result

        if not text.strip():
            return None
        try:
            value = json.loads(text, object_pairs_hook=build_mapping)
        except json.JSONDecodeError as error:
            raise self.make_error(
                f"bad JSON: {_describe_json_error(error)}", first_line + error.lineno - 1, error.colno
            ) from None
        except RecursionError:
            raise self.make_error(NESTING_LIMIT_MESSAGE) from None
        except ValueError:
            raise self.make_error("holds a number with too many digits.") from None
        values_at_depth = [value]
        for _ in range(MAX_NESTING_DEPTH + 1):
            containers = (
                item.values() if type(item) is dict else item for item in values_at_depth if type(item) in (dict, list)
            )
            values_at_depth = [item for items in containers for item in items]
            if not values_at_depth:
                return value
        raise self.make_error(NESTING_LIMIT_MESSAGE)


def read_data_file(path: Path) -> object:
    """Parse a JSON or YAML file. YAML scalars other than null and integers stay strings, for a schema to convert."""
    return Document.from_path(path).data


def _make_duplicate_key_error(text: str) -> json.JSONDecodeError:
    """Return an error located at the first duplicate key in `text`, a position that `json` does not report."""
    open_objects: list[set[str]] = []
    for token in _JSON_TOKEN_PATTERN.finditer(text):
        if token[0] == "{":
            open_objects.append(set())
        elif token[0] == "}":
            open_objects.pop()
        elif token[2]:
            key = json.loads(token[1])
            if key in open_objects[-1]:
                break
            open_objects[-1].add(key)
    return json.JSONDecodeError(f"duplicate key {quote_text(key)}. Keep one", text, token.start())


def _describe_json_error(error: json.JSONDecodeError) -> str:
    next_characters = error.doc[error.pos : error.pos + 2]
    if "escape" in error.msg:
        return "a single backslash. Write / in paths, and two backslashes elsewhere."
    if next_characters.startswith(("//", "/*", "#")):
        return "it allows no comments. Remove them, or use YAML."
    if next_characters.startswith(("'", "“", "”", "‘")):
        return 'text needs straight double quotes (").'
    if next_characters.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return "a trailing comma comes before this. Remove it."
    return f"{error.msg.removesuffix(' at').removesuffix(' starting')}."
