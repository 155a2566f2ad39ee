"""Finds a workspace's dependencies on the rest of its repository, which a snapshot of the workspace lacks."""

import posixpath
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from swarm_ray.workspace.git import SAFE_DIRECTORY_OPTIONS, Git, create_isolated_git

_MANIFEST_NAMES = ("package.json", "pyproject.toml", "setup.py", "setup.cfg", "Cargo.toml", "go.mod")
_CONFIG_GLOBS = (*_MANIFEST_NAMES, "tsconfig*.json", "pytest.ini", "tox.ini", "requirements*.txt", "Makefile")
_SCRIPT_GLOBS = ("*.js", "*.jsx", "*.mjs", "*.cjs", "*.ts", "*.tsx", "*.mts")
_RELATIVE_PATH_PATTERN = re.compile(r"(?<![\w./])(?:\.\./)+[\w@][\w@./-]*")
_IMPORTED_NAME_PATTERN = re.compile(r"""(?:\bfrom|\bimport|\brequire)[ (]+['"]?(@[\w.-]+/[\w.-]+|[\w-]+)""")
_INHERITED_VALUE_EXPRESSION = r'workspace *= *true|" *: *"workspace:'


class OuterDependency(NamedTuple):
    """`source`, a file or a command, needs `target`, which is relative to `repository_root`."""

    repository_root: Path
    source: str
    target: str


def find_outer_dependency(workspace: Path, commands: Iterable[str]) -> OuterDependency | None:
    """Return an import, a manifest entry or one of `commands` that needs a tracked file outside `workspace`."""
    root = next((directory for directory in (workspace, *workspace.parents) if (directory / ".git").exists()), None)
    if root is None or root == workspace:
        return None
    git = create_isolated_git(root)
    prefix = f"{workspace.relative_to(root)}/"
    paths = git.run_for_records(*SAFE_DIRECTORY_OPTIONS, "ls-files", "-z", allowed_exit_codes=(0, 128))
    inner_paths = [path for path in paths if path.startswith(prefix)]
    if not inner_paths:
        return None
    outer_paths = {path for path in paths if not path.startswith(prefix)}
    workspace_git = create_isolated_git(workspace)
    dependencies = (
        *_find_relative_references(workspace_git, prefix, outer_paths, commands),
        *_find_python_imports(workspace_git, inner_paths, outer_paths),
        *_find_script_imports(workspace_git, git, outer_paths),
        *((path, ".") for path, _ in _search_lines(workspace_git, _INHERITED_VALUE_EXPRESSION, _MANIFEST_NAMES)),
    )
    return OuterDependency(root, *dependencies[0]) if dependencies else None


def _find_relative_references(
    git: Git, prefix: str, outer_paths: set[str], commands: Iterable[str]
) -> Iterator[tuple[str, str]]:
    targets = outer_paths | {posixpath.splitext(path)[0] for path in outer_paths}
    targets |= {str(parent) for path in outer_paths for parent in PurePosixPath(path).parents}
    lines = _search_lines(git, r"\.\./", _CONFIG_GLOBS)
    lines += _search_lines(git, r"(from|import|require|sys\.path).*\.\./", (*_SCRIPT_GLOBS, "*.py"))
    references = [(path, posixpath.dirname(path), line) for path, line in lines]
    for source, directory, text in (*references, *((f"`{command}`", "", command) for command in commands)):
        for reference in _RELATIVE_PATH_PATTERN.findall(text):
            target = posixpath.normpath(posixpath.join(prefix, directory, reference))
            is_document = target.endswith((".md", ".rst")) or posixpath.basename(target).startswith("LICENSE")
            if target in targets and not prefix.startswith(f"{target}/") and not is_document:
                yield source, target


def _find_python_imports(git: Git, inner_paths: list[str], outer_paths: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the imports of a top-level package or module that only another part of the repository defines."""
    modules = {}
    for path in map(PurePosixPath, outer_paths):
        module = path.parent if path.name == "__init__.py" else path.with_suffix("")
        project = module.parent.parent if module.parent.name == "src" else module.parent
        if path.suffix != ".py" or str(module.parent / "__init__.py") in outer_paths:
            continue
        if path.name == "__init__.py" or any(str(project / name) in outer_paths for name in _MANIFEST_NAMES):
            modules[module.name] = str(module)
    local_names = {part.removesuffix(".py") for path in inner_paths for part in path.split("/")[-2:]}
    for source, line in _search_lines(git, r"^(from|import) +[A-Za-z_]", ("*.py",)):
        name = re.split(r"\W+", line)[1]
        if name in modules and name not in local_names and name not in sys.stdlib_module_names:
            yield source, modules[name]


def _find_script_imports(git: Git, root_git: Git, outer_paths: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the imports of a Node.js package that the repository defines, unless the workspace has its own copy."""
    packages = {
        match[1]: posixpath.dirname(path) or "."
        for path, line in _search_lines(root_git, '"name" *:', ("package.json",))[::-1]
        if path in outer_paths and (match := re.search(r'"name" *: *"([^"]+)"', line))
    }
    for source, line in _search_lines(git, r"(from|import|require)[ (]+['\"]", _SCRIPT_GLOBS) if packages else ():
        for name in _IMPORTED_NAME_PATTERN.findall(line):
            installed_path = git.cwd / "node_modules" / name
            if name in packages and not (installed_path.exists() and installed_path.resolve().is_relative_to(git.cwd)):
                yield source, packages[name]


def _search_lines(git: Git, expression: str, globs: Iterable[str]) -> list[tuple[str, str]]:
    """Return (path, line) for each match of `expression` in the unignored files whose names match `globs`."""
    options = ("grep", "--untracked", "-I", "-z", "-E", "--no-color", "--no-line-number", "-e", expression)
    pathspecs = [f":(glob)**/{glob}" for glob in globs]
    output = git.run_for_text(*SAFE_DIRECTORY_OPTIONS, *options, "--", *pathspecs, allowed_exit_codes=(0, 1, 128))
    return [(path, line) for path, _, line in (record.partition("\0") for record in output.split("\n")) if line]
