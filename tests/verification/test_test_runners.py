"""Per-test results from real test runners in the sandbox. A test is skipped if its runner is not on PATH."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from swarm_ray.schema.plan import Task
from swarm_ray.store import StateDirectory
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.verification.test_reports import compare_test_reports, describe_failure
from swarm_ray.verification.test_reports.outcomes import decode_outcomes
from tests.in_process import start_run  # noqa: F401
from tests.sandbox.helpers import require_backend

SEARCH_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
SECRET = "abcd1234efgh5678"
PYTHON_TESTS = """\
import unittest
class Cases(unittest.TestCase):
    def test_pass(self): pass
    def test_case(self): pass  # A subtest has an attribute of this name.
    def test_fail(self):
        with self.subTest(value=1): self.fail()
    @unittest.skip("later")
    def test_skip(self): pass
"""
PYTHON_OUTCOMES = {
    "test_a.py::Cases::test_pass": "passed",
    "test_a.py::Cases::test_case": "passed",
    "test_a.py::Cases::test_fail": "failed",
    "test_a.py::Cases::test_skip": "skipped",
}
JS_TESTS = """describe("math", () => {
  it("pass", () => {}); it("fail", () => { throw new Error("wrong"); }); it.skip("skip", () => {});
});"""
JS_OUTCOMES = {
    "a.test.js::math > pass": "passed",
    "a.test.js::math > fail": "failed",
    "a.test.js::math > skip": "skipped",
}
NODE_FILES = {
    "a.test.js": f'const {{ describe, it }} = require("node:test"); {JS_TESTS}',
    "package.json": '{"scripts": {"test": "node --test"}}',
}
JEST_FILES = {"a.test.js": JS_TESTS, "b.test.js": 'require("./absent")', "package.json": "{}"}
GO_FILES = {
    "go.mod": "module m\ngo 1.21\n",
    "a_test.go": """package m
