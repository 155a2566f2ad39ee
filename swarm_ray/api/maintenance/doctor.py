"""Check whether this machine is ready for a run, and suggest fixes. It calls no model and starts no cluster."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from swarm_ray import models
from swarm_ray.actors.host_client import HostClient
from swarm_ray.config import load_settings
from swarm_ray.sandbox import Sandbox, SandboxUnavailableError, select_backend
from swarm_ray.schema.plan import Grants
from swarm_ray.schema.settings import SandboxKind, Settings
from swarm_ray.utils.errors import SwarmError

BYTES_PER_GIB = 2**30
MIN_FREE_DISK_BYTES = 0.1 * BYTES_PER_GIB
RECOMMENDED_FREE_DISK_BYTES = 2 * BYTES_PER_GIB
TEST_COMMAND = "cat .git > output.txt"
TEST_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Diagnostic:
    """The result of one check. A `problem` prevents all runs, and a `warning` prevents only some runs.

    `mend` is the suggested fix. The field names are the keys of `doctor --json`.
    """

    topic: str
    level: Literal["ok", "warning", "problem"]
    text: str
    mend: str = ""


def run_diagnostics(
    workspace: Path, environ: Mapping[str, str], flags: Mapping[str, object], config: Path | None = None
) -> list[Diagnostic]:
    diagnostics = [_check_git(environ)]
    try:
        settings = load_settings(flags, workspace, environ, config_path=config)
    except SwarmError as error:
        diagnostics += [Diagnostic("settings", "problem", str(error)), _check_sandbox(Settings(), workspace, environ)]
    else:
        diagnostics += [_check_sandbox(settings, workspace, environ), *_check_models(settings, environ)]
    return [*diagnostics, _check_disk(workspace), _check_cluster(environ)]


def _check_git(environ: Mapping[str, str]) -> Diagnostic:
    if program := shutil.which("git", path=environ.get("PATH")):
        process = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
        if process.returncode == 0:
            return Diagnostic("git", "ok", process.stdout.strip())
    return Diagnostic("git", "problem", "There is no working git on PATH.", "Install git.")


def _check_sandbox(settings: Settings, workspace: Path, environ: Mapping[str, str]) -> Diagnostic:
    try:
        backend = select_backend(settings.sandbox)
    except SandboxUnavailableError as error:
        return Diagnostic("sandbox", "problem", str(error))
    if failure := _run_test_command(settings.sandbox, workspace, environ):
        text = f"{backend.name} could not run a test command: {failure}"
        return Diagnostic("sandbox", "problem", text, "Fix that error, or select another back end with --sandbox.")
    lines = [f"  {'yes' if is_guaranteed else 'NO '}  {name}" for name, is_guaranteed in backend.guarantees.items()]
    text = "\n".join([f"{backend.name} ran a test command. By default, a command:", *lines])
    if all(backend.guarantees.values()):
        return Diagnostic("sandbox", "ok", text)
    try:
        select_backend("bubblewrap")
    except SandboxUnavailableError as error:
        return Diagnostic("sandbox", "warning", text, str(error))
    return Diagnostic("sandbox", "warning", text, 'Set "sandbox" to auto, which picks bubblewrap here.')


def _run_test_command(kind: SandboxKind, workspace: Path, environ: Mapping[str, str]) -> str | None:
    """Run `TEST_COMMAND` the way a check runs, in a temporary tree. Return the failure's description, or None."""
    try:
        with tempfile.TemporaryDirectory(prefix="swarm-doctor-") as temporary_directory:
            root = Path(temporary_directory)
            tree = _create_test_tree(root)
            sandbox = Sandbox(kind, workspace, root / "state", environ)
            result = asyncio.run(sandbox.run(TEST_COMMAND, tree, grants=Grants(), timeout=TEST_TIMEOUT_SECONDS))
            has_output_file = (tree / "output.txt").exists()
    except Exception as error:  # Any exception here would also fail every command of a run.
        return f"{type(error).__name__}: {error}"
    if result.exit_code:
        return f"exit code {result.exit_code}. {result.stop_reason or result.output}".strip()
    return None if has_output_file else f"`{TEST_COMMAND}` exited with 0 but wrote no file."


def _create_test_tree(root: Path) -> Path:
    """Create a tree with an external git directory, like an attempt's, so that the back end makes the same mounts."""
    tree = root / "tree"
    git_directory = root / "git"
    git_directory.mkdir(parents=True)
    (root / "objects").mkdir()
    tree.mkdir()
    (tree / ".git").write_text(f"gitdir: {git_directory}\n")
    return tree


def _check_models(settings: Settings, environ: Mapping[str, str]) -> Iterator[Diagnostic]:
    specs = [settings.build_model_spec(name) for name in settings.model_names]
    if not specs:
        suggested_model = models.suggest_default_model(environ)
        advice = (
            f"Your API key works with --model {suggested_model}" if suggested_model else models.MODEL_SELECTION_HELP
        )
        yield Diagnostic("model", "warning", "None is set, so only tasks with a `command` can run.", advice)
    for spec in specs:
        try:
            models.validate_model_spec(spec, environ)
        except SwarmError as error:
            yield Diagnostic("model", "problem", str(error))
        else:
            key_variables = [name for name in sorted(models.list_provider_variables([spec])) if environ.get(name)]
            yield Diagnostic("model", "ok", f"{spec.name}, with {', '.join(key_variables) or 'no key'} (not called)")


def _check_disk(workspace: Path) -> Diagnostic:
    if not os.access(workspace, os.W_OK):
        return Diagnostic("disk", "problem", f"{workspace} cannot be written.", "Name another with --workspace.")
    free_bytes, path = min((shutil.disk_usage(path).free, path) for path in (workspace, Path("/tmp")))
    text = f"{free_bytes / BYTES_PER_GIB:,.1f} GiB free in {path}"
    if free_bytes >= RECOMMENDED_FREE_DISK_BYTES:
        return Diagnostic("disk", "ok", text)
    advice = "Free some space. `swarm-ray clean` removes old runs."
    return Diagnostic("disk", "problem" if free_bytes < MIN_FREE_DISK_BYTES else "warning", text, advice)


def _check_cluster(environ: Mapping[str, str]) -> Diagnostic:
    if HostClient.find_warm_host(environ):
        return Diagnostic("cluster", "ok", "A warm cluster is up. `swarm-ray down` stops it.")
    return Diagnostic("cluster", "ok", "No warm cluster is up, so each run starts one. `swarm-ray up` saves that time.")
