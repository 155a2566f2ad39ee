"""Making the test runners in a check write reports, and reading those reports. All functions block on file I/O."""

import os
import re
import shlex
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from swarm_ray.policy.byproducts import DEPENDENCY_DIRECTORIES
from swarm_ray.sandbox.shell_syntax import parse_blocks
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.overlay_mount import get_written_directory
from swarm_ray.verification.test_reports.outcomes import FAILING_OUTCOMES, RunnerReport, TestResult
from swarm_ray.verification.test_reports.parsers import PARSERS_BY_EXTENSION, parse_junit_xml
from swarm_ray.verification.test_reports.script_commands import may_skip_script_commands

HOOKS_DIRECTORY = Path(__file__).with_name("hooks")
SHIMMED_PROGRAMS = ("pytest", "node", "go", "cargo", "ctest")
MAX_REPORT_BYTES = 256 * 2**20
_MAVEN_REPORT_PATTERN = re.compile(r"/(?:surefire|failsafe)-reports/")
_MAVEN_DEFERRAL_ASSIGNMENT = ' MAVEN_OPTS="${MAVEN_OPTS-} -Dmaven.test.failure.ignore=true"'
_UNSEARCHED_DIRECTORY_NAMES = frozenset((*DEPENDENCY_DIRECTORIES, ".git"))
_PYTHONPATH_ASSIGNMENT_PATTERN = re.compile(
    r"""((?:^|[;&|(\n])\s*(?:(?:export|env|\w+=[^\s'"]*)[ \t]+)*PYTHONPATH=)(?=[^\s;])"""
)
_EXIT_CODE_USE_PATTERN = re.compile(r"\|\||\$\?|(?<!\S)(?:!|if|while|until)\s")
# Memory addresses, UUIDs and timestamps in a test's parameters differ in every run.
_VOLATILE_TEXT_PATTERN = re.compile(
    r"(?<= at )0x[0-9a-f]{6,}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\.\d+"
)


