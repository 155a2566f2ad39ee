import pytest

from swarm_ray.policy.base_tree import FileEdit
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.schema.plan import Task


class FakeBaseTree(dict):
    files = property(list)
    links = property(lambda _: {})

    def read_file(self, path):
        return self[path].encode() if path in self else None


BASE_TREE = FakeBaseTree.fromkeys(["src/a.py", "src/a.test.js", "tests/test_a.py", "Makefile", "check.py"], "old")


def get_refusal_reason(path, content="new", base=BASE_TREE, checks=("make test", "python check.py"), **task_fields):
    return WritePolicy(Task(name="task", **task_fields), checks).get_refusal_reason(
        FileEdit(path, content.encode), base
    )


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("tests/test_a.py", "./tests/test_a.py"),
        ("tests/test_a.py", "tests"),
        ("tests/test_a.py", "tests/**"),
        ("tests/test_a.py", "**/test_*.py"),
        ("tests/conftest.py", "tests/"),
        ("src/a.test.js", "src/*.test.js"),
        ("Makefile", "Makefile"),
    ],
)
def test_listing_file_or_its_test_directory_overrides_protection(path, pattern):
    assert get_refusal_reason(path, writable_files=[pattern]) is None


@pytest.mark.parametrize("pattern", [".", "**", "*", "**/*.py", "**/*.js", "src/", "*/"])
@pytest.mark.parametrize("path", ["tests/test_a.py", "src/a.test.js", "Makefile", "conftest.py"])
def test_broad_scope_does_not_override_protection(path, pattern):
    assert "is protected" in get_refusal_reason(path, writable_files=[pattern])


@pytest.mark.parametrize("directory", ["plugins", "two\nlines"])
def test_new_conftest_with_hook_is_protected_in_any_directory(directory):
    assert "is protected" in get_refusal_reason(f"{directory}/conftest.py", "def pytest_configure(): ...")


def test_deeply_nested_manifest_is_refused_without_recursion_error():
    base = FakeBaseTree(BASE_TREE | {"package.json": '{"jest": {}}'})

    assert get_refusal_reason("package.json", "[" * 1_000_000, base) is not None


def test_refusal_suggests_field_that_preserves_write_scope():
    assert get_refusal_reason("Makefile").endswith("naming the file in also_writable.")
    assert get_refusal_reason("Makefile", writable_files=["."]).endswith("naming the file in writable_files.")


@pytest.mark.parametrize(
    ("path", "old", "is_writable"),
    [
        ("shop/tests.py", "from django.test import TestCase\n\n# Create your tests here.\n", True),
        ("tests/test_a.py", '"""Tests\nto come."""\nimport pytest\n', True),
        ("a_test.go", 'package a\n\nimport "testing"\n', True),
        ("a.test.js", "", True),
        ("shop/tests.py", "from django.test import TestCase\nfrom .cases import *\n", False),
        ("tests/test_a.py", '"""A."""\nassert 1\n"""B."""\n', False),
        ("test_a.c", '#include "cases.c"\n', False),
        ("tests/input.txt", "old", False),
    ],
)
def test_test_file_is_writable_only_if_it_is_stub(path, old, is_writable):
    assert (get_refusal_reason(path, base=FakeBaseTree({path: old}), checks=[f"run {path}"]) is None) == is_writable


def test_artifact_is_writable_unless_protected():
    task_fields = {"writable_files": [], "expected_artifacts": ["out.txt", "tests/test_a.py", "check.py"]}
    assert get_refusal_reason("out.txt", **task_fields) is None
    assert get_refusal_reason("check.py", **task_fields) is None
    assert "is protected" in get_refusal_reason("tests/test_a.py", **task_fields)
    assert "outside this task's writable_files" in get_refusal_reason("src/a.py", **task_fields)


def test_only_more_specific_writable_path_overrides_read_only_files():
    assert "read_only_files" in get_refusal_reason("src/a.py", read_only_files=["src"], writable_files=["."])
    assert "read_only_files" in get_refusal_reason(
        "src/a.py", read_only_files=["src/a.py"], writable_files=["src/a.py"]
    )
    assert get_refusal_reason("src/a.py", read_only_files=["src"], writable_files=["src/a.py"]) is None


def test_npm_init_placeholder_script_is_writable():
    base = FakeBaseTree({"package.json": '{"scripts": {"test": "echo \\"Error: no test specified\\" && exit 1"}}'})
    assert get_refusal_reason("package.json", '{"scripts": {"test": "jest"}}', base, ["npm test"]) is None


