"""The proposal that a run's open question asks the user to confirm."""

from swarm_ray.core.state import RunState
from swarm_ray.policy.approvals import get_requested_grants
from swarm_ray.reporting.event_text import format_budget, format_count, format_duration
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.schema.plan import Task
from swarm_ray.web.json_types import JsonObject


def find_open_proposal(state: RunState) -> JsonObject | None:
    """Return the stored `Proposal` whose text starts the oldest open question, or None if there is none."""
    if not (questions := state.open_questions):
        return None
    for record in reversed(state.records.values()):
        text = record.value.get("text")
        if text and record.value.get("estimate") and questions[0].question.startswith(text):
            return record.value
    return None


def build_blueprint(proposal: JsonObject, state: RunState, redactor: Redactor) -> JsonObject:
    """Return the tasks of `proposal`, and its other fields as `sections`. An analysis has neither, only its text."""
    tasks = [Task.model_validate(task) for task in proposal.get("tasks", ())]
    estimate = proposal["estimate"]
    cost = "" if estimate["usd"] is None else f", ${estimate['usd']:.2f}"
    sections = {
        "Goal": [proposal.get("restatement") or state.plan.goal],
        "Setup, with the network": proposal.get("setup_commands", ()),
        "Acceptance": proposal.get("acceptance", ()),
        "Assumptions": proposal.get("assumptions", ()),
        "Test suite": [state.settings.test_command] if state.settings.test_command else [],
        "Final checks": proposal.get("verification_commands", ()),
        "Estimate": [
            f"{format_count(estimate['tokens'], 'token')}{cost}, {format_duration(estimate['seconds'])}",
            f"The budget is {format_budget(state.settings.budget)}.",
        ],
    }
    return {
        "warning": redactor(proposal.get("warning") or ""),
        "sections": {title: list(map(redactor, lines)) for title, lines in sections.items() if lines and tasks},
        "tasks": [_build_task_card(task, task.name in proposal.get("vacuous", ()), redactor) for task in tasks],
    }


def _build_task_card(task: Task, has_passing_checks: bool, redactor: Redactor) -> JsonObject:
    facts = {
        "Command": [task.command] if task.command else [],
        "Writes": dict.fromkeys((*task.declared_writable_paths, *task.expected_artifacts)),
        "Checks": task.verification_commands,
        "Models": task.model_names,
        "Objective": [task.objective] if task.objective else [],
    }
    warnings = [f"Confirming grants {name}: {value}" for name, value in get_requested_grants(task).items()]
    if has_passing_checks:
        warnings.append("Its checks already pass, so they prove nothing.")
    return {
        "name": task.name,
        "after": task.blocked_by,
        "who": task.assignee or "",
        "description": redactor(task.description),
        "facts": {label: list(map(redactor, values)) for label, values in facts.items() if values},
        "warnings": list(map(redactor, warnings)),
    }
