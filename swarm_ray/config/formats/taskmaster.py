"""Imports Task Master's tasks.json. A task's open subtasks become the steps in its description."""

from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from swarm_ray.config.data_files import Document, read_data_file
from swarm_ray.config.work_items import (
    ExternalRecord,
    WorkItem,
    WorkItemState,
    find_deferred_ids,
    format_sections,
    parse_record,
    record_deferred_items,
)
from swarm_ray.schema.plan import Priority

_STATE_BY_STATUS: dict[str, WorkItemState] = {
    "done": "finished",
    "completed": "finished",
    "cancelled": "finished",
    "deferred": "held",
    "blocked": "held",
    "review": "held",
}
_PRIORITIES: dict[str, Priority] = {"critical": "P0", "high": "P0", "low": "P2"}


class TaskMasterTask(ExternalRecord):
    id: str
    title: str
    description: str = ""
    details: str = ""
    testStrategy: str = ""
    status: str = "pending"
    priority: str = "medium"
    dependencies: tuple[str, ...] = ()
    subtasks: tuple[TaskMasterTask, ...] = ()

    @property
    def state(self) -> WorkItemState:
        return _STATE_BY_STATUS.get(self.status.lower(), "open")

    @property
    def normalized_priority(self) -> Priority:
        return _PRIORITIES.get(self.priority.lower(), "P1")


def matches_format(document: Document) -> bool:
    if document.path.suffix.lower() != ".json" or '"title"' not in document.text:
        return False
    first_tasks = (tasks[0] for tasks in _get_tasks_by_tag(document.data).values() if tasks)
    return any(isinstance(task, dict) and {"id", "title"} <= task.keys() and "name" not in task for task in first_tasks)


def read_work_items(document: Document) -> list[WorkItem]:
    records = [
        parse_record(TaskMasterTask, task, f"task {position}", document)
        for position, task in enumerate(_get_current_tag_tasks(document), 1)
    ]
    steps = [[_convert_subtask(record, subtask) for subtask in record.subtasks] for record in records]
    all_steps = [step for task_steps in steps for step in task_steps]
    deferred_ids = find_deferred_ids(
        [*all_steps, *(WorkItem(record.id, "", "", record.state, list(record.dependencies)) for record in records)]
    )
    for step in all_steps:
        step.state = "held" if step.id in deferred_ids else step.state
    finished_ids = {step.id for step in all_steps if step.state == "finished"}
    tasks = [
        _convert_task(record, task_steps, record.id in deferred_ids)
        for record, task_steps in zip(records, steps, strict=True)
    ]
    for item in (*tasks, *all_steps):
        item.blocked_by = [item_id for item_id in item.blocked_by if item_id not in finished_ids]
    interdependent_ids = _find_interdependent_ids(tasks)
    items = []
    omitted_ids = []
    for task, task_steps in zip(tasks, steps, strict=True):
        omitted_ids += [step.id for step in task_steps if step.state == "held" and task.state == "open"]
        if task.id in interdependent_ids:
            parent_context = f"Do only this step. It is part of:\n{task.description}"
            separate_steps = [replace(step, context=parent_context) for step in task_steps if step.state == "open"]
            items += separate_steps
            task.blocked_by += [step.id for step in separate_steps]
            task.context += "\n\nOther tasks have done the steps. Finish whatever else is asked."
        items.append(task)
    record_deferred_items(omitted_ids, document)
    ids = {item.id for item in items}
    for item in items:
        blocker_ids = (item_id if item_id in ids else _get_parent_id(item_id) for item_id in item.blocked_by)
        item.blocked_by = [
            item_id for item_id in dict.fromkeys(blocker_ids) if item_id not in (item.id, _get_parent_id(item.id))
        ]
    return items


def _get_tasks_by_tag(data: Any) -> dict[str, list[Any]]:
    if not isinstance(data, dict):
        return {}
    tags = {"master": data} if "tasks" in data else data
    return {
        name: tag["tasks"] for name, tag in tags.items() if isinstance(tag, dict) and isinstance(tag.get("tasks"), list)
    }


