"""Build a run's final report, as JSON and as Markdown. Figures and verdicts come from the log, never from a model."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import quote

import msgspec

from swarm_ray.blackboard import queries
from swarm_ray.blackboard.mutation_queries import get_mutation_report
from swarm_ray.core.ledger import Account, AccountDimension
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.reporting import event_text
from swarm_ray.reporting.candidates import get_claim_model, list_candidate_results
from swarm_ray.reporting.event_text import get_known_cost_usd
from swarm_ray.reporting.evidence import describe_evidence, get_task_evidence, is_task_unchanged
from swarm_ray.reporting.loops import build_loop_row
from swarm_ray.reporting.markdown import escape_inline, format_code_block, format_code_span
from swarm_ray.reporting.mutation import list_mutation_warnings, summarize_mutation
from swarm_ray.reporting.result import infer_end_event
from swarm_ray.reporting.run_clock import compute_active_seconds
from swarm_ray.reporting.warnings import ALWAYS_LISTED_TOPICS
from swarm_ray.schema import events as ev
from swarm_ray.store import RunDirectory
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.text import escape_control_characters, to_single_line, truncate_middle
from swarm_ray.utils.translations import get_translator
from swarm_ray.workspace import Repo

if TYPE_CHECKING:
    from jinja2 import Template

MAX_TASKS = 1000
MAX_LIST_ITEMS = 200
MAX_GRAPH_NODES = 60
MAX_GRAPH_EDGES = 200

_DRAFT_KEYS = ("pipeline", "acceptance", "assumptions", "setup_commands", "verification_commands")

type JsonObject = dict[str, Any]
_DIMENSIONS: tuple[AccountDimension, ...] = ("role", "tier", "model", "member")


class ReportSource(Protocol):
    """The state of a run and the locations that a report is built from. The API's run handle implements it."""

    id: str
    state: RunState
    events: list[ev.Event]
    workspace: Path
    directory: RunDirectory
    job_handle_path: Path

    @property
    def is_live(self) -> bool: ...

    def refresh(self) -> None: ...


def build_report(run: ReportSource) -> JsonObject:
    """Return the report as JSON values.

    Long lists are truncated, in which case unfinished tasks are sorted first. `counts` and `files_total` include
    omitted entries.
    """
    is_live = run.is_live
    run.refresh()
    state = run.state
    end_event = infer_end_event(state, is_live=is_live, is_remote=run.job_handle_path.exists())
    status = end_event.status if end_event else "running"
    phase_data = _merge_phase_data(state)
    task_states = _select_reported_tasks(state)
    files = _list_changed_files(state)
    is_partial_success = status == "failed" and any(task_state.is_verified for task_state in state.graph.tasks.values())
    return {
        "run_id": run.id,
        "status": status,
        "verdict": "partial success"
        if is_partial_success
        else {"succeeded": "success", "failed": "failure"}.get(status, status),
        "reason": end_event.reason if end_event else "",
        "goal": state.plan.goal,
        "summary": phase_data.get("summary", ""),
        "answer": queries.get_answer(state),
        "workspace": str(run.workspace),
        "pipeline": state.settings.pipeline or phase_data.get("pipeline") or state.start_event.pipeline,
        "started_at": state.start_event.at,
        "seconds": compute_active_seconds(run.events, is_running=end_event is None),
        "counts": {name: count for name, count in state.graph.status_counts.items() if count},
        "acceptance": _build_acceptance_section(state, phase_data),
        "issues": [issue for outcome in _list_phase_outcomes(state) for issue in outcome.get("issues", ())][
            :MAX_LIST_ITEMS
        ],
        "tasks": [_build_task_row(task_state, state, is_live) for task_state in task_states],
        "mutation": _build_mutation_section(state),
        "loops": [loop for task_state in task_states if (loop := build_loop_row(task_state))],
        "delivered": bool(state.current_delivery),
        "branch": (state.current_delivery and state.current_delivery.branch) or None,
        "pull_request": (state.current_delivery and state.current_delivery.pull_request) or None,
        "files": files[:MAX_TASKS],
        "files_total": len(files),
        "artifacts": sorted(str(path) for path in run.directory.artifacts_directory.glob("*")),
        "dropped": _deduplicate_and_limit_items(
            path for task_state in task_states if task_state.latest_result for path in task_state.latest_result.dropped
        ),
        "left": _deduplicate_and_limit_items(
            [
                *(
                    task_state.name
                    for task_state in task_states
                    if task_state.status != "completed" and not task_state.is_cancelled
                ),
                *phase_data.get("left", ()),
            ]
        ),
        "recommendations": _deduplicate_and_limit_items(phase_data.get("recommendations", ())),
        "lessons": _deduplicate_and_limit_items(phase_data.get("lessons", ())),
        **_build_message_sections(state),
        "usage": _build_usage_section(state),
        "tools": dict(state.tool_usage_counts.most_common(MAX_LIST_ITEMS)),
        "skills": dict(state.skill_usage_counts.most_common(MAX_LIST_ITEMS)),
        "sandbox": _build_sandbox_section(state),
        "mermaid": render_mermaid(state),
    }


