"""Compares the tests that are declared inside other files, such as a build file or a Rust module, by their text.

Test outcomes reveal a test that no longer runs, but not one that was rewritten.
"""

import posixpath
from collections.abc import Callable, Iterable
from typing import NamedTuple

import regex

from swarm_ray.policy.base_tree import BaseTree, FileEdit
from swarm_ray.policy.manifest_sections import parse_npm_scripts, read_settings
from swarm_ray.policy.test_files import TEST_PATH_REGEX, is_test_path
from swarm_ray.utils.path_patterns import is_path_in_scope


class TestSyntax(NamedTuple):
    """One way to declare a test in the files whose names end with one of `suffixes`."""

    suffixes: tuple[str, ...]
    description: str  # A template for the groups `name` and `code`, which together must remain in the file.
    regexes: tuple[str, ...]  # Each is searched in the matches of the previous one.
    token_regex: str = r"(?P<token>.+)"  # Only the group `token` is kept, so that formatting may change.
    override_regex: str = "(?!)"  # A statement that changes the result of each test that it names.
    is_opt_in: bool = False  # Whether the tests run only if a check or the runner's configuration asks for doctests.


_STRING = r'"(?:\\.|[^"\\])*"'
_LITERAL = rf"""r(?P<fence>#*)".*?"(?P=fence)|{_STRING}|'(?:\\.|[^'\\])'"""
# With this definition, `(?&brackets)` matches a pair of brackets of any kind and everything between them.
_BRACKETS_DEFINITION = rf"(?(DEFINE)(?P<brackets>[(\[{{](?:{_LITERAL}|(?&brackets)|[^()\[\]{{}}])*+[)\]}}]))"

_DOCTEST = r"(?m)^[ \t]*(?P<name>>>> [^\r\n]*)(?P<code>(?:\r?\n(?![ \t]*(?:>>>|\"{3}|'{3}|\r?$))[^\r\n]*)*)"
_RUST_DOCTEST = r"(?m)^[ \t]*//[/!] *```(?:(?:text|ignore)\b.*?```(*SKIP)(*FAIL)|(?P<code>.*?)```)"
_RUST_TOKEN = rf"//[^\n]*|/\*.*?\*/|#\[(allow|expect|warn|deny)\(.*?\]|,(?=\s*[)\]}}])|(?P<token>{_LITERAL}|\w+|\S)"
_RUST_TEST_MARKER = r"(?=(?:# (?&brackets) )*# \[ (?:cfg \( (?:all \( )?test|(?:\w+ : : )*(?:rs)?test(?:_case)?) )"
_RUST_ITEM_PREFIX = r"(?:# (?&brackets) )*(?:pub (?:\( \w+ \) )?)?(?:async )?\b"
_RUST_ITEM_BODY = r"(?:(?!\{)(?&brackets)|[^{};])*+(?&brackets)"
_RUST_TEST_ITEM = rf"{_RUST_TEST_MARKER}{_RUST_ITEM_PREFIX}(?:fn|mod) {_RUST_ITEM_BODY}"
_RUST_FUNCTION = rf"(?P<code>{_RUST_ITEM_PREFIX}fn (?P<name>\w+){_RUST_ITEM_BODY})"
_CMAKE_SUFFIXES = ("CMakeLists.txt", ".cmake")
_CMAKE_TOKEN = rf'#\[(=*)\[.*?\]\1\]|#[^\n]*|(?P<token>{_STRING}|[()]|[^\s()#"]+)'
# A project's own function may take source files, so only the arguments of `add_test` are compared.
_CMAKE_TEST = rf'\b(?i:(add_test)|\w+_tests?) \( (?:NAME )?(?P<name>\S+)(?(1)(?P<code>(?:{_STRING}|[^()"])*))'
_CMAKE_TEST_OVERRIDE = r"\([^()]* (?:DISABLED|WILL_FAIL|SKIP_\w+|PASS_REGULAR_EXPRESSION) "
_CMAKE_TEST_SOURCE = (r"(?i:add_executable) \( \S+\K[^()]*", r"\S+", rf"^(?P<name>.*(?:{TEST_PATH_REGEX}).*)")
_TEST_SYNTAXES = (
    TestSyntax((".py",), "the doctest `{name}`", (_DOCTEST,)),
    TestSyntax((".md", ".rst", ".txt"), "the doctest `{name}`", (_DOCTEST,), is_opt_in=True),
    TestSyntax((".rs",), "an example in a documentation comment", (_RUST_DOCTEST,)),
    TestSyntax((".rs",), "the test code in fn {name}", (_RUST_TEST_ITEM, _RUST_FUNCTION), _RUST_TOKEN),
    TestSyntax(_CMAKE_SUFFIXES, "the test {name}", (_CMAKE_TEST,), _CMAKE_TOKEN, _CMAKE_TEST_OVERRIDE),
    TestSyntax(_CMAKE_SUFFIXES, "the tests in {name}", _CMAKE_TEST_SOURCE, _CMAKE_TOKEN),
)
_WORKSPACE_KEY_REGEXES = {"package.json": "workspaces", "pnpm-workspace.yaml": "packages"}


