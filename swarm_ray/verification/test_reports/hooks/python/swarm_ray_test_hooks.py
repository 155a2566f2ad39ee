"""Records the outcomes of pytest and unittest tests as JSON lines. It runs on the Python of the user's project."""

import json
import os
import sys
import tempfile

DIRECTORY_VARIABLE = "SWARM_TEST_REPORT_DIRECTORY"
DEFER_VARIABLE = "SWARM_TEST_DEFER_FAILURE"


class ReportWriter:
    """Writes one report. Until `close`, `DIRECTORY_VARIABLE` is unset, so a runner started by a test writes none."""

    def __init__(self):
        self.directory = os.environ.pop(DIRECTORY_VARIABLE)
        # A test may replace `open` or close descriptors, so records are kept in memory until the end.
        descriptor, self.path = tempfile.mkstemp(".jsonl", dir=self.directory)
        os.close(descriptor)
        self.records = []

    def add_result(self, test_id, outcome, skip_reason=""):
        self.records.append({"id": test_id, "outcome": outcome, "skip_reason": skip_reason})

    def defer_failure(self):
        """Record the exit code 1 and return True, if the check asks for its runners to exit with 0."""
        if not os.environ.get(DEFER_VARIABLE):
            return False
        with open(self.path + ".deferred", "w") as file:
            file.write("1")
        return True

    def close(self, is_complete):
        os.environ[DIRECTORY_VARIABLE] = self.directory
        with open(self.path, "w") as file:
            file.writelines(json.dumps(record) + "\n" for record in [*self.records, {"is_complete": is_complete}])


def get_relative_path(path):
    """Return `path` relative to the tree, so that ids do not depend on the runner's working directory."""
    return os.path.relpath(str(path), os.environ.get("SWARM_TEST_ROOT") or os.curdir)


class PytestRecorder:
    def __init__(self, config):
        self.writer = ReportWriter()
        self.root = get_relative_path(getattr(config, "rootpath", None) or config.rootdir)
        self.results = {}
        self.is_complete = False

    def record_report(self, report, failure_outcome):
        if report.failed:
            self.results[report.nodeid] = (failure_outcome, "")
        elif self.results.get(report.nodeid, ("",))[0] == "failed" or report.outcome == "rerun":
            return
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            self.results[report.nodeid] = ("skipped", reason)
        elif getattr(report, "when", "") == "call":
            self.results[report.nodeid] = ("passed", "")

    def pytest_collectreport(self, report):
        self.record_report(report, "error")

    def pytest_runtest_logreport(self, report):
        self.record_report(report, "failed")

    def pytest_sessionfinish(self, session, exitstatus):
        # 0: all passed; 1: some failed; 5: none was collected.
        self.is_complete = exitstatus in (0, 1, 5) and not (session.shouldfail or session.shouldstop)
        if exitstatus == 1 and len(self.results) < session.testscollected:
            self.is_complete = False
        if exitstatus == 1 and self.writer.defer_failure():
            session.exitstatus = 0

    def pytest_unconfigure(self):
        for node_id, (outcome, skip_reason) in self.results.items():
            path, separator, name = node_id.partition("::")
            self.writer.add_result(
                os.path.normpath(os.path.join(self.root, path)) + separator + name, outcome, skip_reason
            )
        self.writer.close(self.is_complete)


def pytest_sessionstart(session):
    config = session.config
    is_listing = any(getattr(config.option, name, False) for name in ("collectonly", "showfixtures", "setuponly"))
    if DIRECTORY_VARIABLE in os.environ and not is_listing and not hasattr(config, "workerinput"):
        config.pluginmanager.register(PytestRecorder(config))


def is_subtest(test):
    return type(test).__name__ == "_SubTest"


def get_unittest_id(test):
    test = test.test_case if is_subtest(test) else test  # A subtest counts toward its test.
    module_name = type(test).__module__
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if not path or not test.id().startswith(module_name + "."):
        return test.id()
    return get_relative_path(path) + "::" + test.id()[len(module_name) + 1 :].replace(".", "::", 1)


def is_unittest_placeholder(test):
    """Return whether `test` stands for a failure of an import, or of a class's or module's fixture."""
    return type(test).__name__ in ("_FailedTest", "_ErrorHolder")


def add_unittest_results(writer, started_ids, result):
    results = dict.fromkeys(started_ids, ("passed", ""))
    for test, reason in result.skipped:
        if not is_subtest(test):
            results[get_unittest_id(test)] = ("skipped", str(reason))
    for test, _ in result.expectedFailures:
        results[get_unittest_id(test)] = ("skipped", "")
    for test in [test for test, _ in result.failures + result.errors] + list(result.unexpectedSuccesses):
        test_id = test.id() if is_unittest_placeholder(test) else get_unittest_id(test)
        results[test_id] = ("error" if is_unittest_placeholder(test) else "failed", "")
    for test_id, (outcome, skip_reason) in results.items():
        writer.add_result(test_id, outcome, skip_reason)


def patch_unittest_runner(runner_class):
    """Make `runner_class.run` write a report."""
    original_run = runner_class.run

    def run(runner, suite):
        if DIRECTORY_VARIABLE not in os.environ:
            return original_run(runner, suite)
        writer = ReportWriter()
        started_ids = []
        original_make_result = runner._makeResult

        def make_result():
            result = original_make_result()
            original_start_test = result.startTest

            def start_test(test):
                if not is_unittest_placeholder(test):
                    started_ids.append(get_unittest_id(test))
                original_start_test(test)

            # Django's parallel runner replays its workers' events on this object too.
            result.startTest = start_test
            return result

        runner._makeResult = make_result
        is_complete = False
        try:
            result = original_run(runner, suite)
            add_unittest_results(writer, started_ids, result)
            is_complete = not result.shouldStop
            if not result.wasSuccessful() and writer.defer_failure():
                # Django and custom scripts compute their exit code from these lists.
                result.failures, result.errors, result.unexpectedSuccesses = [], [], []
            return result
        finally:
            del runner._makeResult
            writer.close(is_complete)

    runner_class.run = run