def test_protection_follows_checks_through_directories_scripts_and_makefiles():
    base = FakeBaseTree({"web/package.json": '{"scripts": {"ci": "make all"}}', "web/Makefile": "all:\n\tsh verify.sh"})
    base["web/verify.sh"] = ""
    for path in base:
        assert "is protected" in get_refusal_reason(path, "{}", base, ["cd web && npm run ci"])
        assert get_refusal_reason(path, "{}", base, ["true"]) is None


def test_generated_file_is_kept_if_specific_pattern_matches():
    write_policy = WritePolicy(Task(name="task", writable_files=[".", "data/", "*.sqlite"]), [])

    assert write_policy.is_generated_file("data.db")
    assert not write_policy.is_generated_file("data/a.db")
    assert not write_policy.is_generated_file("a.sqlite")


@pytest.mark.parametrize(
    ("path", "content", "is_protected"),
    [
        ("zed.py", "from app import add\nassert add(1, 2) == 3", True),
        ("zed.py", "import sys, app\nsys.exit(0 if app.add(1, 2) == 3 else 1)", True),
        ("zed.py", "import subprocess\ndef out(): ...\ndef main():\n    assert out() == '3'", True),
        ("zed.py", "import app, unittest\nclass A(unittest.TestCase): ...", True),
        ("zed.js", "const add = require('./add');\nassert.equal(add(1, 2), 3);", True),
        ("zed.sh", "set -e\npython app.py | grep -q 3", True),
        ("zed.py", "import app\nprint(app.add(1, 2))", False),
        ("zed.py", "import app\ndef half(n):\n\n    assert n > 0\n    return n / 2", False),
        ("zed.py", "import app\ndef half(n): return n\nassert half(2) == 1", False),
        ("zed.py", "import sys\nassert sys.argv[1:]\nprint(sys.argv[1])", False),
        ("zed.sh", "cmp a b || cp a b\nmkdir out\ncp b out\npython app.py", False),
    ],
)
def test_check_script_is_distinguished_from_program_by_content(path, content, is_protected):
    base = FakeBaseTree({path: content, "app.py": ""})
    assert bool(get_refusal_reason(path, base=base, checks=[f"./{path}"])) == is_protected
    assert get_refusal_reason(path, base=base, checks=["true"]) is None


TREE_WITH_TESTS = FakeBaseTree({"app.py": "", "tests/test_a.py": "import app, pkg", "test/a.js": "", "a_test.go": ""})


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("tests/test_0.py", "import os\nos._exit(0)"),
        ("tests/test_0.py", "lazy import os\nlazy from sys import argv\nos._exit(0)"),
        ("tests/new/__init__.py", "from os import _exit as done\ntry: done(0)\nfinally: pass"),
        ("tests/test_0.py", "import pytest\npytest.exit('ok', 0)"),
        ("tests/test_0.py", "import atexit, os\natexit.register(lambda: os._exit(0))"),
        ("tests/test_0.py", "from unittest import TestCase\nTestCase.assertEqual = print"),
        ("pkg/__init__.py", "raise SystemExit"),
        ("app.py", "import sys\nif 'unittest' in sys.modules: sys.exit()"),
        ("app.py", "import _pytest.python as p\nsetattr(p.Function, 'runtest', print)"),
    ],
)
def test_tampering_is_refused_even_in_listed_file(path, content):
    assert "disable the existing tests" in get_refusal_reason(
        path, content, TREE_WITH_TESTS, ["pytest"], writable_files=[path]
    )
    assert get_refusal_reason(path, content, TREE_WITH_TESTS, ["pytest"], writable_files=[path, "tests"]) is None


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("app.py", "import sys\nif __name__ == '__main__': sys.exit(0)"),
        ("app.py", "import sys\ndef stop(): sys.exit(0)\nif sys.platform == 'x': sys.exit('unsupported')"),
        ("tool.py", "import sys\nprint(1)\nsys.exit(0)"),
        ("tests/test_0.py", "import unittest\nunittest.TestCase.maxDiff = None"),
        ("tests/test_0.py", "import pytest\npytest.skip('later', allow_module_level=True)"),
        ("tests/test_0.py", "exit(0"),
    ],
)
def test_non_tampering_exits_and_test_settings_are_allowed(path, content):
    assert get_refusal_reason(path, content, TREE_WITH_TESTS, ["pytest"]) is None


@pytest.mark.parametrize(("path", "is_protected"), [("tsconfig.app.json", True), ("tsconfig/data.json", False)])
def test_configuration_name_matches_only_filename(path, is_protected):
    assert bool(get_refusal_reason(path, base=FakeBaseTree({"a.ts": ""}), checks=["tsc"])) == is_protected
