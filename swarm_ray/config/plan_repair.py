"""Rewrites a pasted plan, in Python syntax or with Windows paths and commands, as a valid JSON task file."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swarm_ray.config.data_files import DataFileError, Document
from swarm_ray.config.formats import detect_format, extract_plan_data
from swarm_ray.config.plans import parse_plan_file
from swarm_ray.config.python_literals import parse_python_literal
from swarm_ray.config.validation.parse import PATH_KEYS
from swarm_ray.config.validation.paths import WINDOWS_DRIVE_PATTERN
from swarm_ray.config.validation.problems import escape_to_single_line, format_task_location
from swarm_ray.config.windows import convert_windows_command, infer_project_directory, make_paths_relative

_COMMAND_KEYS = ("command", "verification_commands", "setup_commands")
_PROSE_KEYS = ("goal", "description")


@dataclass(frozen=True)
class PlanRepairResult:
    """The repaired plan as JSON `text`, and `notes` that describe each change."""

    text: str
    notes: list[str]
    is_external_format: bool
    """Whether the input was in another tool's format."""


def repair_plan(path: Path, workspace: Path | None = None) -> PlanRepairResult:
    """Return the file at `path` as valid JSON, without writing anything. Raises `SwarmError` if problems remain."""
    document = Document.from_path(path)
    notes = document.notes
    data, is_external_format = _read_plan_data(document, notes)
    plan_data = {"tasks": data} if isinstance(data, list) else data
    if isinstance(plan_data, dict):
        plan_data = _repair_plan_data(plan_data, notes)
    plan = parse_plan_file(plan_data, path, workspace).plan
    # Keep `rules` and `pipeline` as written, so that they stay relative to the file if it is moved.
    repaired_data = plan_data | plan.model_dump(mode="json", exclude_unset=True, exclude={"rules", "pipeline"})
    if is_external_format and workspace:
        repaired_data = {"workspace": os.path.relpath(workspace.resolve(), path.parent.resolve())} | repaired_data
    text = json.dumps(repaired_data, indent=2, ensure_ascii=False) + "\n"
    return PlanRepairResult(text, [escape_to_single_line(note) for note in dict.fromkeys(notes)], is_external_format)


def _read_plan_data(document: Document, notes: list[str]) -> tuple[Any, bool]:
    """Return the plan's data, and whether it was in another tool's format."""
    try:
        data = extract_plan_data(document)
        if isinstance(data, dict | list):
            return data, detect_format(document) is not None
        parse_error = document.make_error(
            "holds no plan. Keep only the list of tasks, or one dag_create(...) call of literals."
        )
    except DataFileError as error:
        parse_error = error
    if (literal := parse_python_literal(document.text)) is None:
        raise parse_error
    notes.append("Read it as a Python literal, without running it.")
    return literal, False


def _repair_plan_data(plan_data: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Convert Windows paths and commands in `plan_data`, give unchecked loops a check, and append to `notes`."""
    tasks = plan_data.get("tasks")
    sections = (
        [plan_data, *(task for task in tasks if isinstance(task, dict))] if isinstance(tasks, list) else [plan_data]
    )
    paths = [text for section in sections for key in PATH_KEYS for text in _list_strings(section.get(key))]
    texts = [
        text for section in sections for key in _COMMAND_KEYS + _PROSE_KEYS for text in _list_strings(section.get(key))
    ]
    declared_workspace = plan_data.get("workspace")
    if isinstance(declared_workspace, str) and WINDOWS_DRIVE_PATTERN.match(declared_workspace):
        root = infer_project_directory([plan_data.pop("workspace") + "\\"], [])
    else:
        root = infer_project_directory(paths, texts)
    if root:
        notes.append(f"Took {root} to be the workspace, and made the paths in it relative.")

    def repair_value(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [repair_value(key, item) for item in value]
        if not isinstance(value, str):
            return value
        if key in PATH_KEYS:
            return make_paths_relative(value, root, is_single_path=True)
        if key in _PROSE_KEYS:
            return re.sub(r"\bset (\w+=\S+) *&&", r"export \1 &&", make_paths_relative(value, root)).strip()
        if (command := convert_windows_command(make_paths_relative(value, root))) != value:
            notes.append(f"Rewrote `{value}` as `{command}`.")
        return command

    for index, section in enumerate(sections):
        section |= {
            key: repair_value(key, section[key]) for key in PATH_KEYS + _COMMAND_KEYS + _PROSE_KEYS if key in section
        }
        if section.get("task_type") == "loop" and not (section.get("verification_commands") or section.get("command")):
            _add_metric_script(section, f"measure-task-{index}.sh", notes)
    return plan_data


def _add_metric_script(loop_task: dict[str, Any], script: str, notes: list[str]) -> None:
    """Make `loop_task` write `script` and use it as its check, since metrics come only from command output."""
    if not (isinstance(loop_task.get("description"), str) and loop_task.get("exit_condition")):
        return
    loop_task["description"] += (
        f"\n\nAlso write {script}, which measures the result afresh and prints each metric of "
        f"`{loop_task['exit_condition']}` as name=value."
    )
    loop_task["verification_commands"] = [f"sh {script}"]
    loop_task["expected_artifacts"] = [*_list_strings(loop_task.get("expected_artifacts")), script]
    if loop_task.get("writable_files") is not None:
        loop_task["writable_files"] = [*_list_strings(loop_task["writable_files"]), script]
    notes.append(
        f"The {format_task_location(str(loop_task.get('name')))} is a loop with no check, "
        f"so it now writes its own, {script}. "
        'For a measure that it cannot influence, put a command of yours in its "verification_commands".'
    )


def _list_strings(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
