"""Merge each pair of a CooperBench project's features with no model, and print the outcomes as Markdown.

Each feature is a command task that applies its patch. Its check runs its own copy of the test files that it changes.
A conflicting pair is run only if its conflicts are insertions of distinct names, since no other can be merged.
Requires Linux, unshare and ip, and uses only the loopback network.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from scripts.bench.harness import Harness, enter_namespaces, log_progress
from scripts.bench.rows.history import build_apply_command, clone_commit
from swarm_ray import Swarm
from swarm_ray.policy.insertions import has_duplicate_definition
from swarm_ray.workspace.git import Git
from swarm_ray.workspace.merge import merge_trees


@dataclass(frozen=True)
class Feature:
    name: str
    commit: str
    patch: bytes
    test_files: dict[Path, bytes]
    check: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.feature_pairs", description=__doc__)
    parser.add_argument("tasks", type=Path, help="a project's directory in the data set, such as pallets_click_task")
    parser.add_argument("repository", type=Path, help="a clone of that project")
    parser.add_argument("--test-command", required=True, help="the command to which test files are appended")
    return parser.parse_args()


def load_feature(git: Git, base: str, directory: Path, test_command: str) -> Feature:
    """Commit the feature in `directory` on `base`, and read its tests under names of their own."""
    git.run("reset", "-q", "--hard", base)
    git.run("apply", "--index", "--ignore-whitespace", stdin=(directory / "feature.patch").read_bytes())
    commit = git.commit_tree(git.run_for_text("write-tree"), directory.name, base)
    git.run("apply", "--index", "--ignore-whitespace", stdin=(directory / "tests.patch").read_bytes())
    test_paths = map(Path, git.run_for_records("diff", "--cached", "--name-only", "-z", commit))
    test_files = {path.with_stem(f"{path.stem}_{directory.name}"): (git.cwd / path).read_bytes() for path in test_paths}
    check = f"{test_command} {shlex.join(map(str, test_files))}"
    return Feature(directory.name, commit, git.run("diff", "--binary", base, commit), test_files, check)


def classify_pair(git: Git, first: Feature, second: Feature) -> str:
    """Return the outcome of merging two features if no test is needed to decide it, or else ""."""
    merge = merge_trees(git, first.commit, second.commit, joins_prose=True)
    if not merge.conflicts:
        return "No conflict"
    file_merges = [merge.file_merges.get(path) for path in merge.conflicts]
    insertions = [insertion for item in file_merges if item for insertion in item.insertions]
    if not all(item and item.has_only_insertions for item in file_merges):
        return "Returned: both modify the same lines"
    return "Returned: a name is defined twice" if any(has_duplicate_definition(*pair) for pair in insertions) else ""


def run_pair(harness: Harness, git: Git, base: str, features: Sequence[Feature]) -> str:
    """Run `features` as concurrent tasks, and return the outcome. Delivered code is tested again, outside swarm-ray."""
    git.run("reset", "-q", "--hard", base)
    workspace = harness.create_directory()
    shutil.copytree(git.cwd, workspace, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
    for feature in features:
        for path, content in feature.test_files.items():
            (workspace / path).write_bytes(content)
    tasks = [
        {
            "name": feature.name,
            # After a conflict, the command must fail instead of applying the patch to the new head.
            "command": f"test ! -e applied && touch applied && {build_apply_command(feature.patch)}",
            "verification_commands": [feature.check],
            "max_attempts": 1,
        }
        for feature in features
    ]
    harness.start_cluster()
    result = Swarm(workspace=workspace, environ=harness.environ).run(tasks)
    if result.status != "succeeded":
        log_progress(f"  {result.reason[:300]}")
        return "Returned: the checks do not prove the merge"
    for feature in features:
        if subprocess.run(
            feature.check, shell=True, cwd=workspace, env=harness.environ, capture_output=True
        ).returncode:
            return "Merged, and fails a feature's tests"
    return "Merged, and passes both features' tests"


def main() -> None:
    options = parse_arguments()
    enter_namespaces("scripts.bench.feature_pairs")
    outcome_counts: Counter[str] = Counter()
    with (
        tempfile.TemporaryDirectory(prefix="feature-pairs-") as temporary_directory,
        closing(Harness(Path(temporary_directory), repeats=1, is_quick=False, traces=())) as harness,
    ):
        for dockerfile in sorted(options.tasks.glob("*/Dockerfile")):
            [base] = re.findall(r"git checkout (\w+)", dockerfile.read_text("utf-8"))
            git = clone_commit(options.repository, base, harness.create_directory())
            directories = sorted(dockerfile.parent.glob("feature*"))
            features = [load_feature(git, base, directory, options.test_command) for directory in directories]
            for pair in combinations(features, 2):
                outcome = classify_pair(git, *pair) or run_pair(harness, git, base, pair)
                log_progress(f"{dockerfile.parent.name} {pair[0].name} {pair[1].name}: {outcome}")
                outcome_counts[outcome] += 1
    print("| Outcome | Pairs |\n|---|---|")
    for outcome, pair_count in sorted(outcome_counts.items()):
        print(f"| {outcome} | {pair_count} |")


if __name__ == "__main__":
    main()
