"""Loads the settings of a run from flags, environment variables and files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from swarm_ray.config.consent import get_config_directory, has_consent, record_consent
from swarm_ray.config.plans import PlanFile
from swarm_ray.config.settings_layers import (
    MODEL_PROFILE_SECTIONS,
    SETTINGS_KEYS,
    SETTINGS_LOCATION,
    SettingsLayer,
    SettingsValues,
    list_model_profiles,
    merge_layers,
    prepend_preset_layer,
)
from swarm_ray.config.trusted_settings import describe_sensitive_settings, remove_sensitive_settings
from swarm_ray.config.validation import ValidationProblem
from swarm_ray.config.validation.fields import find_resource_problems
from swarm_ray.config.validation.problems import (
    CONTROL_CHARACTER_PATTERN,
    convert_schema_error,
    escape_to_single_line,
    quote_text,
)
from swarm_ray.schema.settings import RoleName, Settings
from swarm_ray.utils.errors import SwarmError, suggest_closest_match

WORKSPACE_SETTINGS_FILENAME = "swarm.yaml"
USER_SETTINGS_FILENAME = "config.yaml"

_ENVIRONMENT_KEYS = [
    key for key in SETTINGS_KEYS if key not in (*MODEL_PROFILE_SECTIONS, "models", "budget", "resources")
]
_BUDGET_KEYS = ("budget_tokens", "budget_usd")
_VARIABLE_NAMES = {key: f"SWARM_{key.upper()}" for key in (*_ENVIRONMENT_KEYS, *_BUDGET_KEYS)}
# When a key changes, its dependent key is reset too, since the old value would override or misdirect the new one.
_DEPENDENT_KEYS = {"model": "base_url", "tier": "model"}

type KeyPath = tuple[str | int, ...]


def load_settings(
    flags: Mapping[str, object],
    workspace: Path,
    environ: Mapping[str, str],
    *,
    plan_file: PlanFile | None = None,
    config_path: Path | None = None,
    stored_settings: Settings | None = None,
    approve: Callable[[str], bool] | None = None,
) -> Settings:
    """Merge and validate the settings.

    Raises `SwarmError` if they are invalid or need an approval that is missing. In descending order of precedence:
    `flags`, environment variables, `plan_file`, `config_path`, the workspace's file, the user's file, the preset. With
    `stored_settings`, only `flags` and `config_path` apply, and override `stored_settings`.

    `approve` is called before sensitive values in the workspace's file take effect. If `approve` returns false, the
    rest of that file still applies.
    """
    flags_layer = _build_flat_layer("options", flags)
    explicit_layers = [SettingsLayer.from_path(config_path)] if config_path else []
    if stored_settings:
        return _build_settings(
            [
                SettingsLayer.from_mapping("stored settings", _dump_settings(stored_settings), workspace),
                *prepend_preset_layer([*explicit_layers, flags_layer]),
            ]
        )
    if plan_file:
        explicit_layers.append(SettingsLayer(str(plan_file.path), plan_file.settings))
    higher_layers = [*explicit_layers, *_load_environment_layers(environ), flags_layer]
    lower_layers = _load_optional_layer(get_config_directory(environ) / USER_SETTINGS_FILENAME)
    workspace = workspace.resolve()
    for layer in _load_optional_layer(workspace / WORKSPACE_SETTINGS_FILENAME):
        safe_layer = SettingsLayer(layer.source, remove_sensitive_settings(layer.values, workspace))
        sensitive_lines, remaining_lines = (
            describe_sensitive_settings(
                _merge_with_flags(prepend_preset_layer([*lower_layers, candidate, *higher_layers])), workspace
            )
            for candidate in (layer, safe_layer)
        )
        lower_layers.append(
            layer
            if set(sensitive_lines) <= set(remaining_lines) or _request_approval(layer, workspace, environ, approve)
            else safe_layer
        )
    return _build_settings(prepend_preset_layer([*lower_layers, *higher_layers]))


def apply_settings_edits(stored: Settings, before: SettingsValues, after: SettingsValues, new: Settings) -> Settings:
    """Return `stored`, with each key that differs between `before` and `after` set to its value in `new`.

    `before` and `after` are the task file's settings, and `new` is what a new run would use.
    """
    values = _dump_settings(stored)
    before, after = (
        merge_layers(prepend_preset_layer([SettingsLayer("", file_values)])) for file_values in (before, after)
    )
    _apply_changed_keys(values, before, after, _dump_settings(new))
    return _build_settings([SettingsLayer.from_mapping("the edited task file", values, Path())])


def resolve_flag_paths(flags: Mapping[str, object]) -> SettingsValues:
    """Return `flags` with the paths among their values resolved against the working directory."""
    values = _build_flat_layer("options", flags).values
    return {**flags, **{key: values[key] for key in ("skills", "pipeline") if key in values}}


def select_setting_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` that hold settings. None of them is a secret."""
    return {name: environ[name] for name in _VARIABLE_NAMES.values() if name in environ}


