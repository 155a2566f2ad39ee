"""The interface of a sandbox backend, and the guarantees that one may provide."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from swarm_ray.sandbox.build_cache import BuildCache
from swarm_ray.sandbox.dependencies import DependencyDirectory
from swarm_ray.sandbox.shared_loopback import SharedLoopback
from swarm_ray.utils.errors import SwarmError

# These strings are stored in each run, as the keys of its guarantees.
NO_API_KEYS = "is given no keys"
NO_PRIVATE_FILES = "reads no home folder, ignored file or run state"
WRITES_TREE_ONLY = "writes only its own tree"
NO_MODE_CHANGES = "changes no permissions outside its tree"
NO_SIGNALS = "cannot signal other processes"
NO_HOST_PROCESSES = "sees no other process"
NO_HOST_SOCKETS = "reaches no Unix socket of the host"
NO_HOST_PORTS = "reaches no open port of the host"
NO_UDP = "sends no UDP to the host or beyond"
NO_NETWORK = "has no network"
ISOLATED_LOOPBACK = "has its own loopback"
GUARANTEES = (
    NO_API_KEYS,
    NO_PRIVATE_FILES,
    WRITES_TREE_ONLY,
    NO_MODE_CHANGES,
    NO_SIGNALS,
    NO_HOST_PROCESSES,
    NO_HOST_SOCKETS,
    NO_HOST_PORTS,
    NO_UDP,
    NO_NETWORK,
    ISOLATED_LOOPBACK,
)


class SandboxUnavailableError(SwarmError):
    """The requested backend does not work on this machine."""


@dataclass(frozen=True)
class CommandSpec:
    """The specification of one command and the resources that it may access. All paths are host paths."""

    argv: Sequence[str]
    tree: Path
    workspace: Path
    env: dict[str, str]
    dependencies: Sequence[DependencyDirectory]
    exposed_paths: Sequence[Path]
    """Relative to the workspace."""
    readable_paths: Sequence[Path]
    hidden_paths: Sequence[Path]
    """Inaccessible, even below one of `readable_paths`."""
    home_directory: Path | None
    """The home directory of the setup layer, if any."""
    is_setup: bool
    """Whether writes to `home_directory` persist."""
    has_network: bool
    host_ports: Sequence[int]
    memory_limit_bytes: int | None
    devices: Sequence[Path]
    writable_paths: Sequence[Path] = ()
    """Writable directories other than `tree`."""
    loopback: SharedLoopback | None = None
    """The group of commands whose servers this command may connect to."""
    build_cache: BuildCache | None = None


class Backend(Protocol):
    """A mechanism that confines commands."""

    name: str
    guarantees: dict[str, bool]
    """Each key finishes the sentence "By default, a command ..."."""
    supports_mounts: bool
    """Whether commands see their tree at the workspace's path."""
    supports_overlays: bool
    """Whether a command's writes to a shared directory can be discarded."""

    def start_process(
        self, spec: CommandSpec, *, merge_output: bool
    ) -> AbstractAsyncContextManager[asyncio.subprocess.Process]:
        """Start the command of `spec`. Exiting the context kills every process that it created."""

    def open_shared_loopback(
        self, tree: Path, host_ports: Sequence[int]
    ) -> AbstractAsyncContextManager[SharedLoopback]:
        """Yield a value for `CommandSpec.loopback`, for commands in `tree` that are granted `host_ports`."""


def build_guarantee_map(*provided_guarantees: str) -> dict[str, bool]:
    """Map each of `GUARANTEES` to whether it is in `provided_guarantees`."""
    return {name: name in provided_guarantees for name in GUARANTEES}
