"""Recognizes dependency manifests and lock files, and extracts the dependencies from them."""

import re
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from swarm_ray.policy.manifest_sections import read_settings

MANIFEST_PATH_PATTERN = re.compile(
    r"(?:^|[\t/])(?:(?:[^/]*(?:requirements|constraints)[^/]*|requirements/[^/]*)\.(?:txt|in)|pyproject\.toml"
    r"|setup\.(?:py|cfg)|Pipfile|environment\.ya?ml|package(?:-lock)?\.json|npm-shrinkwrap\.json|pnpm-[a-z]+\.yaml"
    r"|[^/]*\.lockb?|pylock[^/]*\.toml|Cargo\.toml|go\.(?:mod|sum)|Gemfile|composer\.json|pom\.xml"
    r"|build\.gradle(?:\.kts)?)$"
)
_NPM_LOCK_KEY_REGEX = r"dependencies|packages\..*node_modules/.*"
_DEPENDENCY_KEY_REGEXES = {
    "package.json": r"\w*[dD]ependencies|overrides|resolutions|workspaces|pnpm",
    "package-lock.json": _NPM_LOCK_KEY_REGEX,
    "npm-shrinkwrap.json": _NPM_LOCK_KEY_REGEX,
    "composer.json": r"require(-dev)?|repositories",
    "pyproject.toml": r".*dependencies|dependency-groups|tool\.uv\.(sources|index|workspace)|tool\.poetry\.source",
    "Cargo.toml": r".*dependencies|patch|replace",
    "setup.cfg": r"options\.\w+_requires?",
}
_TOML_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock", "Cargo.lock")
_IRRELEVANT_LINE_PATTERN = re.compile(rb"\s*(#|//|(__)?version(__)?\s*=|$)")


def extract_dependencies(path: str, content: bytes | None) -> object:
    """Return a value that changes when the dependencies in the manifest at `path` change.

    For an unknown format, it has every line except comments and the project's own version.
    """
    filename = PurePosixPath(path).name
    if not content:
        return None
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        if filename in _DEPENDENCY_KEY_REGEXES:
            settings = read_settings(filename, content, _DEPENDENCY_KEY_REGEXES[filename], is_strict=True)
            return {key: value for key, value in settings.items() if value} or None
        if filename in _TOML_LOCK_FILES:
            return [
                package
                for package in read_settings(filename, content, "package")["package"]
                if not _is_project_package(filename, package)
            ] or None
    return [
        line.strip()
        for line in content.splitlines()
        if filename.endswith("lock") or not _IRRELEVANT_LINE_PATTERN.match(line)
    ] or None


def _is_project_package(lock_filename: str, package: dict[str, Any]) -> bool:
    """Return whether `package` is the project itself, which lock files list with its version."""
    source = package.get("source", {})
    return not source if lock_filename == "Cargo.lock" else "editable" in source or "virtual" in source
