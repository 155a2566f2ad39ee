"""Finds the parts of a credential that remain when a program truncates, wraps or encodes it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from string import ascii_lowercase, digits

from ahocorasick_rs import AhoCorasick

from swarm_ray.policy.secret_encodings import find_encoded_spans, list_encodings
from swarm_ray.policy.secret_tokens import SEGMENT_PATTERN, consists_of_words
from swarm_ray.utils.text import replace_surrogates

FRAGMENT_LENGTH = 10
_MIN_DISTINCT_CHARACTER_COUNT = 4
_ELLIPSES = ("...", "…")
_SEQUENCES = f"{digits}{ascii_lowercase}{digits}{digits}{ascii_lowercase}"
_JWT_HEADER_PATTERN = re.compile(r"^eyJ[\w-]+\.")  # It is the same in every token with that algorithm.

type Span = tuple[int, int]


def find_fragment_spans(text: str, values: tuple[str, ...]) -> list[Span]:
    """Return the spans of `text` that are fragments or encodings of `values`. They may overlap."""
    automaton = _build_automaton(values)
    matches = automaton.find_matches_as_indexes(replace_surrogates(text), overlapping=True) if automaton else []
    return [(start, end) for _, start, end in matches] + find_encoded_spans(text, values)


@lru_cache(maxsize=1024)
def list_search_blocks(value: str) -> frozenset[str]:
    """Return strings such that `value`, its fragments and its unspaced encodings each contain at least one."""
    block_length = FRAGMENT_LENGTH // 2
    offsets = range(0, len(value) - block_length + 1, block_length)
    blocks = [value[offset : offset + block_length] for offset in offsets] or [value]
    # A line break can split only one of an encoding's two blocks.
    blocks += (block for encoding in list_encodings(value) for block in (encoding[:4], encoding[4:8]))
    return frozenset(blocks)


@lru_cache(maxsize=32)
def _build_automaton(values: tuple[str, ...]) -> AhoCorasick | None:
    fragments = {fragment for value in values for fragment in _iter_fragments(replace_surrogates(value))}
    return AhoCorasick(fragments) if fragments else None


def _iter_fragments(value: str) -> Iterator[str]:
    """Yield each substring of `FRAGMENT_LENGTH` characters that overlaps a random segment of `value`.

    Source code may contain a vendor prefix or the words of a passphrase, so those count only next to an ellipsis.
    """
    value = _JWT_HEADER_PATTERN.sub("", value)
    if consists_of_words(value):
        for length in range(FRAGMENT_LENGTH, len(value)):
            yield from (value[:length] + ellipsis for ellipsis in _ELLIPSES)
            yield from (ellipsis + value[-length:] for ellipsis in _ELLIPSES)
    for segment in SEGMENT_PATTERN.finditer(value):
        if not consists_of_words(segment[0]):
            for start in range(max(0, segment.start() - FRAGMENT_LENGTH + 1), segment.end()):
                fragment = value[start : start + FRAGMENT_LENGTH]
                if len(fragment) == FRAGMENT_LENGTH and not _is_trivial_fragment(fragment):
                    yield fragment


def _is_trivial_fragment(fragment: str) -> bool:
    return len(set(fragment)) < _MIN_DISTINCT_CHARACTER_COUNT or fragment.lower() in _SEQUENCES
