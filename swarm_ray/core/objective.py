"""Parses a loop task's `objective`, and compares metrics by it."""

import re
from dataclasses import dataclass

from swarm_ray.core.exit_conditions import Metrics, find_metric
from swarm_ray.core.metrics import METRIC_NAME_REGEX, UNITS
from swarm_ray.utils.errors import SwarmError

_OBJECTIVE_PATTERN = re.compile(rf"(min|max)imi[sz]e ({METRIC_NAME_REGEX})", re.IGNORECASE)


@dataclass(frozen=True)
class Objective:
    metric_name: str
    is_minimized: bool

    def get_value(self, metrics: Metrics) -> float | None:
        """Return the metric in its base unit, so that 900ms is less than 1s, or None if it is missing."""
        if not (quantity := find_metric(metrics, self.metric_name)):
            return None
        value, unit = quantity
        return value * UNITS[unit][1] if unit else value

    def compute_loss(self, metrics: Metrics) -> float | None:
        """Return a value for which lower is better, or None if the metric is missing."""
        value = self.get_value(metrics)
        return value if value is None or self.is_minimized else -value

    def format_value(self, metrics: Metrics) -> str:
        """Return the metric with the unit that was printed, such as "12.5ms", or "" if it is missing."""
        quantity = find_metric(metrics, self.metric_name)
        return f"{quantity[0]:.15g}{quantity[1]}" if quantity else ""


def parse_objective(text: str) -> Objective:
    """Parse "minimize NAME" or "maximize NAME". Raises `SwarmError` for any other `text`."""
    if not (match := _OBJECTIVE_PATTERN.fullmatch(" ".join(text.split()))):
        raise SwarmError(f'{text[:80]!r} is not "minimize NAME" or "maximize NAME", such as "minimize rmse".')
    return Objective(match[2], is_minimized=match[1].lower() == "min")
