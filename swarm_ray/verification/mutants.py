"""Generates the mutants of a change, in any language that Pygments can tokenize. It does no I/O."""

import ast
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from pygments import lexers, token
from pygments.lexer import Lexer
from pygments.lexers.special import TextLexer
from pygments.util import ClassNotFound

from swarm_ray.policy.manifests import MANIFEST_PATH_PATTERN
from swarm_ray.policy.test_files import is_test_path
from swarm_ray.utils.text import format_line_ranges, to_single_line
from swarm_ray.workspace.file_pages import split_lines

MAX_MUTANTS_PER_LINE = 3
MAX_MUTATED_LINE_CHARACTERS = 500

# The modules of Pygments whose lexers are for prose, data, styles or configuration.
_NON_CODE_LEXER_MODULES = frozenset(
    ("configs", "css", "data", "diff", "html", "make", "markup", "special", "text", "textfmts")
)
_SWAPS = {
    "==": "!=",
    "===": "!==",
    "<": ">=",
    ">": "<=",
    "+": "-",
    "*": "/",
    "+=": "-=",
    "&&": "||",
    "and": "or",
    "True": "False",
    "true": "false",
    "break": "continue",
    "min": "max",
    "-eq": "-ne",
    "-lt": "-ge",
    "-gt": "-le",
}
_REPLACEMENTS = _SWAPS | {new: old for old, new in _SWAPS.items()} | {"not ": "", "!": "", "%": "*", "//": "*"}
# Operators such as `<` and `*` must have spaces around them, which excludes generics, pointers and unpacking.
_MUTABLE_TOKEN_PATTERN = re.compile(
    r"[=!]==?|(?<= )(?:[<>+-]=?|[*%]|//?|&&|\|\||-(?:eq|ne|lt|le|gt|ge))(?= )|(?<![\w#)\]])!(?=[\w(])"
    r"|\b(?:and|or|[Tt]rue|[Ff]alse|break|continue)\b|(?<!is )\bnot |\b(?:min|max)(?=\()|(?<![\w.$])\d+(?![\w.])"
)
_CONDITION_PATTERN = re.compile(r"\s*(?:\} *)?(?:else if|elif|if) +(?P<condition>.+?)\s*(?P<end>[:{])\s*$")
# The lookahead excludes a variable with one of these names, as in `end = 1` or `done.set()`.
_DECLARATION_PATTERN = re.compile(
    r"\s*(?:(?:import|from|use|package|pass|global|nonlocal|end|fi|done)\b(?![.,(\[]|\s*[-+*/:|]?=)|[@#])"
)
_INLINE_TESTS_PATTERN = re.compile(r"(?m)^#\[cfg\(test\)\]\s*mod \w+ \{")
# Placeholders for the characters of comments and of string literals, in the result of `_mask_lines`.
_COMMENT_MASK = " "
_STRING_MASK = "\0"


class ChangedLine(NamedTuple):
    path: str
    number: int  # Counted from 1.


class Edit(NamedTuple):
    """Replaces the lines `[start:end]` of `path` with `text`."""

    path: str
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Mutant:
    """An alteration of the new code. If no check fails on it, no check notices `lines`.

    `is_new_behaviour` is false if it only restores deleted code.
    """

    edits: tuple[Edit, ...]
    lines: tuple[ChangedLine, ...]
    description: str
    is_new_behaviour: bool = True


