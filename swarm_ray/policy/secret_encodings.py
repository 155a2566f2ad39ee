"""Finds a credential in its base64, hexadecimal and URL encodings, also if line breaks or spaces interrupt them."""

import base64
import os
import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, quote_plus

from ahocorasick_rs import AhoCorasick

from swarm_ray.policy.secret_tokens import consists_of_words
from swarm_ray.utils.text import replace_surrogates

MIN_ENCODING_LENGTH = 8
_URL_SAFE_ALPHABET = str.maketrans("+/", "-_")
# The offset and text columns of `xxd`, `hexdump -C` and `od`.
_DUMP_COLUMN_PATTERN = re.compile(r"(?m)^[0-9a-f]{6,8}:? |(?<=[0-9a-f]{2}  ) *\S.{,17}$")
_LINE_CONTENT_PATTERN = re.compile(r"\S(?:.*\S)?")


def find_encoded_spans(text: str, values: tuple[str, ...]) -> list[tuple[int, int]]:
    """Return the spans of `text` that encode one of `values`. No span contains a line break."""
    if not (automaton := _build_automaton(values)):
        return []
    data = _DUMP_COLUMN_PATTERN.sub(lambda column: " " * len(column[0]), text) if "00000" in text else text
    if not (matches := automaton.find_matches_as_indexes(replace_surrogates("".join(data.split())), overlapping=True)):
        return []
    offsets = [offset for offset, character in enumerate(data) if not character.isspace()]
    return [
        line.span()
        for _, start, end in matches
        for line in _LINE_CONTENT_PATTERN.finditer(text, offsets[start], offsets[end - 1] + 1)
    ]


def list_encodings(value: str) -> set[str]:
    """Return the strings that stand for `value` in encoded data, and its decoded text if it is base64 itself."""
    data = os.fsencode(value)
    encodings = {data.hex(), data.hex().upper(), quote(data), quote(data, safe=""), quote_plus(data)}
    for offset in range(3):  # Inside longer data, the first and last characters also depend on the adjacent bytes.
        encoded = base64.b64encode(bytes(offset) + data).decode()[(8 * offset + 5) // 6 : 8 * (offset + len(data)) // 6]
        encodings |= {encoded, encoded.translate(_URL_SAFE_ALPHABET)}
    with suppress(ValueError):
        decoded = base64.b64decode(value, validate=True).decode().strip()
        if decoded.isprintable() and not consists_of_words(decoded):
            encodings.add(decoded.replace(" ", ""))
    return {encoding for encoding in encodings - {value} if len(encoding) >= MIN_ENCODING_LENGTH}


@lru_cache(maxsize=32)
def _build_automaton(values: tuple[str, ...]) -> AhoCorasick | None:
    encodings = {encoding for value in values for encoding in list_encodings(value)}
    return AhoCorasick(encodings) if encodings else None
