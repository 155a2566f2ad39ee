"""Builds a virtual environment for each peer with uv, in the user's cache directory on first use."""

import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from platformdirs import user_cache_path

from scripts.bench.table import MeasurementError
from swarm_ray.utils.file_locks import acquire_lock

PACKAGES = {
    "langgraph": ("langgraph", "langgraph-checkpoint-sqlite", "langchain", "langchain-openai"),
    "agent-framework": ("agent-framework-core", "agent-framework-openai"),
    "bernstein": ("bernstein",),
    "mini-swe-agent": ("mini-swe-agent",),
}
_CACHE_DIRECTORY = user_cache_path("swarm-ray") / "bench"


def install_peer(peer: str) -> None:
    """Install `peer` unless it is cached, and store any error for the table.

    Installation requires network access, so call this function before entering the network namespace.
    """
    directory = _CACHE_DIRECTORY / peer
    _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with acquire_lock(_CACHE_DIRECTORY / f"{peer}.lock"):
        if (directory / "ready").exists():
            return
        print(f"Installing {peer} in {directory}", file=sys.stderr)
        python = sys.executable
        venv_commands = (
            [] if (directory / "bin" / "python").exists() else [["venv", "--clear", "--python", python, str(directory)]]
        )
        for arguments in (
            *venv_commands,
            ["pip", "install", "--compile-bytecode", "--python", str(directory), *PACKAGES[peer]],
        ):
            if error := _run_uv(arguments):
                (_CACHE_DIRECTORY / f"{peer}.error").write_text(error, "utf-8")
                return
        (directory / "ready").touch()


def get_executable(peer: str, name: str = "python") -> Path:
    """Return the path of `name` in the peer's environment. Raises `MeasurementError` if it is not installed."""
    if not (_CACHE_DIRECTORY / peer / "ready").exists():
        raise MeasurementError(f"it could not be installed ({(_CACHE_DIRECTORY / f'{peer}.error').read_text('utf-8')})")
    return _CACHE_DIRECTORY / peer / "bin" / name


def describe_versions(peer: str) -> str:
    for site_packages in (_CACHE_DIRECTORY / peer).glob("lib/python*/site-packages"):
        if installed_versions := {
            package.name.replace("_", "-"): package.version for package in distributions(path=[str(site_packages)])
        }:
            summary = ", ".join(f"{name} {installed_versions.get(name)}" for name in PACKAGES[peer])
            return f"{summary} (Python {site_packages.parent.name.removeprefix('python')})"
    return f"{peer} is not installed"


def _run_uv(arguments: list[str]) -> str:
    """Run uv and return its error message, or "" on success."""
    if not shutil.which("uv"):
        return "uv is not on PATH"
    process = subprocess.run(
        ["uv", "-q", *arguments], cwd=_CACHE_DIRECTORY, capture_output=True, text=True, check=False
    )
    return (process.stderr.strip()[:200] or "uv failed") if process.returncode else ""
