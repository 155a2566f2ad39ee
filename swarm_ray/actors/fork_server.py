"""The process from which an embedded cluster's workers are forked, on request from `worker_launcher`.

It imports Ray, the actors' code and the most common model SDK once, while Ray starts. The workers share those pages,
which saves each of them seconds of CPU time and over 100 MB. Ray's dashboard starts its own modules in the same way.
Nothing that is imported here may start a thread or open a connection at import time.
"""

import json
import os
import runpy
import signal
import socket
import sys

from swarm_ray.actors.worker_launcher import ACKNOWLEDGEMENT
from swarm_ray.utils.garbage_collection import freeze_imported_objects


def preload_modules() -> None:
    with freeze_imported_objects():
        import ray._private.workers.default_worker

        import swarm_ray.actors.actor_classes
        import swarm_ray.blackboard.run_registry
        import swarm_ray.roles.worker_process

        # The first call locates `argv`, which fails once the environment has been replaced.
        ray._raylet.getproctitle()  # type: ignore[attr-defined]
        swarm_ray.models.preload_sdks(())


def fork_workers(listener: socket.socket) -> socket.socket:
    """Fork a process for each connection to `listener`. Return only in that process, with its connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def run_worker_script(connection: socket.socket) -> None:
    """Run the script that the launcher requests on `connection`, with the launcher's arguments and environment."""
    with connection.makefile("rb") as stream:
        sys.argv, environ = json.loads(stream.readline())
    os.environ.clear()
    os.environ.update(environ)
    os.setpgid(0, 0)  # The raylet kills a worker's process group when the worker exits.
    connection.sendall(ACKNOWLEDGEMENT)
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    preload_modules()
    run_worker_script(fork_workers(listener))


if __name__ == "__main__":
    main()
