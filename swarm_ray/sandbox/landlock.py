"""The Landlock backend: the kernel denies any access that is not listed. It needs no executable or privilege."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from swarm_ray.sandbox import backend
from swarm_ray.sandbox.backend import CommandSpec, SandboxUnavailableError
from swarm_ray.sandbox.ports import get_listening_ports
from swarm_ray.sandbox.syscall_filter import install_filter
from swarm_ray.sandbox.trees import find_git_directories
from swarm_ray.sandbox.unconfined import UnconfinedBackend

SYS_CREATE_RULESET = 444
SYS_ADD_RULE = 445
RULE_PATH_BENEATH = 1
RULE_NET_PORT = 2
ACCESS_EXECUTE = 1 << 0
ACCESS_WRITE_FILE = 1 << 1
ACCESS_READ_FILE = 1 << 2
ACCESS_READ_DIRECTORY = 1 << 3
ACCESS_REFER = 1 << 13
ACCESS_TRUNCATE = 1 << 14
ACCESS_IOCTL_DEVICE = 1 << 15
ACCESS_RESOLVE_UNIX_SOCKET = 1 << 16
READ_ACCESS_MASK = ACCESS_EXECUTE | ACCESS_READ_FILE | ACCESS_READ_DIRECTORY
FILE_ACCESS_MASK = (
    ACCESS_EXECUTE
    | ACCESS_WRITE_FILE
    | ACCESS_READ_FILE
    | ACCESS_TRUNCATE
    | ACCESS_IOCTL_DEVICE
    | ACCESS_RESOLVE_UNIX_SOCKET
)
ACCESS_CONNECT_TCP = 1 << 1
ACCESS_SEND_UDP = 1 << 3
SCOPE_SOCKETS_AND_SIGNALS = 3

MIN_ABI_VERSION = 3  # Earlier versions cannot stop a command from truncating any file.
MIN_ABI_FOR_PORTS = 4
MIN_ABI_FOR_DEVICES = 5
MIN_ABI_FOR_SCOPES = 6
MIN_ABI_FOR_SOCKETS = 9
MIN_ABI_FOR_UDP = 10

ALLOWED_DEVICES = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom")]
MANIFEST_FILE_NAMES = (
    "pyproject.toml",
    "setup.cfg",
    "tox.ini",
    "package.json",
    "Cargo.toml",
    ".python-version",
    ".editorconfig",
)


class LandlockBackend(UnconfinedBackend):
    """`UnconfinedBackend` plus Landlock rulesets. The constructor raises `SandboxUnavailableError` on older kernels."""

    name = "landlock"

    def __init__(self) -> None:
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self.abi_version: int = self._syscall(SYS_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
        if self.abi_version < MIN_ABI_VERSION:
            raise SandboxUnavailableError("Landlock needs Linux 6.2 or later, with Landlock enabled.")
        min_abi_by_guarantee = {
            backend.NO_HOST_PORTS: MIN_ABI_FOR_PORTS,
            backend.NO_SIGNALS: MIN_ABI_FOR_SCOPES,
            backend.NO_HOST_SOCKETS: MIN_ABI_FOR_SOCKETS,
            backend.NO_UDP: MIN_ABI_FOR_UDP,
        }
        versioned_guarantees = [name for name, version in min_abi_by_guarantee.items() if self.abi_version >= version]
        self._has_syscall_filter = _probe_syscall_filter()
        if self._has_syscall_filter:
            versioned_guarantees += [backend.NO_MODE_CHANGES, backend.NO_UDP]
        self.guarantees = backend.build_guarantee_map(
            backend.NO_API_KEYS, backend.NO_PRIVATE_FILES, backend.WRITES_TREE_ONLY, *versioned_guarantees
        )
        self._full_access_mask = (ACCESS_TRUNCATE << 1) - 1
        self._full_access_mask |= ACCESS_IOCTL_DEVICE if self.abi_version >= MIN_ABI_FOR_DEVICES else 0
        self._full_access_mask |= ACCESS_RESOLVE_UNIX_SOCKET if self.abi_version >= MIN_ABI_FOR_SOCKETS else 0
        self._cached_port_ruleset: tuple[frozenset[int], int] | None = None
        self._port_ruleset_lock = threading.Lock()

    @contextmanager
    def open_rulesets(self, spec: CommandSpec, temporary_directory: Path) -> Iterator[list[int]]:
        """Yield the descriptors of a file ruleset and, for a command without network access, a port ruleset."""
        with ExitStack() as stack:
            scopes = SCOPE_SOCKETS_AND_SIGNALS if self.abi_version >= MIN_ABI_FOR_SCOPES else 0
            udp_mask = ACCESS_SEND_UDP if not spec.has_network and self.abi_version >= MIN_ABI_FOR_UDP else 0
            rulesets = [self._create_ruleset(self._full_access_mask, udp_mask, scopes)]
            stack.callback(os.close, rulesets[0])
            _, object_store = find_git_directories(spec.tree) or (None, None)
            for path in (*_iter_readable_paths(spec), object_store):
                self._add_path_rule(rulesets[0], path, READ_ACCESS_MASK)
            for path in (*_list_writable_directories(spec, temporary_directory), *ALLOWED_DEVICES, *spec.devices):
                self._add_path_rule(rulesets[0], path, self._full_access_mask)
            if not spec.has_network and self.abi_version >= MIN_ABI_FOR_PORTS:
                listening_ports = get_listening_ports()
                own_ports = spec.loopback.list_listening_ports() if spec.loopback else set()
                blocked_ports = frozenset({*range(1024), *listening_ports} - {*spec.host_ports, *own_ports})
                with self._port_ruleset_lock:
                    rulesets.append(os.dup(self._get_port_ruleset(blocked_ports)))
                stack.callback(os.close, rulesets[1])
            yield rulesets

    def format_syscall_filter(self, spec: CommandSpec, temporary_directory: Path) -> str:
        """Return the FILTER argument of supervisor.py. It blocks UDP sockets only if Landlock cannot block sending."""
        if not self._has_syscall_filter:
            return ""
        udp_policy = "udp" if spec.has_network or self.abi_version >= MIN_ABI_FOR_UDP else "no-udp"
        directories = (str(path.resolve()) for path in _list_writable_directories(spec, temporary_directory))
        return "\n".join([udp_policy, "gpu" if spec.devices else "no-gpu", *directories])

    def _get_port_ruleset(self, blocked_ports: frozenset[int]) -> int:
        """Return a ruleset that allows TCP connections to every port except `blocked_ports`.

        The most recent ruleset is cached.

        A command's own servers may bind any free port, and Landlock has only per-port allow rules.
        """
        if self._cached_port_ruleset and self._cached_port_ruleset[0] == blocked_ports:
            return self._cached_port_ruleset[1]
        ruleset = self._create_ruleset(ACCESS_REFER, ACCESS_CONNECT_TCP, 0)
        # A ruleset that does not grant ACCESS_REFER forbids moving files between directories.
        self._add_path_rule(ruleset, Path("/"), ACCESS_REFER)
        for port in range(65536):
            if port not in blocked_ports:
                self._syscall(SYS_ADD_RULE, ruleset, RULE_NET_PORT, struct.pack("QQ", ACCESS_CONNECT_TCP, port), 0)
        if self._cached_port_ruleset:
            os.close(self._cached_port_ruleset[1])
        self._cached_port_ruleset = blocked_ports, ruleset
        return ruleset

    def _create_ruleset(self, file_access_mask: int, network_access_mask: int, scopes: int) -> int:
        attributes = struct.pack("QQQ", file_access_mask, network_access_mask, scopes)
        ruleset: int = self._syscall(SYS_CREATE_RULESET, attributes, len(attributes), 0)
        if ruleset < 0:
            raise SandboxUnavailableError(f"Landlock refused a ruleset: {os.strerror(ctypes.get_errno())}.")
        return ruleset

    def _add_path_rule(self, ruleset: int, path: Path | None, access_mask: int) -> None:
        if sys.platform == "linux" and path:
            with suppress(OSError):
                fd = os.open(path, os.O_PATH)
                rule = struct.pack("=Qi", access_mask if path.is_dir() else access_mask & FILE_ACCESS_MASK, fd)
                self._syscall(SYS_ADD_RULE, ruleset, RULE_PATH_BENEATH, rule, 0)
                os.close(fd)


def _probe_syscall_filter() -> bool:
    """Return whether the seccomp filter can be installed. It applies only to the probing thread, which exits."""
    with suppress(OSError), ThreadPoolExecutor(1) as executor:
        os.close(executor.submit(install_filter, blocks_udp=False).result())
        return True
    return False


def _list_writable_directories(spec: CommandSpec, temporary_directory: Path) -> list[Path]:
    git_directory, _ = find_git_directories(spec.tree) or (None, None)
    persistent_home = spec.home_directory if spec.is_setup else None
    paths = (spec.tree, git_directory, temporary_directory, Path("/dev/shm"), persistent_home, *spec.writable_paths)
    return [path for path in paths if path]


def _iter_readable_paths(spec: CommandSpec) -> Iterator[Path | None]:
    """Yield the paths that the command may read. The user's sources are omitted, so that no check can test them."""
    for path in spec.readable_paths:
        yield from _iter_paths_excluding(path, spec.hidden_paths)
    yield from (Path("/proc"), spec.home_directory)
    yield from (dependency.source_path for dependency in spec.dependencies)
    yield from (spec.workspace / path for path in spec.exposed_paths)
    # Tools look for these in every parent directory, and fail on one that exists but cannot be read.
    yield from (directory / name for directory in {spec.workspace, *spec.tree.parents} for name in MANIFEST_FILE_NAMES)


def _iter_paths_excluding(path: Path, hidden_paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the roots of the subtrees that make up `path`, excluding `hidden_paths`.

    A rule applies to a whole subtree, so a directory that contains a hidden path requires a separate rule for each
    child.
    """
    hidden_descendants = [
        hidden_path for hidden_path in hidden_paths if hidden_path.parts[: len(path.parts)] == path.parts
    ]
    if not hidden_descendants:
        yield path
    elif path not in hidden_descendants:
        for child in path.iterdir():
            if not child.is_symlink():
                yield from _iter_paths_excluding(child, hidden_descendants)
