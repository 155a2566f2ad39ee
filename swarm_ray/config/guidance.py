"""Loads the persistent guidance for models: the user's rules, lessons from earlier runs, and skills."""

import asyncio
import re
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import yaml
from msgspec import Struct

from swarm_ray.schema.plan import Plan, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.state_paths import LESSONS_FILENAME, STATE_DIRECTORY_NAME
from swarm_ray.utils.text import truncate_middle

MAX_RULE_BYTES = 64_000
MAX_LESSONS = 30
MAX_SKILLS = 2
MAX_SKILL_CHARACTERS = 8_000
_CLAUDE_FILENAMES = ("CLAUDE.md", ".claude/CLAUDE.md")
RULE_FILENAMES = ("AGENTS.md", *_CLAUDE_FILENAMES)
SKILL_DIRECTORIES = ("skills", ".agents/skills", ".claude/skills")
_BUILT_IN_SKILLS_DIRECTORY = Path(__file__).with_name("skills")
_FRONT_MATTER_PATTERN = re.compile(r"\A---\n(.*?)\n---\n(.*)", re.DOTALL)
_COMMON_WORDS = frozenset(
    "about also asks code file files from into should skill task tasks that them then this used user using when "
    "will with work write your".split()
)


class Guidance(Struct, frozen=True):
    """Text for prompts: `rules` by source, `lessons` oldest first, and the bodies of matching `skills` by name."""

    rules: dict[str, str]
    lessons: list[str]
    skills: dict[str, str]


async def read_guidance(workspace: Path, plan: Plan, settings: Settings, task: Task | None) -> Guidance:
    """Read the rules, the lessons and any skills that match `task`. Raises `SwarmError` for an unreadable rule."""
    return await asyncio.to_thread(_load_guidance, workspace, plan, settings, task)


def remove_duplicate_rules(rules: dict[str, str]) -> dict[str, str]:
    """Return `rules` without the sources that repeat an earlier one, or only import `AGENTS.md`.

    `CLAUDE.md` is often a copy of `AGENTS.md`, a symlink to it, or the single line `@AGENTS.md`.
    """
    sources_by_text: dict[str, str] = {}
    for source, text in rules.items():
        if text.strip() not in ("", "@AGENTS.md"):
            sources_by_text.setdefault(text.strip(), source)
    return {source: rules[source] for source in sources_by_text.values()}


def append_unique_list_items(path: Path, lines: list[str]) -> None:
    """Append `lines` as items to the Markdown list at `path`, omitting those that it already contains."""
    existing_lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
    new_items = [
        item for item in dict.fromkeys(f"- {' '.join(line.split())}" for line in lines) if item not in existing_lines
    ]
    if new_items:
        path.write_text("\n".join([*existing_lines, *new_items, ""]), "utf-8")


def _load_guidance(workspace: Path, plan: Plan, settings: Settings, task: Task | None) -> Guidance:
    sources = [name for name in RULE_FILENAMES if _is_file_within(workspace / name, workspace)]
    rules = remove_duplicate_rules({source: _read_rule(workspace, source) for source in [*sources, *plan.rules]})
    lessons_path = workspace / STATE_DIRECTORY_NAME / LESSONS_FILENAME
    lines = (
        lessons_path.read_text("utf-8-sig", "replace").splitlines() if _is_file_within(lessons_path, workspace) else []
    )
    lessons = [line.removeprefix("- ") for line in lines if line.strip()][-MAX_LESSONS:]
    return Guidance(rules, lessons, _select_skills(task, workspace, settings) if task else {})


def _is_file_within(path: Path, root: Path) -> bool:
    """Return whether `path` resolves to a file under `root`.

    This prevents a symlink from adding a file outside `root` to a prompt.
    """
    return path.is_file() and path.resolve().is_relative_to(root.resolve())


def _read_rule(workspace: Path, source: str) -> str:
    try:
        is_url = source.startswith(("http://", "https://"))
        with urlopen(source, timeout=20) if is_url else (workspace / source).open("rb") as stream:
            data: bytes = stream.read(MAX_RULE_BYTES + 1)
        if source in _CLAUDE_FILENAMES:  # Written for another tool, so its size and encoding must not pause a run.
            return data[:MAX_RULE_BYTES].decode("utf-8-sig", "replace")
        if len(data) > MAX_RULE_BYTES:
            raise ValueError(f"it is longer than {MAX_RULE_BYTES:,} bytes")
        return data.decode("utf-8-sig")
    except (OSError, ValueError, HTTPException) as error:
        raise SwarmError(f"The rules in {source} cannot be read: {error}. Fix that, then resume.") from error


def _select_skills(task: Task, workspace: Path, settings: Settings) -> dict[str, str]:
    """Return the bodies of up to `MAX_SKILLS` skills whose name, keywords or description best match `task`."""
    text = " ".join((task.name, task.description, *task.expected_artifacts)).lower()
    words = _extract_terms(text)
    scored_skills = {}
    for name, metadata, body in _read_skills(workspace, settings):
        keywords = metadata.get("keywords")
        phrases = [name, *(keywords if isinstance(keywords, list) else ())]
        phrase_match_count = sum(
            1 for phrase in phrases if re.search(rf"(?<![a-z]){re.escape(str(phrase).lower())}(?![a-z])", text)
        )
        common_word_count = (
            0 if keywords else len(words & _extract_terms(f"{name} {metadata.get('description', '')}".lower()))
        )
        if (score := 3 * phrase_match_count + common_word_count) >= 3:
            scored_skills[name] = score, truncate_middle(body.strip(), MAX_SKILL_CHARACTERS)
    return {
        name: scored_skills[name][1]
        for name in sorted(scored_skills, key=lambda name: -scored_skills[name][0])[:MAX_SKILLS]
    }


def _read_skills(workspace: Path, settings: Settings) -> Iterator[tuple[str, dict[str, object], str]]:
    """Yield (name, front matter, body) for each built-in, configured and workspace skill."""
    trusted_directories = [_BUILT_IN_SKILLS_DIRECTORY, *(workspace / directory for directory in settings.skills)]
    files = [file for directory in trusted_directories for file in sorted(directory.glob("*/SKILL.md"))]
    discovered_files = (
        file for directory in SKILL_DIRECTORIES for file in sorted((workspace / directory).glob("*/SKILL.md"))
    )
    for file in [*files, *(file for file in discovered_files if _is_file_within(file, workspace))]:
        text = file.read_text("utf-8-sig", "replace")
        front_matter = _FRONT_MATTER_PATTERN.match(text)
        try:
            metadata = yaml.load(front_matter[1], yaml.CSafeLoader) if front_matter else None
        except yaml.YAMLError:
            metadata = None
        yield (
            file.parent.name,
            metadata if isinstance(metadata, dict) else {},
            front_matter[2] if front_matter else text,
        )


def _extract_terms(text: str) -> set[str]:
    """Return the uncommon English words of four or more letters, and the Chinese character bigrams, in `text`."""
    return {*re.findall(r"[a-z]{4,}", text), *re.findall(r"(?=([\u4e00-\u9fff]{2}))", text)} - _COMMON_WORDS
