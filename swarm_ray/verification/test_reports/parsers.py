"""Parsers for the report formats of test runners. Malformed input gives an incomplete report."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from swarm_ray.utils.text import ESCAPE_SEQUENCE_PATTERN
from swarm_ray.verification.test_reports.outcomes import Outcome, RunnerReport, TestResult

_JEST_OUTCOMES: dict[str, Outcome] = {"passed": "passed", "failed": "failed"}
_GO_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_CARGO_TARGET_PATTERN = re.compile(r"^ +(?:Running .*[/\\](\S+)-[0-9a-f]{16}\S*|(Doc-tests \S+))$", re.M)
_CARGO_TEST_PATTERN = re.compile(r"test (\S.*?)(?: - (?:should panic|compile(?: fail)?))? \.\.\. (\w*)(?:, (.*))?")
_CARGO_FAILURES_PATTERN = re.compile(r"^failures:\n((?:    .+\n)+)\ntest result: ", re.M)
_CARGO_SUMMARY_PATTERN = re.compile(r"^test result: \w+\. (\d+) passed; (\d+) failed; (\d+) ignored", re.M)


class _HookRecord(msgspec.Struct):
    id: str = ""
    outcome: Outcome | None = None
    skip_reason: str = ""
    is_complete: bool = False


class _JestTest(msgspec.Struct, rename="camel"):
    title: str
    status: str
    ancestor_titles: list[str] = []


class _JestFile(msgspec.Struct, rename="camel"):
    name: str
    status: str = ""
    assertion_results: list[_JestTest] = []


class _JestRun(msgspec.Struct, rename="camel"):
    test_results: list[_JestFile]
    was_interrupted: bool = False
    num_total_test_suites: int = 0


class _GoEvent(msgspec.Struct, rename="pascal"):
    action: str
    package: str = ""
    test: str = ""
    output: str = ""


def parse_hook_records(data: bytes) -> RunnerReport:
    """Parse the JSON lines of a reporter in `hooks/`. The last line of a finished run has `is_complete`."""
    records = list(_decode_json_lines(data, _HookRecord))
    results = [TestResult(record.id, record.outcome, record.skip_reason) for record in records if record.outcome]
    return RunnerReport(results, is_complete=bool(records) and records[-1].is_complete)


def parse_jest_json(data: bytes) -> RunnerReport:
    """Parse the output of `jest --json`."""
    run = next(_decode_json_lines(data, _JestRun), None)
    if run is None:
        return RunnerReport(is_complete=False)
    results = []
    for file in run.test_results:
        results += [
            TestResult(
                f"{file.name}::{' > '.join([*test.ancestor_titles, test.title])}",
                _JEST_OUTCOMES.get(test.status, "skipped"),
            )
            for test in file.assertion_results
        ]
        if file.status == "failed" and all(test.status != "failed" for test in file.assertion_results):
            results.append(TestResult(file.name, "error"))
    has_all_files = len(run.test_results) >= run.num_total_test_suites
    return RunnerReport(results, is_complete=has_all_files and not run.was_interrupted)


def parse_go_json(data: bytes) -> RunnerReport:
    """Parse the output of `go test -json`. A test that started and never ended, as after a timeout, has failed."""
    outcomes: dict[tuple[str, str], Outcome] = {}
    last_messages: dict[tuple[str, str], str] = {}
    is_complete = True
    for event in _decode_json_lines(data, _GoEvent):
        key = (event.package, event.test)
        if event.action == "run":
            outcomes.setdefault(key, "error")
        elif event.action in _GO_OUTCOMES and outcomes.get(key) != "failed":
            outcomes[key] = _GO_OUTCOMES[event.action]
        elif event.output.startswith("panic: "):  # The package's remaining tests do not run.
            is_complete = False
        elif not event.output.lstrip().startswith(("---", "===")):
            last_messages[key] = event.output
    results = [
        TestResult(
            f"{package}::{test}",
            "failed" if outcome == "error" else outcome,
            last_messages.get((package, test), "") if outcome == "skipped" else "",
        )
        for (package, test), outcome in outcomes.items()
        if test
    ]
    explained_packages = {result.id.partition("::")[0] for result in results if result.outcome == "failed"}
    results += [
        TestResult(package, "error")
        for (package, test), outcome in outcomes.items()
        if not test and outcome == "failed" and package not in explained_packages
    ]
    is_complete &= all(outcome != "error" for outcome in outcomes.values())
    return RunnerReport(results, is_complete=is_complete and bool(outcomes))


def parse_cargo_output(data: bytes) -> RunnerReport:
    """Parse the output of `cargo test`, whose JSON format needs a nightly compiler."""
    _, *sections = _CARGO_TARGET_PATTERN.split(ESCAPE_SEQUENCE_PATTERN.sub(b"", data).decode(errors="replace"))
    report = RunnerReport(is_complete=bool(sections))
    for binary_name, doctest_name, text in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        target = binary_name or doctest_name
        summaries = _CARGO_SUMMARY_PATTERN.findall(text)
        failure_lines = "".join(_CARGO_FAILURES_PATTERN.findall(text)).splitlines()
        failed_names = {line.strip() for line in failure_lines}
        # The captured output of failed tests follows the `failures:` heading, and may resemble results.
        result_lines = re.sub(r"(?ms)^(?:failures|successes):\n.*?^test result: ", "", text)
        results = []
        for name, status, reason in _CARGO_TEST_PATTERN.findall(result_lines):
            outcome: Outcome = "skipped" if status == "ignored" else "passed"
            if name in failed_names or (not summaries and status not in ("ok", "ignored")):
                outcome = "failed"
            results.append(TestResult(f"{target}::{re.sub(r' ?\(line \d+\)$', '', name)}", outcome, reason))
        if summaries:
            report.is_complete &= len(results) == sum(int(count) for summary in summaries for count in summary)
        elif "error: test failed" in text or "error: doctest failed" in text:  # A crash, or `harness = false`.
            report.is_complete &= not results and not re.search(r"(?m)^running \d+ tests?$", text)
            results.append(TestResult(target, "error"))
        report.results += results
    return report


def parse_junit_xml(data: bytes) -> RunnerReport | None:
    """Parse JUnit XML. Return None if `data` is another kind of XML."""
    if b"<testsuite" not in data[:4096]:
        return None
    from junitparser import Error, Failure, JUnitXml, JUnitXmlError, Skipped

    try:
        cases = [case for suite in JUnitXml.fromstring(data) for case in suite]
    except SyntaxError, JUnitXmlError, ValueError:
        return RunnerReport(is_complete=False)
    results = []
    for case in cases:
        test_id = "::".join(dict.fromkeys(filter(None, (case.classname, case.name))))
        skip_reasons = [entry.message or entry.text or "" for entry in case.result if isinstance(entry, Skipped)]
        status = case._elem.get("status")
        # CTest fails a test whose program is missing, but writes it as skipped.
        is_missing_program = any(reason.startswith(("Unable to find", "Required Files")) for reason in skip_reasons)
        if any(isinstance(entry, Failure | Error) for entry in case.result) or (
            status == "notrun" and is_missing_program
        ):
            results.append(TestResult(test_id, "failed"))
        elif skip_reasons or status in ("disabled", "notrun"):
            results.append(TestResult(test_id, "skipped", " ".join(skip_reasons)))
        else:
            results.append(TestResult(test_id, "passed"))
    return RunnerReport(results)


def _decode_json_lines[T](data: bytes, record_type: type[T]) -> Iterator[T]:
    """Yield each line of `data` that is a valid `record_type`. A lone surrogate in a test's name becomes "?"."""
    decoder = msgspec.json.Decoder(record_type)
    for line in data.splitlines():
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            try:
                record = decoder.decode(line)
            except msgspec.DecodeError:
                record = decoder.decode(json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace"))
            yield record


PARSERS_BY_EXTENSION: dict[str, Callable[[bytes], RunnerReport | None]] = {
    ".jsonl": parse_hook_records,
    ".jest": parse_jest_json,
    ".go": parse_go_json,
    ".cargo": parse_cargo_output,
    ".xml": parse_junit_xml,
}
