"""Reads settings from a TOML, JSON, YAML or INI manifest by their dotted keys."""

import configparser
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

_NPM_PLACEHOLDER_PATTERN = re.compile(r".*no test specified.*exit 1")


def read_settings(path: str, content: bytes | None, key_regex: str, *, is_strict: bool = False) -> dict[str, Any]:
    """Return the values in the manifest at `path` whose dotted keys match `key_regex`. The default format is TOML.

    Invalid `content` has no settings, or raises `ValueError` if `is_strict`.
    """
    try:
        return {} if content is None else dict(_find_matching_keys(key_regex, _decode_manifest(path, content)))
    except (ValueError, RecursionError, configparser.Error) as error:
        if is_strict:
            raise ValueError(str(error)) from error
        return {}


def parse_npm_scripts(content: bytes | None) -> dict[str, str]:
    """Return the scripts of a package.json, except the placeholder from `npm init`."""
    return {
        key.removeprefix("scripts."): str(body)
        for key, body in read_settings("package.json", content, r"scripts\..+").items()
        if not _NPM_PLACEHOLDER_PATTERN.fullmatch(str(body))
    }


def _decode_manifest(path: str, content: bytes) -> Any:
    text = content.decode("utf-8-sig")
    if path.endswith(".json"):
        return json.loads(text)
    if not path.endswith(".cfg"):
        return msgspec.yaml.decode(text) if path.endswith(".yaml") else msgspec.toml.decode(text)
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return {name: dict(parser[name]) for name in parser.sections()}


def _find_matching_keys(key_regex: str, table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key in the nested `table` that matches `key_regex`, with its value."""
    for key, value in table.items() if isinstance(table, dict) else ():
        if re.fullmatch(key_regex, f"{prefix}{key}"):
            yield f"{prefix}{key}", value
        else:
            yield from _find_matching_keys(key_regex, value, f"{prefix}{key}.")