def trust_workspace(workspace: Path, environ: Mapping[str, str]) -> list[str]:
    """Approve the sensitive values now in the workspace's settings file, and return them as `key: value` lines."""
    workspace = workspace.resolve()
    lines = describe_sensitive_settings(
        SettingsLayer.from_path(workspace / WORKSPACE_SETTINGS_FILENAME).values, workspace
    )
    if lines:
        record_consent(_format_consent_name(workspace, lines), environ)
    return lines


def _dump_settings(settings: Settings) -> SettingsValues:
    """Return the values of `settings` without a default budget.

    As a result, any limit in a higher-precedence layer replaces the default.
    """
    values = settings.model_dump()
    return values | {"budget": {}} if settings.budget.is_default else values


def _apply_changed_keys(
    values: SettingsValues, before: SettingsValues, after: SettingsValues, new: SettingsValues
) -> None:
    changed_keys = {key for key in before | after if before.get(key) != after.get(key)}
    for key in changed_keys | {_DEPENDENT_KEYS[key] for key in changed_keys & _DEPENDENT_KEYS.keys()}:
        if isinstance(values.get(key), dict) and isinstance(new.get(key), dict):
            _apply_changed_keys(values[key], before.get(key) or {}, after.get(key) or {}, new[key])
        elif key in new:
            values[key] = new[key]
        else:
            values.pop(key, None)


def _request_approval(
    layer: SettingsLayer, workspace: Path, environ: Mapping[str, str], approve: Callable[[str], bool] | None
) -> bool:
    """Return whether the sensitive values in `layer` are approved, calling `approve` if no consent is recorded."""
    lines = describe_sensitive_settings(layer.values, workspace)
    if has_consent(_format_consent_name(workspace, lines), environ):
        return True
    heading = f"{escape_to_single_line(layer.source)} chooses where your code and keys go, or what commands may do:"
    listing = "\n  ".join([heading, *lines])
    if approve is None:
        raise SwarmError(f"{listing}\nIf you approve, run `swarm-ray trust` there, or pass the file with --config.")
    if is_approved := approve(f"{listing}\nUse these values in this workspace?"):
        record_consent(_format_consent_name(workspace, lines), environ)
    return is_approved


def _format_consent_name(workspace: Path, lines: list[str]) -> str:
    return "\n".join([f"trust {str(workspace)!r}", *lines])


def _load_optional_layer(path: Path) -> list[SettingsLayer]:
    return [SettingsLayer.from_path(path)] if os.path.isfile(path) else []  # noqa: PTH113 (Path raises if HOME is unreadable)


def _build_flat_layer(source: str, flat_values: Mapping[str, object]) -> SettingsLayer:
    """Return a layer from `flat_values`, in which the budget may be `budget_tokens` and `budget_usd`."""
    other_values = {key: value for key, value in flat_values.items() if key not in _BUDGET_KEYS}
    budget = {key.removeprefix("budget_"): flat_values[key] for key in _BUDGET_KEYS if flat_values.get(key) is not None}
    values = SettingsLayer.from_mapping(source, other_values, Path()).values
    if budget:
        values["budget"] = (
            values.get("budget", {}) | SettingsLayer.from_mapping(source, {"budget": budget}, Path()).values["budget"]
        )
    return SettingsLayer(source, values)


