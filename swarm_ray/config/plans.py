"""Loads task files: a plan, its workspace, and the settings in the same file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swarm_ray.config.data_files import DataFileError, Document
from swarm_ray.config.formats import detect_format, extract_plan_data
from swarm_ray.config.markdown_checklist import is_markdown
from swarm_ray.config.python_literals import parse_python_literal
from swarm_ray.config.settings_layers import SETTINGS_KEYS, SettingsLayer, resolve_path, resolve_pipeline_reference
from swarm_ray.config.validation import PlanError, ValidationProblem, parse_plan
from swarm_ray.config.validation.problems import CONTROL_CHARACTER_PATTERN, escape_to_single_line
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import Settings
from swarm_ray.utils.errors import SwarmError

SETTINGS_ONLY_KEYS = tuple(key for key in SETTINGS_KEYS if key not in Plan.model_fields)


@dataclass(frozen=True)
class PlanFile:
    """A loaded task file: its `plan`, resolved `workspace`, own `settings` and `path`."""

    plan: Plan
    workspace: Path
    settings: dict[str, Any]
    path: Path
    notes: tuple[str, ...] = ()
    """Warnings about work in the file that the plan omits."""


def load_plan(path: Path, workspace: Path | None = None) -> PlanFile:
    """Load the task file at `path`. Raises `SwarmError` if it is invalid.

    The workspace is `workspace`, else the file's `workspace` key, else the current directory.
    """
    document = Document.from_path(path)
    try:
        plan_file = parse_plan_file(extract_plan_data(document), path, workspace)
        return replace(plan_file, notes=tuple(document.notes))
    except SwarmError as error:
        is_syntax_error = isinstance(error, DataFileError)
        if (is_syntax_error or "dag_create(" in document.text) and _is_python_source(document, is_syntax_error):
            hint = escape_to_single_line(f"`swarm-ray validate --fix {path}` rewrites this file as a plan.")
            raise SwarmError(f"{error}\n{hint}" if is_syntax_error else f"This is Python. {hint}") from None
        if is_markdown(document) and not detect_format(document) and (is_syntax_error or not _has_plan_keys(document)):
            raise document.make_error(
                "has no checklist items, such as `- [ ] Add a login page`. Add some, or give its text as `--goal`."
            ) from None
        raise


def _has_plan_keys(document: Document) -> bool:
    return isinstance(document.data, dict) and not {"goal", "tasks"}.isdisjoint(document.data)


def _is_python_source(document: Document, is_syntax_error: bool) -> bool:
    """Return whether `document` parses only as Python. YAML reads some Python as a string, with no syntax error."""
    return (is_syntax_error or not isinstance(document.data, dict | list)) and parse_python_literal(
        document.text
    ) is not None


def parse_plan_file(data: object, path: Path, workspace: Path | None = None) -> PlanFile:
    """Validate `data`, which was read from `path`. Raises `PlanError` with every plan and settings problem."""
    plan_data = data if isinstance(data, dict) else {}
    workspace = resolve_workspace(plan_data, path, workspace)
    problems: list[ValidationProblem] = []
    try:
        plan = parse_plan(data, workspace, extra_keys=SETTINGS_ONLY_KEYS)
    except PlanError as error:
        problems += error.problems
    try:
        settings = {key: plan_data[key] for key in SETTINGS_ONLY_KEYS if key in plan_data}
        if settings:  # Building the settings schema would slow down every rejection.
            settings = SettingsLayer.from_mapping("", settings, path.parent).values
    except PlanError as error:
        problems += error.problems
    if problems:
        raise PlanError(problems, str(path))
    if plan.rules:
        rules = tuple(rule if "://" in rule else resolve_path(rule, path.parent) for rule in plan.rules)
        plan = plan.model_copy(update={"rules": rules})
    if plan.images:
        plan = plan.model_copy(update={"images": tuple(resolve_path(image, path.parent) for image in plan.images)})
    if plan.pipeline:
        plan = plan.model_copy(update={"pipeline": resolve_pipeline_reference(plan.pipeline, path.parent)})
    shared_settings = plan.model_dump(include={"budget", "pipeline", "network"}, exclude_unset=True, exclude_none=True)
    return PlanFile(plan, workspace, settings | shared_settings, path)


def resolve_workspace(plan_data: dict[str, Any], path: Path, override: Path | None) -> Path:
    """Return `override`, else the plan's `workspace`, else the current directory.

    Raises `PlanError` if the directory does not exist.
    """
    declared_workspace = plan_data.get("workspace")
    if (
        override is None
        and isinstance(declared_workspace, str | int)
        and not CONTROL_CHARACTER_PATTERN.search(str(declared_workspace))
    ):
        directory = Path(resolve_path(str(declared_workspace), path.parent))
    else:
        directory = (override or Path()).resolve()
    try:
        if directory.is_dir():
            return directory
        reason = "is not a directory that exists. Create it, or name another."
    except OSError as error:
        reason = f"cannot be opened: {error.strerror}."
    raise PlanError([ValidationProblem("the workspace", f"{directory} {reason}")], str(path))


def build_task_file_schema() -> dict[str, Any]:
    """Return the JSON Schema of a task file."""
    plan_schema, settings_schema = Plan.model_json_schema(), Settings.model_json_schema()
    definitions = settings_schema["$defs"] | plan_schema.pop("$defs")
    plan_schema["properties"] |= {
        key: value for key, value in settings_schema["properties"].items() if key in SETTINGS_ONLY_KEYS
    }
    plan_schema["properties"] |= {"preset": {"type": "string"}, "$schema": {"type": "string"}}
    plan_schema["anyOf"] = [{"required": ["goal"]}, {"required": ["tasks"]}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "swarm-ray task file",
        "anyOf": [{"$ref": "#/$defs/Plan"}, {"type": "array", "items": {"$ref": "#/$defs/Task"}, "minItems": 1}],
        "$defs": definitions | {"Plan": plan_schema},
    }
