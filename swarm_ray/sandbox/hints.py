"""Detecting failures that the sandbox caused, and suggesting the missing grant or package."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from swarm_ray.sandbox.ports import get_listening_ports
from swarm_ray.schema.plan import Grants
from swarm_ray.utils.overlay_mount import get_join_argv

COMMAND_NOT_FOUND_PATTERN = re.compile(
    r"(?m)([^\s:'‘]+)['’]?: (?:command )?not found$|^(?:\S*/)?env: ['‘]?([^\s:'’]+)['’]?: No such"
)
MISSING_MODULE_PATTERN = re.compile(r"(?m)^\S*python[\d.]*: No module named (\w+)$")
CONNECTION_ERROR_PATTERN = re.compile(r"(?i)refused|connect|permission denied")
PORT_PATTERN = re.compile(r"(?i)(?:port[ =:]*|(?:localhost|127\.0\.0\.1|::1\]?)['\"]?[:,] ?)(\d{2,5})\b")
NETWORK_ERROR_PATTERN = re.compile(
    r"(?i)network is unreachable|name resolution|could not resolve|name or service not known"
    r"|\b(?:EAI_AGAIN|ENOTFOUND|ENETUNREACH)\b|dns error|Failed to establish a new connection: \[Errno 13\]"
)
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?i)MemoryError|out of memory|cannot allocate|bad_alloc|allocation (of .* )?failed|\bENOMEM\b"
)
READ_ONLY_ERROR_PATTERN = re.compile(r"Read-only file system|\bEROFS\b|/tmp/[^/\s]+: Permission denied")
FILE_ACCESS_ERROR_PATTERN = re.compile(
    r"(?i)no such file|not found|not exist|can(?:no|')t (?:open|cd)|permission denied|\bENOENT\b"
)
CROSS_DEVICE_ERROR_PATTERN = re.compile(r"(?i)cross-device link|\bEXDEV\b")
FILE_NAME_PATTERN = re.compile(r"[\w./-]*[./][\w./-]*\w")
PATH_PATTERN = re.compile(r"[\w./-]*\w")
VARIABLE_NAME_PATTERN = re.compile(r"\b[A-Z][A-Z\d]*_[A-Z\d_]+\b")
KILL_BY_NAME_PATTERN = re.compile(
    r"(?:^|[;&|(`\n]|\b(?:sudo|xargs|exec|then|do)\s)\s*(?:\S*/)?(?:pkill|killall5?)(?:\s|$)"
)


def find_missing_tool(exit_code: int, output: str) -> str:
    """Return the name of the program that the shell could not find, or ""."""
    matches = COMMAND_NOT_FOUND_PATTERN.findall(output) if exit_code == 127 else []
    return "".join(matches[-1]) if matches else ""


def build_failure_hints(
    command: str, output: str, workspace: Path, tree: Path, grants: Grants, environ: Mapping[str, str]
) -> str:
    """Return a sentence for each missing grant or package that the failed `command` and its `output` suggest.

    `environ` contains the user's variables that were not passed to the command.
    """
    hints = []
    text = f"{command}\n{output}"
    if CONNECTION_ERROR_PATTERN.search(output):
        mentioned_ports = {int(port) for port in PORT_PATTERN.findall(text)}
        listening_ports = get_listening_ports()
        if not grants.network and (blocked_ports := (mentioned_ports & listening_ports) - {*grants.host_ports}):
            hints.append(
                f"Port {min(blocked_ports)} is open on this machine but closed to commands: add it to `host_ports`."
            )
        if not grants.network and (unused_ports := (mentioned_ports & {*grants.host_ports}) - listening_ports):
            hints.append(
                f"Port {min(unused_ports)} is granted, but nothing on this machine listens on it: start the service."
            )
        if not grants.network and ".s.PGSQL." in output:
            hints.append("The host's Unix sockets are closed to commands: use localhost, and grant `host_ports`.")
    if get_join_argv(tree) and CROSS_DEVICE_ERROR_PATTERN.search(output):
        hints.append(
            "This checkout is an overlay, which cannot rename a committed directory in one step: use `mv`. "
            "A check that fails this way is run again on a full copy."
        )
    if not grants.network and NETWORK_ERROR_PATTERN.search(output):
        hints.append("Commands have no network: install packages in `setup_commands`, or grant `network`.")
    if FILE_ACCESS_ERROR_PATTERN.search(output) and (
        symlink := next(_iter_external_symlinks(output, workspace, tree), None)
    ):
        hints.append(
            f"{symlink} is a symlink to a path outside your workspace, which commands cannot read. Have git ignore it"
            f" (`/{symlink}` in .gitignore, and `git rm --cached {symlink}` if it is tracked),"
            f" and put {symlink} in `expose`."
        )
    elif file := next(
        (path for path in _iter_excluded_files(text, workspace, tree) if path not in grants.expose), None
    ):
        hints.append(f"{file} is in your workspace but ignored, so commands do not see it: add it to `expose`.")
    granted_names = {*grants.pass_env, *grants.env}
    withheld_names = [
        name for name in VARIABLE_NAME_PATTERN.findall(output) if name in environ and name not in granted_names
    ]
    if withheld_names:
        hints.append(f"If the command needs your variable {withheld_names[0]}, add it to `pass_env`.")
    if module := MISSING_MODULE_PATTERN.search(output):
        hints.append(f"The Python package {module[1]} is not installed: install it in `setup_commands`.")
    if READ_ONLY_ERROR_PATTERN.search(output):
        hints.append("Commands write only to their own tree and $TMPDIR.")
    return " ".join(hints)


def _extract_project_paths(text: str, pattern: re.Pattern[str], workspace: Path, tree: Path) -> list[str]:
    """Return the matches of `pattern` in `text` that could be project files, as relative paths."""
    names = (name.removeprefix(f"{tree}/").removeprefix(f"{workspace}/") for name in pattern.findall(text))
    return [
        name
        for name in dict.fromkeys(map(os.path.normpath, names))
        if not (name.startswith(("/", "..", ".swarm/", ".git/")) or re.search(r"venv/|node_modules/", name))
    ]


def _find_first_symlink(name: str, tree: Path) -> Path | None:
    """Return the shortest prefix of the path `name` that is a symlink in `tree`, if any."""
    return next((prefix for prefix in (*Path(name).parents[::-1], Path(name)) if (tree / prefix).is_symlink()), None)


def _iter_external_symlinks(output: str, workspace: Path, tree: Path) -> Iterator[Path]:
    """Yield the symlinks named in file errors that point outside `workspace`. `expose` skips these."""
    error_lines = "\n".join(filter(FILE_ACCESS_ERROR_PATTERN.search, output.splitlines()))
    for name in _extract_project_paths(error_lines, PATH_PATTERN, workspace, tree):
        symlink = _find_first_symlink(name, tree)
        if symlink and (workspace / name).exists() and not (workspace / symlink).resolve().is_relative_to(workspace):
            yield symlink


def _iter_excluded_files(text: str, workspace: Path, tree: Path) -> Iterator[str]:
    """Yield the workspace files missing from `tree` that `text` names, and .env if `text` names a variable in it."""
    names = _extract_project_paths(text, FILE_NAME_PATTERN, workspace, tree)
    dotenv = workspace / ".env"
    if os.access(dotenv, os.R_OK) and dotenv.is_file():
        variable_names = re.findall(r"(?m)^(?:export )?(\w+)=", dotenv.read_text(errors="replace"))
        if set(variable_names) & set(re.findall(r"\w+", text)):
            names.append(".env")
    for name in filter(lambda name: (workspace / name).is_file(), names):
        # If the path goes through a symlink in the tree, the missing file is the symlink's target.
        path = os.path.relpath((workspace / name).resolve(), workspace) if _find_first_symlink(name, tree) else name
        if not path.startswith("../") and not os.path.lexists(tree / path):
            yield path
