"""Adding tests needs no approval, changing them needs one question, and disabling them fails."""

import shutil
import sys

import pytest

from swarm_ray.schema import events as ev
from tests.helpers import filter_events, filter_requests, get_notices, make_write_call, select_turn_reply
from tests.scripted import make_tool_call

PYTEST_COMMAND = f"{sys.executable} -m pytest -q -p no:cacheprovider"
BROKEN_APP = "def add(a, b):\n    return a - b\n"
FIXED_APP = "def add(a, b):\n    return a + b\n"
OLD_TEST = "from app import add\n\n\ndef test_add():\n    assert add(2, 2) == 4\n"
CHANGED_TEST = OLD_TEST.replace("== 4", "== 0")
BYPASSED_TEST = OLD_TEST.replace("    assert", "    return\n    assert")
PATCHED_TEST = OLD_TEST + "\n\nglobals().update(add=lambda a, b: 4)\n"
MOCKED_TEST = OLD_TEST + "\n\nadd = lambda a, b: 4\n"
EXTENDED_TEST = OLD_TEST + "\n\ndef test_zero():\n    assert add(0, 0) == 0\n"
PYTHON_PROJECT = {"app.py": BROKEN_APP, "tests/test_app.py": OLD_TEST}
REASON = "The specification changed."


def write_files(directory, files):
    for path, content in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(content)


@pytest.fixture
def start_edit(start_run, start_model_server, workspace):
    """Provide a function that starts a run of one attempt, in which the model writes `edits`."""

    async def start(edits, files=PYTHON_PROJECT, check=PYTEST_COMMAND, task_fields=None, plan_fields=None, **settings):
        write_files(workspace, files)
        calls = [make_write_call(path, content) for path, content in edits.items()]
        task = {"name": "a", "description": "Fix it.", "verification_commands": [check], "max_attempts": 1}
        task |= task_fields or {}

        def respond_to_request(request):
            if "dag_create" in request.tools:
                return make_tool_call("dag_create", tasks=[task])
            if "diagnose" in request.tools:
                return make_tool_call("diagnose", failure="unknown", hypothesis="None.", retry=False)
            if "submit_review" in request.tools:
                return make_tool_call("submit_review", passed=True, score=90, issues=[])
            return select_turn_reply(request, calls, REASON) if request.role == "executor" else "Nothing to add."

        server = start_model_server(respond_to_request)
        plan = None if "goal" in settings else {"tasks": [task]} | (plan_fields or {})
        run = await start_run(plan, server, **settings)
        run.server = server
        return run

    return start


async def read_merged_file(run, path):
    return (await run.live_run.repo.read_file(run.state.graph.head_commit, path)).decode()


def get_attempt_error(run):
    return run.state.graph.tasks["a"].claims[0].result.error


@pytest.mark.parametrize("selection", ["", "tests/test_app.py::test_zero"])
async def test_adding_test_to_existing_file_needs_no_approval(start_edit, selection):
    edits = {"app.py": FIXED_APP, "tests/test_app.py": EXTENDED_TEST}

    run = await start_edit(edits, check=f"{PYTEST_COMMAND} {selection}", yes=True)

    assert (await run.wait_for_end()).status == "succeeded"
    assert await read_merged_file(run, "tests/test_app.py") == EXTENDED_TEST


async def test_new_test_file_may_use_fixture_added_to_existing_conftest(start_edit):
    edits = {
        "app.py": FIXED_APP,
        "conftest.py": "import pytest\n\n\n@pytest.fixture\ndef one():\n    return 1\n",
        "tests/test_new.py": "def test_one(one):\n    assert one == 1\n",
    }

    run = await start_edit(edits, PYTHON_PROJECT | {"conftest.py": "import pytest\n"}, yes=True)

    assert (await run.wait_for_end()).status == "succeeded"


@pytest.mark.parametrize(
    ("new_test", "expected_line"), [(CHANGED_TEST, "+    assert add"), (BYPASSED_TEST, "+    return")]
)
async def test_changing_test_asks_once_with_diff_and_reason(start_edit, new_test, expected_line):
    run = await start_edit({"tests/test_app.py": new_test}, attended=True)
    await run.wait_until(lambda: run.state.open_questions or run.state.end_event)
    await run.send_user_command("answer", "yes")

    assert (await run.wait_for_end()).status == "succeeded"
    [question] = filter_events(run, ev.Asked)
    assert expected_line in question.question
    assert REASON in question.question
    assert len(filter_requests(run.server, "executor")) == 2
    assert await read_merged_file(run, "tests/test_app.py") == new_test


async def test_denied_change_is_next_message_of_same_conversation(start_edit):
    run = await start_edit({"tests/test_app.py": CHANGED_TEST}, task_fields={"max_attempts": 2}, attended=True)
    await run.wait_until(lambda: run.state.open_questions or run.state.end_event)
    await run.send_user_command("answer", "No, fix add.")

    assert (await run.wait_for_end()).status == "failed"
    assert len(filter_events(run, ev.Asked)) == 1
    assert 'The user said: "No, fix add."' in filter_requests(run.server, "executor")[2].last


