"""Recording which of the project's files setup read or modified, so that a change to one invalidates its layer.

Reads are detected by access times. All functions block.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from swarm_ray.policy.byproducts import is_disposable_path
from swarm_ray.policy.manifests import MANIFEST_PATH_PATTERN
from swarm_ray.sandbox.compiled_extensions import EXTENSION_MODULE_PATTERN
from swarm_ray.sandbox.generated_files import iter_relative_paths

type ModificationTimes = dict[Path, int]

# An install reads the project's sources, but they are not inputs: checks import them, not the installed copy.
_PYTHON_INSTALL_PATTERN = re.compile(r"\b(pip[\d.]*|uv|poetry|pdm|pipenv)\s[^;&|]*\b(install|sync)\b")
_PYTHON_PACKAGE_FILE_PATTERN = re.compile(r"\.(py[ixd]?|c|cc|cpp|h|md|rst)$")
# These commands can generate code into node_modules, where it is not recognized as build output.
_NODE_COMMAND_PATTERN = re.compile(r"\b(npm|npx|pnpm|yarn|bunx?|node)\s")
_PYTHON_INSTALL_OUTPUT_PATTERN = re.compile(r"(^|/)(build/(lib|bdist|temp|scripts)[^/]*/|_?version\.py$)")


def reset_access_times(tree: Path, paths: Iterable[Path]) -> ModificationTimes:
    """Set the access time of each regular file among `paths` to 0, and return their modification times."""
    modification_times = {}
    for path in paths:
        file = tree / path
        if path.name != ".git" and file.is_file(follow_symlinks=False):
            modification_times[path] = file.stat().st_mtime_ns
            os.utime(file, ns=(0, modification_times[path]))
    return modification_times


def list_accessed_files(tree: Path, modification_times: ModificationTimes) -> tuple[set[Path] | None, set[Path]]:
    """Return the files that were read since `reset_access_times`, and those that were modified, except manifests.

    The first value is None if the file system does not record access times.
    """
    read_paths = set()
    modified_paths = set()
    unread_file = None
    for path, modification_time in modification_times.items():
        file = tree / path
        with suppress(OSError):
            file_stat = file.lstat()
            if file_stat.st_atime_ns:
                read_paths.add(path)
            if file_stat.st_mtime_ns != modification_time:
                if not MANIFEST_PATH_PATTERN.search(str(path)):
                    modified_paths.add(path)
            elif not file_stat.st_atime_ns and file_stat.st_size and file.is_file(follow_symlinks=False):
                unread_file = file
    return read_paths if unread_file is None or _records_access_time(unread_file) else None, modified_paths


def contains_build_output(generated_files_directory: Path, commands: Sequence[str]) -> bool:
    """Return whether `commands` generated a file that is not a cache, a manifest or part of a Python install."""
    installs_python_packages = any(map(_PYTHON_INSTALL_PATTERN.search, commands))
    return any(
        not (generated_files_directory / path).is_dir() and _is_build_output(str(path), installs_python_packages)
        for path in iter_relative_paths(generated_files_directory)
    )


def select_input_paths(
    commands: Sequence[str],
    original_files: Iterable[Path],
    read_paths: set[Path] | None,
    modified_paths: set[Path],
    *,
    has_build_output: bool,
) -> list[str]:
    """Return the paths whose change requires running `commands` again, apart from a change of dependencies.

    If `read_paths` is None, setup may have read any of `original_files`.
    """
    paths = set(map(str, original_files if read_paths is None else read_paths))
    if has_build_output:
        return sorted({*paths, *map(str, modified_paths)})
    if any(map(_PYTHON_INSTALL_PATTERN.search, commands)):
        if not any(map(_NODE_COMMAND_PATTERN.search, commands)):
            return []
        paths = {path for path in paths if not _PYTHON_PACKAGE_FILE_PATTERN.search(path)}
    return sorted(path for path in paths if not MANIFEST_PATH_PATTERN.search(path))


def copy_regular_files(source_root: Path, target_root: Path, paths: Iterable[Path]) -> None:
    """Copy the regular files among `paths`, replacing existing files. No symlink is followed on either side."""
    for path in paths:
        source = source_root / path
        target = target_root / path
        if source.resolve() == source and source.is_file() and target.parent.resolve() == target.parent:
            with suppress(IsADirectoryError, NotADirectoryError, FileExistsError):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                shutil.copy(source, target)


def _is_build_output(path: str, installs_python_packages: bool) -> bool:
    if is_disposable_path(path) or MANIFEST_PATH_PATTERN.search(path):
        return False
    is_install_output = _PYTHON_INSTALL_OUTPUT_PATTERN.search(path) or EXTENSION_MODULE_PATTERN.search(path)
    return not (installs_python_packages and is_install_output)


def _records_access_time(unread_file: Path) -> bool:
    with suppress(OSError), unread_file.open("rb") as stream:
        stream.read(1)
    return bool(unread_file.stat().st_atime_ns)
