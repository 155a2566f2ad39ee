"""Parsing test reports, and comparing them with a baseline."""

import json
import os

import msgspec
import pytest

from swarm_ray.schema import events as ev
from swarm_ray.verification.test_reports import compare_test_reports, describe_failure, outcomes, parsers
from swarm_ray.verification.test_reports.collector import ReportCollector
from swarm_ray.verification.test_reports.missing_grants import describe_missing_grant

CARGO_OUTPUT = b"""\
     Running unittests src/lib.rs (target/debug/deps/m-0123456789abcdef)

running 2 tests
test tests::slow ... ignored, needs DB_URL
test tests::fail ... printed with --nocapture
FAILED

failures:

---- tests::fail stdout ----
test printed ... ok

failures:
    tests::fail

test result: FAILED. 0 passed; 1 failed; 1 ignored; 0 measured; 0 filtered out; finished in 0.00s
"""
GO_OUTPUT = b"""\
{"Action":"run","Package":"m","Test":"TestA"}
{"Action":"pass","Package":"m","Test":"TestA","Elapsed":0}
{"Action":"pass","Package":"m","Elapsed":0.002}
{"ImportPath":"m/b [m/b.test]","Action":"build-fail"}
{"Action":"fail","Package":"m/b","Elapsed":0,"FailedBuild":"m/b [m/b.test]"}
{"Action":"skip","Package":"m/empty","Elapsed":0}
"""
JEST_TEST = {"ancestorTitles": ["math"], "title": "adds \ud800", "status": "todo"}
JEST_OUTPUT = json.dumps({"testResults": [{"name": "a.js", "status": "passed", "assertionResults": [JEST_TEST]}]})
JUNIT_XML = b"""<testsuites><testsuite><testsuite><testcase classname="A" name="b"><error/></testcase></testsuite>
<testcase classname="A" name="c"><skipped/></testcase></testsuite></testsuites>"""


def build_check(exit_code, outcome_by_id, is_complete=True):
    results = [outcomes.TestResult(*item) for item in outcome_by_id.items()]
    return ev.CheckResult("test", exit_code, tests=outcomes.build_test_report(results, is_complete=is_complete))


BASELINE = build_check(1, {"a": "passed", "b": "failed", "c": "skipped"})


@pytest.mark.parametrize(
    ("extension", "data", "expected"),
    [
        (".cargo", CARGO_OUTPUT, {"m::tests::slow": "skipped", "m::tests::fail": "failed"}),
        (".go", GO_OUTPUT, {"m::TestA": "passed", "m/b": "error"}),
        (".jest", JEST_OUTPUT.encode(), {"a.js::math > adds ?": "skipped"}),
        (".xml", JUNIT_XML, {"A::b": "failed", "A::c": "skipped"}),
    ],
)
def test_parser_returns_outcomes_and_detects_truncation(extension, data, expected):
    parse_report = parsers.PARSERS_BY_EXTENSION[extension]

    report = parse_report(data)

    assert {result.id: result.outcome for result in report.results} == expected
    assert report.is_complete
    assert not parse_report(data[:50]).is_complete


@pytest.mark.parametrize(
    ("current", "expected_reason"),
    [
        (BASELINE, ""),
        (build_check(0, {"a": "passed", "b": "passed", "new": "skipped"}), ""),
        (build_check(1, {"a": "failed", "b": "passed"}), "Newly failing tests: a."),
        (build_check(1, {"a": "passed", "b": "failed", "c": "failed"}), "Newly failing tests: c."),
        (build_check(1, {"a": "passed", "b": "failed", "new": "error"}), "Newly failing tests: new."),
        (build_check(0, {"a": "passed", "b": "skipped"}), "Newly skipped tests: b."),
        (ev.CheckResult("test", 0), "Tests that no longer run: a, b."),
        (
            build_check(1, {"a": "passed", "b": "passed"}),
            "The tests that already failed do not explain this exit code.",
        ),
        (
            build_check(139, {"a": "passed", "b": "failed"}),
            "The tests that already failed do not explain this exit code.",
        ),
        (
            build_check(1, {"a": "passed", "b": "failed"}, is_complete=False),
            "The test runner crashed or stopped before its last test.",
        ),
    ],
)
def test_only_known_failures_are_acceptable(current, expected_reason):
    comparison = compare_test_reports(BASELINE, current)

    assert comparison.reason == expected_reason
    assert comparison.is_acceptable is (not expected_reason)


def test_fixed_import_error_is_not_a_missing_test():
    baseline = build_check(1, {"a.js": "error", "b": "failed"})

    comparison = compare_test_reports(baseline, build_check(1, {"a.js::a": "passed", "b": "failed"}))

    assert comparison.is_acceptable
    assert comparison.newly_passing == ("a.js::a",)
    assert comparison.still_failing == ("b",)


@pytest.mark.parametrize(
    ("exit_code", "passed_count", "expected"), [(0, 4, True), (0, 3, False), (0, 2, False), (1, 3, False)]
)
def test_baseline_with_only_counts_requires_exit_code_0_and_no_missing_test(exit_code, passed_count, expected):
    baseline = ev.CheckResult("test", 1, tests=ev.TestReport(passed=3, failed=1))
    current = ev.CheckResult("test", exit_code, tests=ev.TestReport(passed=passed_count, failed=exit_code))

    assert compare_test_reports(baseline, current).is_acceptable is expected


def test_only_tests_of_approved_files_may_be_removed():
    test_ids = ["a.py::test_x", "b.py::test_x", "m::TestA/case", "m::TestB"]
    approved_files = {"a.py": "def test_x(): pass", "a_test.go": "func TestA(t *testing.T) {}"}

    comparison = compare_test_reports(
        build_check(0, dict.fromkeys(test_ids, "passed")), build_check(0, {}), approved_files
    )

    assert comparison.missing == ("b.py::test_x", "m::TestB")


def test_repeated_ids_are_numbered_independently_of_order():
    results = [outcomes.TestResult("a", "failed"), outcomes.TestResult("a", "passed")]

    assert outcomes.build_test_report(results) == outcomes.build_test_report(results[::-1])
    assert outcomes.decode_outcomes(outcomes.build_test_report(results)) == {"a": "passed", "a #2": "failed"}


def test_report_of_10000_tests_is_compact_and_headline_is_short():
    check = build_check(1, {f"tests/test_{index // 50}.py::test_case[{index}]": "failed" for index in range(10_000)})

    assert len(msgspec.json.encode(check)) < 50_000
    assert describe_failure(check).endswith(" and 9990 more.")


def test_report_that_is_symlink_or_fifo_is_not_read(tmp_path):
    (tmp_path / "private").write_text('{"id": "private", "outcome": "failed"}')
    collector = ReportCollector(tmp_path, tmp_path)
    collector.prepare_directory()
    (collector.directory / "reports/a.jsonl").symlink_to(tmp_path / "private")
    os.mkfifo(collector.directory / "reports/b.jsonl")

    report = collector.collect_report(str)
    collector.close()

    assert report == outcomes.RunnerReport([], is_complete=False)
    assert not collector.directory.exists()


def test_withheld_dotenv_is_named_when_most_tests_skip(tmp_path):
    (tmp_path / ".env").write_text("DB_URL=db\n")

    message = describe_missing_grant(
        ev.TestReport(passed=1, skipped=20),
        [],
        workspace=tmp_path,
        tree=tmp_path / "tree",
        exposed_paths=[],
        granted_variables=[],
        withheld_variables=[],
    )

    assert message == "20 of 21 tests were skipped, and commands do not see your .env: add it to `expose`."
