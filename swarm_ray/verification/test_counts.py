"""Parsing the numbers of passed, failed and skipped tests from a test runner's output."""

import re

# A linter's "0 errors" or a script's "2 skipped" is not a test run, so only a runner's summary format is matched.
_SUMMARY_PATTERN = re.compile(
    r"^(?! *Test (?:Suites|Files))"
    r"(?:.*\b\d+ (?:passed|passing)\b.*(?:\n +\d+ (?:pending|failing))*"
    r"|[= ]*\d+ (?:failed|skipped|xfailed|xpassed|errors?)\b.* in [\d.]+s.*"
    r"| *Tests:? +\d+ (?:failed|skipped|todo)\b.*)",
    re.M,
)
_COUNT_PATTERN = re.compile(r"(\d+) (x?pass|x?fail|skip|error|pending|ignored|todo)")
_NODE_SUMMARY_PATTERN = re.compile(r"^[#ℹ] (pass|fail|skipped) (\d+)$", re.M)
_CARGO_SUMMARY_PATTERN = re.compile(r"^test result: .*", re.M)
_UNITTEST_SUMMARY_PATTERN = re.compile(r"^Ran (\d+) tests? in .*\n\s*(?:OK|FAILED|NO TESTS RAN)(.*)", re.M)
_CTEST_SUMMARY_PATTERN = re.compile(r"^\d+% tests passed(?:, (\d+) tests? failed)? out of (\d+)$", re.M)
_CATEGORY_BY_LABEL = {"pass": "passed", "xpass": "passed", "fail": "failed", "error": "failed"}
_NO_TESTS_PATTERN = re.compile(r"^[= ]*no tests ran in |^No test(?:s| files) found, exiting with code 0", re.M)


def count_tests(output: str) -> dict[str, int] | None:
    """Return the passed, failed and skipped counts in `output`, or None if it has no test summary.

    Supports pytest, unittest, Jest, Vitest, Mocha, Node's test runner, Cargo and CTest.
    An expected failure counts as skipped.
    """
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    if unittest_summaries := _UNITTEST_SUMMARY_PATTERN.findall(output):
        for total, details in unittest_summaries:
            non_passing_counts = re.findall(r"(expected failures|failures|errors|skipped)=(\d+)", details)
            for label, count in non_passing_counts:
                counts["failed" if label in ("failures", "errors") else "skipped"] += int(count)
            # A class that is skipped entirely is not included in the total.
            counts["passed"] += max(0, int(total) - sum(int(count) for _, count in non_passing_counts))
        return counts
    if ctest_summaries := _CTEST_SUMMARY_PATTERN.findall(output):
        counts["failed"] = sum(int(failed or 0) for failed, _ in ctest_summaries)
        counts["skipped"] = len(re.findall(r"(?m)^\s+\d+ - .* \(Skipped\)$", output))
        counts["passed"] = sum(int(total) for _, total in ctest_summaries) - counts["failed"] - counts["skipped"]
        return counts
    matches = [(count, label) for label, count in _NODE_SUMMARY_PATTERN.findall(output)]
    matches = matches or _COUNT_PATTERN.findall(
        " ".join(_CARGO_SUMMARY_PATTERN.findall(output) or _SUMMARY_PATTERN.findall(output)[-1:])
    )
    for count, label in matches:
        counts[_CATEGORY_BY_LABEL.get(label, "skipped")] += int(count)
    return counts if matches or _NO_TESTS_PATTERN.search(output) else None