class SourceChange:
    """The change from `old_text` to `new_text` in the source file `path`."""

    def __init__(self, path: str, old_text: str, new_text: str, lexer: Lexer) -> None:
        self.path = path
        self.new_text = new_text
        self._old_lines = split_lines(old_text)
        self._new_lines = split_lines(new_text)
        self._masked_old_lines = _mask_lines(old_text, lexer)
        self._masked_new_lines = _mask_lines(new_text, lexer)
        self._is_python = lexer.name == "Python"

    @classmethod
    def from_texts(
        cls, path: str, old_text: str, new_text: str, *, should_tokenize: bool = True
    ) -> SourceChange | None:
        """Return the change, or None if `path` is a test, a manifest, prose, data or a binary file.

        Without `should_tokenize` it is much faster, but treats comments as code.
        """
        if not is_mutable_path(path) or "\0" in new_text:
            return None
        try:
            is_script = new_text.startswith("#!") and not posixpath.splitext(path)[1]
            lexer = lexers.guess_lexer(new_text) if is_script else lexers.get_lexer_for_filename(path, new_text)
        except ClassNotFound:
            return None
        is_code = type(lexer).__module__.rpartition(".")[2] not in _NON_CODE_LEXER_MODULES
        return cls(path, old_text, new_text, lexer if should_tokenize else TextLexer()) if is_code else None

    @cached_property
    def hunk_mutants(self) -> list[Mutant]:
        """A revert of each hunk that changes code. A hunk that only deletes code counts as the line after it."""
        mutants = []
        for tag, old_start, old_end, start, end in SequenceMatcher(
            None, self._old_lines, self._new_lines
        ).get_opcodes():
            old_code = _list_code(self._masked_old_lines[old_start:old_end], self._old_lines[old_start:old_end])
            if tag == "equal" or old_code == _list_code(self._masked_new_lines[start:end], self._new_lines[start:end]):
                continue
            numbers = [index + 1 for index in range(start, end) if _has_code(self._masked_new_lines[index])]
            edit = Edit(self.path, start, end, "".join(self._old_lines[old_start:old_end]))
            lines = tuple(ChangedLine(self.path, number) for number in numbers or [start + 1])
            action = "the change reverted" if numbers else "the deleted code restored"
            description = f"{self.path}:{format_line_ranges(numbers or [start + 1])}: {action}"
            if numbers or any(map(_has_code, self._masked_old_lines[old_start:old_end])):
                mutants.append(Mutant((edit,), lines, description, is_new_behaviour=bool(numbers)))
        return mutants

    def list_line_mutants(self, line: ChangedLine) -> list[Mutant]:
        """Return up to `MAX_MUTANTS_PER_LINE` mutants of `line`, which may not parse."""
        text = self._new_lines[line.number - 1]
        if len(text) > MAX_MUTATED_LINE_CHARACTERS:
            return []
        mutated_texts = _mutate_line(text, self._masked_new_lines[line.number - 1], is_python=self._is_python)
        return [
            Mutant(
                (Edit(self.path, line.number - 1, line.number, mutated_text),),
                (line,),
                f"{self.path}:{line.number}: `{to_single_line(text.strip(), 120)}` "
                + (f"as `{to_single_line(mutated_text.strip(), 120)}`" if mutated_text.strip() else "deleted"),
            )
            for mutated_text in islice(mutated_texts, MAX_MUTANTS_PER_LINE)
        ]

    def apply_edits(self, edits: list[Edit]) -> str | None:
        """Return `new_text` with `edits` applied, or None if it is Python that no longer parses."""
        lines = list(self._new_lines)
        for edit in sorted(edits, reverse=True):
            lines[edit.start : edit.end] = [edit.text]
        text = "".join(lines)
        return None if self._is_python and not _is_valid_python(text) and _is_valid_python(self.new_text) else text


def is_mutable_path(path: str) -> bool:
    return not (is_test_path(path) or MANIFEST_PATH_PATTERN.search(path) or posixpath.basename(path) == "conftest.py")


def generate_mutants(changes: Mapping[str, SourceChange]) -> list[Mutant]:
    """Return the mutants of `changes` in the order in which to run them.

    A revert of everything comes first, then each hunk's, then the first mutant of every line, then the second.
    """
    hunk_mutants = [mutant for change in changes.values() for mutant in change.hunk_mutants]
    mutants_by_rank: dict[int, list[Mutant]] = defaultdict(list)
    new_lines = [line for mutant in hunk_mutants if mutant.is_new_behaviour for line in mutant.lines]
    for line in new_lines:
        for rank, mutant in enumerate(changes[line.path].list_line_mutants(line)):
            mutants_by_rank[rank].append(mutant)
    mutants = [*hunk_mutants, *(mutant for ranked_mutants in mutants_by_rank.values() for mutant in ranked_mutants)]
    if len(hunk_mutants) <= 1:
        return mutants
    edits = tuple(edit for mutant in hunk_mutants for edit in mutant.edits)
    lines = tuple(dict.fromkeys(line for mutant in hunk_mutants for line in mutant.lines))
    return [Mutant(edits, lines, "The whole change to the code reverted", bool(new_lines)), *mutants]


