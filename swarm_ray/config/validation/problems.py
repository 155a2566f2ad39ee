"""Validation errors, with messages that give the location and the fix."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from swarm_ray.utils.errors import SwarmError, suggest_closest_match

MAX_REPORTED_PROBLEMS = 200
CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Other tools' names for our keys, which are too dissimilar for fuzzy matching to find.
_KEY_SYNONYMS = {
    "blocked_by": ("depends_on", "dependencies", "deps", "needs", "after", "requires"),
    "name": ("id", "title"),
    "description": ("prompt", "desc"),
    "command": ("run", "cmd", "script"),
    "verification_commands": ("checks", "verify", "tests"),
    "expected_artifacts": ("artifacts", "outputs"),
    "setup_commands": ("setup",),
    "timeout_seconds": ("timeout",),
    "max_attempts": ("retries", "attempts"),
    "task_type": ("type",),
    "tasks": ("subtasks", "steps", "jobs"),
}
_EXPECTED_BY_ERROR_TYPE = {
    "string_type": "text (in quotes, if it holds a colon)",
    "tuple_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "byte_size": 'a size such as "512MiB"',
    "byte_size_unit": 'a size such as "512MiB"',
    "string_unicode": "valid Unicode",
}


@dataclass(frozen=True)
class ValidationProblem:
    """One problem, printed as a sentence whose subject is `location` and whose predicate is `message`."""

    location: str
    message: str

    def __str__(self) -> str:
        return escape_to_single_line(f"{self.location} {self.message}")


class PlanError(SwarmError):
    """All of the `problems` in the plan or settings from `source`."""

    def __init__(self, problems: Iterable[ValidationProblem], source: str = "plan") -> None:
        self.problems = list(problems)
        self.source = source
        super().__init__(self.problems, source)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:MAX_REPORTED_PROBLEMS]]
        if len(self.problems) > MAX_REPORTED_PROBLEMS:
            lines.append(f"and {len(self.problems) - MAX_REPORTED_PROBLEMS:,} more problems.")
        return "\n".join(f"{escape_to_single_line(self.source)}: {line}" for line in lines)


def escape_to_single_line(text: str) -> str:
    """Return `text` on one line, with terminal control characters escaped."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def quote_text(text: str) -> str:
    """Return `text` escaped, truncated to 120 characters and in double quotes."""
    return f'"{escape_to_single_line(text[:120])}{"..." if len(text) > 120 else ""}"'


def format_task_location(name: str) -> str:
    return f"task {quote_text(name)}"


def convert_schema_error(
    model: type[BaseModel], error: ErrorDetails, location: str, extra_keys: Collection[str] = ()
) -> ValidationProblem:
    """Reword a pydantic `error` from validating `model`. `extra_keys` are other valid top-level keys, for hints."""
    path = error["loc"]
    error_type = error["type"]
    value = error["input"]
    if error_type == "extra_forbidden":
        valid_keys = [*_list_keys_at_path(model, path[:-1]), *(extra_keys if len(path) == 1 else ())]
        return ValidationProblem(
            location, f"has an unknown key {_format_key_path(path)}.{_suggest_key(str(path[-1]), valid_keys)}"
        )
    if error_type == "missing":
        return ValidationProblem(location, f"has no {_format_key_path(path)}. Add one.")
    expected = _EXPECTED_BY_ERROR_TYPE.get(error_type) or re.sub(r"^\w+ should (be )?|^Value error, ", "", error["msg"])
    hint = _suggest_choice(value, expected) if error_type == "literal_error" else ""
    if not path:
        return ValidationProblem(location, f"is {_describe_value(value)}, but should be {expected}.")
    if path[-1] == "[key]":
        return ValidationProblem(
            location, f"has an unknown key {_format_key_path(path[:-1])}, which should be {expected}.{hint}"
        )
    verb = "" if expected.startswith("have ") else "be "
    return ValidationProblem(
        location, f"has {_describe_value(value)} for {_format_key_path(path)}, which should {verb}{expected}.{hint}"
    )


def _format_key_path(path: Sequence[str | int]) -> str:
    return quote_text("".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix("."))


def _describe_value(value: object) -> str:
    if isinstance(value, str):
        return quote_text(value)
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else str(value).lower()[:40]


def _suggest_choice(value: object, expected: str) -> str:
    choices = re.findall(r"'([^']*)'", expected)
    normalized = str(value)[:80]
    return suggest_closest_match(normalized.upper() if normalized.upper() in choices else normalized.lower(), choices)


def _suggest_key(key: str, valid_keys: Sequence[str]) -> str:
    normalized = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key[:80].strip()).lower()
    if normalized in ("api_key", "key"):
        return ' Keys stay in the environment; "models.NAME.api_key_env" names the variable.'
    if normalized in ("budget_tokens", "budget_usd") and "budget" in valid_keys:
        return f' Write "{normalized.removeprefix("budget_")}" under "budget".'
    intended_key = next(
        (
            valid_key
            for valid_key, synonyms in _KEY_SYNONYMS.items()
            if normalized in synonyms and valid_key in valid_keys
        ),
        normalized,
    )
    return suggest_closest_match(intended_key, valid_keys) or f" The keys are: {', '.join(dict.fromkeys(valid_keys))}."


def _list_keys_at_path(annotation: Any, path: Sequence[str | int]) -> list[str]:
    """Return the field names of the model at `path` within `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        return _list_keys_at_path(fields[str(path[0])].annotation, path[1:]) if path else list(fields)
    remaining_path = path[1:] if get_origin(annotation) in (dict, tuple, list) else path
    return [key for option in get_args(annotation) for key in _list_keys_at_path(option, remaining_path)]
