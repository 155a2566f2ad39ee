"""Measure `evidence` and mutation on CooperBench's features, and print a Markdown table.

A task applies each feature's reference patch twice: once where the feature's tests exist, and once where only the old
tests do. Its check runs the test files that the feature touches, or else the whole old suite. Tests that
fail on the reference patch are deselected. Each row is printed when its feature ends. Requires Linux, unshare and ip.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from scripts.bench.harness import Harness, enter_namespaces
from swarm_ray import Result, Swarm
from swarm_ray.core.state import RunState
from swarm_ray.verification.test_reports import list_failing_tests


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.evidence", description=__doc__)
    parser.add_argument("tasks", type=Path, help="one project's directory in CooperBench, such as pallets_click_task")
    parser.add_argument("repository", type=Path, help="a clone of that project")
    parser.add_argument("venv", type=Path, help="a virtual environment with pytest, pytest-mock and the project")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="features at once (default: %(default)s)")
    parser.add_argument("--features", default="task*/feature*", metavar="GLOB", help="default: %(default)s")
    parser.add_argument("--mutation-seconds", type=float, default=60, help="for each run (default: %(default)s)")
    parser.add_argument("--mutate-tested", action="store_true", help="also mutate where the feature's tests exist")
    return parser.parse_args()


def create_workspace(workspace: Path, repository: Path, feature: Path, *, has_feature_tests: bool) -> None:
    """Write the feature's base commit and its patch into `workspace`."""
    [commit] = re.findall(r"git checkout (\w+)", (feature.parent / "Dockerfile").read_text())
    archive = subprocess.check_output(["git", "-C", repository, "archive", commit])
    subprocess.run(["tar", "-x", "-C", workspace], input=archive, check=True)
    (workspace / "feature.patch").write_bytes((feature / "feature.patch").read_bytes())
    if has_feature_tests:
        subprocess.run(["git", "apply", "--whitespace=nowarn", feature / "tests.patch"], cwd=workspace, check=True)


def run_feature(
    harness: Harness, arguments: argparse.Namespace, feature: Path, *, has_feature_tests: bool
) -> tuple[Result, int]:
    """Return the run's result, and the number of deselected tests."""
    with tempfile.TemporaryDirectory() as directory:
        workspace = Path(directory)
        create_workspace(workspace, arguments.repository, feature, has_feature_tests=has_feature_tests)
        tests_patch = (feature / "tests.patch").read_text() if has_feature_tests else ""
        touched_paths = re.findall(r"(?m)^\+\+\+ b/(\S+\.py)", tests_patch)
        pytest_command = [
            "python",
            "-m",
            "pytest",
            "-q",
            "-Wignore::pytest.PytestDeprecationWarning",  # Old commits treat those of a newer pytest as errors.
            *(path for path in touched_paths if (workspace / path).exists()),
        ]
        swarm = Swarm(
            workspace=workspace,
            deliver="none",
            environ=harness.environ | {"PATH": f"{arguments.venv.resolve()}/bin:{os.environ['PATH']}"},
            mutation=arguments.mutate_tested or not has_feature_tests,
            mutation_seconds=arguments.mutation_seconds,
        )

        def run_task(deselected_ids: list[str]) -> Result:
            check = shlex.join([*pytest_command, *(f"--deselect={test_id}" for test_id in deselected_ids)])
            task = {"name": "feature", "command": "git apply feature.patch", "verification_commands": [check]}
            return swarm.run({"tasks": [task | {"max_attempts": 1}], "env": {"PYTHONPATH": "src"}})

        result = run_task([])
        attempt = RunState(result.events).graph.tasks["feature"].latest_result
        failing_ids = list_failing_tests(attempt.checks[-1]) if attempt and attempt.checks else []
        return run_task(failing_ids) if failing_ids else result, len(failing_ids)


def print_table(harness: Harness, arguments: argparse.Namespace, features: list[Path]) -> None:
    print("| Feature | With its tests | Fixed tests | With the old tests | Unnoticed lines | Deselected |")
    print("|---|---|--:|---|--:|--:|")
    tested_count = flagged_count = 0

    def run_variants(feature: Path) -> list[tuple[Result, int]]:
        return [run_feature(harness, arguments, feature, has_feature_tests=has_tests) for has_tests in (True, False)]

    executor = ThreadPoolExecutor(arguments.jobs)
    names_by_future = {
        executor.submit(run_variants, feature): f"{feature.parent.name}/{feature.name}" for feature in features
    }
    for future in as_completed(names_by_future):
        if error := future.exception():
            print(f"| {names_by_future[future]} | error: {str(error)[:200]!r} | | | | |", flush=True)
            continue
        (new_result, new_deselected_count), (old_result, old_deselected_count) = future.result()
        [new_task] = new_result.tasks
        report = old_result.mutation
        unnoticed_count = sum(map(len, report.unnoticed_lines.values())) if report else 0
        if new_result.status == "succeeded" and new_task.evidence == "tested":
            tested_count += 1
        if unnoticed_count:
            flagged_count += 1
        cells = (
            names_by_future[future],
            new_task.evidence if new_result.status == "succeeded" else f"blocked: {new_result.reason[:200]!r}",
            len(new_task.fixed_tests),
            old_result.tasks[0].evidence if report else f"blocked: {old_result.reason[:200]!r}",
            f"{unnoticed_count} of {report.line_count if report else 0}",
            f"{new_deselected_count}, {old_deselected_count}",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\nOf {len(features)} features, {tested_count} are `tested` and {flagged_count} have unnoticed lines.")


def main() -> None:
    arguments = parse_arguments()
    features = sorted(arguments.tasks.resolve().glob(arguments.features))
    if not features:
        sys.exit(f"{arguments.tasks} has no directory that matches {arguments.features}.")
    enter_namespaces("scripts.bench.evidence")
    with (
        tempfile.TemporaryDirectory(prefix="evidence-") as directory,
        closing(Harness(Path(directory), repeats=1, is_quick=False, traces=())) as harness,
    ):
        harness.start_cluster()
        print_table(harness, arguments, features)


if __name__ == "__main__":
    main()
