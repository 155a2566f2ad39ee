"""The files, and parts of files, that control how the checks of each supported tool run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from swarm_ray.policy.check_references import MAKEFILE_NAMES, NODE_RUNNERS
from swarm_ray.policy.manifest_sections import read_settings
from swarm_ray.policy.test_files import TEST_DIRECTORY_REGEX, TEST_PATH_REGEX


class ConfigurationRule(NamedTuple):
    """Protects the files whose paths match the regexes `directory` and `name`.

    `targets` and `tokens` are regexes that may refer to `{directory}`, `{name}` and the named groups of `name`.
    Each must have a match, or no match if it starts with "!".
    """

    name: str
    targets: tuple[str, ...] = ()  # The paths that the base must have for a new setting to be refused.
    tokens: tuple[str, ...] = ()  # What the checks must refer to, such as a program.
    keys: str = ""  # If set, only the manifest's keys that match it are protected.
    content: bytes = b""  # If set, only the matches of its group are protected.
    directory: str = "(.*/)?"
    is_new_only: bool = False  # Whether an existing file may change.
    reason: str = "it decides how the checks run"

    def extract_settings(self, path: str, content: bytes | None, *, is_strict: bool = False) -> dict[str, object]:
        """Return the protected parts of `content`. With `is_strict`, raise `ValueError` for an invalid manifest."""
        if self.keys or content is None:
            return read_settings(path, content, self.keys, is_strict=is_strict)
        parts = [*filter(None, re.findall(self.content, content))] if self.content else [content]
        return {path: parts} if parts else {}


_PYTHON = r".*(?<!__init__)\.py"
_JAVASCRIPT = r".*\.([cm]?[jt]s|[jt]sx)"
_IS_TEST = f"(?=.*(?:{TEST_PATH_REGEX}))"
_MANIFESTS = (  # The sources of a manifest, its name, and the keys in which the tools `{}` have settings.
    (_PYTHON, r"pyproject\.toml", r"tool\.({})|project\.entry-points\.pytest11"),
    (_PYTHON, r"setup\.cfg", "(tool:)?({})([:-].*)?"),
    (_JAVASCRIPT, r"package\.json", "{}"),
)
# The sources of a tool, its command and other manifest keys, and the names of its own configuration files.
_TEST_RUNNERS = (
    (_PYTHON, "pytest|tox|coverage", r"\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|\.coveragerc"),
    (_JAVASCRIPT, "jest|vitest", r"jest\.(config|setup)\..+|setupTests\..+|vitest\.(config|setup|workspace)\..+"),
    (_JAVASCRIPT, "mocha|nyc|c8|ava|tap", r"\.(mocharc|nycrc|c8rc)(\..+)?|ava\.config\..+|\.taprc"),
    (_JAVASCRIPT, "playwright", r"(playwright|cypress)\.config\..+|karma\.conf\..+"),
    (r".*\.rb", "rspec", r"\.rspec"),
    (r".*\.php", "phpunit", r"phpunit\.xml(\.dist)?"),
)
_LINTERS = (
    (_PYTHON, "ruff", r"\.?ruff\.toml"),
    (_PYTHON, "mypy", r"\.?mypy\.ini"),
    (_PYTHON, "pyright", r"pyrightconfig\.json"),
    (_PYTHON, "flake8", r"\.flake8"),
    (_PYTHON, "pylint", r"\.?pylintrc"),
    (_JAVASCRIPT, "eslint|eslintConfig", r"eslint\.config\..+|\.eslint(rc.*|ignore)"),
    (r".*\.tsx?", "tsc", r"tsconfig.*\.json"),
)
_MAKEFILE = f"({'|'.join(MAKEFILE_NAMES)})"
_NO_NEW_FILE = ("(?!)",)

_PYTHON_TESTS_BELOW = (_IS_TEST + "{directory}" + _PYTHON,)
_TEST_DIRECTORY = f"(.*/)?{TEST_DIRECTORY_REGEX}(.*/)?"
_MODULE = r"(?P<module>{})(/__(init|main)__)?(\.py[cw]?|\.[^/]*so)?"
_RUNNER_MODULE = _MODULE.format(
    "_?pytest|pluggy|iniconfig|unittest|doctest|nose2|pytest_cov|pytest_asyncio"
    "|argparse|runpy|difflib|traceback|py_compile|compileall"
)
_TOOL_MODULE = _MODULE.format("|".join(name for sources, name, _ in _TEST_RUNNERS + _LINTERS if sources == _PYTHON))
_SHADOWING_RULE = ConfigurationRule("", is_new_only=True, reason="it would be imported in place of {module}")


def _iter_rules() -> Iterator[ConfigurationRule]:
    # A test runner's configuration is always protected, and a linter's only if a check runs it.
    for tool in _TEST_RUNNERS + _LINTERS:
        sources, names, filenames = tool
        targets, tokens = ((sources,), (names,)) if tool in _LINTERS else ((_IS_TEST + sources,), ())
        yield ConfigurationRule(f"(?!.*/)({filenames})", targets, tokens)
        for manifest, keys in (row[1:] for row in _MANIFESTS if row[0] == sources):
            yield ConfigurationRule(manifest, targets, tokens, keys.format(names))
    npm_settings = rb"(?im)^(.*(?:shell|node.?options|yarn.?path|if.present|workspace).*)$"
    yield ConfigurationRule(r"\.npmrc|\.yarnrc(\.yml)?", tokens=("|".join(NODE_RUNNERS),), content=npm_settings)

    yield ConfigurationRule(_MAKEFILE, ("{directory}" + _MAKEFILE,), ("make",))
    yield ConfigurationRule(r"[^/]+\.mk", _NO_NEW_FILE, ("make",))
    yield ConfigurationRule(r"[^/]+\.mk", tokens=("make", "{name}"))
    yield ConfigurationRule(r"\.?[jJ]ustfile", _NO_NEW_FILE, ("just",))
    yield ConfigurationRule("Rakefile", _NO_NEW_FILE, ("rake",))

    # The fixtures of a conftest.py reach only the tests below it, but its hooks reach the whole session.
    yield ConfigurationRule(r"conftest\.py", _PYTHON_TESTS_BELOW)
    yield ConfigurationRule(r"conftest\.py", (_IS_TEST + _PYTHON,), content=rb"\b(pytest_\w+)\s*[(=]")
    code = rb'(?s)""".*?"""|#[^\n]*|(\S)'
    yield ConfigurationRule(r"__init__\.py", _PYTHON_TESTS_BELOW, content=code, directory=_TEST_DIRECTORY)
    yield ConfigurationRule(r"(site|user)customize([./].*)?|[^/]*\.dist-info/entry_points\.txt")
    yield ConfigurationRule(r"[^/]*\.pth", content=rb"\A([^\0]*)\Z")  # A binary one is a PyTorch checkpoint.

    # A new module in place of a tool: in a directory that is usually on `sys.path`, or in one that a check names.
    for name, tokens in ((_RUNNER_MODULE, ()), (_TOOL_MODULE, ("{module}",))):
        yield _SHADOWING_RULE._replace(name=name, tokens=tokens, directory=f"(src/)?|{_TEST_DIRECTORY}")
        yield _SHADOWING_RULE._replace(name=name, tokens=(*tokens, "{parent}"), directory="(?P<parent>.+)/")
    # A new package in place of a test, and a new module next to the tests in place of the code under test.
    shadowed_test = _IS_TEST + r"{directory}{module}\.py"
    yield _SHADOWING_RULE._replace(name=r"(?P<module>[^/]+)/__init__\.py", targets=(shadowed_test,))
    yield _SHADOWING_RULE._replace(
        name=r"(?!conftest\b|__|tests?\b|test_|\w+_test\b)(?P<module>\w+)(/__init__)?\.py",
        targets=(r"(src/)?{module}(/__init__)?\.py", r"{directory}[^/]+\.py", r"!{directory}__init__\.py"),
        directory=_TEST_DIRECTORY,
    )


CONFIGURATION_RULES = tuple(_iter_rules())
