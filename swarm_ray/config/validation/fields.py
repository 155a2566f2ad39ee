"""Validation rules for one task, or a plan's top-level fields, that the schema cannot express."""

import re
from collections.abc import Collection, Iterator

from swarm_ray.config.validation.problems import CONTROL_CHARACTER_PATTERN, quote_text
from swarm_ray.config.validation.warnings import has_implementation_section
from swarm_ray.core.exit_conditions import parse_condition
from swarm_ray.core.objective import parse_objective
from swarm_ray.schema.plan import Plan, Resources, Task
from swarm_ray.utils.errors import SwarmError, suggest_closest_match

MAX_NAME_CHARACTERS = 500
MAX_COMMAND_BYTES = 100_000  # Linux passes no single argument of over 128 KiB.

_NAME_KEYS = frozenset({"name", "locks", "assignee", "pipeline", "rules", "images", "workspace"})
_COMMAND_KEYS = frozenset({"command", "verification_commands", "setup_commands"})
_PROSE_KEYS = frozenset({"goal", "description"})
_TEXT_KEYS = _NAME_KEYS | _COMMAND_KEYS | _PROSE_KEYS
_INVALID_CHARACTER_PATTERN = re.compile("[\x00\ud800-\udfff]")
_VARIABLE_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def find_text_problems(model: Task | Plan) -> Iterator[str]:
    """Yield a message for each blank, oversized or malformed string or variable name in `model`."""
    for key in sorted(model.model_fields_set & _TEXT_KEYS):
        value = getattr(model, key)
        for text in value if isinstance(value, tuple) else [value] if value else ():
            if (CONTROL_CHARACTER_PATTERN if key in _NAME_KEYS else _INVALID_CHARACTER_PATTERN).search(text):
                yield f'has a control character or broken Unicode in "{key}": {quote_text(text)}. Remove it.'
            elif not text.strip():
                yield f'has a blank value in "{key}". Fill it in or remove it.'
            elif key == "name" and len(text) > MAX_NAME_CHARACTERS:
                yield f'has a name of over {MAX_NAME_CHARACTERS} characters. Move the detail to "description".'
            elif key in _COMMAND_KEYS and len(text.encode()) > MAX_COMMAND_BYTES:
                yield f'has a command of over {MAX_COMMAND_BYTES:,} bytes in "{key}". Move it to a script.'
    for name in (*model.env, *model.pass_env):
        if not _VARIABLE_NAME_PATTERN.fullmatch(name):
            yield f"names the variable {quote_text(name)}. Use only letters, digits and underscores."
        elif _INVALID_CHARACTER_PATTERN.search(model.env.get(name, "")):
            yield f"has a NUL or broken Unicode in the variable {quote_text(name)}. Remove it."


def find_task_problems(task: Task, members: Collection[str] | None) -> Iterator[str]:
    """Yield a message for each inconsistency in `task`. Its assignee is checked unless `members` is None."""
    if task.task_type == "gate":
        if (
            task.command
            or task.declared_writable_paths
            or task.assignee
            or has_implementation_section(task.description)
        ):
            yield "is a gate, which only runs checks, but it has work to do. Move the work to a task that blocks it."
    elif task.command and task.assignee == "advisor":
        yield 'has a "command", but an advisor only reads and answers. Remove the "assignee".'
    elif task.command and has_implementation_section(task.description):
        yield (
            'has both a "command", which runs with no model, and a "description" that briefs one. If a model '
            'should do the work, move the command to "verification_commands"; if not, drop the "Implement" heading.'
        )
    if task.task_type == "loop":
        yield from _find_loop_problems(task)
    elif task.exit_condition or task.objective:
        key = "objective" if task.objective else "exit_condition"
        yield f'has an "{key}" but is not a loop. Add "task_type": "loop".'
    yield from _find_model_problems(task)
    if members is not None and task.assignee and task.assignee != "advisor" and task.assignee not in members:
        valid_assignees = [*members, "advisor"]
        hint = (
            suggest_closest_match(task.assignee[:80], valid_assignees)
            or f" Choose from {', '.join(valid_assignees)}, or leave it out."
        )
        yield f"is assigned to {quote_text(task.assignee)}, who is not a member.{hint}"
    if task.resources:
        yield from find_resource_problems(task.resources)


def find_resource_problems(resources: Resources) -> Iterator[str]:
    """Yield a message for each invalid amount or misspelled key in `resources`.

    An unknown key is a custom resource, so a misspelled one would make the task wait for a node that provides it.
    """
    if resources.memory == 0:
        yield 'has 0 for "resources.memory". Give a size such as "512MiB", or leave it out.'
    for name, amount in (resources.model_extra or {}).items():
        normalized_name = {"ram": "memory", "mem": "memory"}.get(name.lower(), name.lower().removeprefix("num_"))
        may_be_misspelled = normalized_name in ("cpu", "gpu", "cpus", "gpus") or (
            len(normalized_name) > 4 and not re.search(r"[\W_\d]", normalized_name)
        )
        if may_be_misspelled and (hint := suggest_closest_match(normalized_name[:80], Resources.model_fields)):
            yield f"asks for an unknown resource {quote_text(name)}.{hint}"
        elif amount <= 0:
            yield f"asks for {amount:g} of the resource {quote_text(name)}. Give an amount above 0."


def _find_loop_problems(task: Task) -> Iterator[str]:
    if not (task.verification_commands or task.command):
        yield (
            'is a loop with no "verification_commands". Add one that prints its metrics, such as "rmse=4200", '
            "or let `swarm-ray validate --fix` ask the task to write one."
        )
    elif task.recheck and not task.verification_commands:
        yield (
            'is a loop with "recheck" but no "verification_commands", and its "command" is never run again. '
            'Add a check that prints its metrics, or remove "recheck".'
        )
    if not (task.exit_condition or task.objective):
        yield 'is a loop with no "exit_condition". Add one, such as "rmse < 5000", or an "objective".'
    if task.objective and (task.assignee == "advisor" or not (task.needs_model or task.command)):
        yield 'has an "objective", but changes no files. Give it a "description" for an executor, or a "command".'
    for key, parse in (("exit_condition", parse_condition), ("objective", parse_objective)):
        try:
            if text := getattr(task, key):
                parse(text)
        except SwarmError as error:
            yield f'has a bad "{key}": {error}'


def _find_model_problems(task: Task) -> Iterator[str]:
    has_candidates = task.candidates not in (None, 1)
    if not task.needs_model and (task.model_names or has_candidates):
        key = "model" if task.model else "escalate_to" if task.escalate_to else "candidates"
        yield f'has "{key}", but calls no model. Give it a "description" and no "command", or remove that key.'
    elif has_candidates and task.assignee == "advisor":
        yield 'has "candidates", but no check can choose among an advisor\'s answers. Remove that key.'
    elif task.model and isinstance(task.candidates, tuple):
        yield 'has both a "model" and a list of models in "candidates". Keep one of them.'
    elif task.escalate_to and not task.objective and (task.escalate_after or 1) >= task.max_attempts:
        yield 'has no attempt left for "escalate_to". Raise "max_attempts" above "escalate_after".'
