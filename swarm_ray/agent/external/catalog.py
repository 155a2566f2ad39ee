"""The catalog of supported agents, and the resolution of a member's `agent:` settings against it."""

import os
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import yaml
from pydantic import Field

from swarm_ray.models.raw_request import get_supported_formats
from swarm_ray.sandbox.environment import get_search_path
from swarm_ray.schema.external_agent import ApiFormat, ExternalAgent
from swarm_ray.schema.plan import StrictModel
from swarm_ray.schema.settings import ModelSpec
from swarm_ray.utils.errors import SwarmError, suggest_closest_match


class MeteringOverrides(StrictModel):
    """Settings that are added when the agent's model calls go through the proxy."""

    command: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)


class CatalogEntry(StrictModel):
    """One agent of `catalog.yaml`, whose header describes the fields."""

    install: str
    always: ExternalAgent
    formats: dict[ApiFormat, str] = Field(default_factory=dict)
    metered: MeteringOverrides | None = None


@cache
def load_catalog() -> dict[str, CatalogEntry]:
    raw_catalog = yaml.safe_load(Path(__file__).with_name("catalog.yaml").read_text("utf-8"))
    return {name: CatalogEntry.model_validate(fields) for name, fields in raw_catalog.items()}


def apply_catalog_defaults(member: str, agent: ExternalAgent) -> ExternalAgent:
    """Return `agent` merged over the catalog entry that it names. Raise SwarmError if it cannot be metered."""
    if not (catalog_entry := _find_catalog_entry(member, agent)):
        return agent
    if agent.metered and catalog_entry.metered is None:
        raise SwarmError(
            f"members.{member}.agent: {agent.name} supports no format that can be metered. Choose another agent, or "
            "set `metered: false` to run it outside the budget."
        )
    defaults = catalog_entry.always
    overrides = (agent.metered and catalog_entry.metered) or MeteringOverrides()
    merged = {
        "command": (agent.command or defaults.command) + overrides.command,
        "protocol": agent.protocol or defaults.protocol,
        "env": defaults.env | overrides.env | agent.env,
        "files": defaults.files | overrides.files | agent.files,
        "leaves": defaults.leaves + agent.leaves,
    }
    return agent.model_copy(update=merged)


def select_format_name(member: str, agent: ExternalAgent, spec: ModelSpec) -> str:
    """Return the agent's name for the first API format that the provider of `spec` supports too.

    Raises SwarmError if they have no format in common.
    """
    provider_formats = get_supported_formats(spec)
    if not (catalog_entry := _find_catalog_entry(member, agent)):
        return provider_formats[0]
    if format_names := [
        catalog_entry.formats[api_format] for api_format in provider_formats if api_format in catalog_entry.formats
    ]:
        return format_names[0]
    raise SwarmError(
        f"members.{member}: {agent.name} supports the {' or '.join(catalog_entry.formats)} format, and the provider of "
        f"{spec.name} does not. Give the member another `model`."
    )


def find_executable(member: str, agent: ExternalAgent, workspace: Path, environ: Mapping[str, str]) -> Path:
    """Return the absolute path of the program in `agent.command`. A relative path starts at `workspace`.

    `agent` must have its catalog defaults applied. Raises SwarmError if the program is not installed.
    """
    program = agent.command[0]
    search_path = os.pathsep.join(map(str, get_search_path(environ)))
    if executable := shutil.which(
        resolve_path(program, workspace, environ) if "/" in program else program, path=search_path
    ):
        return Path(executable).absolute()
    catalog_entry = _find_catalog_entry(member, agent)
    hint = f"Install it with `{catalog_entry.install}`" if catalog_entry else "Install it"
    raise SwarmError(f"members.{member}.agent: the program `{program}` was not found. {hint}, or correct `command`.")


def resolve_path(path: str, directory: Path, environ: Mapping[str, str]) -> Path:
    """Return `path` relative to `directory`, or to `HOME` in `environ` if it starts with `~/`."""
    return Path(environ.get("HOME") or Path.home(), path[2:]) if path.startswith("~/") else directory / path


def check_installation(member: str, agent: ExternalAgent, workspace: Path, environ: Mapping[str, str]) -> None:
    """Raise SwarmError if the program of `agent`, or a path in its `reads` or `home`, is missing."""
    find_executable(member, agent, workspace, environ)
    for path in agent.reads:
        if not resolve_path(path, workspace, environ).exists():
            raise SwarmError(f"members.{member}.agent.reads: {path} does not exist.")
    for path in agent.home:
        if not resolve_path(f"~/{path}", workspace, environ).is_file():
            raise SwarmError(f"members.{member}.agent.home: ~/{path} is not a file. Log in to the agent first.")


def _find_catalog_entry(member: str, agent: ExternalAgent) -> CatalogEntry | None:
    """Return the entry that `agent` names, or None if it has no name. Raise SwarmError for an unknown name."""
    catalog = load_catalog()
    if agent.name and agent.name not in catalog:
        raise SwarmError(
            f'members.{member}.agent: no agent is known as "{agent.name}".{suggest_closest_match(agent.name, catalog)} '
            f"Known agents: {', '.join(catalog)}. For another, give its `command` and no `name`."
        )
    return catalog.get(agent.name or "")
