"""The client of the host process. It never imports Ray, so Ray cannot alter the user's process."""

import asyncio
import hashlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from swarm_ray import __version__
from swarm_ray.actors import protocol
from swarm_ray.actors.protocol import SOCKET_FILENAME, TOKEN_FILENAME, Cluster, RunNotLiveError
from swarm_ray.blackboard.messages import LaunchSpec
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.state_paths import get_user_state_directory
from swarm_ray.utils.text import truncate_middle

# The cluster outlives a run and is visible in a dashboard, so it inherits no API key: each run sends its own.
_INHERITED_VARIABLES = {
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "XDG_CACHE_HOME"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES", "TZ", "TZDIR", "SSL_CERT_FILE", "SSL_CERT_DIR"),
}
_EMBEDDED_RAY_ENVIRON = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy program starves the run.
    "RAY_GRAFANA_HOST": "DISABLED",
    # Otherwise Ray keeps an idle worker for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "METRICS_RECORD_INTERVAL_S": "60",  # The dashboard's own metrics.
}
CONNECT_TIMEOUT_SECONDS = 5
RETRY_INTERVAL_SECONDS = 0.1


class HostExitedError(SwarmError):
    """Raised when the host process exits while a client still depends on it."""


class HostClient:
    """A handle on the host process whose socket is in `directory`.

    Requests raise `HostExitedError` if the process has exited.
    """

    def __init__(self, directory: Path, process: subprocess.Popen[bytes] | None = None) -> None:
        self.directory = directory
        self.socket_path = directory / SOCKET_FILENAME
        self._process = process

    @classmethod
    def start_process(
        cls, environ: Mapping[str, str], *, address: str | None = None, is_warm: bool = False
    ) -> HostClient:
        """Start a host process without waiting for its cluster. Unless `is_warm`, it exits with this process.

        It joins the cluster at `address`, or else starts an embedded one.
        """
        directory, listener = create_host_listener()
        with listener, (directory / "host.log").open("wb") as log:
            options = [*(["--warm"] if is_warm else []), *(["--address", address] if address else [])]
            process = subprocess.Popen(
                [sys.executable, "-m", "swarm_ray.actors.host", str(listener.fileno()), *options],
                cwd=directory,
                env=build_host_environ(directory, environ, is_embedded=address is None),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        return cls(directory, process)

    @classmethod
    def find_warm_host(cls, environ: Mapping[str, str]) -> HostClient | None:
        """Return the registered warm host, or None if it is not running."""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            directory = _get_warm_host_symlink(environ).readlink()
            if directory.lstat().st_uid == os.getuid():
                probe.connect(str(directory / SOCKET_FILENAME))
                return cls(directory)
        return None

    def register_as_warm_host(self, environ: Mapping[str, str]) -> None:
        """Make `find_warm_host` return this host."""
        symlink = _get_warm_host_symlink(environ)
        symlink.parent.mkdir(parents=True, exist_ok=True)
        symlink.unlink(missing_ok=True)
        symlink.symlink_to(self.directory)

    def detach_process(self, environ: Mapping[str, str]) -> None:
        """Register a host that was started with `is_warm`, and leave it running when this process exits."""
        self.register_as_warm_host(environ)
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.returncode = 0  # Otherwise `Popen.__del__` warns that it is still running.
        self._process = None

    def close(self) -> None:
        """Kill the host, if this client started it and has not detached it."""
        if process := self._process:
            protocol.kill_host(process.pid, self.directory)
            with process:
                self._process = None

    async def get_cluster(self) -> Cluster:
        """Wait until the cluster is up, and return its description."""
        cluster: Cluster = await self._send_request("describe")
        return cluster

    async def preload_actors(self) -> None:
        """Wait until the idle actors have imported all modules that a run requires."""
        await self._send_request("warm_up")

    async def execute_run(self, launch: LaunchSpec, on_start: Callable[[Cluster], None]) -> str:
        """Execute a run until it ends. Return the error that prevented recording the end of the run, or "".

        Cancelling this call pauses the run. Raise `SwarmError` if the host runs another swarm-ray version.
        """
        cluster = await self.get_cluster()
        if cluster.version != __version__:
            raise SwarmError(f"The warm cluster runs swarm-ray {cluster.version}. Run `swarm-ray down`, then `up`.")
        on_start(cluster)
        return str(await self._send_request("run", launch))

    async def send_user_command(self, run_id: str, command: str, *args: str, has_driver: Callable[[], object]) -> None:
        """Send `command` to the run. Raise `RunNotLiveError` once `has_driver()` is false.

        The host may receive `command` before the run is launched, so the request is retried until the run is live.
        """
        while has_driver():
            with suppress(RunNotLiveError):
                await self._send_request("steer", run_id, command, *args)
                return
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
        raise RunNotLiveError(run_id)

    async def pop_uploaded_packages(self, prefix: str) -> dict[str, bytes]:
        """Remove and return the packages uploaded to the cluster whose names start with `prefix`."""
        packages: dict[str, bytes] = await self._send_request("collect", prefix)
        return packages

    async def shut_down_cluster(self) -> None:
        """Pause the host's runs, and kill its cluster.

        This must work on a host of any released version, so the requests "describe" and "pause_all" keep
        their names.
        """
        cluster = await self.get_cluster()
        await self._send_request("pause_all")
        protocol.kill_host(cluster.pid, self.directory)

    async def _send_request(self, *request: object) -> Any:
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket_path)
            with closing(writer):
                await protocol.write_message(writer, request)
                reply = await protocol.read_message(reader)
        except (EOFError, OSError) as error:
            raise HostExitedError(f"The cluster's host process ended. {self._read_host_log()}".strip()) from error
        if isinstance(reply, SwarmError):
            raise reply
        return reply

    def _read_host_log(self) -> str:
        with suppress(OSError):
            return truncate_middle((self.directory / "host.log").read_text("utf-8", "replace").strip(), 2000)
        return ""


