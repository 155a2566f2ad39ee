"""Generating mutants, judging them, and summing up the verdicts."""

import pytest

from swarm_ray.reporting.mutation import list_mutation_warnings, summarize_mutation
from swarm_ray.schema import events as ev
from swarm_ray.verification.mutants import SourceChange, apply_mutant, generate_mutants
from swarm_ray.verification.mutation_results import build_mutation_report, judge_mutant
from swarm_ray.verification.test_reports import outcomes


def list_mutated_texts(path, old_text, new_text):
    changes = {path: SourceChange.from_texts(path, old_text, new_text)}
    return [texts[path] for mutant in generate_mutants(changes) if (texts := apply_mutant(mutant, changes))]


def make_check(outcome_by_id, output=""):
    report = outcomes.build_test_report(outcomes.TestResult(*item) for item in outcome_by_id.items())
    return ev.CheckResult("test", 1 if report.failed else 0, output, tests=report)


@pytest.mark.parametrize(
    ("path", "line", "expected_lines"),
    [
        ("a.py", "x = a < b  # a == b", ["x = a >= b  # a == b", "pass"]),
        ("a.py", "end = a + b", ["end = a - b", "pass"]),
        ("a.py", "return None", ["return True"]),
        ("a.py", "from . import a", []),
        ("a.py", "log('a + b')", ["pass"]),
        ("a.js", "const ok = a === 1 && b;", ["const ok = a !== 1 && b;", "const ok = a === 2 && b;", ""]),
        ("a.go", "if ready {", ["if (!(ready)) {"]),
        ("a.rs", "let v: Vec<u8> = f(true);", ["let v: Vec<u8> = f(false);", ""]),
        ("a.c", "int *p = q + n;", ["int *p = q - n;", ""]),
        ("a.rb", "total += price", ["total -= price", ""]),
        ("a.sh", '[ "$a" -eq "$b" ]', ['[ "$a" -ne "$b" ]']),
        ("a.js", "  name: 'bob',", ["  name: 'XXbob',"]),
    ],
)
def test_added_line_is_reverted_and_mutated(path, line, expected_lines):
    assert list_mutated_texts(path, "", f"{line}\n") == ["", *(f"{expected}\n" for expected in expected_lines)]


@pytest.mark.parametrize(
    "path", ["README.md", "a.json", "a.yaml", "a.css", "a.txt", "data", "tests/a.py", "a.test.js", "setup.py"]
)
def test_file_that_is_not_source_code_is_not_mutated(path):
    assert SourceChange.from_texts(path, "", "x = 1\n") is None


def test_script_without_extension_is_mutated():
    assert "#!/bin/sh\nexit 2\n" in list_mutated_texts("run", "#!/bin/sh\n", "#!/bin/sh\nexit 1\n")


def test_comments_docstrings_and_inline_tests_are_not_mutated():
    assert not list_mutated_texts("a.py", "def f():\n    g()\n", '# 1\ndef f():\n    """a < b"""\n\n    g()  # 2\n')
    assert not list_mutated_texts("a.rs", "fn f() {}\n", "fn f() {}\n#[cfg(test)]\nmod tests {\n    g(1);\n}\n")


def test_whole_change_is_reverted_before_each_hunk():
    texts = list_mutated_texts("a.py", "a = x\nkept()\nremoved()\n", "a = y\nkept()\n")

    assert texts[:3] == ["a = x\nkept()\nremoved()\n", "a = x\nkept()\n", "a = y\nkept()\nremoved()\n"]


def test_python_mutant_that_does_not_parse_is_dropped():
    texts = list_mutated_texts("a.py", "f(\n)\n", "f(\n    value\n)\n")

    assert texts == ["f(\n)\n"]


def test_line_endings_and_undecodable_bytes_are_kept():
    assert "# \udce9\r\nx = 2\r\n" in list_mutated_texts("a.py", "# \udce9\r\n", "# \udce9\r\nx = 1\r\n")


@pytest.mark.parametrize(
    ("original", "mutated", "expected"),
    [
        (make_check({"a": "passed"}), make_check({"a": "passed"}), "survived"),
        (make_check({"a": "passed"}), make_check({"a": "failed"}), "killed"),
        (make_check({"a": "failed", "b": "passed"}), make_check({"a": "failed", "b": "passed"}), "survived"),
        (make_check({"a": "failed", "b": "passed"}), make_check({"a": "failed", "b": "failed"}), "killed"),
        (make_check({"a": "passed"}), make_check({"test_a.py": "error"}), "invalid"),
        (make_check({"a": "passed"}), make_check({"a": "failed"}, "SyntaxError: Unexpected token"), "invalid"),
        (ev.CheckResult("make", 0), ev.CheckResult("make", 2, "a.c:3:1: error: expected ';'"), "invalid"),
        (ev.CheckResult("./check", 0), ev.CheckResult("./check", 1, "expected 4"), "killed"),
    ],
)
def test_mutant_is_killed_only_by_a_new_failure_of_valid_code(original, mutated, expected):
    assert judge_mutant([original], [mutated]) == expected


def test_flaky_test_kills_no_mutant_with_any_parameter():
    original = make_check({"t.py::a[1]": "passed", "t.py::b": "passed"})

    assert judge_mutant([original], [make_check({"t.py::a[1]": "failed"})], {"t.py::a"}) == "survived"
    assert judge_mutant([original], [make_check({"t.py::b": "failed"})], {"t.py::a"}) == "killed"


def test_report_accounts_for_every_line():
    change = SourceChange.from_texts("a.py", "", "noticed()\nunnoticed()\ninvalid()\nlate()\n")
    mutants = generate_mutants({"a.py": change})
    verdicts = dict(zip(mutants, ["killed", "killed", "survived", "invalid"], strict=False))

    report = build_mutation_report("commit", mutants, verdicts)

    assert "1 noticed by a check, 1 unnoticed, 1 not measured, 1 with no valid mutant" in summarize_mutation(report)
    assert [survivor.description for survivor in report.survivors] == ["a.py:2: `unnoticed()` as `pass`"]
    unnoticed_warning, unmeasured_warning = list_mutation_warnings(report)
    assert unnoticed_warning == "No check notices 1 changed line: a.py:2."
    assert unmeasured_warning.startswith("Mutation did not measure 1 changed line: a.py:4.")