def render_markdown(run: ReportSource, base_directory: Path | None = None) -> str:
    """Return the report as Markdown, with links relative to `base_directory` (default: the workspace)."""
    return _render_template(build_report(run), base_directory or run.workspace)


def save_report(run: ReportSource) -> None:
    """Write report.md and report.json into the run directory."""
    data = build_report(run)
    directory = run.directory.path
    texts = {"report.md": _render_template(data, directory), "report.json": json.dumps(data, ensure_ascii=False) + "\n"}
    for name, text in texts.items():
        write_file_atomically(directory / name, text.encode("utf-8", "replace"))


def build_patch(run: ReportSource, old: str = "", new: str = "") -> bytes:
    """Return a patch from the commit `old` to `new`; by default, from the run's snapshot to its head."""
    return Repo.from_workspace(run.workspace).create_patch(
        old or run.state.start_event.snapshot, new or run.state.graph.head_commit
    )


def extract_draft_plan(run: ReportSource, directory: Path) -> JsonObject | None:
    """Return the leader's plan as the content of a task file in `directory`, or None if it has no tasks."""
    draft: JsonObject = next(
        (outcome.get("data", {}) for outcome in _list_phase_outcomes(run.state) if outcome["step"] == "plan"), {}
    )
    if not draft.get("tasks"):
        return None
    members = {member["name"]: {"instructions": member["instructions"]} for member in draft.get("members", ())}
    optional_fields = {key: draft.get(key) for key in _DRAFT_KEYS} | {
        "test_command": run.state.settings.test_command,
        "members": members,
        "held_out": run.state.plan.held_out and run.state.plan.held_out.model_dump(mode="json", exclude_defaults=True),
        "images": [os.path.relpath(path, directory.resolve()) for path in run.state.start_event.plan.images],
    }
    header = {"goal": run.state.plan.goal, "workspace": os.path.relpath(run.workspace, directory.resolve())}
    return header | {key: value for key, value in optional_fields.items() if value} | {"tasks": draft["tasks"]}


def render_mermaid(state: RunState) -> str:
    """Return a flowchart of the first `MAX_GRAPH_NODES` tasks. Special characters in labels become entity codes."""
    task_states = list(islice(state.graph.tasks.values(), MAX_GRAPH_NODES))
    ids = {task_state.name: f"t{index}" for index, task_state in enumerate(task_states)}
    lines = ["flowchart LR"]
    for task_state in task_states:
        label = re.sub(
            r"[^\w .,-]|_",
            lambda match: f"#{ord(match[0])};",
            escape_control_characters(to_single_line(task_state.name, 40)),
        )
        lines.append(f'  {ids[task_state.name]}["{label or "?"}"]:::{task_state.status}')
    edges = (
        f"  {ids[name]} --> {ids[task_state.name]}"
        for task_state in task_states
        for name in task_state.task.blocked_by
        if name in ids
    )
    lines += islice(edges, MAX_GRAPH_EDGES)
    if omitted_count := len(state.graph.tasks) - len(task_states):
        lines.append(f'  more["and {omitted_count:,} more"]')
    lines += ["  classDef completed stroke:#2a2", "  classDef failed stroke:#d22", "  classDef skipped stroke:#999"]
    return "\n".join(lines)


def _list_phase_outcomes(state: RunState) -> list[JsonObject]:
    """Return the latest outcome of each phase, oldest first."""
    records = sorted(state.records.values(), key=lambda record: record.at)
    latest: dict[str, JsonObject] = {}
    for value in (record.value for record in records if {"step", "phase"} <= record.value.keys()):
        latest.pop(value["phase"], None)
        latest[value["phase"]] = value
    return list(latest.values())


def _merge_phase_data(state: RunState) -> JsonObject:
    return {key: value for outcome in _list_phase_outcomes(state) for key, value in outcome.get("data", {}).items()}


