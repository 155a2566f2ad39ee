"""Interleaved benchmark trials, their targets, and the Markdown tables that report them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

SWARM_RAY_NAME = "swarm-ray"
COMPARISON_HEADER = ("Work", "Measured", "Target", "Verdict")
Metrics = Mapping[str, float]


class MeasurementError(Exception):
    """A candidate could not run or did not finish. The table shows the message instead of a value."""


@dataclass(frozen=True)
class Candidate:
    """A system under comparison. It runs in `repeat_fraction` of the rounds, and at least once."""

    name: str
    run_trial: Callable[[], Metrics]
    repeat_fraction: float = 1


@dataclass(frozen=True)
class Sample:
    """The values of one metric across trials, or the `error` that prevented measuring it."""

    values: Sequence[float] = ()
    error: str = ""

    @property
    def median(self) -> float | None:
        return median(self.values) if self.values else None

    def __str__(self) -> str:
        if self.median is None:
            return f"not measured: {self.error}"
        value_range = (
            f"{format_number(min(self.values))} to {format_number(max(self.values))}, " if len(self.values) > 1 else ""
        )
        return f"{format_number(self.median)} ({value_range}n={len(self.values)})"


@dataclass(frozen=True)
class Target:
    """A pass condition. `is_met` receives swarm-ray's median, or its advantage if `is_relative`."""

    text: str
    is_met: Callable[[float], bool]
    is_relative: bool = False


@dataclass(frozen=True)
class ResultRow:
    """One measurement of a benchmark. It is one line in the cells of the benchmark's table row."""

    title: str
    subject_sample: Sample
    peers: Mapping[str, Sample] = field(default_factory=dict)
    target: Target | None = None
    higher_is_better: bool = False

    @property
    def advantage(self) -> float | None:
        """The ratio by which swarm-ray outperforms the best measured peer. Below 1, the peer is better."""
        subject_median = self.subject_sample.median
        peer_medians = [peer.median for peer in self.peers.values() if peer.median is not None]
        if not (subject_median and peer_medians):
            return None
        return subject_median / max(peer_medians) if self.higher_is_better else min(peer_medians) / subject_median

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        value = self.advantage if self.target.is_relative else self.subject_sample.median
        return "unknown" if value is None else "met" if self.target.is_met(value) else "**missed**"

    def __str__(self) -> str:
        text = f"{self.title}: **{self.subject_sample}**"
        text += "".join(f"; {name}: {sample}" for name, sample in self.peers.items())
        if (advantage := self.advantage) is not None and advantage < 1:
            text += f"; {advantage:.2f}x, we lose"
        return text


class Trials:
    """Runs the candidates interleaved, reversing their order every other round.

    One `MeasurementError` discards all of that candidate's metrics.
    """

    def __init__(self, candidates: Sequence[Candidate], repeats: int, log_progress: Callable[[str], None]) -> None:
        self._metrics: dict[str, list[Metrics]] = {candidate.name: [] for candidate in candidates}
        self._errors: dict[str, str] = {}
        for round_index in range(repeats):
            for candidate in reversed(candidates) if round_index % 2 else candidates:
                if candidate.name not in self._errors and round_index < max(
                    1, round(repeats * candidate.repeat_fraction)
                ):
                    log_progress(f"  {candidate.name}: {self._run_trial(candidate)}")

    def get_sample(self, candidate_name: str, metric: str) -> Sample:
        if candidate_name in self._errors:
            return Sample(error=self._errors[candidate_name])
        return Sample([metrics[metric] for metrics in self._metrics[candidate_name]])

    def build_row(
        self,
        title: str,
        metric: str,
        target: Target | None = None,
        *,
        subject: str = SWARM_RAY_NAME,
        higher_is_better: bool = False,
    ) -> ResultRow:
        """Return a row that compares `metric` of the candidate `subject` with that of every peer."""
        peers = {name: self.get_sample(name, metric) for name in self._metrics if not name.startswith(SWARM_RAY_NAME)}
        return ResultRow(title, self.get_sample(subject, metric), peers, target, higher_is_better)

    def _run_trial(self, candidate: Candidate) -> str:
        """Run one trial, record its metrics or error, and return a progress message."""
        try:
            metrics = candidate.run_trial()
        except MeasurementError as error:
            self._errors[candidate.name] = str(error)
            return f"not measured: {error}"
        self._metrics[candidate.name].append(metrics)
        return ", ".join(f"{name} {format_number(value)}" for name, value in metrics.items())


def make_maximum_target(limit: float) -> Target:
    return Target(f"at most {limit:,g}", lambda value: value <= limit)


def make_strict_maximum_target(limit: float) -> Target:
    return Target(f"under {limit:,g}", lambda value: value < limit)


def make_speedup_target(factor: float) -> Target:
    return Target(f"{factor:g}x", lambda advantage: advantage >= factor, is_relative=True)


def make_makespan_target(limit: float, ideal: float) -> Target:
    """Return a target for makespan / lower bound. `ideal` is that ratio for an ideal scheduler."""
    text = f"at most {limit:g}, or 1% over the ideal ({ideal:.3f})"
    return Target(text, lambda value: value <= max(limit, 1.01 * ideal))


def combine_samples(first: Sample, second: Sample, operation: Callable[[float, float], float]) -> Sample:
    """Apply `operation` to the two samples' values, round by round."""
    return Sample(list(map(operation, first.values, second.values, strict=False)), first.error or second.error)


def format_number(value: float) -> str:
    """Format `value` with a number of decimal places that decreases as its magnitude increases."""
    magnitude = abs(value)
    if magnitude >= 100 or value == int(value):
        return f"{value:,.0f}"
    decimal_count = 1 if magnitude >= 10 else 2 if magnitude >= 2 else 3
    return f"{value:,.{decimal_count}f}"


def render_table_row(cells: Iterable[object]) -> str:
    escaped_cells = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped_cells)} |"


def render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(render_table_row, (header, ["---"] * len(header), *rows)))


def render_comparison(title: str, result_rows: Sequence[ResultRow]) -> str:
    """Return the table row of one benchmark, in the columns of `COMPARISON_HEADER`."""
    targeted_rows = [(row, row.target) for row in result_rows if row.target]
    verdicts = (
        f"{f'{row.advantage:,.2f}x: ' if target.is_relative and row.advantage else ''}{row.verdict}"
        for row, target in targeted_rows
    )
    return render_table_row(
        (
            title,
            "<br>".join(map(str, result_rows)),
            "<br>".join(target.text for _, target in targeted_rows),
            "<br>".join(verdicts),
        )
    )