def create_host_listener() -> tuple[Path, socket.socket]:
    """Create a private directory with a listening socket, and return both.

    TMPDIR is ignored: Ray creates sockets below this directory, and socket paths are limited to about 100 bytes.
    """
    directory = Path(tempfile.mkdtemp(prefix="swarm-ray-", dir="/tmp"))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(directory / SOCKET_FILENAME))
    listener.listen(64)
    return directory, listener


def is_dashboard_address(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def check_cluster_reachable(address: str) -> None:
    """Raise `SwarmError` if `address` is malformed or no server is listening on it."""
    if address == "auto":
        return
    valid_forms = "`auto` or HOST:6379 on one of its nodes, or its dashboard's http://HOST:8265 from anywhere"
    try:
        parts = urlsplit(address if is_dashboard_address(address) else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if not (parts.hostname and port) or parts.username or (parts.path and not parts.scheme):
            raise ValueError(address)
        socket.create_connection((parts.hostname, port), CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        # The value is not quoted, since it may contain credentials.
        raise SwarmError(f"`address` is not that of a cluster. Give {valid_forms}.") from None
    except OSError as error:
        raise SwarmError(f"The cluster at {address} cannot be reached: {error}. Give {valid_forms}.") from None


def _get_warm_host_symlink(environ: Mapping[str, str]) -> Path:
    """Return the path of the symlink to the warm host's directory.

    Each installation has its own, since actors run the code of the installation that started them.
    """
    return get_user_state_directory(environ) / ("warm-" + hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12])


def build_host_environ(directory: Path, environ: Mapping[str, str], *, is_embedded: bool) -> dict[str, str]:
    """Return the host's environment variables. If `is_embedded`, also create its auth token in `directory`."""
    inherited = {name: value for name, value in environ.items() if name in _INHERITED_VARIABLES}
    if not is_embedded:
        cluster_environ = {name: value for name, value in environ.items() if name == "HOME" or name.startswith("RAY_")}
        return inherited | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"} | cluster_environ
    (directory / TOKEN_FILENAME).write_text(secrets.token_hex(32), "ascii")
    # With this file in its HOME, Ray treats the cluster as launched by `ray up` and does not probe cloud metadata.
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n", "ascii")
    return (
        inherited
        | _EMBEDDED_RAY_ENVIRON
        | {"HOME": str(directory), "RAY_AUTH_TOKEN_PATH": str(directory / TOKEN_FILENAME)}
        # Compiling the secret rules takes seconds, so their cache must outlive the private HOME.
        | {"KF_RULE_CACHE_DIR": str(user_cache_path("kingfisher") / "rule-cache")}
    )
