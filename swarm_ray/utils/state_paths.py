"""State paths that more than one package needs."""

from collections.abc import Mapping
from pathlib import Path

STATE_DIRECTORY_NAME = ".swarm"
STORE_DIRECTORY_NAME = "git"
# Vitest, Jest and ESLint search `.swarm` when the user runs them, but skip directories of this name.
HIDDEN_DIRECTORY_NAME = "node_modules"
LESSONS_FILENAME = "lessons.md"


def get_user_state_directory(environ: Mapping[str, str]) -> Path:
    """Return the directory for state that belongs to no workspace."""
    state_home = environ.get("XDG_STATE_HOME") or Path(environ.get("HOME") or Path.home(), ".local", "state")
    return Path(state_home, "swarm-ray")


def get_workspace_cache_root(environ: Mapping[str, str]) -> Path:
    """Return the directory that holds the checkouts and setup layers of each workspace."""
    cache_home = environ.get("XDG_CACHE_HOME") or Path(environ.get("HOME") or Path.home(), ".cache")
    return Path(cache_home, "swarm-ray", "workspaces").resolve()