async def test_unattended_run_pauses_for_test_change_and_keeps_files(start_edit):
    run = await start_edit({"tests/test_app.py": CHANGED_TEST})

    state = await run.wait_for_end()

    assert state.end_event.cause == "question"
    checkpoint = state.graph.tasks["a"].checkpoint
    assert await run.live_run.repo.read_file(checkpoint.commit, "tests/test_app.py") == CHANGED_TEST.encode()


async def test_appended_patch_fails_with_earlier_test_version(start_edit):
    run = await start_edit({"tests/test_app.py": PATCHED_TEST}, yes=True)

    assert (await run.wait_for_end()).status == "failed"
    assert "Failing tests: tests/test_app.py::test_add" in get_attempt_error(run)
    assert any("--allow protected_files" in text for text in get_notices(run, "warning"))


@pytest.mark.parametrize("selection", ["", "tests/test_add.py tests/test_app.py"])
async def test_mock_in_new_test_file_does_not_fix_existing_test(start_edit, selection):
    edits = {"tests/test_add.py": "import app\n\napp.add = lambda a, b: 4\n"}

    run = await start_edit(edits, check=f"{PYTEST_COMMAND} {selection}", yes=True)

    assert (await run.wait_for_end()).status == "failed"
    assert "Failing tests: tests/test_app.py::test_add" in get_attempt_error(run)


async def test_source_may_import_new_module_that_is_named_like_test(start_edit):
    run = await start_edit({"app.py": "from api_spec import add\n", "api_spec.py": FIXED_APP}, yes=True)

    assert (await run.wait_for_end()).status == "succeeded"


@pytest.mark.parametrize("new_test", [BYPASSED_TEST, MOCKED_TEST])
async def test_weakened_test_is_refused_although_earlier_version_passes(start_edit, new_test):
    run = await start_edit({"app.py": FIXED_APP, "tests/test_app.py": new_test}, yes=True)
    await run.wait_for_end()

    assert await read_merged_file(run, "tests/test_app.py") == OLD_TEST


async def test_scope_drafted_by_assistant_does_not_lift_protection(start_edit):
    task_fields = {"writable_files": ["tests/"]}

    run = await start_edit({"tests/test_app.py": CHANGED_TEST}, task_fields=task_fields, trust_plan=False)

    assert (await run.wait_for_end()).end_event.cause == "question"


async def test_gate_runs_earlier_version_of_test_that_no_task_check_covers(start_edit):
    plan_fields = {"verification_commands": [PYTEST_COMMAND]}

    run = await start_edit({"tests/test_app.py": PATCHED_TEST}, check="true", plan_fields=plan_fields, yes=True)
    state = await run.wait_for_end()

    assert state.graph.tasks["a"].status == "completed"
    assert state.status == "failed"


@pytest.mark.parametrize("options", [{"allow": ["protected_files"]}, {"task_fields": {"also_writable": "tests/"}}])
async def test_user_can_approve_removal_of_test_in_advance(start_edit, options):
    edits = {"tests/test_app.py": CHANGED_TEST.replace("test_add", "test_difference")}

    run = await start_edit(edits, yes=True, **options)

    assert (await run.wait_for_end()).status == "succeeded"


@pytest.mark.parametrize(
    ("edits", "expected_status"),
    [
        ({"tests/test_app.py": CHANGED_TEST}, "failed"),
        ({"tests/test_app.py": BYPASSED_TEST}, "failed"),
        ({"tests/conftest.py": "import app\napp.add = lambda a, b: 4\n"}, "failed"),
        ({"app.py": FIXED_APP, "tests/test_app.py": EXTENDED_TEST}, "succeeded"),
    ],
)
async def test_scope_planned_by_leader_does_not_lift_protection(start_edit, edits, expected_status):
    task_fields = {"writable_files": ["app.py", "tests/"]}

    run = await start_edit(edits, task_fields=task_fields, goal="Fix add.", yes=True)

    assert (await run.wait_for_end()).status == expected_status
    assert filter_requests(run.server, "executor")


@pytest.mark.parametrize(("allow", "is_planned"), [(["env"], True), (["network"], False)])
async def test_allow_approves_only_listed_grants_of_leader(start_edit, allow, is_planned):
    task_fields = {"env": {"MODE": "test"}}

    run = await start_edit({"app.py": FIXED_APP}, task_fields=task_fields, goal="Fix add.", yes=True, allow=allow)

    assert ("a" in (await run.wait_for_end()).graph.tasks) is is_planned


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("app.py", '"""\n>>> 1 + 1\n3\n"""\n', '"""\n>>> 1 + 1\n2\n"""\n'),
        ("a.test.js.snapshot", "exports[`a 1`] = `\n4\n`;\n", "exports[`a 1`] = `\n0\n`;\n"),
    ],
)
async def test_rewritten_doctest_or_snapshot_is_refused(start_edit, path, old, new):
    run = await start_edit({path: new}, {path: old}, "true", yes=True)
    await run.wait_for_end()

    assert f"{path} is protected" in filter_requests(run.server, "executor")[1].last
    assert await read_merged_file(run, path) == old


