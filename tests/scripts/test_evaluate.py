import asyncio
import gzip
import json
from pathlib import Path

import pytest

from scripts.evaluate import Configuration, Outcome, render_summary, run_evaluation, run_exercise, select_exercises
from scripts.exercises import load_exercises, run_sandboxed_checks
from swarm_ray import SwarmError
from tests.helpers import make_write_call, select_turn_reply

EXERCISES_DIRECTORY = Path(__file__).parents[2] / "examples" / "exercises"
SOLUTIONS = {
    "clamp": "def clamp(v, low, high):\n if low > high: raise ValueError\n return max(low, min(v, high))",
    "duration": "import re\n"
    "seconds = lambda t: sum(int(n) * 60 ** 'smh'.index(u) for n, u in re.findall('([0-9]+)(.)', t))",
    "initials": "initials = lambda name: ''.join(word[0].upper() + '.' for word in name.split())",
    "median": "from statistics import median",
    "runs": "import re\nencode = lambda text: re.sub(r'(.)\\1+', lambda m: m[1] + str(len(m[0])), text)",
}
PROBLEM = {
    "task_id": "Test/0",
    "prompt": 'def double(x):\n    """Return twice x.\n    >>> double(2)\n    4\n    """\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(31337) == 62674\n",
}


def write_problems(directory, *problems):
    (directory / "problems.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, problems)).encode()))


@pytest.mark.parametrize("name", SOLUTIONS)
async def test_exercise_fails_initially_and_passes_with_solution(name, cold_environ):
    [exercise] = load_exercises(EXERCISES_DIRECTORY, [name])
    files = exercise.start_files | exercise.held_back_files
    solved_files = files | {exercise.writable_files[0]: SOLUTIONS[name].encode()}

    assert not await run_sandboxed_checks(exercise.held_back_checks, files, cold_environ)
    assert await run_sandboxed_checks(exercise.held_back_checks + exercise.checks, solved_files, cold_environ)


async def test_problems_with_missing_or_wrong_examples_are_not_selected(tmp_path, cold_environ):
    wrong_example = PROBLEM | {"task_id": "Test/1", "prompt": PROBLEM["prompt"].replace("4", "5")}
    no_example = PROBLEM | {"task_id": "Test/2", "prompt": "def double(x):\n"}
    write_problems(tmp_path, PROBLEM, wrong_example, no_example, {"task_id": "Test/0", "completion": "pass"})

    exercises = await select_exercises(load_exercises(tmp_path), 3, cold_environ)

    assert [exercise.name for exercise in exercises] == ["Test/0"]


async def test_modes_are_graded_with_unseen_tests_and_resumed_from_results(start_model_server, environ, tmp_path):
    def respond(request):
        is_second_candidate = request.headers.get("X-Swarm-Candidate") == "2"
        body = "2*x" if is_second_candidate else "0" if request.attempt == 1 else "x + 2"
        return select_turn_reply(request, make_write_call("solution.py", f"def double(x): return {body}\n"))

    server = start_model_server(respond)
    write_problems(tmp_path, PROBLEM)
    modes = ("unchecked", "verified", "candidates")
    arguments = (load_exercises(tmp_path), modes, Configuration("scripted", server.url), environ, tmp_path / "results")
    outcomes = []
    resumed_outcomes = []

    await run_evaluation(*arguments, outcomes)
    await run_evaluation(*arguments, resumed_outcomes)

    assert [outcome.is_false_success for outcome in outcomes] == [True, True, False]
    assert outcomes[-1].passed
    assert resumed_outcomes == outcomes
    assert sum(outcome.tokens for outcome in outcomes) == server.billed_tokens
    assert not any("31337" in request.text for request in server.requests)


async def test_run_is_cancelled_at_timeout(start_model_server, environ):
    server = start_model_server(lambda _: asyncio.Event().wait())
    [exercise] = load_exercises(EXERCISES_DIRECTORY, ["runs"])
    outcome = await run_exercise(exercise, "team", Configuration("scripted", server.url, seconds=0.2), environ)

    assert outcome.status == "out of time"
    assert outcome.passed is False
    assert outcome.is_false_success is False


def test_reported_failure_is_not_counted_as_false_success():
    statuses_and_verdicts = ("succeeded", True), ("succeeded", False), ("failed", False), ("out of time", False)
    outcomes = [
        Outcome("a", "team", status, passed, 1000, 2, Configuration("m")) for status, passed in statuses_and_verdicts
    ]
    assert render_summary(outcomes).splitlines()[2:] == ["| team | 1 of 4 (25%) | 1 of 2 | 1,000 | 2 |"]


def test_unknown_exercise_error_lists_available_names():
    with pytest.raises(SwarmError, match="It has: clamp, duration, initials, median, runs"):
        load_exercises(EXERCISES_DIRECTORY, ["clam"])
