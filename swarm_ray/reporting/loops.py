"""The report's summary and chart of a loop task's iterations."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf
from typing import Any

from swarm_ray.core.candidates import find_best_claim
from swarm_ray.core.exit_conditions import find_metric, parse_condition
from swarm_ray.core.metrics import convert_value
from swarm_ray.core.objective import parse_objective
from swarm_ray.core.task_state import Claim, TaskState

type _Metrics = dict[str, float]


def build_loop_row(task_state: TaskState) -> dict[str, Any] | None:
    """Return the metrics of each iteration, the number of the best, and a chart; or None for any other task type."""
    task = task_state.task
    if task.task_type != "loop" or not (task.objective or task.exit_condition):
        return None
    row = _summarize_objective(task_state) if task.objective else _summarize_exit_condition(task_state)
    return {"task": task_state.name, "condition": task.exit_condition, "objective": task.objective} | row


def _summarize_exit_condition(task_state: TaskState) -> dict[str, Any]:
    condition = parse_condition(task_state.task.exit_condition)
    claims = task_state.filter_candidate(task_state.winner or 1).claims
    history = [metrics for claim in claims if (metrics := _get_metrics(claim)) is not None]
    shortfalls = [condition.compute_shortfall(metrics) for metrics in history]
    best_index = shortfalls.index(min(shortfalls)) if min(shortfalls, default=inf) < inf else None
    return {
        "iterations": history,
        "best": None if best_index is None else best_index + 1,
        "explanation": "" if best_index is None else condition.describe_result(history[best_index]),
        "chart": _render_chart(condition.alternatives[0][0].metric_name, [{}, *history], None),
    }


def _summarize_objective(task_state: TaskState) -> dict[str, Any]:
    """Return the metrics of each iteration's best candidate, and their chart. The baseline is iteration 0."""
    objective = parse_objective(task_state.task.objective)
    best = find_best_claim(task_state)
    best_iteration = None
    attempt_counts: Counter[int] = Counter()
    metrics_by_iteration: dict[int, list[_Metrics]] = defaultdict(list, {0: []})
    for claim in task_state.claims:
        if claim.kind in ("baseline", "candidate") and claim.outcome in ("iterated", "failed", "blocked"):
            attempt_counts[claim.candidate] += 1
            iteration = attempt_counts[claim.candidate] if claim.candidate else 0
            metrics_by_iteration[iteration].append(_get_metrics(claim) or {})
            best_iteration = iteration if claim is best else best_iteration

    def compute_loss(metrics: _Metrics) -> float:
        return inf if (loss := objective.compute_loss(metrics)) is None else loss

    history = [min(group or [{}], key=compute_loss) for _, group in sorted(metrics_by_iteration.items())]
    best_history = [min(history[: index + 1], key=compute_loss) for index in range(len(history))]
    explanation = ""
    if best and best.result:
        baseline = objective.format_value(history[0])
        explanation = f"{objective.metric_name} is {objective.format_value(best.result.metrics)}"
        explanation += f", from {baseline}" if baseline else ""
    return {
        "baseline": history[0],
        "iterations": history[1:],
        "best": best_iteration,
        "explanation": explanation,
        "chart": _render_chart(objective.metric_name, history, best_history),
    }


def _get_metrics(claim: Claim) -> _Metrics | None:
    is_measured = claim.kind != "selection" and claim.outcome in ("iterated", "passed")
    return claim.result.metrics if claim.result and is_measured else None


def _render_chart(metric_name: str, history: Sequence[_Metrics], best_history: Sequence[_Metrics] | None) -> str:
    """Return a Mermaid chart with a bar for each measured iteration, and a line for `best_history` if it is given.

    Both sequences are indexed by iteration. The result is "" if fewer than two iterations printed the metric.
    """
    quantities = [find_metric(metrics, metric_name) for metrics in history]
    unit = next((quantity[1] for quantity in quantities if quantity), "")

    def get_value(metrics: _Metrics) -> float | None:
        quantity = find_metric(metrics, metric_name)
        return convert_value(*quantity, unit) if quantity else None

    iterations = [index for index, metrics in enumerate(history) if get_value(metrics) is not None]
    if len(iterations) < 2:
        return ""
    label = re.sub(r"[^\w ./@-]", "", f"{metric_name} {unit}").strip()
    lines = ["xychart-beta", f'  x-axis "iteration" {[str(index) for index in iterations]}'.replace("'", '"')]
    lines.append(f'  y-axis "{label}"')
    for kind, series in (("bar", history), ("line", best_history)):
        if series:  # Mermaid does not parse exponents.
            values = (f"{get_value(series[index]) or 0:.12f}".rstrip("0").rstrip(".") for index in iterations)
            lines.append(f"  {kind} [{', '.join(values)}]")
    return "\n".join(lines)