def _load_environment_layers(environ: Mapping[str, str]) -> list[SettingsLayer]:
    """Return the SWARM_* variables as one layer, so that SWARM_MODEL and SWARM_BASE_URL apply together.

    Each variable is validated separately, so that an error names it.
    """
    variable_values = {key: text for key, name in _VARIABLE_NAMES.items() if (text := environ.get(name, "").strip())}
    layers = [
        _build_flat_layer(_VARIABLE_NAMES[key], {key: text.split(os.pathsep) if key == "skills" else text})
        for key, text in variable_values.items()
    ]
    values = merge_layers(layers) | ({"preset": variable_values["preset"]} if "preset" in variable_values else {})
    return [SettingsLayer("SWARM_* variables", values)]


def _merge_with_flags(layers: list[SettingsLayer]) -> SettingsValues:
    """Merge `layers`, the last of which holds the flags.

    If the flags set both `model` and `base_url`, every role uses those values. `branch` implies
    `deliver: branch`, unless a pull request is requested.
    """
    *lower_layers, flags = layers
    lower_values = merge_layers(lower_layers)
    model_and_url = [flags.values.get(key) for key in ("model", "base_url")]
    if all(model_and_url) and model_and_url != [lower_values.get(key) for key in ("model", "base_url")]:
        for profile in list_model_profiles(lower_values):
            if "model" in profile:
                profile["model"] = flags.values["model"]
    values = merge_layers([SettingsLayer("", lower_values), flags])
    overrides_mode = "branch" in flags.values and "deliver" not in flags.values and values.get("deliver") != "pr"
    return (
        values | {"deliver": "branch"}
        if overrides_mode or (values.get("branch") and "deliver" not in values)
        else values
    )


def _build_settings(layers: list[SettingsLayer]) -> Settings:
    try:
        settings = Settings.model_validate(_merge_with_flags(layers))
        problems = [
            (key, ValidationProblem(SETTINGS_LOCATION, text)) for key, text in _find_settings_problems(settings)
        ]
    except ValidationError as validation_error:
        problems = [
            (error["loc"][:-1], convert_schema_error(Settings, error, SETTINGS_LOCATION))
            for error in validation_error.errors()
        ]
    if problems:
        raise SwarmError(
            "\n".join(f"{escape_to_single_line(_find_key_source(layers, key))}: {problem}" for key, problem in problems)
        )
    return settings


def _find_key_source(layers: list[SettingsLayer], key: KeyPath) -> str:
    """Return the source of the highest-precedence layer that sets `key`."""
    for layer in reversed(layers):
        value: object = layer.values
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            return layer.source
    return "settings"


def _find_settings_problems(settings: Settings) -> Iterator[tuple[KeyPath, str]]:
    """Yield (key, message) for each problem that the schema cannot detect."""
    tiers: dict[KeyPath, str | None] = {("fallback_tier",): settings.fallback_tier}
    tiers |= {("roles", name, "tier"): role.tier for name, role in settings.roles.items()}
    tiers |= {("members", name, "tier"): member.tier for name, member in settings.members.items()}
    for key, tier in tiers.items():
        if tier is not None and tier not in settings.tiers:
            hint = suggest_closest_match(tier[:80], settings.tiers) or ' Define it under "tiers".'
            yield key, f"has {quote_text(tier)} for {_format_key_path(key)}, but there is no such tier.{hint}"
    for name in settings.members:
        if (
            name.lower() in (*get_args(RoleName), "user", "*")
            or not name.strip()
            or CONTROL_CHARACTER_PATTERN.search(name)
        ):
            yield (
                ("members", name),
                f"has a member named {quote_text(name)}, which is reserved or unreadable. Rename it.",
            )
    urls: dict[KeyPath, str | None] = {("base_url",): settings.base_url}
    urls |= {("models", name, "base_url"): options.base_url for name, options in settings.models.items()}
    for key, url in urls.items():
        if url is not None and not re.fullmatch(r"(?i)https?://[^\s/@]+(/\S*)?", url):
            yield key, f"needs a URL with no password for {_format_key_path(key)}, such as http://localhost:8000/v1."
    for name, options in settings.models.items():
        if options.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", options.api_key_env):
            key = ("models", name, "api_key_env")
            yield key, f"needs the name of a variable for {_format_key_path(key)}, not the key itself."
    if settings.resources:
        yield from ((("resources",), text) for text in find_resource_problems(settings.resources))
    for name, role in settings.roles.items():
        if role.resources:
            yield from ((("roles", name, "resources"), text) for text in find_resource_problems(role.resources))


def _format_key_path(key: KeyPath) -> str:
    return quote_text(".".join(map(str, key)))
