"""The settings that a workspace's file may set only with approval.

These settings control the destinations of source code and API keys, and the permissions of commands.
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from swarm_ray.config.settings_layers import MODEL_PROFILE_SECTIONS, SettingsValues
from swarm_ray.config.validation.problems import escape_to_single_line
from swarm_ray.schema.settings import Settings

type KeyPath = tuple[str, ...]


def describe_sensitive_settings(values: SettingsValues, workspace: Path) -> list[str]:
    """Return a sorted `key: value` line for each setting in `values` that needs the user's approval."""
    return sorted(
        escape_to_single_line(f"{'.'.join(key)}: {json.dumps(_get_typed_value(values, key), ensure_ascii=False)}")
        for key in _find_sensitive_keys(values, workspace)
    )


def remove_sensitive_settings(values: SettingsValues, workspace: Path) -> SettingsValues:
    """Return a copy of `values` without the settings that need approval."""
    result = deepcopy(values)
    for key in _find_sensitive_keys(values, workspace):
        del _get_parent_mapping(result, key)[key[-1]]
    return result


def _get_typed_value(values: SettingsValues, key: KeyPath) -> Any:
    """Return the value at `key` converted to its schema type, since YAML `true` loads as a string.

    Return the raw value if it fails validation in isolation.
    """
    nested_value = raw_value = _get_parent_mapping(values, key)[key[-1]]
    for part in reversed(key):
        nested_value = {part: nested_value}
    try:
        typed_values = Settings.model_validate(nested_value).model_dump(mode="json", exclude_unset=True)
    except ValidationError:
        return raw_value
    return _get_parent_mapping(typed_values, key)[key[-1]]


def _get_parent_mapping(values: SettingsValues, key: KeyPath) -> SettingsValues:
    for part in key[:-1]:
        values = values[part]
    return values


def _find_sensitive_keys(values: SettingsValues, workspace: Path) -> Iterator[KeyPath]:
    yield from ((key,) for key in ("base_url", "address", "preset") if key in values)
    for key in ("network", "rerun_setup", "yes"):
        if key in values and TypeAdapter(bool).validate_python(values[key]):
            yield (key,)
    if values.get("allow"):
        yield ("allow",)
    if values.get("deliver") == "pr":
        yield ("deliver",)
    if values.get("sandbox") in ("landlock", "none"):
        yield ("sandbox",)
    if Path(values.get("pipeline", "")).is_absolute():  # A pipeline file can add members and grants.
        yield ("pipeline",)
    if not all(Path(directory).is_relative_to(workspace) for directory in values.get("skills", ())):
        yield ("skills",)
    if _uses_remote_model(values):
        yield ("model",)
    for key in ("escalate_to", "candidates", "task_models"):
        names = values.get(key) or ()
        names = names if isinstance(names, list | tuple) else [names]
        if any(not str(name).isdigit() and _uses_remote_model({"model": name}) for name in names):
            yield (key,)
    for name, options in values.get("models", {}).items():
        yield from (("models", name, key) for key in ("base_url", "api_key_env") if key in options)
    for section in MODEL_PROFILE_SECTIONS:
        yield from (
            (section, name, "model") for name, profile in values.get(section, {}).items() if _uses_remote_model(profile)
        )
        for name, profile in values.get(section, {}).items():
            yield from ((section, name, key) for key in ("agent", "mcp_servers") if key in profile)


def _uses_remote_model(profile: SettingsValues) -> bool:
    return "model" in profile and not str(profile["model"]).startswith("local:")
