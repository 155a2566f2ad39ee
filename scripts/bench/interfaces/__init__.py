"""Latency of each feature through the CLI, Python, MCP and the page, at a typical size and at ten times that."""

import asyncio

from scripts.bench.harness import Harness, log_progress
from scripts.bench.interfaces.clients import INTERFACES, Samples
from scripts.bench.interfaces.features import Size, measure_features
from scripts.bench.table import Sample, render_table

METHOD = """\
Milliseconds for {small} / for {large}.
Each task has written one file through the scripted model and passed a check, and every tenth has had two candidates.
A command is timed from its start to its exit, Python includes opening the run, and MCP and the page are calls to a
server that is already up, without drawing. A command or a change of state is timed once; other values are medians.
A resume and a follow-up are timed until their first call reaches the model."""


def measure_interfaces(harness: Harness) -> str:
    """Run the benchmark at both sizes and return its Markdown section."""
    small_size = harness.select_size(Size(30, 3_000, 15, 2), Size(2, 10, 1, 2))
    large_size = Size(*(10 * count for count in small_size))
    harness.start_cluster()
    samples_by_size = []
    for size in (small_size, large_size):
        log_progress(str(size))
        samples_by_size.append(asyncio.run(measure_features(harness, size)))
    table = render_interface_table(*samples_by_size)
    return f"## Features and interfaces\n\n{table}\n\n{METHOD.format(small=small_size, large=large_size)}"


def render_interface_table(small_samples: Samples, large_samples: Samples) -> str:
    """Return a table with a row for each feature, in the order of measurement, and a column for each interface."""

    def render_cell(key: tuple[str, str]) -> str:
        return " / ".join(_format_sample(samples[key]) for samples in (small_samples, large_samples) if key in samples)

    features = dict.fromkeys(feature for feature, _ in small_samples | large_samples)
    rows = [(feature, *(render_cell((feature, interface)) for interface in INTERFACES)) for feature in features]
    return render_table(("Feature", *INTERFACES), rows)


def _format_sample(sample: Sample) -> str:
    return f"failed: {sample.error}" if sample.median is None else f"{sample.median:,.0f}"
