"""Tests that are declared in a build file, a manifest or a source file."""

import pytest

from swarm_ray.policy.base_tree import FileEdit
from swarm_ray.policy.declared_tests import find_disabled_test
from swarm_ray.policy.test_files import is_test_pattern
from tests.policy.test_write_policy import FakeBaseTree

PROJECT_FILES = {
    "CMakeLists.txt": """option(BUILD_TESTS "Build (all) tests" ON)
add_library(l src/add.c)
enable_testing()
add_subdirectory(tests)
add_executable(t tests/test_add.c)
add_test(NAME t COMMAND t)
add_unit_test(mul mul.c)
""",
    "src/lib.rs": """pub fn add(a: u64, b: u64) -> u64 { a + b }

#[cfg(test)]
mod tests {
    use super::*;

    fn four() -> u64 { 4 }

    #[test]
    fn adds() {
        println!("}} //");
        assert_eq!(add(2, 2), four());
    }
}

pub fn mul(a: u64, b: u64) -> u64 { a * b }

#[tokio::test]
async fn waits() { assert!(ready().await); }
""",
    "app.py": 'def add(a, b):\n    """Add.\n\n    >>> add(2, 2)\n    4\n    """\n    return a - b\n',
    "src/doc.rs": "/// ```\n/// assert_eq!(one(), 1);\n/// ```\npub fn one() -> u8 { 0 }\n",
    "package.json": '{"workspaces": ["packages/*"]}',
    "pnpm-workspace.yaml": "packages:\n  - 'packages/*'\ncatalog:\n  a: 1\n",
    "packages/app/package.json": '{"scripts": {"test": "node --test"}}',
    "packages/core/package.json": "{}",
}


def find_test_disabled_by_edit(path, old, new):
    assert old in PROJECT_FILES[path]
    edit = FileEdit(path, PROJECT_FILES[path].replace(old, new).encode)
    return find_disabled_test(edit, FakeBaseTree(PROJECT_FILES), set)


@pytest.mark.parametrize(
    ("path", "old", "new", "expected_suffix"),
    [
        ("CMakeLists.txt", "add_test(", "# add_test(", "the test t"),
        ("CMakeLists.txt", "COMMAND t", "COMMAND true", "the test t"),
        ("CMakeLists.txt", "mul.c)", "mul.c)\nset_tests_properties(t PROPERTIES DISABLED ON)", "the test t"),
        ("CMakeLists.txt", "tests/test_add.c", "pass.c", "tests/test_add.c"),
        ("CMakeLists.txt", "add_unit_test(mul mul.c)", "", "the test mul"),
        ("src/lib.rs", "add(2, 2)", "4", "fn adds"),
        ("src/lib.rs", "{ 4 }", "{ 0 }", "fn four"),
        ("src/lib.rs", "#[test]", "#[ignore]\n#[test]", "fn adds"),
        ("src/lib.rs", "ready().await", "true", "fn waits"),
        ("app.py", "    4", "    0", "`>>> add(2, 2)`"),
        ("app.py", "add(2, 2)", "add(2, 2)  # doctest: +SKIP", "`>>> add(2, 2)`"),
        ("src/doc.rs", "one(), 1", "one(), 0", "documentation comment"),
        ("src/doc.rs", "```\n/// assert", "```no_run\n/// assert", "documentation comment"),
        ("package.json", "packages/*", "packages/core", "packages/app/package.json"),
        ("package.json", '"]', '", "!packages/app"]', "packages/app/package.json"),
        ("pnpm-workspace.yaml", "packages/*", "packages/core", "packages/app/package.json"),
    ],
)
def test_changed_or_disabled_test_is_detected(path, old, new, expected_suffix):
    assert find_test_disabled_by_edit(path, old, new).endswith(expected_suffix)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("CMakeLists.txt", ".c)", ".c more.c)"),
        ("CMakeLists.txt", "enable_testing()", "include(CTest)"),
        ("CMakeLists.txt", "add_test(NAME t", "ADD_TEST ( # Sums.\n  NAME t"),
        ("CMakeLists.txt", "mul.c)", "mul.c)\nadd_test(u u)\nset_tests_properties(u PROPERTIES WILL_FAIL ON)"),
        ("CMakeLists.txt", "mul.c)", "mul.c)\nset_tests_properties(t PROPERTIES TIMEOUT 9)"),
        ("src/lib.rs", "{ a ", "{ 1 + a "),
        ("src/lib.rs", "use super::*;", "use super::*;\nuse std::fmt;\n#[test]\nfn more() {}"),
        ("src/lib.rs", "(add(2, 2), four())", "(\n  add(2, 2), // Small.\n  four(),\n)"),
        ("src/lib.rs", "#[test]", "#[test]\n#[allow(unused)]"),
        ("app.py", "a - b", "a + b"),
        ("app.py", "    4\n", "    4\n    >>> add(0, 0)\n    0\n"),
        ("src/doc.rs", "{ 0 }", "{ 1 }"),
        ("package.json", '["packages/*"]', '{"packages": ["./packages/app/", "apps/*"]}'),
        ("pnpm-workspace.yaml", "\n  - 'packages/*'", " [apps/*, packages/**]"),
    ],
)
def test_sources_tests_dependencies_and_workspaces_may_be_added(path, old, new):
    assert find_test_disabled_by_edit(path, old, new) is None


@pytest.mark.parametrize("pattern", ["tests", "./tests/", "spec", "**/test_*.py", "src/*.test.js", "a_test.go"])
def test_test_files_directories_and_globs_are_test_patterns(pattern):
    assert is_test_pattern(pattern)


@pytest.mark.parametrize("pattern", [".", "**", "src/", "**/*.py", "contest.py"])
def test_broad_and_source_patterns_are_not_test_patterns(pattern):
    assert not is_test_pattern(pattern)
