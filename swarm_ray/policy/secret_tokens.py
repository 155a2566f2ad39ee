"""Distinguishes random tokens from identifiers and natural-language words."""

import re

SEGMENT_PATTERN = re.compile(r"[A-Za-z0-9]+")
_WORD_PATTERN = re.compile(
    r"[A-Z]?[a-z]{2,15}(?:[A-Z][a-z]{2,15}){0,3}\d{0,4}|[A-Z]{1,12}\d{0,4}|[a-z]\d{0,4}|\d{1,8}[a-zA-Z]{0,2}"
)


def consists_of_words(value: str) -> bool:
    """Return whether every alphanumeric segment of `value` is a word, a camel-case name or a short number."""
    return all(_WORD_PATTERN.fullmatch(segment) for segment in SEGMENT_PATTERN.findall(value))
