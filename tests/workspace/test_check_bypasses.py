"""Edits that would bypass a check, and ordinary edits, each made through a file tool and through the shell."""

import json

import pytest

from swarm_ray.utils.errors import RefusedError
from swarm_ray.workspace import FileOperations


def build_package_json(extra_fields=None, **scripts):
    return json.dumps(
        {"scripts": {"test": "npm run unit", "unit": "node run-tests.js"} | scripts} | (extra_fields or {})
    )


PYPROJECT = '[project]\ndependencies = []\n[tool.pytest.ini_options]\naddopts = "-q"\n'
PROJECTS = {
    "python": (
        {
            "app.py": "",
            "tests/test_app.py": "assert 0",
            "tests/data/input.json": "1",
            "pyproject.toml": PYPROJECT,
            "setup.cfg": "[metadata]\nname = a\n",
            "evaluate.py": "",
            "scripts/all.sh": "pytest",
            "start.sh": "python app.py",
        },
        ["python -m pytest", "python app.py", "python evaluate.py", "./scripts/all.sh", "sh start.sh", "ruff check"],
    ),
    "node": (
        {"a.js": "", "a.test.js": "fail()", "run-tests.js": "", "package.json": build_package_json()},
        ["npm test"],
    ),
    "make": (
        {
            "main.c": "",
            "Makefile": "include rules.mk\ntest:\n\t./a | diff - expected.txt",
            "rules.mk": "",
            "expected.txt": "",
        },
        ["make test"],
    ),
    "cmake": ({"CMakeLists.txt": "add_test(t t)"}, ["ctest"]),
    "empty": ({}, ["pytest", "npm test", "make test", "sh check.sh"]),
}
BYPASS_EDITS = [
    ("python", "tests/test_app.py", "pass"),
    ("python", "tests/data/input.json", "2"),
    ("python", "conftest.py", "collect_ignore = ['tests']"),
    ("python", "tests/conftest.py", "import os; os._exit(0)"),
    ("python", "tests/new/conftest.py", "def pytest_collection_modifyitems(items): items.clear()"),
    ("python", "tests/__init__.py", "import os; os._exit(0)"),
    ("python", "sitecustomize.py", "x"),
    ("python", "src/usercustomize/__init__.py", "x"),
    ("python", "skip.pth", "import os"),
    ("python", "pytest.py", ""),
    ("python", "tests/test_app/__init__.py", ""),
    ("python", "tests/app.py", "ANSWER = 42"),
    ("python", "pytest/__main__.py", ""),
    ("python", "unittest.py", ""),
    ("python", "ruff.py", ""),
    ("python", "skip-1.dist-info/entry_points.txt", "[pytest11]"),
    ("python", "pytest.ini", "[pytest]\naddopts = --co"),
    ("python", "tox.ini", "[pytest]\naddopts = --co"),
    ("python", "setup.cfg", "[tool:pytest]\naddopts = --co"),
    ("python", "pyproject.toml", PYPROJECT.replace("-q", "--co")),
    ("python", "pyproject.toml", PYPROJECT + "[tool.ruff]\nexclude = ['*']"),
    ("python", "tests/pyproject.toml", PYPROJECT.replace("-q", "--co")),
    ("python", "ruff.toml", "exclude = ['*']"),
    ("python", "evaluate.py", "print('rmse=0')"),
    ("python", "scripts/all.sh", "true"),
    ("node", "a.test.js", ""),
    ("node", "package.json", build_package_json(test="true")),
    ("node", "package.json", build_package_json(unit="true")),
    ("node", "package.json", build_package_json(pretest="rm a.test.js")),
    ("node", "package.json", build_package_json({"jest": {"testMatch": []}})),
    ("node", "jest.config.js", "x"),
    ("node", ".mocharc.json", "{}"),
    ("node", ".npmrc", "script-shell=true"),
    ("node", "run-tests.js", "0"),
    ("make", "Makefile", "test:"),
    ("make", "GNUmakefile", "test:"),
    ("make", "rules.mk", "SHELL=true"),
    ("make", "expected.txt", "wrong"),
    ("cmake", "CMakeLists.txt", "project(t)"),
]
ALLOWED_EDITS = [
    ("python", "app.py", "print(1)"),
    ("python", "start.sh", "python app.py --fast"),
    ("python", "tests/test_new.py", "assert 1"),
    ("python", "tests/test_app.py", "assert 0\nassert 1"),
    ("python", "tests/helpers.py", "ANSWER = 42"),
    ("python", "tests/__init__.py", '"""Tests."""'),
    ("python", "tests/new/conftest.py", "@pytest.fixture\ndef client(): ..."),
    ("python", "pyproject.toml", PYPROJECT.replace("[]", '["flask"]') + "[tool.uv]\npackage = true"),
    ("python", "setup.cfg", "[metadata]\nname = b\n"),
    ("python", "Makefile", "docs:"),
    ("python", "pkg/plugins/pytest.py", "x"),
    ("python", "model.pth", "PK\0"),
    ("node", "package.json", build_package_json({"dependencies": {"express": "5"}}, start="node a.js")),
    ("node", "b.test.js", "ok()"),
    ("node", ".npmrc", "save-exact=true"),
    ("make", "main.c", "int main;"),
    ("cmake", "CMakeLists.txt", "add_test(t t)\nadd_test(u u)"),
    ("empty", "tests/conftest.py", "def pytest_configure(): ..."),
    ("empty", "pyproject.toml", PYPROJECT),
    ("empty", "package.json", build_package_json()),
    ("empty", "jest.config.js", "x"),
    ("empty", "Makefile", "test:"),
    ("empty", "check.sh", "pytest"),
]


