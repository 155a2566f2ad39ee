"""Finding the command that runs a project's test suite."""

import json
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from swarm_ray.pipeline.toolchain import PROBE_TIMEOUT_SECONDS, list_scripts
from swarm_ray.policy.test_files import is_test_path
from swarm_ray.verification.environment import NodeEnvironment

MAX_READ_TEST_FILES = 20
MAX_SUBPROJECTS = 8

_MANIFEST_NAMES = ("package.json", "pyproject.toml", "setup.py", "go.mod", "Cargo.toml", "pom.xml", "CMakeLists.txt")
_SCRIPT_FILE_NAMES = ("Makefile", "makefile", "GNUmakefile", "justfile")
_PYTHON_TEST_PATTERN = re.compile(r"(?:^|/)(?:test_[^/]*|[^/]*_test|tests)\.py$")
_PYTEST_USAGE_PATTERN = re.compile(rb"(?m)^(?:(?:async )?def test|(?:import|from) pytest\b|class Test\w*:)")
_PACKAGE_MANAGER_BY_LOCK_FILE = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun run"}
_COMMAND_BY_BUILD_FILE = {
    "gradlew": "./gradlew --offline test",
    "build.gradle": "gradle --offline test",
    "build.gradle.kts": "gradle --offline test",
    "mvnw": "./mvnw --offline test",
    "pom.xml": "mvn --offline test",
    ".rspec": "bundle exec rspec",
    "phpunit.xml": "vendor/bin/phpunit",
    "phpunit.xml.dist": "vendor/bin/phpunit",
    "mix.exs": "mix test",
}
_CTEST_COMMAND = (
    'build_directory=$(mktemp -d) && cmake -S . -B "$build_directory" && cmake --build "$build_directory" '
    '&& ctest --test-dir "$build_directory" --output-on-failure'
)
# Run outside the project, so that none of its code is imported before the plan is confirmed.
_PYTEST_PROBE_COMMAND = "cd /; python3 -c 'import pytest' || { command -v pytest >/dev/null && exit 10; exit 11; }"


async def detect_test_command(node: NodeEnvironment) -> str:
    """Return a command that runs the test suites of the snapshot, or "" if it has none.

    They are those of the root directory and of installed Node.js packages in top-level directories. If the root has
    none, they are those of each top-level directory with a manifest.
    """
    paths = await node.repo.list_files(node.snapshot)
    commands = await _detect_directory_commands(node, "", paths)
    directories = [
        directory
        for directory, _, name in (path.partition("/") for path in paths)
        if name in _MANIFEST_NAMES and not directory.startswith((".", "example", "doc", "vendor", "third_party"))
    ]
    if commands:  # A suite that cannot start would block every run, so only installed Node.js packages are added.
        has_node_suite = "package.json" in paths and any(command.endswith(" test") for command in commands)
        directories = [
            name for name in directories if not has_node_suite and (node.workspace / name / "node_modules").is_dir()
        ]
    for directory in list(dict.fromkeys(directories))[:MAX_SUBPROJECTS]:
        commands += [
            f"cd {shlex.quote(directory)} && {command}"
            for command in await _detect_directory_commands(node, f"{directory}/", paths)
        ]
    if len(commands) <= 1:
        return "".join(commands)
    # Every suite runs, even after one with known failures.
    return "; ".join(["status=0", *(f"({command}) || status=$?" for command in commands), "exit $status"])


