"""JSON responses for the page's task panel and result view."""

import json
from collections.abc import Iterator

import msgspec

from swarm_ray.api import Run
from swarm_ray.blackboard.mutation_queries import get_mutation_report
from swarm_ray.core.objective import parse_objective
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import Claim, TaskState
from swarm_ray.reporting.candidates import get_claim_model, list_candidate_results
from swarm_ray.reporting.evidence import describe_evidence, summarize_evidence
from swarm_ray.reporting.loops import build_loop_row
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.reporting.report import build_report
from swarm_ray.reporting.warnings import list_run_warnings
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message, Prompt, Reply, ToolCall
from swarm_ray.utils.text import to_single_line
from swarm_ray.web.diffs import serialize_diff
from swarm_ray.web.json_types import JsonObject

MAX_ANSWER_CHARACTERS = 300_000
MAX_FINAL_CHECKS = 50


def build_task_details(state: RunState, task_state: TaskState, redactor: Redactor) -> JsonObject:
    task = task_state.task
    model = get_claim_model(state, task_state, task_state.claims[-1]) if task_state.claims else None
    facts = {
        "Command": [task.command] if task.command else [],
        "May write": task.writable_files or (),
        "May also write": task.also_writable,
        "Checks": task.verification_commands,
        "Model": [model] if model else [],
        "Until": [task.exit_condition] if task.exit_condition else [],
        "Objective": [task.objective] if task.objective else [],
        "Variables": [*task.env, *task.pass_env],
    }
    return {
        "name": task_state.name,
        "description": redactor(task.description),
        "facts": {label: [redactor(value, 2000) for value in values] for label, values in facts.items() if values},
        "evidence": redactor(describe_evidence(task_state), 2000),
        "reads_messages": task.needs_model and task_state.status != "completed",
        "candidates": msgspec.to_builtins(list_candidate_results(state, task_state)),
        "objective": _build_objective_chart(task_state),
        "error": redactor(_strip_check_output(task_state.error or "", task_state.latest_result)),
        "diagnoses": [redactor(diagnosis.hypothesis) for diagnosis in task_state.diagnoses if diagnosis.hypothesis],
        "claims": [_serialize_claim(claim, redactor) for claim in task_state.claims],
    }


async def build_attempt_details(run: Run, task_state: TaskState, claim: Claim, redactor: Redactor) -> JsonObject:
    """Return the diff of `claim`. A conversation's transcript is included only with its last claim."""
    last_claim = next(other for other in reversed(task_state.claims) if other.conversation_id == claim.conversation_id)
    messages = run.read_transcript(claim.conversation_id) if last_claim.epoch == claim.epoch else []
    result = claim.result
    return {
        "name": task_state.name,
        "epoch": claim.epoch,
        "diff": await _build_diff(run, result.base, result.commit, redactor) if result else None,
        "transcript_epoch": last_claim.epoch,
        "transcript": [part for message in messages for part in _serialize_message(message, redactor)],
    }


async def build_result_details(run: Run, redactor: Redactor) -> JsonObject:
    """Return the report's final gate, review and summary, with the diff that a delivery would write."""
    report, state = build_report(run), run.state
    diff = await _build_diff(run, state.workspace_commit, state.deliverable_commit, redactor)
    _add_file_evidence(diff["files"], state)
    gate = report["acceptance"]
    checks = sorted(gate["measured"], key=lambda check: check["passed"] is not False)[:MAX_FINAL_CHECKS]
    return {
        "summary": redactor(report["answer"], MAX_ANSWER_CHARACTERS) or redactor(report["summary"]),
        "gated": gate["on_final_tree"],
        "checks": [
            {"command": redactor(check["command"], 500), "passed": check["passed"], "output": redactor(check["output"])}
            for check in checks
        ],
        "more_checks": len(gate["measured"]) - len(checks),
        "evidence": [redactor(line, 2000) for line in summarize_evidence(run.state)],
        "survivors": [
            redactor(mutant["description"], 500) for mutant in (report["mutation"] or {}).get("survivors", ())
        ],
        "score": gate["score"],
        "issues": [redactor(f"{issue['severity']}: {issue['desc']}", 1000) for issue in report["issues"]],
        "warnings": [redactor(text, 2000) for text in list_run_warnings(state)],
        "continued_branch": state.start_event.continued_branch if state.start_event.base else "",
        "diff": diff,
    }


