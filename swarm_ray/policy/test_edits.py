"""Compares two versions of a file by their text, to distinguish added tests from changes to existing tests.

Nesting is read from the indentation, so the rules are the same for every language.
"""

import re
from bisect import bisect
from collections import Counter
from dataclasses import dataclass
from itertools import filterfalse, pairwise

_IMPORT_PATTERN = re.compile(rb"(import|from|use|using|(const|let|var)\b.*= *require)\b")
_COMMENT_PATTERN = re.compile(rb"# |#$|//")
_CLOSING_PATTERN = re.compile(rb"[)\]}]|(end|fi|done)$")
_TEST_PATTERN = re.compile(
    rb"((async )?def test|func Test|(pub )?(async )?fn |(public )?void |TEST\w*\(|@test "
    rb"|(await )?(t\.)?(it|test|Run)(\.\w+)*[( ]['\"`\[])"
)
_SCOPE_PATTERN = re.compile(rb"(?!(if|else|try|for|while)\b).*(\b(def|class|function)\b|=>|(\{|\bdo)$)")
# What may be inserted before a test's existing statements: an assertion, or an item of a list.
_ALLOWED_INSERTION_PATTERN = re.compile(rb"(?i)(await |self\.|t\.)?(assert|expect|require\.)|[\[({]|.*,$")
_JUMP_PATTERN = re.compile(rb"(^|[):;{&|] *)(return|continue|break|((sys|process|os)\.)?[eE]xit)\b")
_MOCK_PATTERN = re.compile(
    rb"\b(patch|monkeypatch|mocker|setattr|sinon|nock)[.(]|\bmock\.(module|method|timers)"
    rb"|\.(mock\w*|doMock|unstable_mockModule|spyOn|stub\w*|useFakeTimers)\("
)
_SETUP_HOOK_PATTERN = re.compile(
    rb".*\bautouse *= *True|pytestmark\b|(async )?def ((async)?[sS]et[uU]p\w*|pytest_\w+)\("
    rb"|(test\.)?before(Each|All)?( do|\()|func (init|TestMain)\(|@Before"
)
_DEFINITION_PATTERN = re.compile(rb"^(?:async )?(?:def|class|function) (\w+)")
_NAMING_IMPORT_PATTERN = re.compile(rb"from \S+ import|import \S+ as")
_IMPORTED_NAME_PATTERN = re.compile(rb"(\w+) *(?:[,)#]|$)")
_USED_NAME_PATTERN = re.compile(rb"(?<![\w.])(?:self\.|this\.)?(\w+)")
_ASSIGNMENT_PATTERN = re.compile(
    rb"^(?:(?:const|let|var) |(?:self|this|cls|(?:module\.)?exports)\.)?"
    rb"(\w+|\w+\.[\w.]+(?:\[.*\])?)(?:: [^=]+)? *=(?![=>]).*(?<!,)$"
)


@dataclass(frozen=True, eq=False)
class _Line:
    """A line of code. `text` is stripped, and `ancestors` are the less indented lines that enclose it."""

    index: int
    indentation: int
    text: bytes
    ancestors: tuple[_Line, ...]


def is_extension(old: bytes, new: bytes) -> bool:
    """Return whether `new` keeps every line of `old` in order, and no inserted line can bypass or override one.

    Comments and whitespace are ignored. A line may gain items of a comma-separated list, and an import may be
    rewritten if all its names remain.
    """
    if b"\0" in old or b"\0" in new:
        return old == new
    old_lines, new_lines = _parse_lines(old), _parse_lines(new)
    new_words = set(re.findall(rb"\w+", new))
    candidates = iter(new_lines)
    kept_lines = set()
    for line in old_lines:
        if not (_IMPORT_PATTERN.match(line.text) and new_words.issuperset(re.findall(rb"\w+", line.text))):
            kept_line = next((candidate for candidate in candidates if _is_list_extension(line, candidate)), None)
            if kept_line is None:
                return False
            kept_lines.add(kept_line)
    old_names = _count_declared_names(old_lines)
    is_redeclared = any(name in old_names for name in _count_declared_names(new_lines) - old_names)
    return not (is_redeclared or _has_interfering_line(old_lines, new_lines, kept_lines))