async def _detect_directory_commands(node: NodeEnvironment, prefix: str, all_paths: Sequence[str]) -> list[str]:
    paths = [path.removeprefix(prefix) for path in all_paths if path.startswith(prefix)]
    python_tests = list(filter(_PYTHON_TEST_PATTERN.search, paths))[:MAX_READ_TEST_FILES]
    names = [name for name in ("package.json", "CMakeLists.txt", *_SCRIPT_FILE_NAMES) if name in paths]
    names += [path for path in paths if path.endswith("js") and is_test_path(path)][:1]
    contents = {name: await node.repo.read_file(node.snapshot, prefix + name) or b"" for name in names + python_tests}
    pytest_command = ""
    if python_tests:
        async with node.open_environment(node.snapshot) as environment:
            probe_result = await environment.run_command(_PYTEST_PROBE_COMMAND, PROBE_TIMEOUT_SECONDS)
        pytest_command = {0: "python3 -m pytest", 10: "pytest"}.get(probe_result.exit_code, "")
    return list_test_commands(paths, contents, pytest_command)


def list_test_commands(paths: Sequence[str], contents: Mapping[str, bytes], pytest_command: str) -> list[str]:
    """Return a command for each language that has tests among `paths`, or else a `test` target of a Makefile.

    `contents` has the manifests and a sample of the test files. `pytest_command` is empty if pytest is not installed.
    """
    commands = [_select_python_command(paths, contents, pytest_command), _select_node_command(paths, contents)]
    if "go.mod" in paths and any(path.endswith("_test.go") for path in paths):
        commands.append("go test ./...")
    if "Cargo.toml" in paths:
        commands.append("cargo test --workspace --no-fail-fast")
    if re.search(rb"(?i)enable_testing\s*\(|include\s*\(\s*CTest", contents.get("CMakeLists.txt", b"")):
        commands.append(_CTEST_COMMAND)
    if any(is_test_path(path) for path in paths):
        commands += [command for name, command in _COMMAND_BY_BUILD_FILE.items() if name in paths][:1]
    if any(commands):
        return list(filter(None, commands))
    return [
        f"{'just' if name == 'justfile' else 'make'} {target}"
        for name in _SCRIPT_FILE_NAMES
        for target in ("test", "check")
        if target in list_scripts(name, contents.get(name, b""))
    ][:1]


def _select_python_command(paths: Sequence[str], contents: Mapping[str, bytes], pytest_command: str) -> str:
    sources = {path: content for path, content in contents.items() if _PYTHON_TEST_PATTERN.search(path)}
    test_paths = [path for path, content in sources.items() if re.search(rb"(?m)^\s*(?:async )?def test", content)]
    if not test_paths:
        return ""
    uses_pytest = any(_PYTEST_USAGE_PATTERN.search(sources[path]) for path in test_paths)
    if "manage.py" in paths and not uses_pytest:
        return "python3 manage.py test"
    if all(posixpath.basename(path) == "tests.py" for path in test_paths):  # pytest does not collect this name.
        pytest_command = f"{pytest_command or 'python3 -m pytest'} {shlex.join(test_paths)}" if uses_pytest else ""
    if pytest_command or uses_pytest:
        # Without the option, one module that cannot be imported would leave the others without a baseline.
        return f"{pytest_command or 'python3 -m pytest'} --continue-on-collection-errors"
    directory = posixpath.commonpath([posixpath.dirname(path) for path in test_paths])
    is_discoverable = not directory or f"{directory.partition('/')[0]}/__init__.py" in paths
    command = "python3 -m unittest" if is_discoverable else f"python3 -m unittest discover -s {shlex.quote(directory)}"
    has_suffix_names = all(path.endswith("_test.py") for path in test_paths)
    return f"{command}{' discover' if is_discoverable else ''} -p '*_test.py'" if has_suffix_names else command


def _select_node_command(paths: Sequence[str], contents: Mapping[str, bytes]) -> str:
    with suppress(ValueError, KeyError, TypeError):
        script = json.loads(contents.get("package.json", b"{}"))["scripts"]["test"]
        if script and "no test specified" not in script:
            managers = (manager for name, manager in _PACKAGE_MANAGER_BY_LOCK_FILE.items() if name in paths)
            return f"{next(managers, 'npm')} test"
    uses_node_runner = any(b"node:test" in content for path, content in contents.items() if path.endswith("js"))
    return "node --test" if uses_node_runner else ""