async def _build_diff(run: Run, old: str, new: str, redactor: Redactor) -> JsonObject:
    return {"old": old, "new": new, "files": serialize_diff(await run.diff(old, new), redactor) if old != new else []}


def _add_file_evidence(files: list[JsonObject], state: RunState) -> None:
    """Add to each of `files` the tasks that changed it, and the numbers of its unnoticed and unmeasured lines."""
    task_names_by_path: dict[str, list[str]] = {}
    for task_state in state.graph.tasks.values():
        if task_state.status == "completed" and task_state.latest_result:
            for path in task_state.latest_result.changed:
                task_names_by_path.setdefault(path, []).append(task_state.name)
    mutation = get_mutation_report(state)
    for file in files:
        file["tasks"] = task_names_by_path.get(file["path"], [])
        if mutation:
            file["unnoticed_lines"] = mutation.unnoticed_lines.get(file["path"], [])
            file["unmeasured_lines"] = mutation.unmeasured_lines.get(file["path"], [])


def _build_objective_chart(task_state: TaskState) -> JsonObject | None:
    """Return the metric of each iteration of a loop with an objective. Index 0 is the baseline."""
    if not (task_state.task.objective and (row := build_loop_row(task_state))):
        return None
    objective = parse_objective(task_state.task.objective)
    return {
        "best": row["best"],
        "points": [
            {"value": objective.get_value(metrics), "text": objective.format_value(metrics)}
            for metrics in (row["baseline"], *row["iterations"])
        ],
    }


def _serialize_claim(claim: Claim, redactor: Redactor) -> JsonObject:
    result = claim.result or ev.AttemptResult("", "")
    return {
        "epoch": claim.epoch,
        "attempt": claim.attempt,
        "kind": claim.kind,
        "candidate": claim.candidate,
        "outcome": claim.outcome,
        "summary": redactor(result.summary),
        "error": redactor(_strip_check_output(result.error, result)),
        "metrics": [redactor(f"{name} = {value:g}") for name, value in result.metrics.items()],
        "checks": [
            {
                "command": redactor(check.command),
                "exit_code": check.exit_code,
                "seconds": check.seconds,
                "output": redactor(check.output),
            }
            for check in result.checks
        ],
    }


def _strip_check_output(error: str, result: ev.AttemptResult | None) -> str:
    """Return `error` without the check output that it quotes, since the page shows that with the check."""
    quotes_output = (
        result and error == result.error and any(check.exit_code and check.output for check in result.checks)
    )
    return error.partition("\n")[0].removesuffix(":") if quotes_output else error


def _serialize_message(message: Message, redactor: Redactor) -> Iterator[JsonObject]:
    if isinstance(message, Reply):
        if message.text.strip():
            yield {"kind": "reply", "text": redactor(message.text)}
        yield from (_serialize_tool_call(call, redactor) for call in message.calls)
    elif isinstance(message, Prompt):
        text = redactor(message.text)
        yield {"kind": "prompt", "title": "Prompt", "subject": to_single_line(text, 60), "text": text}
    else:
        text = redactor(message.text)
        yield {"kind": "result", "title": "Result", "subject": to_single_line(text, 60), "text": text}


def _serialize_tool_call(call: ToolCall, redactor: Redactor) -> JsonObject:
    values = {
        name: redactor(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in call.arguments.items()
    }
    text = "\n".join(f"{name}:{chr(10) if chr(10) in value else ' '}{value}" for name, value in values.items())
    subject = to_single_line(next(iter(values.values()), ""), 60)
    return {"kind": "call", "title": redactor(call.name, 100), "subject": subject, "text": redactor(call.fault or text)}
