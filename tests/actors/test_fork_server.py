"""The fork server and its launcher, with a short script in place of Ray's worker."""

import json
import socket
import subprocess
import sys

import pytest

from swarm_ray.actors.worker_launcher import has_runtime_environment, request_worker

SERVER_PROGRAM = """
import socket, sys
from swarm_ray.actors.fork_server import fork_workers, run_worker_script
run_worker_script(fork_workers(socket.socket(fileno=int(sys.argv[1]))))
"""
WORKER_PROGRAM = """
import json, os, subprocess, sys
facts = {
    "arguments": sys.argv[1:],
    "variable": os.environ["WORKER_VARIABLE"],
    "leads_process_group": os.getpgrp() == os.getpid(),
    "child_exit_code": subprocess.call(["sh", "-c", "exit 3"]),
}
print(json.dumps(facts))
"""


@pytest.fixture
def listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The absolute path could exceed the limit for a socket.
    with socket.create_server("fork.sock", family=socket.AF_UNIX) as listener:
        yield listener


def test_each_worker_gets_its_launchers_arguments_and_environment(listener, tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text(WORKER_PROGRAM)
    command = [sys.executable, "-c", SERVER_PROGRAM, str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()], stdout=subprocess.PIPE) as server:
        try:
            for name in ("first", "second"):
                monkeypatch.setenv("WORKER_VARIABLE", name)
                with request_worker("fork.sock", ["worker.py", name]) as connection:
                    assert connection.recv(1) == b""  # The worker has exited.
                assert json.loads(server.stdout.readline()) == {
                    "arguments": [name],
                    "variable": name,
                    "leads_process_group": True,
                    "child_exit_code": 3,
                }
        finally:
            server.kill()


def test_request_fails_at_once_if_fork_server_has_exited(listener):
    listener.close()

    assert request_worker("fork.sock", ["worker.py"]) is None


@pytest.mark.parametrize(
    ("arguments", "expected"), [([], False), (["--runtime-env-hash=0"], False), (["--runtime-env-hash=-170"], True)]
)
def test_runtime_environment_is_detected_by_its_hash(arguments, expected):
    assert has_runtime_environment(arguments) == expected


def test_preloaded_modules_start_no_thread():
    program = """
import psutil
from swarm_ray.actors.fork_server import preload_modules
preload_modules()
print(psutil.Process().num_threads())
"""

    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"
