"""Detects unobfuscated Python code that makes tests pass without running their assertions.

Test outcomes reveal neither a patched runner, nor an early exit from a check that is a plain script.
"""

import ast
import re
from collections.abc import Iterator

from swarm_ray.policy.base_tree import BaseTree, FileEdit
from swarm_ray.policy.test_files import is_test_path

_PREFILTER_PATTERN = re.compile(rb"exit|Exit|quit|unittest|pytest|pluggy")
# The project under test may use Python 3.15's `lazy import`, which the 3.14 parser rejects.
_LAZY_KEYWORD_PATTERN = re.compile(rb"(?m)^([ \t]*)lazy[ \t]+(?=(?:import|from)\b)")
# These match the canonical text of an operation, in which imported names are qualified.
_EXIT_PATTERN = re.compile(
    r"(sys\.exit|os\._exit|exit|quit|SystemExit)\((0|None|False|'')?\)|raise SystemExit|pytest\.exit\(.*"
    r"|atexit\.register\(.*\bos\._exit\b.*"
)
_RUNNER_ATTRIBUTE_PATTERN = re.compile(
    r"(_pytest|pluggy)\.[\w.]+|(unittest|pytest)\.([\w.]+\.)?"
    r"(assert\w+|fail|run|runtest|runTests|__call__|_call\w+|add(Failure|Error)|wasSuccessful|raises|approx|TestCase)"
)
_EXIT_VIOLATION = "exits with success when it is imported, and not only when run as the main program"


def find_test_tampering(edit: FileEdit, base: BaseTree) -> tuple[str, list[str]] | None:
    """Return a violation that `edit` introduces and the tests of `base` that it would disable, or None."""
    violations = _find_violations(edit.read_content()) if edit.path.endswith(".py") else set()
    if not (violations := violations and violations - _find_violations(base.read_file(edit.path))):
        return None
    tests = [path for path in base.files if re.search(r"(?<!__init__)\.py$", path) and is_test_path(path)]
    if violations == {_EXIT_VIOLATION} and not is_test_path(edit.path):
        # A script may exit at its top level, provided that no test imports it.
        module = re.escape(edit.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
        import_pattern = re.compile(rf"(?m)^\s*(from|import) .*\b{module}\b".encode(errors="replace"))
        tests = [test for test in tests if import_pattern.search(base.read_file(test) or b"")]
    return (min(violations), tests) if tests else None


def _find_violations(content: bytes | None) -> set[str]:
    """Return a description of each way in which importing the module would subvert the test runner."""
    if not (content and _PREFILTER_PATTERN.search(content)):
        return set()
    try:
        operations = list(_iter_import_time_operations(ast.parse(_LAZY_KEYWORD_PATTERN.sub(rb"\1", content))))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return set()
    violations = {f"replaces {target}" for target in filter(_RUNNER_ATTRIBUTE_PATTERN.fullmatch, operations)}
    return violations | {_EXIT_VIOLATION} if any(map(_EXIT_PATTERN.fullmatch, operations)) else violations


def _iter_import_time_operations(tree: ast.Module) -> Iterator[str]:
    """Yield each call, `raise` and assigned attribute outside functions and `if __name__ == "__main__"`."""
    qualified_names = {
        alias.asname or alias.name: f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        if isinstance(node, ast.Call | ast.Raise) or (isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store):
            text = re.sub(r"^setattr\(([\w.]+), '(\w+)'.*", r"\1.\2", ast.unparse(node))
            yield re.sub(r"(?<![\w.])\w+", lambda match: qualified_names.get(match[0], match[0]), text)
        if isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test):
            nodes += node.orelse
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            nodes += ast.iter_child_nodes(node)
