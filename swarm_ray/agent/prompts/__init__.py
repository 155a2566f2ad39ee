"""Renders prompts from the Jinja templates in this directory. An undefined variable is an error."""

import re
from functools import cache
from typing import Any

from jinja2 import PackageLoader, StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from swarm_ray.schema.settings import RoleName, Settings
from swarm_ray.utils.text import format_line_ranges, to_single_line, truncate_middle


def _to_code_block(text: str) -> str:
    """Return `text` in a Markdown code fence that is longer than any backtick sequence in `text`."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text.rstrip()}\n{fence}"


# Sandboxed, because a pipeline file contains user-written templates.
_TEMPLATE_ENVIRONMENT = ImmutableSandboxedEnvironment(
    loader=PackageLoader(__name__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATE_ENVIRONMENT.filters |= {
    "clip": truncate_middle,
    "one_line": to_single_line,
    "line_ranges": format_line_ranges,
    "fenced": _to_code_block,
}


def render_template(template_name: str, /, **variables: Any) -> str:
    """Render the file `<template_name>.md`."""
    return _TEMPLATE_ENVIRONMENT.get_template(f"{template_name}.md").render(variables).strip()


def render_string(text: str, /, **variables: Any) -> str:
    """Render the template source `text`."""
    return _TEMPLATE_ENVIRONMENT.from_string(text).render(variables).strip()


def build_system_prompt(settings: Settings, role: RoleName, member: str | None) -> str:
    """Return the system prompt of `role` and `member`. It does not depend on the task, so providers can cache it."""
    profile = settings.get_role(role)
    sections = [_render_role_prompt(role) if profile.prompt is None else profile.prompt, profile.instructions]
    if member and member in settings.members:
        sections += [f"You are {member}.", settings.members[member].instructions]
    return "\n\n".join(filter(None, sections))


@cache
def _render_role_prompt(role: RoleName) -> str:
    return render_template(f"roles/{role}")
