"""Truncating and sanitizing untrusted text."""

import re
from collections.abc import Sequence
from itertools import groupby

ESCAPE_SEQUENCE_PATTERN = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]"  # CSI sequences: colours and cursor movements.
    rb"|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # Control strings: window titles and hyperlinks.
    rb"|[ -/]*[0-~])"
)
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOR_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
_TRUNCATION_MARKER_PATTERN = re.compile(r"\n\[\.\.\. the middle of [\d,]+ bytes is left out \.\.\.\]\n[^\r\n]*")


def truncate_middle(text: str, limit: int) -> str:
    """Return `limit` characters of `text` around a marker: a third from the start, the rest from the end.

    The suffix is longer because errors are printed last.
    """
    if len(text) <= limit:
        return text
    head_length = limit // 3
    return f"{text[:head_length]}\n[... {len(text) - limit:,} characters left out ...]\n{text[head_length - limit :]}"


def format_truncation_marker(total_bytes: int) -> str:
    """Return the marker that replaces the middle of a command output of `total_bytes` bytes."""
    return f"\n[... the middle of {total_bytes:,} bytes is left out ...]\n"


def get_text_after_truncation(output: str) -> str:
    """Return the complete lines after the last truncation marker, or all of `output` if it has none."""
    return _TRUNCATION_MARKER_PATTERN.split(output)[-1]


def to_single_line(text: str, limit: int = 100) -> str:
    """Collapse the whitespace in `text` and truncate it to `limit` characters."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def format_line_ranges(numbers: Sequence[int]) -> str:
    """Return the ascending `numbers` as ranges, such as "3-5,9"."""
    groups = (
        [number for _, number in group] for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups)


def replace_surrogates(text: str) -> str:
    """Return `text` with "?" for each surrogate, as from a file name that is not UTF-8. The length is unchanged."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def escape_control_characters(text: str) -> str:
    """Return `text` made safe for a terminal: colours are removed and control characters are backslash-escaped."""
    plain_text = _COLOR_SEQUENCE_PATTERN.sub("", text).replace("\r\n", "\n")
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), plain_text)
