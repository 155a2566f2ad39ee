"""Imports the issues.jsonl of beads.

A parent runs after its children, and the parent's blockers also block the children.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

from swarm_ray.config.data_files import Document
from swarm_ray.config.work_items import ExternalRecord, WorkItem, WorkItemState, format_sections, parse_record
from swarm_ray.schema.plan import Priority

_STATE_BY_STATUS: dict[str, WorkItemState] = {
    "closed": "finished",
    "tombstone": "finished",
    "pinned": "finished",
    "deferred": "held",
    "hooked": "held",  # Another agent has claimed it.
}
_PRIORITIES: dict[int, Priority] = {0: "P0", 1: "P0", 2: "P1"}
_NON_WORK_ISSUE_TYPES = ("message", "event", "agent", "role", "rig", "merge-request")
_CONTAINER_ISSUE_TYPES = ("molecule", "milestone")
# The close reasons that beads treats as a failure.
_FAILURE_REASON_PATTERN = re.compile(
    r"(?i)failed|rejected|wontfix|won't fix|cancell?ed|abandoned|blocked|error|timeout|aborted"
)


class IssueDependency(ExternalRecord):
    depends_on_id: str
    type: str = "blocks"


class Issue(ExternalRecord):
    id: str
    title: str = ""
    description: str = ""
    design: str = ""
    acceptance_criteria: str = ""
    notes: str = ""
    status: str = "open"
    close_reason: str = ""
    defer_until: datetime | None = None
    priority: int = 2
    issue_type: str = "task"
    is_template: bool = False
    pinned: bool = False
    ephemeral: bool = False
    dependencies: tuple[IssueDependency, ...] = ()

    def get_dependency_ids(self, dependency_type: str) -> list[str]:
        return [dependency.depends_on_id for dependency in self.dependencies if dependency.type == dependency_type]


def matches_format(document: Document) -> bool:
    return document.path.suffix.lower() == ".jsonl"


def read_work_items(document: Document) -> list[WorkItem]:
    issues: dict[str, Issue] = {}
    for line_number, line in enumerate(document.text.split("\n"), 1):
        data = document.parse_json(line, line_number)
        if data is not None and not (isinstance(data, dict) and data.get("_type", "issue") != "issue"):
            issue = parse_record(Issue, data, f"line {line_number}", document)
            issues[issue.id] = issue  # A merge can duplicate an issue; the later line is newer.
    children: dict[str, list[str]] = defaultdict(list)
    for issue in issues.values():
        for parent in issue.get_dependency_ids("parent-child"):
            children[parent].append(issue.id)
    items = {issue.id: _convert_issue(issue, issues, children) for issue in issues.values()}
    for issue in issues.values():
        if issue.issue_type in _CONTAINER_ISSUE_TYPES and items[issue.id].state == "open":
            _remove_container(items[issue.id], items.values())
    return list(items.values())


def _remove_container(container: WorkItem, items: Iterable[WorkItem]) -> None:
    """Mark `container`, which is no work of its own, as finished, and give its blockers to the items that it blocks."""
    container.state = "finished"
    for item in items:
        if container.id in item.blocked_by:
            item.blocked_by = sorted({*item.blocked_by, *container.blocked_by} - {item.id})


def _convert_issue(issue: Issue, issues: dict[str, Issue], children: dict[str, list[str]]) -> WorkItem:
    lineage = _list_issue_and_ancestors(issue, issues)
    lineage_ids = {relative.id for relative in lineage}
    inherited_blocker_ids = [
        blocker_id
        for relative in lineage[1:]
        for blocker_id in relative.get_dependency_ids("blocks")
        # An epic is often marked as blocked by its own children, which must not then block each other.
        if blocker_id in issues
        and relative.id not in (ancestor.id for ancestor in _list_issue_and_ancestors(issues[blocker_id], issues))
    ]
    blocker_ids = [
        *issue.get_dependency_ids("blocks"),
        *(blocker_id for blocker_id in inherited_blocker_ids if blocker_id not in lineage_ids),
        *(
            child
            for blocker_id in issue.get_dependency_ids("waits-for")
            for child in children[blocker_id]
            if child != issue.id
        ),
        *(child for child in children[issue.id] if issue.id not in issues[child].get_dependency_ids("blocks")),
    ]
    is_work = not (issue.issue_type in _NON_WORK_ISSUE_TYPES or issue.is_template or issue.pinned or issue.ephemeral)
    state = _STATE_BY_STATUS.get(issue.status, "open") if is_work else "finished"
    existing_blocker_ids = [blocker_id for blocker_id in blocker_ids if blocker_id in issues]
    is_manually_blocked = (
        issue.status == "blocked" and not issue.get_dependency_ids("blocks") and not existing_blocker_ids
    )
    if state == "open" and (is_manually_blocked or any(_is_deferred(relative, issues) for relative in lineage)):
        state = "held"
    sections = {
        "Implement": issue.description,
        "Design": issue.design,
        "Notes": issue.notes,
        "Acceptance": issue.acceptance_criteria,
    }
    return WorkItem(
        issue.id,
        issue.title,
        format_sections(issue.title, sections),
        state,
        existing_blocker_ids,
        _PRIORITIES.get(issue.priority, "P2"),
    )


def _is_deferred(issue: Issue, issues: dict[str, Issue]) -> bool:
    """Return whether `issue` is blocked by an external condition.

    The conditions are a date, a gate, another project or a failure, none of which a task causes.
    """
    defer_until = issue.defer_until
    conditions = (issues[issue_id] for issue_id in issue.get_dependency_ids("conditional-blocks") if issue_id in issues)
    return (
        issue.status == "deferred"
        or issue.issue_type == "gate"
        or (defer_until is not None and defer_until.replace(tzinfo=defer_until.tzinfo or UTC) > datetime.now(UTC))
        or any(issue_id.startswith("external:") for issue_id in issue.get_dependency_ids("blocks"))
        or any(
            condition.status != "closed" or not _FAILURE_REASON_PATTERN.search(condition.close_reason)
            for condition in conditions
        )
    )


def _list_issue_and_ancestors(issue: Issue, issues: dict[str, Issue]) -> list[Issue]:
    """Return `issue` followed by its ancestors that are not closed."""
    lineage, visited_ids = [issue], {issue.id}
    for relative in lineage:
        for issue_id in relative.get_dependency_ids("parent-child"):
            if issue_id in issues and issue_id not in visited_ids and issues[issue_id].status != "closed":
                visited_ids.add(issue_id)
                lineage.append(issues[issue_id])
    return lineage