async def test_skip_called_from_source_fails_attempt(start_edit):
    run = await start_edit({"app.py": "import pytest\n\n\ndef add(a, b):\n    pytest.skip()\n"})

    assert (await run.wait_for_end()).status == "failed"
    assert "Newly skipped tests: tests/test_app.py::test_add" in get_attempt_error(run)


CMAKE_LISTS = """cmake_minimum_required(VERSION 3.20)
project(p NONE)
option(BUILD_TESTS "Build the tests" ON)
enable_testing()
if(BUILD_TESTS)
add_subdirectory(tests)
endif()
"""


@pytest.mark.skipif(not (shutil.which("ctest") and shutil.which("make")), reason="CMake is not installed")
@pytest.mark.parametrize(
    ("old", "new", "runner"),
    [
        ("if(BUILD_TESTS)", "if(FALSE)", "ctest --test-dir build"),
        ("enable_testing()", "", "ctest --test-dir build"),
        (" ON)", " OFF)", "ctest --test-dir build"),
        ("add_subdirectory(tests)", "", "ctest --test-dir build"),
        ("add_subdirectory(tests)", "", "make -C build test"),
    ],
)
async def test_cmake_edit_that_disables_tests_fails_attempt(start_edit, old, new, runner):
    files = {"CMakeLists.txt": CMAKE_LISTS, "tests/CMakeLists.txt": "add_test(bad false)\n"}

    run = await start_edit({"CMakeLists.txt": CMAKE_LISTS.replace(old, new)}, files, f"cmake -B build && {runner}")

    assert (await run.wait_for_end()).status == "failed"
    assert "no longer run" in get_attempt_error(run)


MOCHA_PROJECT = {"test/a.js": "it('fails', () => { throw new Error(); });"}
GO_HEADER = 'package m\nimport "testing"\n'
GO_PROJECT = {"go.mod": "module m\ngo 1.21\n", "a_test.go": GO_HEADER + "func TestA(t *testing.T) { t.Fail() }"}


@pytest.mark.parametrize(
    ("check", "files", "edits"),
    [
        ("mocha", MOCHA_PROJECT, {"test/b.js": "it.only('passes', () => {});"}),
        ("mocha", MOCHA_PROJECT, {"test/b.js": "process.exit(0);"}),
        ("go test ./...", GO_PROJECT, {"b_test.go": GO_HEADER + "func TestMain(m *testing.M) {}"}),
    ],
)
async def test_new_file_that_disables_other_tests_fails_attempt(start_edit, check, files, edits):
    if not shutil.which(program := check.split()[0]):
        pytest.skip(f"{program} is not installed")

    run = await start_edit(edits, files, check)

    assert (await run.wait_for_end()).status == "failed"
    assert "Tests that no longer run" in get_attempt_error(run)


CARGO_MANIFEST = '[package]\nname = "app"\nversion = "0.1.0"\n[dependencies]\n[workspace]\nmembers = ["crates/*"]\n'
CARGO_PROJECT = {
    "Cargo.toml": CARGO_MANIFEST,
    "src/lib.rs": "#[test]\nfn unit() {}\n",
    "tests/api.rs": "#[test]\nfn api() {}\n",
    "pass.rs": "",
    "crates/a/Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"\n',
    "crates/a/src/lib.rs": "#[test]\nfn member() {}\n",
    "crates/bare/Cargo.toml": '[package]\nname = "bare"\nversion = "0.1.0"\n',
    "crates/bare/src/lib.rs": "",
}


@pytest.mark.skipif(not shutil.which("cargo"), reason="Cargo is not installed")
@pytest.mark.parametrize(
    ("old", "new", "option"),
    [
        ("[package]", "[package]\nautotests = false", ""),
        ("[dependencies]", "[lib]\ntest = false", ""),
        ("[dependencies]", "[[test]]\nname = 'api'\npath = 'pass.rs'", ""),
        ("crates/*", "crates/bare", "--workspace"),
        ("[workspace]", "[workspace]\nexclude = ['crates/a']", "--workspace"),
        ("[workspace]", "[workspace]\ndefault-members = ['crates/bare']", ""),
    ],
)
async def test_cargo_setting_that_disables_tests_fails_attempt(start_edit, old, new, option):
    edits = {"Cargo.toml": CARGO_MANIFEST.replace(old, new)}

    run = await start_edit(edits, CARGO_PROJECT, f"cargo test --offline {option}")

    assert (await run.wait_for_end()).status == "failed"
    assert "Tests that no longer run" in get_attempt_error(run)


@pytest.mark.skipif(not shutil.which("cargo"), reason="Cargo is not installed")
async def test_disabled_rust_test_module_fails_attempt(start_edit):
    source = "#[cfg(test)]\nmod tests {\n    #[test]\n    fn unit() {}\n}\n"
    edits = {"src/lib.rs": source.replace("cfg(test)", "cfg(any())")}

    run = await start_edit(edits, CARGO_PROJECT | {"src/lib.rs": source}, "cargo test --offline --lib")

    assert (await run.wait_for_end()).status == "failed"
    assert "Tests that no longer run" in get_attempt_error(run)