def _build_acceptance_section(state: RunState, phase_data: JsonObject) -> JsonObject:
    """Return the checks run on the merged tree (`measured`) and the auditor model's verdicts (`judged`)."""
    failed_before = {check["command"]: check for check in phase_data.get("baseline", ()) if check["exit_code"]}
    gate_checks = phase_data.get("checks", ()) if "gated" in phase_data else ()
    measured = [
        {"command": check["command"], "task": check.get("task") or None, "passed": not check["exit_code"]}
        | {
            "counts": check.get("counts"),
            "output": truncate_middle(check.get("output", ""), 1500) if check["exit_code"] else "",
        }
        for check in gate_checks
    ]
    executed_commands = {check["command"] for check in measured}
    measured += [
        {"command": command, "task": None, "passed": None, "counts": None, "output": ""}
        for command in state.plan.verification_commands
        if command not in executed_commands
    ]
    judged = list(phase_data.get("criteria", ()))
    judged_criteria = {verdict["criterion"] for verdict in judged}
    judged += [
        {"criterion": criterion, "met": None, "evidence": ""}
        for criterion in phase_data.get("acceptance", ())
        if criterion not in judged_criteria
    ]
    return {
        "measured": measured,
        "on_final_tree": phase_data.get("gated") == state.graph.head_commit,
        "judged": judged,
        "score": phase_data.get("score"),
        "failed_before": [
            {"command": command, "output": truncate_middle(check.get("output", ""), 1500)}
            for command, check in failed_before.items()
        ],
    }


def _build_mutation_section(state: RunState) -> JsonObject | None:
    report = get_mutation_report(state)
    if not (report and report.line_count):
        return None
    sentences = [summarize_mutation(report), *list_mutation_warnings(report)]
    return {**msgspec.to_builtins(report), "sentences": list(filter(None, sentences))}


def _select_reported_tasks(state: RunState) -> list[TaskState]:
    """Return up to `MAX_TASKS` tasks.

    If the run has more than `MAX_LIST_ITEMS` tasks, failed and unfinished tasks are sorted first.
    """
    task_states = list(state.graph.tasks.values())
    if len(task_states) > MAX_LIST_ITEMS:
        task_states.sort(
            key=lambda task_state: (
                task_state.status != "failed",
                task_state.status == "completed",
                task_state.task.task_type != "loop",
            )
        )
    return task_states[:MAX_TASKS]


def _build_task_row(task_state: TaskState, state: RunState, is_live: bool) -> JsonObject:
    result = task_state.latest_result or ev.AttemptResult("", "")
    account = state.ledger.accounts.get(("task", task_state.name)) or Account()
    evidence = get_task_evidence(task_state)
    return {
        "name": task_state.name,
        "status": task_state.status if is_live or task_state.status not in ("running", "merging") else "pending",
        "verified": task_state.is_verified,
        "evidence": evidence.level,
        "evidence_text": describe_evidence(task_state),
        "fixed_tests": list(evidence.fixed_tests[:MAX_LIST_ITEMS]),
        "own_tests": list(evidence.own_tests[:MAX_LIST_ITEMS]),
        "unchanged": is_task_unchanged(task_state),
        "origin": task_state.origin,
        "by": (task_state.task.assignee or task_state.claims[-1].worker_name) if task_state.claims else None,
        "attempts": task_state.attempt_count,
        "model": get_claim_model(state, task_state, task_state.claims[-1]) if task_state.claims else None,
        "candidates": [msgspec.to_builtins(candidate) for candidate in list_candidate_results(state, task_state)],
        "tokens": account.tokens,
        "cached": account.cached,
        "usd": get_known_cost_usd(account),
        "cancelled": task_state.is_cancelled,
        "changed": list(result.changed[:MAX_LIST_ITEMS]) if task_state.status == "completed" else [],
        "summary": truncate_middle(result.summary, 1000) if task_state.status == "completed" else "",
        "error": task_state.error and truncate_middle(task_state.error, 2000),
        "diagnoses": [
            {"failure": diagnosis.failure, "hypothesis": diagnosis.hypothesis}
            for diagnosis in task_state.diagnoses
            if diagnosis.hypothesis
        ],
    }


def _list_changed_files(state: RunState) -> list[str]:
    if state.current_delivery:
        return sorted({path for delivery in state.deliveries for path in delivery.paths})
    results = (
        task_state.latest_result for task_state in state.graph.tasks.values() if task_state.status == "completed"
    )
    return sorted({path for result in results if result for path in result.changed})