def _get_current_tag_tasks(document: Document) -> list[Any]:
    """Return the tasks of the tag that Task Master itself would use."""
    tags = {name: tasks for name, tasks in _get_tasks_by_tag(document.data).items() if tasks}
    path = document.path.resolve().parent.parent / "state.json"
    state = read_data_file(path) if path.parent.name == ".taskmaster" and path.is_file() else {}
    current_tag = state.get("currentTag") if isinstance(state, dict) else None
    name = str(current_tag or (next(iter(tags)) if len(tags) == 1 else "master"))
    if name not in tags:
        raise document.make_error(
            f'has no tasks in the current tag, "{name}". Choose from {", ".join(tags)} with `task-master use-tag`.'
        )
    return tags[name]


def _get_subtask_number(subtask: TaskMasterTask) -> str:
    return subtask.id.rpartition(".")[2]


def _get_parent_id(item_id: str) -> str:
    return item_id.partition(".")[0]


def _convert_subtask(record: TaskMasterTask, step: TaskMasterTask) -> WorkItem:
    sibling_numbers = set(map(_get_subtask_number, record.subtasks))
    item_id = f"{record.id}.{_get_subtask_number(step)}"
    blocker_ids = [
        f"{record.id}.{dependency_id}" if dependency_id in sibling_numbers else dependency_id
        for dependency_id in step.dependencies
    ]
    heading = f"{item_id} {step.title}" + (f" (after {', '.join(blocker_ids)})" if blocker_ids else "")
    text = "\n".join(filter(None, (heading, step.description, step.details, step.testStrategy)))
    state = record.state if step.state == "open" or record.state == "finished" else step.state
    return WorkItem(item_id, step.title, text, state, [*blocker_ids, *record.dependencies], record.normalized_priority)


def _convert_task(record: TaskMasterTask, steps: list[WorkItem], is_deferred: bool) -> WorkItem:
    """Return `record` as a work item. Its state is "held" if `is_deferred`, or if only deferred `steps` remain."""
    open_steps, finished_steps, deferred_steps = (
        [step for step in steps if step.state == state] for state in ("open", "finished", "held")
    )
    sections = {
        "Implement": f"{record.description}\n{record.details}",
        "Steps": "\n".join(step.description for step in open_steps),
        "Acceptance": record.testStrategy,
    }
    context_sections = {
        "Done already": "\n".join(f"- {step.title}" for step in finished_steps),
        "On hold, so not to be done": "\n".join(f"- {step.title}" for step in deferred_steps),
    }
    state = "held" if is_deferred or (record.state == "open" and deferred_steps and not open_steps) else record.state
    blocker_ids = [*record.dependencies, *(item_id for step in open_steps for item_id in step.blocked_by)]
    return WorkItem(
        record.id,
        record.title,
        format_sections(record.title, sections),
        state,
        blocker_ids,
        record.normalized_priority,
        format_sections("", context_sections).strip(),
    )


def _find_interdependent_ids(tasks: list[WorkItem]) -> set[str]:
    """Return the ids of tasks that form a cycle when subtasks are merged into their parent tasks.

    An example is the subtask chain 1.2 -> 2.1 -> 1.1.
    """
    graph = {task.id: set(map(_get_parent_id, task.blocked_by)) - {task.id} for task in tasks if task.state == "open"}
    reverse_sorter = TopologicalSorter[str]()
    for item_id, blockers in graph.items():
        for blocker in blockers:
            reverse_sorter.add(blocker, item_id)
    return set(graph) - _find_sortable_ids(TopologicalSorter(graph)) - _find_sortable_ids(reverse_sorter)


def _find_sortable_ids(sorter: TopologicalSorter[str]) -> set[str]:
    """Return the nodes of `sorter` that are neither in a cycle nor dependent on one."""
    sorted_ids: set[str] = set()
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        sorted_ids.update(ready)
        sorter.done(*ready)
    return sorted_ids
