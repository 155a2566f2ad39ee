"""A project with a slow suite and a shared file, and tasks that replay conversation traces in scaled time."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.bench import graphs
from scripts.bench.trace_model import REPLY_TEXT_TOKENS, Trace, generate_text, load_traces, write_input_files

SHARED_PATH = "CHANGELOG.md"
SUITE_COMMAND = "sh run_tests.sh"
# Unscaled durations.
SUITE_SECONDS = 300
TASK_CHECK_SECONDS = 5


@dataclass(frozen=True)
class TraceTask:
    """A conversation with the sizes of `trace`. `call_seconds` and `check_seconds` are scaled."""

    trace: Trace
    call_seconds: Sequence[float]
    check_seconds: float

    @property
    def name(self) -> str:
        return self.trace.name

    @property
    def test_path(self) -> str:
        return f"tests/test_{self.name}.sh"

    @property
    def test_source(self) -> str:
        return f"test -s src/{self.name}/main && grep -qx -- '- {self.name}' {SHARED_PATH}\n"

    @property
    def check_command(self) -> str:
        return f"sleep {self.check_seconds:g} && sh {self.test_path}"

    @property
    def finish_command(self) -> str:
        """The shell command that adds the task's module, its test and its line of the shared file."""
        return (
            f"mkdir -p src/{self.name} && echo done > src/{self.name}/main "
            f"&& echo '- {self.name}' >> {SHARED_PATH} && cat > {self.test_path} <<'END'\n{self.test_source}END\n"
        )

    def generate_output_files(self, call_index: int) -> dict[str, str]:
        """Return the file, by path, that holds the tokens of reply `call_index` beyond `REPLY_TEXT_TOKENS`, if any."""
        file_tokens = self.trace.calls[call_index][1] - REPLY_TEXT_TOKENS
        return {f"src/{self.name}/{call_index}": generate_text(file_tokens)} if file_tokens > 0 else {}


@dataclass(frozen=True)
class Workload:
    """Independent `tasks` on `slots` slots. Real durations are divided by `time_scale`."""

    tasks: Sequence[TraceTask]
    slots: int
    time_scale: float

    @classmethod
    def from_traces(cls, path: Path, task_count: int, slots: int, time_scale: float) -> Workload:
        """Return a task for each of the first `task_count` lines of the JSON Lines file `path`."""
        records = map(json.loads, path.read_text("utf-8").splitlines())
        tasks = [
            TraceTask(trace, [call[2] / time_scale for call in record["calls"]], TASK_CHECK_SECONDS / time_scale)
            for trace, record in zip(load_traces(path)[:task_count], records, strict=False)
        ]
        return cls(tasks, slots, time_scale)

    @property
    def suite_seconds(self) -> float:
        return SUITE_SECONDS / self.time_scale

    def compute_lower_bound(self) -> float:
        """Return the seconds before which no schedule can have run the suite on the work of all tasks."""
        return graphs.compute_lower_bound(self._build_graph(), self.slots) + self.suite_seconds

    def simulate_ideal_duration(self) -> float:
        """Return the seconds of a scheduler with no overhead that starts the tasks in order, and tests once."""
        return graphs.simulate_ideal_makespan(self._build_graph(), self.slots, use_durations=False) + self.suite_seconds

    def write_project(self, directory: Path) -> None:
        write_input_files([task.trace for task in self.tasks], directory)
        suite_source = f'sleep {self.suite_seconds:g}\nfor path in tests/*.sh; do (. "./$path") || exit 1; done\n'
        (directory / "run_tests.sh").write_text(suite_source, "ascii")
        (directory / SHARED_PATH).write_text("# Changes\n", "ascii")
        (directory / "tests").mkdir()
        (directory / "tests/test_changes.sh").write_text(f"test -s {SHARED_PATH}\n", "ascii")

    def list_missing_tasks(self, shared_text: str) -> list[str]:
        """Return the names of the tasks that have no line in `shared_text`, the content of the shared file."""
        return [task.name for task in self.tasks if f"- {task.name}" not in shared_text.splitlines()]

    def _build_graph(self) -> graphs.Graph:
        return [graphs.Node(task.name, seconds=sum(task.call_seconds)) for task in self.tasks]