import "testing"
func TestPass(t *testing.T) {}
func TestFail(t *testing.T) { t.Error(`wrong <"a\\n">`) }
func TestSkip(t *testing.T) { t.Skip() }
""",
}
CARGO_FILES = {
    "Cargo.toml": '[package]\nname = "m"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/lib.rs": '/// ```\n/// m::f();\n/// ```\npub fn f() {}\n#[test] fn fail() { panic!("wrong") }\n',
    "tests/it.rs": "#[test] #[should_panic] fn pass() { panic!() }\n#[test] #[ignore] fn skip() {}\n",
}
CMAKE_LISTS = """cmake_minimum_required(VERSION 3.21)
project(m NONE)
enable_testing()
add_test(pass true)
add_test(fail false)
add_test(absent ./absent)
add_test(skip true)
set_tests_properties(skip PROPERTIES DISABLED ON)
"""
JUNIT_XML = '<testsuite><testcase classname="A" name="b"><failure/></testcase></testsuite>'
JUNIT_RUNNER = "cp fixture.xml report.xml; false"
MOCK_MAVEN = """mkdir -p target/surefire-reports; cp fixture.xml target/surefire-reports/TEST-A.xml
case $MAVEN_OPTS in *-Dmaven.test.failure.ignore=true*) "$2";; *) exit 1;; esac"""
UNITTEST_SCRIPT = """import subprocess, sys, unittest
result = unittest.TextTestRunner().run(unittest.defaultTestLoader.discover("."))
sys.exit(len(result.failures) or subprocess.call(sys.argv[1]))"""
RUNNER_CASES = [
    ("pytest", "pytest -q", {"test_a.py": PYTHON_TESTS}, PYTHON_OUTCOMES),
    ("pytest", "PYTHONPATH=. python -m pytest --junitxml=out.xml", {"test_a.py": PYTHON_TESTS}, PYTHON_OUTCOMES),
    ("make", "make", {"test_a.py": PYTHON_TESTS, "Makefile": "test:\n\tPYTHONPATH=. pytest\n"}, PYTHON_OUTCOMES),
    ("python", "python -m unittest", {"test_a.py": PYTHON_TESTS}, PYTHON_OUTCOMES),
    ("npm", "npm test", NODE_FILES, JS_OUTCOMES),
    ("node", "node --test --test-reporter=dot", NODE_FILES, JS_OUTCOMES),
    ("jest", "NODE_OPTIONS=--no-warnings jest -i", JEST_FILES, JS_OUTCOMES | {"b.test.js": "error"}),
    ("vitest", "vitest run --globals", JEST_FILES, JS_OUTCOMES | {"b.test.js": "error"}),
    (
        "mocha",
        "mocha a.test.js",
        {"a.test.js": JS_TESTS},
        {test_id.replace(" >", ""): outcome for test_id, outcome in JS_OUTCOMES.items()},
    ),
    ("go", "go test ./...", GO_FILES, {"m::TestPass": "passed", "m::TestFail": "failed", "m::TestSkip": "skipped"}),
    (
        "cargo",
        "cargo test -q",
        CARGO_FILES,
        {"m::fail": "failed", "it::pass": "passed", "it::skip": "skipped", "Doc-tests m::src/lib.rs - f": "passed"},
    ),
    (
        "ctest",
        "cmake -B build && ctest --test-dir build",
        {"CMakeLists.txt": CMAKE_LISTS},
        {"pass": "passed", "fail": "failed", "absent": "failed", "skip": "skipped"},
    ),
    ("cp", "./rspec", {"fixture.xml": JUNIT_XML, "rspec": JUNIT_RUNNER}, {"A::b": "failed"}),
]


@pytest.fixture
def run_check(start_run, workspace, cold_environ):  # noqa: F811
    async def run(command, files, backend_name="bubblewrap", test_command=None, **grants):
        require_backend(backend_name)
        for name, text in files.items():
            (workspace / name).parent.mkdir(exist_ok=True)
            (workspace / name).write_text(text)
            (workspace / name).chmod(0o644 if "." in name else 0o755)
        plan = {"tasks": [{"name": "a", "command": "true"}]} | grants
        state = (await start_run(plan, roles=(), sandbox=backend_name, test_command=test_command)).state
        run_config = SimpleNamespace(
            start_event=state.start_event,
            plan=state.plan,
            settings=state.settings,
            setup_commit=state.start_event.snapshot,
            env_and_file_grants=state.plan,
        )
        environ = cold_environ | {"PATH": SEARCH_PATH, "MY_TOKEN": SECRET, "RUSTUP_HOME": str(Path.home() / ".rustup")}
        node = NodeEnvironment(lambda: run_config, workspace, StateDirectory(workspace / ".swarm"), environ)
        [check] = await node.run_checks(Task(name="a", verification_commands=[command]), node.snapshot)
        return check

    return run


@pytest.mark.parametrize(
    ("program", "command", "files", "expected"), RUNNER_CASES, ids=[case[1] for case in RUNNER_CASES]
)
async def test_runner_reports_each_test(run_check, program, command, files, expected):
    if not shutil.which(program, path=SEARCH_PATH):
        pytest.skip(f"{program} is not installed")

    if program not in ("cp", "make"):
        command += " && echo later command"

    check = await run_check(command, files, test_command=command)

    assert decode_outcomes(check.tests) == expected, check.output
    assert ("later command" in check.output) is ("later command" in command)
    assert check.exit_code != 0
    assert compare_test_reports(check, check).is_acceptable
    assert next(name for name, outcome in expected.items() if outcome == "failed") in describe_failure(check)
    if program == "go":
        assert 'wrong <"a\\n">\n--- FAIL: TestFail' in check.output


@pytest.mark.parametrize(
    ("command", "is_acceptable"),
    [
        ("python -m unittest && false", False),
        ("sh suite.sh", False),
        ("sh junit.sh && true", False),
        ("true && sh junit.sh", True),
        ("sh junit_and_lint.sh", False),
        ("python junit_and_lint.py", False),
        ("python suite.py true", True),
        ("python suite.py false", False),
        ("./mvnw verify true", True),
        ("./mvnw verify false", False),
    ],
)
async def test_known_failure_does_not_hide_later_command(run_check, command, is_acceptable):
    files = {
        "test_a.py": PYTHON_TESTS,
        "suite.sh": "python -m unittest && false",
        "fixture.xml": JUNIT_XML,
        "junit_and_lint.sh": "sh junit.sh && ./lint",
        "junit_and_lint.py": "import subprocess; subprocess.check_call('./rspec', shell=True); exit('lint failed')",
        "junit.sh": "./rspec",
        "rspec": JUNIT_RUNNER,
        "suite.py": UNITTEST_SCRIPT,
        "mvnw": MOCK_MAVEN,
    }

    check = await run_check(command, files, test_command=command)

    assert compare_test_reports(check, check).is_acceptable is is_acceptable


@pytest.mark.parametrize("backend_name", ["bubblewrap", "landlock", "none"])
async def test_every_runner_call_counts_except_one_started_by_a_test(run_check, backend_name):
    files = {
        "test_a.py": PYTHON_TESTS,
        "sub/test_b.py": "import os\ndef test_nested(): assert os.system('cd .. && python -m unittest')",
    }

    check = await run_check("(cd sub && pytest) && python -m unittest", files, backend_name)

    assert decode_outcomes(check.tests) == PYTHON_OUTCOMES | {"sub/test_b.py::test_nested": "passed"}, check.output


@pytest.mark.parametrize(
    ("command", "extra_test"),
    [("pytest -x", ""), ("pytest", "import absent"), ("pytest", "import os\ndef test_crash(): os._exit(1)")],
)
async def test_run_that_stops_early_is_no_baseline(run_check, command, extra_test):
    check = await run_check(command, {"test_a.py": PYTHON_TESTS, "test_b.py": extra_test})

    assert not compare_test_reports(check, check).is_acceptable


async def test_check_without_runner_has_no_report_and_runs_project_sitecustomize(run_check):
    files = {"lib/sitecustomize.py": "print('customized')", "fixture.xml": JUNIT_XML}

    check = await run_check("PYTHONPATH=lib python -c pass", files)

    assert check.tests is None
    assert check.output == "customized"


async def test_secret_in_test_id_is_masked(run_check):
    source = "import os, pytest\n@pytest.mark.parametrize('key', [os.environ['MY_TOKEN']])\ndef test_a(key): pass"

    check = await run_check("pytest", {"test_a.py": source}, pass_env=["MY_TOKEN"])

    [test_id] = decode_outcomes(check.tests)
    assert SECRET not in test_id


@pytest.mark.parametrize(
    ("condition", "grants", "expected"),
    [
        ("not os.getenv('DB_URL')", {}, "your .env: add it to `expose`"),
        ("not os.getenv('DB_URL')", {"expose": [".env"]}, None),
        ("not os.getenv('MY_TOKEN')", {}, "your variable MY_TOKEN: add it to `pass_env`"),
        ("os.name != 'nt'", {}, None),
    ],
)
async def test_skip_for_lack_of_grant_names_grant(run_check, condition, grants, expected):
    source = f"import os, pytest\ndef test_a(): pass\n@pytest.mark.skipif({condition}, reason='')\ndef test_b(): pass"

    check = await run_check("pytest", {"test_a.py": source, ".env": "DB_URL=db\n", ".gitignore": ".env\n"}, **grants)

    assert check.tests.skipped == 1
    assert expected in check.tests.missing_grant if expected else not check.tests.missing_grant


@pytest.mark.parametrize("path", ["credentials.json", "server/.env"])
async def test_skip_for_lack_of_withheld_file_names_file(run_check, path):
    source = f"import os, pytest\n@pytest.mark.skipif(not os.path.exists('{path}'), reason='')\ndef test_a(): pass"

    check = await run_check("pytest", {"server/test_a.py": source, path: "TOKEN=abc\n", ".gitignore": path})

    assert f"your {path}: add it to `expose`" in check.tests.missing_grant


async def test_listing_tests_is_not_a_test_run(run_check):
    check = await run_check("pytest --collect-only; pytest --help", {"test_a.py": PYTHON_TESTS})

    assert check.exit_code == 0
    assert check.tests is None
