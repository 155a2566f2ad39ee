"""Rules for keeping both sides of a merge conflict in which each side only inserts lines."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePosixPath

from swarm_ray.policy.manifests import MANIFEST_PATH_PATTERN
from swarm_ray.policy.test_files import is_test_path

_PROSE_SUFFIXES = (".md", ".markdown", ".rst", ".adoc", ".txt")
_CHANGELOG_NAME_PATTERN = re.compile(r"(?i)change(log|s)|news|history|release.?notes|authors|contributors")
_HEADING_PATTERN = re.compile(rb"#+ |=+ |[-=~^]{3,}\s*$")
_DEFINITION_PATTERN = re.compile(
    rb"""(?x)
    (?P<section> \[ [^\[\],]+ \] ) \s*$
    | (?: \w+ \s+ )*? (?: def | class | function\*? | fun | fn | sub | struct | enum | trait | interface | type
                        | const | let | var | val | \#define ) \s+ (?: mut \s+ )? (?P<declared> [\w$]+ )
    | func \s+ (?: \( \w* \s* \*? (?P<receiver> [^)]+ ) \) \s* )? (?P<method> \w+ )
    | (?: import | from | use ) \s .*? (?P<imported> [\w.]+ ) (?: \s+ from \s .* )? [\s;"']*$
    | (?P<callee> [\w$.]+ \s* [(\[] | case \s ) \s* ["'`] (?P<argument> [^"'`]+ )
    | (?: export \s+ )? (?! (?: try | else | except | finally ) : )
      (?P<key> [\w$.@/-]+ | "[^"]+" | '[^']+' ) \s* (?: =(?!=) | :(?!:) )
    | (?: [\w<>\[\]:*&]+ \s+ )* [*&]* (?! (?: if | for | while | switch | catch ) \b )
      (?P<function> [\w$]+ ) \s* \( [^;]* \{ \s*$
    """
)
_MAX_DEFINITION_BYTES = 300  # Bounds the backtracking of `_DEFINITION_PATTERN`.


def is_changelog_path(path: str) -> bool:
    """Return whether `path` is a prose file that consists of independent entries."""
    file = PurePosixPath(path)
    has_prose_suffix = file.suffix.lower() in _PROSE_SUFFIXES
    return bool(_CHANGELOG_NAME_PATTERN.fullmatch(file.stem)) and (
        has_prose_suffix or file.name in ("ChangeLog", file.stem.upper())
    )


def is_prose_path(path: str) -> bool:
    """Return whether `path` is documentation, as opposed to code, a manifest or test data."""
    file = PurePosixPath(path)
    if MANIFEST_PATH_PATTERN.search(path) or is_test_path(path) or file.name == "CMakeLists.txt":
        return False
    return file.suffix.lower() in _PROSE_SUFFIXES or file.name == "README" or is_changelog_path(path)


def join_prose_insertions(ours: bytes, theirs: bytes) -> bytes:
    """Return `ours` followed by `theirs`, without repeating the headings with which both begin."""
    their_lines = theirs.splitlines(keepends=True)
    line_pairs = zip(ours.splitlines(keepends=True), their_lines, strict=False)
    skipped_count = 0
    for index, (line, _) in enumerate(takewhile(lambda pair: pair[0] == pair[1], line_pairs)):
        if _HEADING_PATTERN.match(line) or (skipped_count == index > 0 and not line.strip()):
            skipped_count = index + 1
    return ours + b"".join(their_lines[skipped_count:])


def has_duplicate_definition(ours: bytes, theirs: bytes) -> bool:
    """Return whether the inserted lines `ours` and `theirs` define the same name or key."""
    return not set(_iter_defined_names(ours)).isdisjoint(_iter_defined_names(theirs))


def _iter_defined_names(lines: bytes) -> Iterator[bytes]:
    """Yield the names that `lines` define, except those nested in another of `lines` by indentation or a section."""
    outer_indentation = len(lines)
    is_in_section = False
    for line in filter(bytes.strip, lines.splitlines()):
        text = line.lstrip()
        if (indentation := len(line) - len(text)) > outer_indentation:
            continue
        outer_indentation = indentation
        match = _DEFINITION_PATTERN.match(text[:_MAX_DEFINITION_BYTES])
        if match and (match["section"] or not is_in_section):
            is_in_section = bool(match["section"])
            yield b" ".join(group.strip(b"\"'") for group in match.groups() if group)
