"""Load the exercises of `scripts.evaluate`: directories with an `exercise.yaml`, and files in HumanEval's form."""

import ast
import doctest
import gzip
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from swarm_ray import SwarmError
from swarm_ray.sandbox import Sandbox
from swarm_ray.schema.plan import Grants

CHECK_TIMEOUT_SECONDS = 60

type Files = dict[str, bytes]


class Exercise(msgspec.Struct, forbid_unknown_fields=True):
    """The model sees `start_files` and `checks`. `held_back_checks` run with `held_back_files` laid over its result.

    `reference_files` is a correct solution, if one is known.
    """

    goal: str
    writable_files: list[str]
    checks: list[str]
    held_back_checks: list[str]
    read_only_files: list[str] = []
    name: str = ""
    start_files: Files = {}
    held_back_files: Files = {}
    reference_files: Files = {}


class _HumanEvalProblem(msgspec.Struct):
    task_id: str
    prompt: str
    entry_point: str
    test: str
    canonical_solution: str = ""


def load_exercises(directory: Path, selected_names: Sequence[str] = ()) -> list[Exercise]:
    """Return the exercises named in `selected_names` (default: all).

    Raises `SwarmError` if there is none, a name is unknown, or an exercise is invalid.
    """
    exercises = [_read_yaml_exercise(path) for path in sorted(directory.glob("*/exercise.yaml"))]
    for pattern in ("*.jsonl.gz", "*.jsonl", "*.json"):
        exercises += [exercise for path in sorted(directory.glob(pattern)) for exercise in _read_problems(path)]
    by_name = {exercise.name: exercise for exercise in exercises}
    if not by_name:
        raise SwarmError(f"{directory} has no exercise: no HumanEval .jsonl file, and no */exercise.yaml.")
    if unknown_names := [name for name in selected_names if name not in by_name]:
        raise SwarmError(f'{directory} has no exercise "{unknown_names[0]}". It has: {", ".join([*by_name][:20])}.')
    return [by_name[name] for name in selected_names or by_name]


def read_files(directory: Path) -> Files:
    """Return the regular files under `directory` by relative path, except those of `.swarm`."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file(follow_symlinks=False))
    return {str(path): (directory / path).read_bytes() for path in paths if path.parts[0] != ".swarm"}


def write_files(directory: Path, files: Files) -> None:
    directory.mkdir()
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


async def run_sandboxed_checks(commands: Sequence[str], files: Files, environ: Mapping[str, str]) -> bool:
    """Return whether every one of `commands` exits with 0 in a sandbox that holds `files`."""
    with tempfile.TemporaryDirectory(prefix="graded-") as temporary_directory:
        workspace, tree = (Path(temporary_directory, name) for name in ("project", "tree"))
        workspace.mkdir()
        write_files(tree, files)
        sandbox = Sandbox("auto", workspace, Path(temporary_directory, "state"), environ)
        for command in commands:
            if (await sandbox.run(command, tree, grants=Grants(), timeout=CHECK_TIMEOUT_SECONDS)).exit_code:
                return False
    return True


async def has_valid_checks(exercise: Exercise, environ: Mapping[str, str]) -> bool:
    """Return whether `exercise` has visible checks, and its reference solution, if any, passes all of its checks."""
    files = exercise.start_files | exercise.reference_files | exercise.held_back_files
    return bool(exercise.checks) and (
        not exercise.reference_files
        or await run_sandboxed_checks(exercise.checks + exercise.held_back_checks, files, environ)
    )


def _read_yaml_exercise(path: Path) -> Exercise:
    try:
        exercise = msgspec.yaml.decode(path.read_bytes(), type=Exercise)
    except msgspec.DecodeError as error:
        raise SwarmError(f"{path}: {error}") from None
    if not (exercise.held_back_checks and all(path.with_name(part).is_dir() for part in ("start", "held_back"))):
        raise SwarmError(f"{path.parent} needs `held_back_checks`, and the directories start/ and held_back/.")
    exercise.name = path.parent.name
    exercise.start_files = read_files(path.with_name("start"))
    exercise.held_back_files = read_files(path.with_name("held_back"))
    return exercise


def _read_problems(path: Path) -> Iterator[Exercise]:
    """Yield the problems in `path`. A record with no "prompt", such as a sample completion, is not a problem."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for record in msgspec.json.Decoder(dict).decode_lines(content):
            if "prompt" in record:
                yield _convert_problem(msgspec.convert(record, _HumanEvalProblem))
    except (msgspec.DecodeError, OSError, EOFError) as error:
        raise SwarmError(f"{path}: {error}") from None


def _convert_problem(problem: _HumanEvalProblem) -> Exercise:
    examples = _extract_examples(problem.prompt)
    test = f"from solution import *\n{problem.test}\ncheck({problem.entry_point})\n"
    reference = problem.prompt + problem.canonical_solution
    return Exercise(
        name=problem.task_id,
        goal=f"Complete `{problem.entry_point}` in solution.py. Leave out docstrings and comments.",
        writable_files=["solution.py"],
        checks=["timeout 20 python3 -m doctest -f examples.txt"] if examples else [],
        held_back_checks=["python3 held_back.py"],
        start_files={
            "solution.py": problem.prompt.lstrip().encode(),
            "examples.txt": f">>> from solution import *\n{examples}".encode(),
        },
        held_back_files={"held_back.py": test.encode()},
        reference_files={"solution.py": reference.encode()} if problem.canonical_solution else {},
    )


def _extract_examples(source: str) -> str:
    """Return the doctest examples in the docstrings of `source`, or "" if it has none or cannot be parsed."""
    try:
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
        docstrings = [ast.get_docstring(function) or "" for function in functions]
        examples = [example for text in docstrings for example in doctest.DocTestParser().get_examples(text)]
    except SyntaxError, ValueError:
        return ""
    return "".join(f">>> {example.source.strip().replace('\n', '\n... ')}\n{example.want}" for example in examples)
