"""Imports a Markdown checklist, which includes the tasks.md of Kiro and of OpenSpec.

Tasks run in file order, or in the waves of Kiro's dependency graph if the file has one.
"""

import re
from collections import Counter
from dataclasses import dataclass
from textwrap import dedent

from swarm_ray.config.data_files import Document
from swarm_ray.config.formats import speckit
from swarm_ray.config.markdown_checklist import ChecklistItem, Section, is_markdown, parse_checklist
from swarm_ray.config.work_items import ExternalRecord, WorkItem, format_sections, parse_record, record_omitted_items
from swarm_ray.utils.text import truncate_middle

MAX_NOTES_CHARACTERS = 4_000

_ITEM_PATTERN = re.compile(
    r"(?P<indent>\s*)(?:[-*+]|\d+[.)]|#+)\s+\[(?P<mark>\s*.?\s*)\](?P<optional>\\?\*)?\s+"
    r"(?P<text>(?:(?P<emphasis>\**)(?P<number>\d+(?:\.\d+)*[a-z]?)\\?[.):]?(?P<emphasis_end>\**)\s+)?(?P<title>\S.*))"
)
_OPEN_STEP_PATTERN = re.compile(r"\s*\S+\s+\[(?!\s*[xX]\s*\])\s*.?\s*\]\s")
_MALFORMED_ITEM_PATTERN = re.compile(r"\s*(?:[-*+]|\d+[.)])?\s*\[ \]\s*[\w*`]")
_REQUIREMENT_REFERENCE_PATTERN = re.compile(r"[\W_]*Requirements?:")
_SPEC_DIRECTORY_PATTERN = re.compile(r"/((?:\.kiro/specs|openspec/changes)/[^/]+)$")
_SPEC_NAMES = ("proposal.md", "requirements.md", "bugfix.md", "design.md", "specs")


class Wave(ExternalRecord):
    tasks: tuple[str, ...]


class DependencyGraph(ExternalRecord):
    waves: tuple[Wave, ...]


@dataclass
class _Entry:
    """An item that is not a step of another item."""

    item: ChecklistItem
    id: str
    ancestors: list[_Entry]
    """The earlier entries whose number is a prefix of this entry's number, as 2 is of 2.1."""
    has_children: bool = False

    @property
    def title(self) -> str:
        match = self.item.match
        unclosed_emphasis = match["emphasis"] if match["number"] and not match["emphasis_end"] else ""
        return match["title"].replace(unclosed_emphasis, "", 1).strip()

    @property
    def text(self) -> str:
        details = dedent("\n".join(line.expandtabs(4).rstrip() for line in self.item.detail_lines))
        return f"{self.title}\n{details}".strip()

    @property
    def is_open(self) -> bool:
        """Whether work remains. An entry that has children and no details of its own is only their heading."""
        lines = self.item.detail_lines
        if self.has_children and all(map(_REQUIREMENT_REFERENCE_PATTERN.match, lines)):
            return False
        return self.item.match["mark"].strip() not in ("x", "X") or any(map(_OPEN_STEP_PATTERN.match, lines))

    @property
    def is_optional(self) -> bool:
        return any(entry.item.match["optional"] for entry in (self, *self.ancestors))


def matches_format(document: Document) -> bool:
    return (
        is_markdown(document)
        and not speckit.matches_format(document)
        and bool(parse_checklist(document, _ITEM_PATTERN)[0])
    )


def read_work_items(document: Document) -> list[WorkItem]:
    items, sections = parse_checklist(document, _ITEM_PATTERN)
    _reject_malformed_items(sections, document)
    all_entries = _group_into_entries(items)
    optional_ids = [entry.id for entry in all_entries if entry.is_open and entry.is_optional]
    record_omitted_items(optional_ids, "they are marked optional with *", document)
    entries = [entry for entry in all_entries if entry.is_open and not entry.is_optional]
    graph_section = next((section for section in sections if '"waves"' in _get_code(section)), None)
    blocker_ids = _order_entries(entries, _read_waves(graph_section, document) if graph_section else ())
    notes = _format_notes([section for section in sections if section is not graph_section])
    spec_paths = _list_spec_paths(document)
    work_items = []
    for entry in all_entries:
        outline = [section.heading for section in entry.item.sections] + [parent.text for parent in entry.ancestors]
        work_items.append(
            WorkItem(
                id=entry.id,
                title=entry.title,
                description=format_sections(entry.id, {"Read first": spec_paths, "Implement": entry.text}),
                state="open" if entry.id in blocker_ids else "finished",
                blocked_by=blocker_ids.get(entry.id, []),
                context=format_sections("", {"Part of": "\n".join(outline), "Notes in the plan": notes}).strip(),
            )
        )
    return work_items


