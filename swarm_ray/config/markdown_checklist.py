"""Splits a Markdown document into checklist items and the text around them."""

import re
from dataclasses import dataclass, field

from swarm_ray.config.data_files import Document

_COMMENT_PATTERN = re.compile(r"^[ \t]*<!--.*?(?:-->|\Z)", re.MULTILINE | re.DOTALL)
_BLOCKQUOTE_PATTERN = re.compile(r"^([ \t]*)>(?:[ \t]*>)* ?")
_HEADING_PATTERN = re.compile(r"(#+) +(.*)")


@dataclass
class Section:
    """A heading and the lines below it that belong to no item, by line number."""

    heading: str
    lines: dict[int, str] = field(default_factory=dict)
    code_line_numbers: set[int] = field(default_factory=set)
    """The lines in fenced code blocks, with the fences."""


@dataclass
class ChecklistItem:
    match: re.Match[str]
    sections: list[Section]
    """The enclosing sections, outermost first."""
    follows_item: bool
    """Whether no heading or unindented text separates this item from the previous one."""
    detail_lines: list[str] = field(default_factory=list)
    """The indented lines and code blocks that follow the item."""


def is_markdown(document: Document) -> bool:
    return document.path.suffix.lower() in (".md", ".markdown")


def parse_checklist(document: Document, item_pattern: re.Pattern[str]) -> tuple[list[ChecklistItem], list[Section]]:
    """Return the items, which are the lines that match `item_pattern`, and all sections.

    Blockquote markers are removed. Comments and fenced code blocks hold no items.
    The first section has no heading.
    Raises `DataFileError` if a code block that is never closed hides an item.
    """
    items: list[ChecklistItem] = []
    sections = [Section("")]
    sections_by_level: dict[int, Section] = {}
    item = None
    opening_fence = ""
    fence_line_number = 0
    text = _COMMENT_PATTERN.sub(lambda comment: "\n" * comment[0].count("\n"), document.text)
    lines = text.split("\n")
    for line_number, raw_line in enumerate(lines, 1):
        is_literal = opening_fence and not _BLOCKQUOTE_PATTERN.match(lines[fence_line_number - 1])
        line = raw_line if is_literal else _remove_blockquote_markers(raw_line)
        fence = re.match(r"\s*(`{3,}(?!.*`)|~{3,})", line)
        is_code = bool(opening_fence or fence)
        if fence and fence[1].startswith(opening_fence):
            opening_fence = "" if opening_fence else fence[1]
            fence_line_number = line_number
        if not is_code and (match := item_pattern.match(line)):
            item = ChecklistItem(match, list(sections_by_level.values()), follows_item=item is not None)
            items.append(item)
        elif item and (is_code or not line[:1].strip()):
            if is_code or line.strip():
                item.detail_lines.append(line)
        elif not is_code and (heading := _HEADING_PATTERN.match(line)):
            item = None
            sections.append(Section(heading[2].strip()))
            level = len(heading[1])
            sections_by_level = {outer: section for outer, section in sections_by_level.items() if outer < level}
            sections_by_level[level] = sections[-1]
        else:
            item = None
            sections[-1].lines[line_number] = line
            if is_code:
                sections[-1].code_line_numbers.add(line_number)
    if opening_fence and any(map(item_pattern.match, map(_remove_blockquote_markers, lines[fence_line_number:]))):
        raise document.make_error(
            "has a code block that is never closed, and hides tasks. Close it.", fence_line_number
        )
    return items, sections


def _remove_blockquote_markers(line: str) -> str:
    return _BLOCKQUOTE_PATTERN.sub(r"\1", line)