def _build_message_sections(state: RunState) -> JsonObject:
    def filter_notices(*topics: str) -> Iterator[str]:
        return (notice.text for notice in state.notices if notice.topic in topics)

    assumptions = (
        text for outcome in _list_phase_outcomes(state) for text in outcome.get("data", {}).get("assumptions", ())
    )
    notes = [{"by": note.by, "text": note.text} for note in state.mailboxes.notes]
    return {
        "assumptions": _deduplicate_and_limit_items([*assumptions, *filter_notices("assumption")]),
        "requests": [
            {"to": message.to, "text": message.text}
            for message in state.mailboxes.messages
            if message.by == USER_ADDRESS
        ][:MAX_LIST_ITEMS],
        "rulings": [note for note in notes if note["by"] in ("leader", USER_ADDRESS)],
        "notes": [note for note in notes if note["by"] not in ("leader", USER_ADDRESS)],
        "breaches": _deduplicate_and_limit_items(filter_notices("breach")),
        "warnings": _deduplicate_and_limit_items(
            filter_notices(
                "unverified",
                "verification",
                "dependencies",
                "warning",
                "budget",
                "provider",
                "stall",
                "repeat",
                "queue",
                *ALWAYS_LISTED_TOPICS,
            )
        ),
    }


def _build_usage_section(state: RunState) -> JsonObject:
    def summarize_account(account: Account) -> JsonObject:
        names = ("calls", "tokens", "input", "output", "cached", "reasoning", "estimated")
        return {name: getattr(account, name) for name in names} | {"usd": get_known_cost_usd(account)}

    ledger = state.ledger
    agents = {name: member.agent for name, member in state.settings.members.items() if member.agent}
    verified_count = sum(1 for task in state.graph.tasks.values() if task.is_verified and task.task.needs_model)
    usd = get_known_cost_usd(ledger.total)
    return {
        # The whole run's usage, with failed tasks, discarded candidates and coordination, for each verified model task.
        "per_verified_task": {"tokens": ledger.total.tokens // verified_count, "usd": usd and usd / verified_count}
        if verified_count
        else None,
        "budget": state.settings.budget.model_dump(),
        "total": summarize_account(ledger.total),
        **{
            f"by_{dimension}": {
                name: summarize_account(account)
                for name, account in ledger.get_accounts_by_dimension(dimension).items()
            }
            for dimension in _DIMENSIONS
        },
        "unmetered": [name for name, agent in agents.items() if not agent.metered],
    }


def _build_sandbox_section(state: RunState) -> JsonObject:
    """Return the sandbox's name, guarantees and grants.

    Guarantees are probed at the start of the run, so none is reported if a resume selected another sandbox.
    """
    start = state.start_event
    current_sandbox = state.settings.sandbox
    is_unchanged = current_sandbox in ("auto", start.sandbox)
    grant_sources = [state.plan, *(task_state.task for task_state in state.graph.tasks.values())]
    grant_names = ("network", "host_ports", "pass_env", "expose")
    granted = {name for name in grant_names if any(getattr(source, name) for source in grant_sources)}
    if state.settings.network:
        granted.add("network")
    return {
        "name": start.sandbox if is_unchanged else f"{start.sandbox}, then {current_sandbox}",
        "guarantees": start.guarantees if is_unchanged else {},
        "grants": sorted(granted),
    }


def _deduplicate_and_limit_items(texts: Iterable[str]) -> list[str]:
    return list(islice(dict.fromkeys(texts), MAX_LIST_ITEMS))


def _render_template(data: JsonObject, base_directory: Path) -> str:
    def format_link(path: str) -> str:
        target = Path(data["workspace"], path)
        is_linkable = target.exists() and (Path(path).is_absolute() or (data["delivered"] and not data["branch"]))
        name = escape_inline(target.name if Path(path).is_absolute() else path)
        return f"[{name}]({quote(os.fsencode(os.path.relpath(target, base_directory)))})" if is_linkable else name

    return escape_control_characters(
        _load_template().render(
            data,
            t=get_translator(data["goal"]),
            format_link=format_link,
            event_text=event_text,
            max_items=MAX_LIST_ITEMS,
        )
    )


@cache
def _load_template() -> Template:
    from jinja2 import Environment, StrictUndefined

    environment = Environment(trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
    environment.filters |= {
        "inline": escape_inline,
        "code": format_code_span,
        "block": format_code_block,
        "number": "{:,}".format,
    }
    return environment.from_string(Path(__file__).with_name("report.md.jinja").read_text("utf-8"))
