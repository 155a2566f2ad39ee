"""Ignore rules, flattened from a workspace's .gitignore files into one list that is relative to its root."""

import os
import re
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from swarm_ray.policy.byproducts import CACHE_PATTERNS, DEPENDENCY_DIRECTORIES
from swarm_ray.workspace.git import Git

# The last matching rule wins: a project's own rules can override DEFAULT_RULES, but not MANDATORY_RULES.
DEFAULT_RULES = (".env*", "!.env*.example", "!.env*.sample", "!.env*.template", *CACHE_PATTERNS)
MANDATORY_RULES = (".env", ".swarm", *DEPENDENCY_DIRECTORIES)


def read_rules(file: Path) -> list[str]:
    """Return the rules in `file`, without comments. A symlink or a missing file has none."""
    if file.is_symlink() or not file.is_file():
        return []
    lines = os.fsdecode(file.read_bytes()).removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
    return [line for line in lines if line.strip() and not line.startswith("#")]


def escape_pattern(path: str) -> str:
    return re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?")


def translate_subdirectory_rules(rules: list[str], directory: str) -> Iterator[str]:
    """Rewrite the `rules` of `directory` relative to the workspace root. `directory` is empty or ends in "/"."""
    for rule in rules:
        negation, pattern, is_anchored = _parse_rule(rule)
        yield f"{negation}/{escape_pattern(directory)}{'' if is_anchored else '**/'}{pattern}"


def translate_ancestor_rules(rules: list[str], root_parts: tuple[str, ...]) -> Iterator[str]:
    """Rewrite the `rules` of an ancestor directory relative to the workspace root.

    `root_parts` is the path from that ancestor to the root.
    """
    for rule in rules:
        negation, pattern, is_anchored = _parse_rule(rule)
        if is_anchored:
            yield from (
                f"{negation}/{remainder}" for remainder in _strip_pattern_prefix(pattern, root_parts) if remainder
            )
        else:
            yield rule


def _strip_pattern_prefix(pattern: str, root_parts: tuple[str, ...]) -> Iterator[str]:
    """Yield each remainder of `pattern` after its leading components have matched `root_parts`."""
    first, _, remainder = pattern.partition("/")
    if not root_parts:
        yield pattern
    elif first == "**":
        yield from _strip_pattern_prefix(pattern, root_parts[1:])
        yield from _strip_pattern_prefix(remainder, root_parts)
    elif fnmatchcase(root_parts[0], first):
        yield from _strip_pattern_prefix(remainder, root_parts[1:])


def _parse_rule(rule: str) -> tuple[str, str, bool]:
    """Return the negation prefix of `rule`, its pattern, and whether it is anchored to its directory."""
    pattern = rule.removeprefix("!")
    return "!" if rule.startswith("!") else "", pattern.removeprefix("/"), "/" in pattern.rstrip(" /")


def find_ignored_paths(store: Git, empty_directory: Path, rules_file: Path, paths: list[str]) -> set[str]:
    """Return the `paths` that `rules_file` ignores.

    Git runs in `empty_directory`, so that a .gitignore written by a task has no effect.
    """
    if not paths:
        return set()
    git = store.with_work_tree(empty_directory, empty_directory / "index")
    options = ("-c", f"core.excludesFile={rules_file}", "check-ignore", "--no-index", "-z", "--stdin")
    # Without "./", a name that starts with a colon would be read as an option of the pathspec.
    return {
        path[2:]
        for path in git.run_for_records(*options, stdin=(f"./{path}" for path in paths), allowed_exit_codes=(0, 1))
    }


def match_rules(store: Git, rules_text: str, paths: list[str]) -> set[str]:
    """Return the `paths` that an ignore file with the content `rules_text` ignores."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        rules_file = Path(temporary_directory, "exclude")
        rules_file.write_bytes(os.fsencode(rules_text))
        return find_ignored_paths(store, rules_file.parent, rules_file, paths)