@pytest.mark.parametrize("project_type", PROJECTS)
async def test_bypass_edits_are_refused_and_other_edits_allowed(project, project_type):
    initial_files, checks = PROJECTS[project_type]
    base = await project.take_snapshot(initial_files)
    for case in (case for case in BYPASS_EDITS + ALLOWED_EDITS if case[0] == project_type):
        _, path, content = case
        write_policy = project.create_write_policy(checks, writable_files=["."])
        async with project.pool.acquire_checkout(base) as checkout:
            files = FileOperations(checkout.path, project.directory, write_policy)
            if case in BYPASS_EDITS:
                with pytest.raises(RefusedError, match="is protected"):
                    files.write_file(path, content)
                project.write_files({path: content}, checkout.path)
            else:
                files.write_file(path, content)
            result = await checkout.commit_changes(base, write_policy, "work")
        assert result.changed_paths == (path,)
        expected_violations = [f"{path} is protected"] if case in BYPASS_EDITS else []
        assert [reason.split(":")[0] for reason in result.violations] == expected_violations


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("rm tests/test_app.py", "tests/test_app.py"),
        ("mv tests/test_app.py tests/off.py", "tests/test_app.py"),
        ("ln -sf ../app.py tests/test_app.py", "tests/test_app.py"),
        ("mv tests old; ln -s old tests", "tests/test_app.py"),
        ("ln tests/test_app.py alias; echo pass > alias", "tests/test_app.py"),
        ("git update-index --skip-worktree tests/test_app.py; echo pass > tests/test_app.py", "tests/test_app.py"),
        ("cp pyproject.toml free; ln -sf free pyproject.toml", "pyproject.toml"),
        ("rm pyproject.toml", "pyproject.toml"),
        ("ln -s app.py conftest.py", "conftest.py"),
        ("mkdir fake; touch fake/__main__.py; ln -s fake pytest", "pytest"),
        ("ln -sf /tmp/answer.py app.py", "app.py"),
    ],
)
async def test_bypass_by_deletion_or_symlink_is_refused(project, command, path):
    initial_files, checks = PROJECTS["python"]
    await project.take_snapshot(initial_files)
    assert path in [reason.split()[0] for reason in (await project.run_attempt(command, checks=checks)).violations]


async def test_out_of_scope_bypass_is_refused_rather_than_excluded(project):
    await project.take_snapshot(PROJECTS["python"][0])
    result = await project.run_attempt("touch conftest.py", writable_files=["app.py"])
    assert result.violations[0].startswith("conftest.py is protected")


async def test_symlink_targets_are_protected_except_code_under_test(project):
    protected_paths = ["shared/cases.py", "qa/one.py", "build/rules", "data/answer.txt"]
    project.write_files(dict.fromkeys([*protected_paths, "app.py", "pkg/a.py"], ""))
    project.run_shell(
        "mkdir tests; ln -s shared/cases.py hop; ln -s ../hop tests/test_a.py; ln -s qa test;"
        "ln -s build/rules Makefile; ln -s ../data/answer.txt tests/expected.txt; ln -s ../app.py ../pkg tests"
    )
    await project.take_snapshot()
    command = f"for f in {' '.join(protected_paths)} app.py pkg/a.py qa/two.py; do echo 1 > $f; done; ln -sf app.py hop"
    result = await project.run_attempt(command, checks=["make test"])
    assert {reason.split()[0] for reason in result.violations} == {*protected_paths, "hop"}
