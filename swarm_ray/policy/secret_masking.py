"""Masks secrets in text, and restores them when a model writes back a file that it read masked."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from swarm_ray.policy.secret_fragments import find_fragment_spans, list_search_blocks
from swarm_ray.policy.secret_rules import find_rule_matches
from swarm_ray.utils.errors import RefusedError

SECRET_MASK = "[secret]"
MIN_RANDOM_SECRET_LENGTH = 12
_WORDLIKE_PATTERN = re.compile(r"(?=.{,23}$)(?:[A-Z]?[a-z]{2,}|[A-Z]{2,}|[\W_])*+\d{,4}\W*")
# A word also starts after an escape, as in "\nhunter2" or "%3Ahunter2", and in `mysql -phunter2`.
_WORD_START_REGEX = r"(?:(?<!\w)|(?<=\\[nrt])|(?<=%[\dA-F]{2})|(?<=\dm)|(?<=\s-[a-zA-Z]))"


@dataclass(frozen=True)
class Secret:
    """A single-line credential. `source_file` is the exposed file that contains it, or "" for a variable."""

    name: str
    value: str = field(repr=False)
    source_file: str = ""

    def __str__(self) -> str:
        if not self.source_file:
            return f"the value of your variable {self.name}"
        return f"the value of {self.name} from {self.source_file}" if self.name else f"a secret from {self.source_file}"


@dataclass(frozen=True)
class SecretMasker:
    """The secrets that are hidden from a task's model. They are stored only in memory.

    `secrets` are never committed. `project_secrets` are already in the project's files, so a commit may repeat them.
    `has_grants` is true if a model may have received masked text, even if only in command output. `possible_secrets`
    are masked in command output, but files may contain them.
    """

    secrets: tuple[Secret, ...] = ()
    has_grants: bool = False
    possible_secrets: frozenset[str] = field(default=frozenset(), repr=False)
    project_secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def values(self) -> tuple[str, ...]:
        """The values of `secrets` and `project_secrets`."""
        return (*(secret.value for secret in self.secrets), *self.project_secrets)

    def merge_masker(self, other: SecretMasker) -> SecretMasker:
        """Return a masker for the secrets of both."""
        return SecretMasker(
            secrets=tuple(dict.fromkeys(self.secrets + other.secrets)),
            has_grants=self.has_grants or other.has_grants,
            possible_secrets=self.possible_secrets | other.possible_secrets,
            project_secrets=self.project_secrets + other.project_secrets,
        )

    def mask_secrets(self, text: str) -> str:
        """Return `text` with each credential, whole, truncated or encoded, replaced by `SECRET_MASK`."""
        return mask_values(text, (), self.values)

    def restore_secrets(self, text: str, original: str) -> str:
        """Return `text` with the secrets restored in each masked line that it kept from the file `original`.

        Raises `RefusedError` if a line with a mask cannot be mapped to one original line.
        """
        if SECRET_MASK not in text:
            return text
        file_view = self.mask_secrets(original)
        output_view = mask_values(original, (*self.possible_secrets, *find_rule_matches(original)), self.values)
        if output_view == original and (SECRET_MASK in original or not (self.has_grants or self.project_secrets)):
            return text
        original_lines_by_masked_line = defaultdict(list)
        for line, *views in zip(original.split("\n"), file_view.split("\n"), output_view.split("\n"), strict=True):
            for masked_line in {view for view in views if SECRET_MASK in view}:
                original_lines_by_masked_line[masked_line.strip()].append(line.strip())
        lines = text.split("\n")
        indexes_by_masked_line = defaultdict(list)
        for line_index, line in enumerate(lines):
            if SECRET_MASK in line:
                indexes_by_masked_line[line.strip()].append(line_index)
        for masked_line, line_indexes in indexes_by_masked_line.items():
            original_lines = original_lines_by_masked_line[masked_line]
            if len(set(original_lines)) != 1 and len(original_lines) != len(line_indexes):
                raise RefusedError(
                    f"Line {line_indexes[0] + 1} would hold {SECRET_MASK}, "
                    "which stands for a value that you are not shown. "
                    "Leave such a line as it is, or have the code read the value when it runs. "
                    "If you mean those very characters, write them with a command."
                )
            for occurrence, line_index in enumerate(line_indexes):
                lines[line_index] = lines[line_index].replace(
                    masked_line, original_lines[occurrence % len(original_lines)]
                )
        return "\n".join(lines)


EMPTY_SECRET_MASKER = SecretMasker()


def mask_values(text: str, values: Iterable[str], credentials: tuple[str, ...] = ()) -> str:
    """Return `text` with `values`, `credentials` and every fragment of `credentials` replaced by `SECRET_MASK`."""
    spans = find_fragment_spans(text, credentials)
    if longest_first := sorted({value for value in (*values, *credentials) if value in text}, key=len, reverse=True):
        pattern = "|".join(map(_build_value_regex, longest_first))
        spans += (match.span() for match in re.finditer(pattern, text, re.ASCII))
    parts = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            parts += [text[position:start], SECRET_MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def contains_secret(text: str, value: str) -> bool:
    """Return whether `text` contains the whole `value`, at a position where `mask_values` masks it."""
    return value in text and bool(re.search(_build_value_regex(value), text, re.ASCII))


def find_fragments(text: str, value: str) -> set[str]:
    """Return the fragments of the credential `value` that occur in `text`."""
    if not any(block in text for block in list_search_blocks(value)):
        return set()
    return {text[start:end] for start, end in find_fragment_spans(text, (value,))}


def _build_value_regex(value: str) -> str:
    """Return a regex for `value`. A long random value matches anywhere; any other only as a whole word."""
    if len(value) >= MIN_RANDOM_SECRET_LENGTH and not _WORDLIKE_PATTERN.fullmatch(value):
        return re.escape(value)
    prefix = _WORD_START_REGEX if value[:1].isalnum() else ""
    suffix = r"(?!\w)" if value[-1:].isalnum() else ""
    return prefix + re.escape(value) + suffix
