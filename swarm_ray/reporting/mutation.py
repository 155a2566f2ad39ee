"""Formats a `MutationReport` as a summary line and warnings."""

from collections.abc import Mapping

from swarm_ray.reporting.event_text import format_count, format_duration, format_list
from swarm_ray.schema.mutation import MutationReport
from swarm_ray.utils.text import format_line_ranges, to_single_line

MAX_LISTED_FILES = 5


def summarize_mutation(report: MutationReport | None) -> str:
    """Return one line that accounts for every changed line of code, or "" if no mutant applies."""
    if not (report and report.line_count) or report.skip_reason:
        return ""
    counts = {
        "noticed by a check": report.noticed_line_count,
        "unnoticed": _count_lines(report.unnoticed_lines),
        "not measured": _count_lines(report.unmeasured_lines),
    }
    counts["with no valid mutant"] = report.line_count - sum(counts.values())
    listing = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
    return (
        f"Mutation: {format_count(report.line_count, 'changed line')} of code: {listing} "
        f"({format_count(report.mutant_count, 'mutant')} in {format_duration(report.seconds)})."
    )


def list_mutation_warnings(report: MutationReport | None) -> list[str]:
    """Return a sentence for the unnoticed lines, and one for those that were not measured."""
    warnings = []
    if report and report.unnoticed_lines:
        warnings.append(f"No check notices {_describe_lines(report.unnoticed_lines)}.")
    if report and report.unmeasured_lines:
        reason = report.skip_reason or "The time for it ran out: raise `mutation_seconds`."
        warnings.append(f"Mutation did not measure {_describe_lines(report.unmeasured_lines)}. {reason}")
    return warnings


def _count_lines(numbers_by_path: Mapping[str, list[int]]) -> int:
    return sum(map(len, numbers_by_path.values()))


def _describe_lines(numbers_by_path: Mapping[str, list[int]]) -> str:
    locations = [
        to_single_line(f"{path}:{format_line_ranges(numbers)}", 200) for path, numbers in numbers_by_path.items()
    ]
    return f"{format_count(_count_lines(numbers_by_path), 'changed line')}: {format_list(locations, MAX_LISTED_FILES)}"
