"""The script that an embedded raylet runs in place of Ray's `default_worker.py`. It asks the fork server for a worker.

It imports only the standard library, since its start-up time is added to that of every actor.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

SOCKET_VARIABLE = "SWARM_RAY_FORK_SERVER_SOCKET"
ACKNOWLEDGEMENT = b"+"


def has_runtime_environment(arguments: list[str]) -> bool:
    """Return whether the worker's `arguments` name a Ray runtime environment, which can change its packages."""
    return any(argument.startswith("--runtime-env-hash=") and not argument.endswith("=0") for argument in arguments)


def request_worker(socket_path: str, arguments: list[str]) -> socket.socket | None:
    """Return a connection that closes when the forked worker exits, or None if the fork server is unavailable."""
    connection = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        connection.connect(socket_path)
        connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        if connection.recv(1) == ACKNOWLEDGEMENT:
            return connection
    connection.close()
    return None


def main() -> None:
    ray_spec = find_spec("ray")
    assert ray_spec
    script = Path(str(ray_spec.origin)).with_name("_private") / "workers" / "default_worker.py"
    arguments = [str(script), *sys.argv[1:]]
    if not has_runtime_environment(arguments) and (
        connection := request_worker(os.environ[SOCKET_VARIABLE], arguments)
    ):
        # The raylet's child must live as long as the worker. A shell waits in 0.2 MB, and Python in 5 MB.
        os.dup2(connection.fileno(), 0)
        os.execv("/bin/sh", ["sh", "-c", "read _"])
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main()
