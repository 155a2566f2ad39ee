"""Untrusted text as literal Markdown."""

import re

from swarm_ray.utils.text import escape_control_characters, to_single_line


def escape_inline(text: str, limit: int = 600) -> str:
    """Return `text` as one line of literal Markdown, in which no link, image, tag or table cell can start."""
    line = escape_control_characters(to_single_line(text, limit))
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]", r"\\\g<0>", line)


def format_code_span(text: str) -> str:
    line = escape_control_characters(to_single_line(text, 300))
    fence = _make_fence(line, 1)
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}"


def format_code_block(text: str) -> str:
    text = escape_control_characters(text).strip()
    return f"{_make_fence(text, 3)}text\n{text}\n{_make_fence(text, 3)}"


def _make_fence(text: str, min_length: int) -> str:
    """Return a fence of at least `min_length` backticks that is longer than any backtick sequence in `text`."""
    return "`" * max([min_length, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
