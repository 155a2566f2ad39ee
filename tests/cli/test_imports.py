"""Read-only commands import only what they use, since imports take most of their time."""

import subprocess
import sys

from swarm_ray.api.state_access import trust_state_directory
from tests.in_process import start_run  # noqa: F401

SLOW_MODULES = {"ray", "yaml", "filelock", "swarm_ray.api.swarm", "swarm_ray.workspace.checkouts"}
PROGRAM = """
import atexit, sys
from swarm_ray.cli import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""


async def test_status_does_not_import_modules_that_execute_runs(start_run, workspace, cold_environ):  # noqa: F811
    run = await start_run([{"name": "empty"}])
    await run.wait_for_end()
    trust_state_directory(workspace, cold_environ)

    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, "status"], cwd=workspace, env=cold_environ, capture_output=True, text=True
    )

    assert "completed" in process.stdout
    assert SLOW_MODULES & set(process.stderr.split()) == set()