class ReportCollector:
    """Collects the test reports of commands that run one after another in `tree`, which they see at `sandbox_path`.

    The commands need write access to `directory`. Call `prepare_directory` first, and `close` last.
    """

    def __init__(self, tree: Path, sandbox_path: Path) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="swarm-tests-")).resolve()
        self.tree = tree
        self._sandbox_path = sandbox_path
        self._report_directory = self.directory / "reports"
        self._xml_change_times: dict[str, int] = {}
        self._seen_report_names: set[str] = set()
        self._end_marker_path: Path | None = None  # Created when a compound check reaches its last command.
        self._last_command = ""  # The part of a suite after its end marker.
        self._defers_failure = False
        self._defers_maven_failure = False

    def prepare_directory(self) -> None:
        """Install the hooks, and record the XML files that exist before any command runs."""
        self._install_hooks()
        self._xml_change_times = dict(_iter_xml_files(get_written_directory(self.tree)))

    def instrument_command(self, rewrite_command: Callable[[str], str], command: str, *, is_suite: bool = False) -> str:
        """Return `rewrite_command(command)` with the variables that activate the hooks. No line is added.

        With `is_suite`, a hooked runner exits with 0 and records its exit code, so that a known failure does not keep
        later commands from running. That does not apply to a `command` that branches on exit codes itself.
        """
        directory = shlex.quote(str(self.directory))
        self._end_marker_path = None
        self._last_command = command if is_suite else ""
        self._defers_failure = is_suite and not _EXIT_CODE_USE_PATTERN.search(command.replace("|| status=$?", ""))
        if is_suite and (offset := _find_last_command_offset(command)):
            self._end_marker_path = self._report_directory / f"{uuid.uuid4().hex}.end"
            self._last_command = " && ".join([*re.findall(r"\bcd [^;&|\n]+", command[:offset]), command[offset:]])
            command = f"{command[:offset]}: >{shlex.quote(str(self._end_marker_path))} && {command[offset:]}"
        preload_option = shlex.quote(f'--require "{self.directory}/preload.cjs"')
        command = _PYTHONPATH_ASSIGNMENT_PATTERN.sub(lambda match: f"{match[1]}{directory}/python:", command)
        return (
            f"export SWARM_TEST_REPORT_DIRECTORY={directory}/reports"
            f" SWARM_TEST_DEFER_FAILURE={'1' if self._defers_failure else ''}"
            f"{_MAVEN_DEFERRAL_ASSIGNMENT if self._defers_maven_failure else ''}"
            f" SWARM_TEST_ROOT={shlex.quote(str(self._sandbox_path))}"
            f' PYTHONPATH={directory}/python"${{PYTHONPATH:+:$PYTHONPATH}}"'
            f' NODE_OPTIONS={preload_option}" ${{NODE_OPTIONS-}}"; '
            f'for _program in {" ".join(SHIMMED_PROGRAMS)}; do if command -v "$_program" >/dev/null; '
            f'then PATH={directory}/shims/"$_program:$PATH"; fi; done; {rewrite_command(command)}'
        )

    def collect_report(self, mask_secrets: Callable[[str], str]) -> RunnerReport | None:
        """Return the merged reports that were written since the last call, or None if there are none."""
        reports = list(self._read_hook_reports())
        reports += self._read_junit_reports(reports)
        if not reports:
            return None
        results = [result for report in reports for result in report.results]
        test_ids = [self._normalize_id(result.id) for result in results]
        masked_ids = mask_secrets("\n".join(test_ids)).split("\n")
        if len(masked_ids) != len(test_ids):  # A masked value spanned several ids.
            masked_ids = list(map(mask_secrets, test_ids))
        return RunnerReport(
            [
                TestResult(test_id, result.outcome, result.skip_reason)
                for test_id, result in zip(masked_ids, results, strict=False)
            ],
            is_complete=all(report.is_complete for report in reports),
            has_maven_failure=self._defers_failure and any(report.has_maven_failure for report in reports),
            deferred_exit_code=max(report.deferred_exit_code for report in reports),
            may_explain_exit=(self._end_marker_path is None or self._end_marker_path.exists())
            and any(_has_failing_test(report) and not report.deferred_exit_code for report in reports)
            and not may_skip_script_commands(self._last_command, lambda path: _read_regular_file(self.tree / path)),
        )

    @contextmanager
    def defer_maven_failure(self) -> Iterator[None]:
        """Make Maven continue after failing tests, in the commands that are instrumented during the block.

        It is not the default, since some versions of Surefire then also ignore a crashed JVM.
        """
        self._defers_maven_failure = True
        try:
            yield
        finally:
            self._defers_maven_failure = False

    def close(self) -> None:
        force_remove_path(self.directory, ignore_errors=True)

    def _install_hooks(self) -> None:
        self._report_directory.mkdir()
        # As an entry point, the plugin is merely absent if a command replaces PYTHONPATH. `-p` would fail then.
        metadata_directory = self.directory / "python/swarm_ray_test_hooks-1.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: swarm-ray-test-hooks\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text("[pytest11]\nswarm_ray = swarm_ray_test_hooks\n")
        for name, content in _load_hook_files().items():
            (self.directory / name).write_bytes(content)
        (self.directory / "shim.sh").chmod(0o755)
        for program in SHIMMED_PROGRAMS:
            (self.directory / "shims" / program).mkdir(parents=True)
            (self.directory / "shims" / program / program).symlink_to("../../shim.sh")

    def _read_hook_reports(self) -> Iterator[RunnerReport]:
        if self._report_directory.is_symlink():
            return
        for path in self._report_directory.glob("*"):
            parse_report = PARSERS_BY_EXTENSION.get(path.suffix)
            if not parse_report or path.name in self._seen_report_names:
                continue
            self._seen_report_names.add(path.name)
            report = parse_report(_read_regular_file(path)) or RunnerReport(is_complete=False)
            # `.bail` marks a runner that was told to stop at its first failure.
            if ".bail" in path.suffixes and _has_failing_test(report):
                report.is_complete = False
            if deferred_code := _read_regular_file(Path(f"{path}.deferred")).strip():
                report.deferred_exit_code = int(deferred_code[:3]) if deferred_code.isdigit() else 1
            yield report

    def _read_junit_reports(self, hook_reports: list[RunnerReport]) -> list[RunnerReport]:
        """Return the JUnit files that changed in the tree, except those that repeat the tests of `hook_reports`."""
        previous_change_times = self._xml_change_times
        self._xml_change_times = dict(_iter_xml_files(get_written_directory(self.tree)))
        reports = [
            replace(report, has_maven_failure=_has_failing_test(report) and bool(_MAVEN_REPORT_PATTERN.search(path)))
            for path, change_time in self._xml_change_times.items()
            if previous_change_times.get(path) != change_time
            and (report := parse_junit_xml(_read_regular_file(Path(path))))
        ]
        if not (reports and hook_reports):
            return reports
        known_words = {_get_last_word(result.id) for report in hook_reports for result in report.results}
        return [
            report
            for report in reports
            if 2 * sum(_get_last_word(result.id) in known_words for result in report.results) < len(report.results)
        ]

    def _normalize_id(self, test_id: str) -> str:
        return _VOLATILE_TEXT_PATTERN.sub("*", test_id.replace(f"{self._sandbox_path}/", "").replace("\n", " "))


@cache
def _load_hook_files() -> dict[Path, bytes]:
    paths = [*HOOKS_DIRECTORY.glob("*.*"), *HOOKS_DIRECTORY.glob("python/*.py")]
    return {path.relative_to(HOOKS_DIRECTORY): path.read_bytes() for path in paths}


def _has_failing_test(report: RunnerReport) -> bool:
    return any(result.outcome in FAILING_OUTCOMES for result in report.results)


def _find_last_command_offset(command: str) -> int:
    """Return the index in `command` of its last top-level command after `&&`, `;` or a newline.

    Return 0 if there is none, or if that command may read the previous exit code, which an insertion would replace.
    """
    script = command.encode(errors="surrogatepass")
    blocks = None if re.search(r"\$\{?\?|PIPESTATUS|set \+e", command) else parse_blocks(script)
    if not (blocks and blocks[0].statements):
        return 0
    last_command = blocks[0].statements[-1].split_on_operators("&&")[-1]
    return len(script[: last_command.start_byte].decode(errors="surrogatepass"))


def _get_last_word(test_id: str) -> str:
    return "".join(re.findall(r"\w+", test_id)[-1:])


def _iter_xml_files(directory: Path | str) -> Iterator[tuple[str, int]]:
    """Yield the path and change time of each XML file below `directory`, outside dependency directories."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _UNSEARCHED_DIRECTORY_NAMES:
                    yield from _iter_xml_files(entry.path)
            elif entry.name.endswith(".xml"):
                yield entry.path, entry.stat(follow_symlinks=False).st_ctime_ns


def _read_regular_file(path: Path) -> bytes:
    """Return the content of `path`, or b"" for a symlink or special file, which a sandboxed command may have made."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    return file.read(MAX_REPORT_BYTES)
        finally:
            os.close(descriptor)
    return b""
