"""Run a CUDA command in each sandbox backend with `gpus: 1`, with and without a memory quota.

    python scripts/check_gpu.py [COMMAND...]

The default command needs PyTorch in the `python3` on PATH. Exits with 1 if a command fails in an available backend.
"""

import asyncio
import os
import sys
import tempfile
from itertools import product
from pathlib import Path

from swarm_ray.sandbox import Sandbox, SandboxUnavailableError
from swarm_ray.schema.plan import Grants, Resources
from swarm_ray.schema.settings import SandboxKind

DEFAULT_COMMAND = """python3 -c 'import torch; x = torch.ones(999, 999, device="cuda"); print((x @ x).max().item())'"""
BACKENDS: tuple[SandboxKind, ...] = ("bubblewrap", "landlock", "none")
QUOTAS = ({"gpus": 1}, {"gpus": 1, "memory": "4GiB"})
TIMEOUT_SECONDS = 120


async def count_failures(commands: list[str], directory: Path) -> int:
    """Print the result of each of `commands` for each backend and quota, and return the number that failed."""
    workspace, state_directory, tree = (directory / name for name in ("workspace", "state", "tree"))
    for path in (workspace, state_directory, tree):
        path.mkdir()
    failure_count = 0
    for kind in BACKENDS:
        try:
            sandbox = Sandbox(kind, workspace, state_directory, os.environ)
        except SandboxUnavailableError as error:
            print(f"{kind}: unavailable: {error}")
            continue
        for command, quota in product(commands, QUOTAS):
            result = await sandbox.run(
                command, tree, grants=Grants(), timeout=TIMEOUT_SECONDS, quota=Resources.model_validate(quota)
            )
            print(f"{kind} {quota} `{command[:30]}`: exit code {result.exit_code} {result.stop_reason}")
            print(f"    {result.output.strip()[-400:]}", flush=True)
            if result.exit_code:
                failure_count += 1
    return failure_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        has_failures = asyncio.run(count_failures(sys.argv[1:] or [DEFAULT_COMMAND], Path(temporary_directory))) > 0
    sys.exit(1 if has_failures else 0)