def apply_mutant(mutant: Mutant, changes: Mapping[str, SourceChange]) -> dict[str, str] | None:
    """Return the text of each file that `mutant` alters, or None if one of them does not parse."""
    texts = {}
    for path in dict.fromkeys(edit.path for edit in mutant.edits):
        if (text := changes[path].apply_edits([edit for edit in mutant.edits if edit.path == path])) is None:
            return None
        texts[path] = text
    return texts


def _mutate_line(text: str, masked_text: str, *, is_python: bool) -> Iterator[str]:
    """Yield alterations of the line `text`. `masked_text` is the same line without its comments and strings."""
    if _DECLARATION_PATTERN.match(masked_text):
        return
    has_mutant = False
    for match in islice(_MUTABLE_TOKEN_PATTERN.finditer(masked_text), MAX_MUTANTS_PER_LINE - 1):
        has_mutant = True
        replacement = str(int(match[0]) + 1) if match[0].isdigit() else _REPLACEMENTS[match[0]]
        yield text[: match.start()] + replacement + text[match.end() :]
    code = masked_text.strip()
    if condition := _CONDITION_PATTERN.match(masked_text):
        start, end = condition.span("condition")
        negation = f"not ({text[start:end]})" if condition["end"] == ":" else f"(!({text[start:end]}))"
        if not has_mutant:
            yield text[:start] + negation + text[end:]
    elif is_python and code == "return None":  # Deleting it rarely changes the result.
        yield text.replace("None", "True", 1)
    elif _is_whole_statement(code):
        indentation = text[: len(text) - len(text.lstrip())]
        yield f"{indentation}pass\n" if is_python else "\n"
    elif not has_mutant and (string := re.search(f"[\"']{_STRING_MASK}", masked_text)) and not code.endswith(":"):
        yield f"{text[: string.end() - 1]}XX{text[string.end() - 1 :]}"


def _is_whole_statement(code: str) -> bool:
    """Return whether the masked line `code` can be deleted without unbalancing or truncating its neighbours."""
    is_balanced = all(code.count(opening) == code.count(closing) for opening, closing in ("()", "[]", "{}"))
    is_continued = code.endswith((":", ",", "\\", "=", " then", " do")) or not re.match(r"[\w$*]", code)
    return is_balanced and not is_continued and not re.match(r"(?:else|elif|def|class|case|for|while)\b", code)


def _mask_lines(text: str, lexer: Lexer) -> list[str]:
    """Return the lines of `text` with comments, docstrings, inline tests and the content of strings masked."""
    characters = list(text)
    inline_tests = _INLINE_TESTS_PATTERN.search(text)
    for offset, token_type, value in lexer.get_tokens_unprocessed(text):
        end = offset + len(value)  # Some lexers misreport `offset`, so `value` must not be written back.
        is_subtype = partial(token.is_token_subtype, token_type)
        is_comment = is_subtype(token.Comment) and not is_subtype(token.Comment.Preproc)
        if is_comment or is_subtype(token.String.Doc) or (inline_tests and offset >= inline_tests.start()):
            characters[offset:end] = re.sub(r"[^\n]", _COMMENT_MASK, text[offset:end])
        elif is_subtype(token.String) and not is_subtype(token.String.Affix):
            characters[offset:end] = re.sub(r"[^\n\"']", _STRING_MASK, text[offset:end])
    return split_lines("".join(characters))


def _has_code(masked_line: str) -> bool:
    return bool(re.search(rf"[\w{_STRING_MASK}]", masked_line))


def _list_code(masked_lines: list[str], lines: list[str]) -> list[str]:
    """Return `lines` without blank lines and trailing comments."""
    return [line[: len(masked.rstrip())] for masked, line in zip(masked_lines, lines, strict=True) if masked.strip()]


def _is_valid_python(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text.removeprefix("\ufeff"))
    except SyntaxError, ValueError, RecursionError:
        return False
    return True
