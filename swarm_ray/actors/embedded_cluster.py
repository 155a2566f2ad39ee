"""Start Ray on this machine, with only the processes that swarm-ray uses.

`ray.init` exposes none of these options, so they are set through Ray's internals. Ray's minor version is pinned.
"""

import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private import parameter, ray_constants, services

from swarm_ray.actors import worker_launcher

OBJECT_STORE_BYTES = 256 * 2**20
# Each module is a process of 20 MB. Those of Ray Data, Serve and Train are left out.
DASHBOARD_MODULES = ("EventHead", "JobHead", "MetricsHead", "NodeHead", "ReportHead", "StateHead", "UsageStatsHead")


def start_embedded_cluster(directory: Path) -> Any:
    """Start a cluster whose files are in the private `directory`, and return the context of `ray.init`."""
    can_fork = sys.platform == "linux"  # The system libraries of macOS are not fork-safe.
    if can_fork:
        _start_fork_server(directory / "fork.sock")
    vars(parameter)["RayParams"] = partial(
        parameter.RayParams,
        worker_path=worker_launcher.__file__ if can_fork else None,
        dashboard_agent_listen_port=0,  # A second cluster on the default port cannot run jobs.
        no_monitor=True,  # The autoscaler.
        include_log_monitor=False,  # type: ignore[arg-type]  # It serves only `log_to_driver`.
    )
    vars(services)["start_ray_process"] = partial(_start_ray_process, services.start_ray_process)
    return ray.init(
        "local",
        logging_level=logging.ERROR,
        log_to_driver=False,
        object_store_memory=OBJECT_STORE_BYTES,
        dashboard_host="127.0.0.1",
        _node_ip_address="127.0.0.1",
        _temp_dir=str(directory / "ray"),
    )


def _start_fork_server(socket_path: Path) -> None:
    """Start the fork server without waiting for its imports. Requests wait in the socket's backlog."""
    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", "swarm_ray.actors.fork_server", str(listener.fileno())]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])
    os.environ[worker_launcher.SOCKET_VARIABLE] = str(socket_path)


def _start_ray_process(
    start_process: Callable[..., Any], command: list[str], process_type: str, *args: Any, **options: Any
) -> Any:
    if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
        command = [*command, f"--modules-to-load={','.join(DASHBOARD_MODULES)}"]
    return start_process(command, process_type, *args, **options)
