"""Parses and evaluates a loop task's exit condition. The text is never executed."""

import math
import operator
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from swarm_ray.core.metrics import (
    METRIC_NAME_REGEX,
    NUMBER_REGEX,
    UNIT_REGEX,
    Quantity,
    convert_value,
    parse_metrics,
    split_metric_key,
)
from swarm_ray.schema.events import CheckResult
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import get_text_after_truncation

type Metrics = Mapping[str, float]

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_COMPARISON_PATTERN = re.compile(rf"({METRIC_NAME_REGEX}) ?({'|'.join(_OPERATORS)}) ?({NUMBER_REGEX}) ?({UNIT_REGEX})?")


def find_metric(metrics: Metrics, metric_name: str) -> Quantity | None:
    """Return the metric by exact name, or by a unique case-insensitive match; None if missing or not finite."""
    quantities = {
        name: (value, unit)
        for key, value in metrics.items()
        for name, unit in [split_metric_key(key)]
        if name.casefold() == metric_name.casefold()
    }
    quantity = quantities.popitem()[1] if len(quantities) == 1 else quantities.get(metric_name)
    return quantity if quantity and math.isfinite(quantity[0]) else None


@dataclass(frozen=True)
class Comparison:
    """One comparison of a metric with a threshold, such as `rmse < 5000`."""

    metric_name: str
    operator_symbol: str
    threshold: float
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.metric_name} {self.operator_symbol} {self.threshold:.15g}{self.unit}"

    def get_metric_value(self, metrics: Metrics) -> float | None:
        """Return the metric in `unit`, or None if it is missing, not finite or in an incompatible unit."""
        quantity = find_metric(metrics, self.metric_name)
        return convert_value(*quantity, self.unit) if quantity else None

    def compute_shortfall(self, metrics: Metrics) -> float:
        """Return the relative distance from the threshold: 0 if met, and infinity if the metric is missing."""
        value = self.get_metric_value(metrics)
        if value is None:
            return math.inf
        if _OPERATORS[self.operator_symbol](value, self.threshold):
            return 0.0
        # Relative, so that metrics of any magnitude have equal weight; positive even at a strict threshold.
        return max(abs(value - self.threshold) / (abs(self.threshold) or 1), sys.float_info.min)

    def describe_result(self, metrics: Metrics) -> str:
        if not (quantity := find_metric(metrics, self.metric_name)):
            example = f"{self.metric_name}=1234.5{self.unit}"
            return f'{self} is not met: the checks printed no clear, finite number such as "{example}"'
        value, unit = quantity
        status = "not met" if self.compute_shortfall(metrics) else "met"
        description = f"{self} is {status}: {self.metric_name} is {value:.15g}{unit}"
        if self.get_metric_value(metrics) is None:
            description += f", in {unit or 'no unit'}, but the condition has {self.unit or 'no unit'}"
        return description


@dataclass(frozen=True)
class ExitCondition:
    """A condition that is met when every comparison in at least one of `alternatives` holds."""

    alternatives: tuple[tuple[Comparison, ...], ...]

    def is_met(self, metrics: Metrics) -> bool:
        return self.compute_shortfall(metrics) == 0

    def compute_shortfall(self, metrics: Metrics) -> float:
        """Return a score for ranking iterations: 0 if met, lower is better, and infinity if a metric is missing."""
        return min(
            sum(comparison.compute_shortfall(metrics) for comparison in comparisons)
            for comparisons in self.alternatives
        )

    def describe_result(self, metrics: Metrics) -> str:
        return "; or ".join(
            "; ".join(comparison.describe_result(metrics) for comparison in comparisons)
            for comparisons in self.alternatives
        )


def parse_condition(text: str) -> ExitCondition:
    """Parse comparisons joined by `and` and `or`; `and` has higher precedence.

    Raises `SwarmError` for any other syntax.
    """
    normalized_text = " ".join(text.replace("≤", "<=").replace("≥", ">=").split())
    alternatives = (
        re.split(r"(?i) and |&&", alternative) for alternative in re.split(r"(?i) or |\|\|", normalized_text)
    )
    return ExitCondition(
        tuple(
            tuple(_parse_comparison(comparison.strip()) for comparison in comparisons) for comparisons in alternatives
        )
    )


def _parse_comparison(text: str) -> Comparison:
    match = _COMPARISON_PATTERN.fullmatch(text)
    if not match or not math.isfinite(float(match[3])):
        raise SwarmError(
            f"{text[:80]!r} is not a comparison. Write a metric, one of {' '.join(_OPERATORS)} and a number, "
            'such as "rmse < 5000" or "mem < 512MB", and join several with "and" or "or".'
        )
    return Comparison(match[1], match[2], float(match[3]), match[4] or "")


def describe_unmet_condition(condition: str, output: str) -> str:
    """Return why `output` does not meet `condition`, or "" if it does."""
    exit_condition = parse_condition(condition)
    metrics = parse_metrics(output)
    if exit_condition.is_met(metrics):
        return ""
    description = exit_condition.describe_result(metrics)
    if get_text_after_truncation(output) != output:
        description += ". The output was cut for its length, and only its end counts: print the metrics last."
    return description


def apply_exit_condition(condition: str, checks: tuple[CheckResult, ...]) -> tuple[CheckResult, ...]:
    """Return `checks`, plus one failed check if they all passed but their output does not meet `condition`."""
    if not condition or any(check.exit_code for check in checks):
        return checks
    reason = describe_unmet_condition(condition, "\n".join(check.output for check in checks))
    return (*checks, CheckResult(condition, 1, reason)) if reason else checks
