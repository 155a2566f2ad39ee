"""The host process: Ray's driver. It starts or joins a cluster, and assigns each run to an actor pool.

`HostClient.start_process` runs it as `python -m swarm_ray.actors.host`, in its own directory and session.
"""

import argparse
import asyncio
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.experimental import internal_kv

from swarm_ray import __version__
from swarm_ray.actors import node_discovery, protocol
from swarm_ray.actors.actor_pool import ActorPool
from swarm_ray.actors.embedded_cluster import start_embedded_cluster
from swarm_ray.actors.protocol import Cluster, RunNotLiveError
from swarm_ray.blackboard.messages import LaunchSpec
from swarm_ray.utils.errors import SwarmError

PAUSE_TIMEOUT_SECONDS = 30
JOIN_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class _HostedRun:
    launch: LaunchSpec
    pool: ActorPool
    task: asyncio.Task[str]


class HostServer:
    """Serve `HostClient` requests. `idle_event` is set while no run is executing."""

    def __init__(self, cluster: Cluster, idle_event: threading.Event) -> None:
        self._cluster = cluster
        self._idle_event = idle_event
        self._pools: list[ActorPool] = []  # Those that accept runs.
        self._runs: dict[str, _HostedRun] = {}  # By launch id.

    async def serve_requests(self, listener: socket.socket, *, create_idle_pool: bool) -> None:
        if create_idle_pool:
            self._pools.append(ActorPool({}))
        server = await asyncio.start_unix_server(
            partial(protocol.handle_connection, self._handle_request), sock=listener
        )
        await server.serve_forever()

    async def _handle_request(self, request: Any, reader: asyncio.StreamReader) -> object:
        match request:
            case ("describe",):
                return self._cluster
            case ("run", launch):
                return await self._execute_run(launch, reader)
            case ("steer", run_id, *command):
                launch_ids = (
                    key for key, run in reversed(self._runs.items()) if run.launch.run_directory.name == run_id
                )
                if (launch_id := next(launch_ids, None)) is None:
                    raise RunNotLiveError(run_id)
                await self._send_user_command(launch_id, *command)
            case ("warm_up",) if self._pools and not self._list_launches(self._pools[0]):
                await self._pools[0].preload_actors()
            case ("collect", prefix):
                return await asyncio.to_thread(_pop_packages, prefix)
            case ("pause_all",):
                await asyncio.gather(*(self._pause_run(key, "The cluster was shut down.") for key in self._runs))
        return None

    async def _execute_run(self, launch: LaunchSpec, reader: asyncio.StreamReader) -> str:
        """Execute `launch` on an actor pool, and pause the run if the client disconnects from `reader`."""
        launch_id = secrets.token_hex(8)
        pool = self._select_pool(launch)
        run_task = asyncio.create_task(pool.execute_run(launch_id, launch))
        disconnect_task = asyncio.create_task(_wait_for_disconnect(reader))
        self._runs[launch_id] = _HostedRun(launch, pool, run_task)
        self._idle_event.clear()
        try:
            await asyncio.wait([run_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            await self._pause_run(launch_id, "The run's driver process disconnected.")
            return await run_task
        finally:
            disconnect_task.cancel()
            del self._runs[launch_id]
            has_finished = run_task.done() and not run_task.cancelled() and run_task.exception() is None
            self._release_pool(pool, has_failed=not has_finished)
            if not self._runs:
                self._idle_event.set()

    def _select_pool(self, launch: LaunchSpec) -> ActorPool:
        """Return a pool that can execute `launch`, creating one if necessary.

        Python tools run inside the workers' processes, where they could read another run's API keys. Runs therefore
        share a pool only if they have the same tools. The runs of a group always do: the blackboard holds its limits.
        """
        for run in self._runs.values():
            if launch.group and run.launch.group == launch.group:
                return run.pool
        role_requirements = launch.pool_config.role_requirements
        for pool in self._pools:
            if pool.role_requirements == role_requirements and all(
                other.serialized_tools == launch.serialized_tools for other in self._list_launches(pool)
            ):
                return pool
        self._pools.append(ActorPool(role_requirements))
        return self._pools[-1]

    def _release_pool(self, pool: ActorPool, *, has_failed: bool) -> None:
        """Kill `pool` if it has no run left, unless it is the only healthy pool that reserves no resources."""
        is_idle = not self._list_launches(pool)
        other_pools = [other for other in self._pools if other is not pool]
        is_redundant = pool.role_requirements or any(not other.role_requirements for other in other_pools)
        if has_failed or (is_idle and is_redundant):
            self._pools = other_pools
        if is_idle and pool not in self._pools:
            pool.kill_actors()

    def _list_launches(self, pool: ActorPool) -> list[LaunchSpec]:
        return [run.launch for run in self._runs.values() if run.pool is pool]

    async def _send_user_command(self, launch_id: str, *command: str) -> None:
        """Forward `command` to the run. Raise `RunNotLiveError` if the run ends first."""
        run = self._runs[launch_id]
        run_id = run.launch.run_directory.name
        command_task = asyncio.create_task(run.pool.send_user_command(launch_id, run_id, *command))
        await asyncio.wait([command_task, run.task], return_when=asyncio.FIRST_COMPLETED)
        if command_task.cancel():
            raise RunNotLiveError(run_id)
        command_task.result()

    async def _pause_run(self, launch_id: str, reason: str) -> None:
        """Pause the run, if it is executing, and wait until it has stopped."""
        if (run := self._runs.get(launch_id)) and not run.task.done():
            with suppress(SwarmError):
                await self._send_user_command(launch_id, "pause", reason)
            await asyncio.wait([run.task])


def _pop_packages(prefix: str) -> dict[str, bytes]:
    """Remove and return the packages under `prefix` in Ray's key-value store, where the dashboard puts uploads."""
    packages = {}
    for key in internal_kv._internal_kv_list(prefix):
        packages[key.decode()] = internal_kv._internal_kv_get(key)
        internal_kv._internal_kv_del(key)
    return packages


async def _wait_for_disconnect(reader: asyncio.StreamReader) -> None:
    with suppress(ConnectionError):
        await reader.read()


def _exit_with_parent(idle_event: threading.Event) -> None:
    """Wait for the parent to close stdin, let its run pause, then kill the cluster and exit."""
    os.read(sys.stdin.fileno(), 1)
    idle_event.wait(PAUSE_TIMEOUT_SECONDS)
    protocol.kill_host(os.getpid(), Path.cwd())
    os._exit(0)


def _start_watchdog() -> subprocess.Popen[bytes]:
    """Start a process that kills this session when this process dies.

    Ray's reaper process does not kill Ray's agents, or workers that are still starting.
    """
    cleanup_code = f"from {protocol.__name__} import kill_process_session; kill_process_session({os.getpid()})"
    command = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", sys.executable, "-c", cleanup_code]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)


def _start_cluster() -> Any:
    try:
        return start_embedded_cluster(Path.cwd())
    except Exception as error:
        _exit_with_error(f"Ray did not start: {error}\nIf the machine is very busy, try again with `swarm-ray resume`.")


def _join_cluster(address: str) -> Any:
    """Connect to the cluster at `address`, or exit after `JOIN_TIMEOUT_SECONDS`.

    Without this timeout, Ray retries for minutes.
    """
    timeout_reason = (
        "no answer. From a machine that is not one of its nodes, give the dashboard's address: http://HOST:8265"
    )
    timer = threading.Timer(
        JOIN_TIMEOUT_SECONDS, _exit_with_error, [f"Ray could not join the cluster at {address}: {timeout_reason}"]
    )
    timer.start()
    try:
        return ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        _exit_with_error(f"Ray could not join the cluster at {address}: {error}")
    finally:
        timer.cancel()


def _exit_with_error(message: str) -> NoReturn:
    """Replace the host log with `message`, and exit. The client shows this log, so Ray's own output is dropped."""
    os.ftruncate(sys.stderr.fileno(), 0)
    os.pwrite(sys.stderr.fileno(), message.encode(errors="replace"), 0)
    os._exit(1)


def _describe_cluster(context: Any) -> Cluster:
    node_info = node_discovery.get_node_info(ray.get_runtime_context().get_node_id())
    return Cluster(
        dashboard_url=f"http://{context.dashboard_url}" if context.dashboard_url else "",
        token_file=protocol.get_token_path(os.environ),
        version=__version__,
        pid=os.getpid(),
        address=ray.get_runtime_context().gcs_address,
        metrics_url=f"http://{node_info['NodeManagerAddress']}:{node_info['MetricsExportPort']}/metrics",
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("listener", type=int)
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--address")
    options = parser.parse_args()
    listener = socket.socket(fileno=options.listener)
    listener.set_inheritable(False)
    idle_event = threading.Event()
    idle_event.set()
    if not options.warm:
        threading.Thread(target=_exit_with_parent, args=[idle_event], daemon=True).start()
    with _start_watchdog():
        cluster = _describe_cluster(_join_cluster(options.address) if options.address else _start_cluster())
        asyncio.run(HostServer(cluster, idle_event).serve_requests(listener, create_idle_pool=not options.address))


if __name__ == "__main__":
    main()