def find_disabled_test(edit: FileEdit, base: BaseTree, get_check_tokens: Callable[[], Iterable[str]]) -> str | None:
    """Return a description of a test of `base` that `edit` would change or disable, if any."""
    for syntax in (syntax for syntax in _TEST_SYNTAXES if edit.path.endswith(syntax.suffixes)):
        old_tests, old_overrides = _find_tests(syntax, base.read_file(edit.path))
        new_tests, new_overrides = _find_tests(syntax, edit.read_content() if old_tests else None)
        for name, code in sorted(old_tests):
            is_changed = (name, code) not in new_tests or name in new_overrides - old_overrides
            if is_changed and (not syntax.is_opt_in or _runs_document_examples(base, get_check_tokens())):
                return syntax.description.format(name=name)
    return _find_removed_package(edit, base) if posixpath.basename(edit.path) in _WORKSPACE_KEY_REGEXES else None


def _find_tests(syntax: TestSyntax, content: bytes | None) -> tuple[set[tuple[str, str]], set[str]]:
    """Return the name and code of each test in `content`, and the tokens of the statements that override tests."""
    tokens = regex.finditer(syntax.token_regex, (content or b"").decode(errors="replace"), regex.DOTALL)
    text = " ".join(filter(None, (match["token"] for match in tokens)))
    matches = [*regex.finditer(".+", text, regex.DOTALL)]
    for test_regex in syntax.regexes:
        pattern = regex.compile(test_regex + _BRACKETS_DEFINITION, regex.DOTALL)
        matches = [match for outer_match in matches for match in pattern.finditer(outer_match[0])]
    groups = (match.groupdict("") for match in matches)
    tests = {(group.get("name", "").strip(), " ".join(group.get("code", "").split())) for group in groups}
    return tests, set(" ".join(regex.findall(syntax.override_regex, text)).split())


def _runs_document_examples(base: BaseTree, check_tokens: Iterable[str]) -> bool:
    """Return whether the checks, or pytest's configuration, run the doctests in text files."""
    configurations = (base.read_file(path) or b"" for path in ("pyproject.toml", "setup.cfg", "pytest.ini", "tox.ini"))
    return any("doctest" in token for token in check_tokens) or any(b"doctest-glob" in text for text in configurations)


def _find_removed_package(edit: FileEdit, base: BaseTree) -> str | None:
    """Describe a package with tests that a workspace manifest no longer lists.

    A package's test script may be a plain program, whose absence no test report would show.
    """
    old_members = _list_workspace_members(edit.path, base.read_file(edit.path), base)
    for manifest in sorted(old_members - _list_workspace_members(edit.path, edit.read_content(), base)):
        directory = manifest.removesuffix("package.json")
        paths = (path.removeprefix(directory) for path in base.files if path.startswith(directory))
        if any(map(is_test_path, paths)) or "test" in parse_npm_scripts(base.read_file(manifest)):
            return f"the tests of {manifest}"
    return None


def _list_workspace_members(path: str, content: bytes | None, base: BaseTree) -> set[str]:
    """Return the manifests of `base` that the workspace at `path` lists. A pattern with a leading "!" excludes them."""
    root, filename = posixpath.split(path)
    manifests = [file for file in base.files if file.endswith("/package.json")]
    members: set[str] = set()
    for value in read_settings(path, content, _WORKSPACE_KEY_REGEXES[filename]).values():
        patterns = value.get("packages") if isinstance(value, dict) else value
        for pattern in map(str, patterns if isinstance(patterns, list) else ()):
            scope = [f"{root}/{pattern.removeprefix('!')}/package.json"]
            matches = {manifest for manifest in manifests if is_path_in_scope(scope, manifest)}
            members = members - matches if pattern.startswith("!") else members | matches
    return members