def _reject_malformed_items(sections: list[Section], document: Document) -> None:
    """Raise `DataFileError` for an open box that belongs to no item, since its work would be omitted."""
    for section in sections:
        for line_number, line in section.lines.items():
            if line_number not in section.code_line_numbers and _MALFORMED_ITEM_PATTERN.match(line):
                raise document.make_error("has a box that is not a list item. Write it as `- [ ] Text`.", line_number)


def _group_into_entries(items: list[ChecklistItem]) -> list[_Entry]:
    """Return `items` as entries. An indented item is a step of the entry above, unless it has a number like 2.1."""
    entries: list[_Entry] = []
    entries_by_number: dict[str, _Entry] = {}
    id_counts = Counter[str]()
    for item in items:
        number = item.match["number"] or ""
        if item.follows_item and "." not in number and _get_indent(item) > _get_indent(entries[-1].item) + 1:
            entries[-1].item.detail_lines += [item.match[0], *item.detail_lines]
            continue
        parent = entries_by_number.get(number.rpartition(".")[0])
        base_id = number or str(len(entries) + 1)
        id_counts[base_id] += 1
        entry_id = base_id if id_counts[base_id] == 1 else f"{base_id}-{id_counts[base_id]}"
        entries.append(_Entry(item, entry_id, [*parent.ancestors, parent] if parent else []))
        if parent:
            parent.has_children = True
        if number:
            entries_by_number[number] = entries[-1]
    return entries


def _get_indent(item: ChecklistItem) -> int:
    return len(item.match["indent"].expandtabs(4))


def _get_code(section: Section) -> str:
    return "\n".join(section.lines[line_number] for line_number in sorted(section.code_line_numbers))


def _read_waves(section: Section, document: Document) -> tuple[Wave, ...]:
    """Parse the code block of `section` that holds the waves. Raises `SwarmError` if it is invalid."""
    block: dict[int, str] = {}
    for line_number in sorted(section.code_line_numbers):
        line = section.lines[line_number]
        if not line.lstrip().startswith(("```", "~~~")):
            block[line_number] = line
        elif any('"waves"' in block_line for block_line in block.values()):
            break
        else:
            block.clear()
    data = document.parse_json("\n".join(block.values()), min(block))
    return parse_record(DependencyGraph, data, "the dependency graph", document).waves


def _order_entries(entries: list[_Entry], waves: tuple[Wave, ...]) -> dict[str, list[str]]:
    """Return the blockers of each entry: the previous wave, or for an entry in no wave, all entries above it.

    The first wave is blocked by the entries above all the listed ones.
    """
    wave_indexes = {entry_id: index for index, wave in enumerate(waves) for entry_id in wave.tasks}
    ids_by_wave: dict[int, list[str]] = {}
    blocker_ids: dict[str, list[str]] = {}
    earlier_ids: list[str] = []
    previous_wave_ids: list[str] = []
    for entry in entries:
        lineage = (entry, *reversed(entry.ancestors))
        if listed_id := next((relative.id for relative in lineage if relative.id in wave_indexes), None):
            if not ids_by_wave:
                previous_wave_ids = list(earlier_ids)
            ids_by_wave.setdefault(wave_indexes[listed_id], []).append(entry.id)
        else:
            blocker_ids[entry.id] = earlier_ids
            earlier_ids = []
        earlier_ids.append(entry.id)
    for _, wave_ids in sorted(ids_by_wave.items()):
        blocker_ids |= dict.fromkeys(wave_ids, previous_wave_ids)
        previous_wave_ids = wave_ids
    return blocker_ids


def _format_notes(sections: list[Section]) -> str:
    """Return the text that belongs to no item, under its headings."""
    texts = ((section.heading, "\n".join(map(str.rstrip, section.lines.values())).strip()) for section in sections)
    notes = "\n\n".join(f"{heading}\n{text}".strip() for heading, text in texts if text)
    return truncate_middle(notes, MAX_NOTES_CHARACTERS)


def _list_spec_paths(document: Document) -> str:
    """Return the paths of the specification beside a Kiro or OpenSpec plan, separated by commas."""
    directory = document.path.resolve().parent
    match = _SPEC_DIRECTORY_PATTERN.search(directory.as_posix())
    return ", ".join(f"{match[1]}/{name}" for name in _SPEC_NAMES if (directory / name).exists()) if match else ""
