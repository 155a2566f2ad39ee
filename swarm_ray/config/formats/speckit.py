"""Imports the tasks.md of spec-kit. Tasks run in file order; adjacent [P] tasks under one heading run in parallel."""

import re
from collections.abc import Iterator

from swarm_ray.config.data_files import Document
from swarm_ray.config.markdown_checklist import Section, is_markdown, parse_checklist
from swarm_ray.config.work_items import WorkItem, extract_file_paths, format_sections, record_omitted_items

_ID_REGEX = r"T-?\d+[a-zA-Z]?(?:\.\d+)*"
_TASK_PATTERN = re.compile(
    rf"\s*(?:[-*+]|\d+\.|#+) +\[(.?)\] ((?:[*` ]*\[[\w -]+\])*?)[*`\[ ]*({_ID_REGEX})\b[*`\]:.]*(.*)"
)
_UNCHECKED_ITEM_PATTERN = re.compile(r"\s*[-*+] +\[ \] +(.*)")
_TAGS_PATTERN = re.compile(r"^(?:[ *]*\[\w+\])*[ *:]*")
_ID_RANGE_PATTERN = re.compile(rf"({_ID_REGEX})(?: *(?:-|\u2013|\u2014|\.\.+|to|through) *({_ID_REGEX}))?")
_DEPENDENCY_CLAUSE_PATTERN = re.compile(
    rf"(?i)\b(?:depends(?: on)?|dependencies|blocked by|requires|after)[:*` ]+"
    rf"((?:{_ID_RANGE_PATTERN.pattern}(?:[,&`* ]|and)*)+)"
)
_GOAL_PREFIXES = ("**Goal", "**Purpose", "**Independent Test")


def matches_format(document: Document) -> bool:
    return is_markdown(document) and any(map(_TASK_PATTERN.match, document.text.split("\n")))


def read_work_items(document: Document) -> list[WorkItem]:
    items: list[WorkItem] = []
    previous_group: list[str] = []
    group: list[str] = []
    last_id_by_file: dict[str, str] = {}
    index_by_id: dict[str, int] = {}
    spec_reference = _describe_spec_location(document)
    previous = (False, "")
    checklist_items, sections = parse_checklist(document, _TASK_PATTERN)
    _check_unnumbered_items(sections, document)
    for checklist_item in checklist_items:
        mark, tags, item_id, remainder = checklist_item.match.groups()
        is_done = mark in ("x", "X")
        outline = _format_outline(checklist_item.sections)
        title = _TAGS_PATTERN.sub("", tags + remainder)
        is_parallel = "[P]" in tags + remainder
        if group and not (is_parallel and previous == (True, outline)):
            previous_group = group
            group = []
        previous = (is_parallel, outline)
        text = "\n".join([title, *checklist_item.detail_lines]).strip()
        blocker_ids = [*previous_group, *_parse_dependency_ids(text, index_by_id, items)]
        if not is_done:
            files = extract_file_paths(title)
            blocker_ids += [last_id_by_file[file] for file in files if last_id_by_file.get(file) in group]
            last_id_by_file |= dict.fromkeys(files, item_id)
            group.append(item_id)
        index_by_id[item_id] = len(items)
        description = format_sections(item_id, {"Read first": spec_reference, "Implement": text})
        context = format_sections("", {"Part of": outline}).strip()
        items.append(
            WorkItem(
                item_id,
                title,
                description,
                "finished" if is_done else "open",
                blocker_ids,
                context=context,
            )
        )
    return items


def _describe_spec_location(document: Document) -> str:
    """Return the location of the feature's spec, from the document's path or, for a moved copy, from its text."""
    directory = document.path.resolve().parent
    match = re.search(r"\bspecs/[^/]+/$", f"{directory}/") or re.search(r"\bspecs/[\w.-]+/", document.text)
    return f"The feature's spec.md and plan.md, in {match[0] if match else f'{directory.name}/ or under specs/'}"


def _parse_dependency_ids(text: str, index_by_id: dict[str, int], earlier_items: list[WorkItem]) -> Iterator[str]:
    """Yield the ids of the `earlier_items` that `text` names in clauses such as "depends on T001-T003"."""
    for clause in _DEPENDENCY_CLAUSE_PATTERN.finditer(text):
        for id_range in _ID_RANGE_PATTERN.findall(clause[1]):
            if indexes := [index_by_id[item_id] for item_id in id_range if item_id in index_by_id]:
                yield from (item.id for item in earlier_items[min(indexes) : max(indexes) + 1])


def _check_unnumbered_items(sections: list[Section], document: Document) -> None:
    """Record the open boxes that have no id. Raises `DataFileError` for one with a placeholder such as TXXX."""
    titles = []
    for section in sections:
        for line_number, line in section.lines.items():
            if line_number not in section.code_line_numbers and (match := _UNCHECKED_ITEM_PATTERN.match(line)):
                if re.match(r"(?:\W*?\[\w+\])*\W*T[X\d]", match[1]):
                    raise document.make_error("has a task with no id of the form T001. Number it.", line_number)
                titles.append(match[1])
    record_omitted_items(titles, "they have no id of the form T001", document)


def _format_outline(sections: list[Section]) -> str:
    """Return the headings of `sections`, each with its goal lines."""
    lines = []
    for section in sections:
        goal_lines = (line for line in section.lines.values() if line.startswith(_GOAL_PREFIXES))
        lines += [section.heading, *(line.replace("**", "") for line in goal_lines)]
    return "\n".join(lines)