def _has_interfering_line(old_lines: list[_Line], new_lines: list[_Line], kept_lines: set[_Line]) -> bool:
    """Return whether one of `new_lines`, other than `kept_lines` and those in a new scope, can affect `kept_lines`.

    That is a jump before them, a statement before a test's own, or a setup hook, mock or binding that they share.
    """
    statements = [line for line in new_lines if not _CLOSING_PATTERN.match(line.text)]
    kept_statements = [line for line in statements if line in kept_lines]
    # An indented line may be in a function, which runs after the whole module, so these are sorted last.
    last_use_by_name = {
        name: len(new_lines) if line.indentation else line.index
        for line in sorted(kept_statements, key=lambda line: bool(line.indentation))
        for name in _USED_NAME_PATTERN.findall(line.text)
    }
    old_imports = {line.text.rstrip(b";") for line in old_lines if _IMPORT_PATTERN.match(line.text)}
    old_pairs = set(pairwise(line.text for line in old_lines))
    for index, line in enumerate(statements):
        if line in kept_lines or _TEST_PATTERN.match(line.text) or line.text.rstrip(b";") in old_imports:
            continue
        if any(_is_scope(ancestor) for ancestor in line.ancestors if ancestor not in kept_lines):
            continue
        kept_ancestors = kept_lines.intersection(line.ancestors)
        next_index = bisect(kept_statements, line.index, key=lambda kept_line: kept_line.index)
        precedes_kept_line = next_index < len(kept_statements) and kept_ancestors.issubset(
            kept_statements[next_index].ancestors
        )
        if precedes_kept_line and _JUMP_PATTERN.search(line.text):
            return True
        if any(_TEST_PATTERN.match(ancestor.text) for ancestor in kept_ancestors):
            is_interfering = (
                precedes_kept_line
                and line.ancestors[-1] in kept_ancestors
                and not _ALLOWED_INSERTION_PATTERN.match(line.text)
            )
        elif _SETUP_HOOK_PATTERN.match(line.text):
            is_interfering = True
        elif _is_decorator(line):
            definition = next(filterfalse(_is_decorator, statements[index:]), None)
            # A new test's decorator may have been matched with the equal one of the existing test after it.
            is_new = tuple(other.text for other in new_lines[line.index : line.index + 2]) not in old_pairs
            is_interfering = is_new and definition in kept_lines and bool(_MOCK_PATTERN.search(line.text))
        else:
            name = b"".join(_DEFINITION_PATTERN.findall(line.text) or _ASSIGNMENT_PATTERN.findall(line.text))
            is_rebound = b"." in name or last_use_by_name.get(name, -1) > line.index
            is_interfering = is_rebound or bool(_MOCK_PATTERN.search(line.text))
        if is_interfering:
            return True
    return False


def _count_declared_names(lines: list[_Line]) -> Counter[tuple[bytes, ...]]:
    """Count the definitions and imports of each name. A key has the enclosing lines, and then the name."""
    names: Counter[tuple[bytes, ...]] = Counter()
    for line in lines:
        scope = [ancestor.text for ancestor in line.ancestors if not _IMPORT_PATTERN.match(ancestor.text)]
        is_import = any(_NAMING_IMPORT_PATTERN.match(item.text) for item in (*line.ancestors, line))
        pattern = _IMPORTED_NAME_PATTERN if is_import else _DEFINITION_PATTERN
        names.update((*scope, name) for name in pattern.findall(line.text))
    return names


def _parse_lines(content: bytes) -> list[_Line]:
    """Return the lines of `content`, except blank lines and comments. A line that closes a block encloses no other."""
    lines: list[_Line] = []
    open_lines: tuple[_Line, ...] = ()
    for raw_line in content.splitlines():
        if (text := raw_line.strip()) and not _COMMENT_PATTERN.match(text):
            indentation = len(raw_line) - len(raw_line.lstrip())
            ancestors = tuple(line for line in open_lines if line.indentation < indentation)
            lines.append(_Line(len(lines), indentation, text, ancestors))
            open_lines = open_lines if _CLOSING_PATTERN.match(text) else (*ancestors, lines[-1])
    return lines


def _is_scope(line: _Line) -> bool:
    return bool(_TEST_PATTERN.match(line.text) or _SCOPE_PATTERN.match(line.text))


def _is_decorator(line: _Line) -> bool:
    return any(item.text.startswith(b"@") for item in (*line.ancestors, line))


def _is_list_extension(old: _Line, new: _Line) -> bool:
    """Return whether `new` has the tokens of `old`, and at most one insertion, which starts with a comma."""
    old_tokens, new_tokens = (re.findall(rb"\w+|\S", line.text) for line in (old, new))
    if len(new_tokens) <= len(old_tokens):
        return new_tokens == old_tokens
    index = next((index for index, token in enumerate(old_tokens) if token != new_tokens[index]), len(old_tokens))
    return new_tokens[index] == b"," and new_tokens[index + len(new_tokens) - len(old_tokens) :] == old_tokens[index:]
