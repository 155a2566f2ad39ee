"""Regenerating a lock file from its manifests, with the package manager that wrote it."""

import shlex
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from loguru import logger

from swarm_ray.schema.plan import Grants
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.workspace.checkpoints import get_file_stat, read_blob

LOCK_TIMEOUT_SECONDS = 600
_NPM_LOCK_COMMAND = "npm install --package-lock-only --ignore-scripts --no-audit --no-fund"
# Each command adds what the manifests require, and keeps the versions that are already locked.
LOCK_COMMANDS = {
    "uv.lock": "uv lock",
    "poetry.lock": "poetry lock",
    "pdm.lock": "pdm lock --update-reuse",
    "package-lock.json": _NPM_LOCK_COMMAND,
    "npm-shrinkwrap.json": _NPM_LOCK_COMMAND,
    "pnpm-lock.yaml": "pnpm install --lockfile-only --ignore-scripts",
    "yarn.lock": "yarn install --mode update-lockfile",
    "bun.lock": "bun install --lockfile-only --ignore-scripts",
    "Cargo.lock": "cargo update --workspace",
    "go.sum": "go mod tidy",
    "Gemfile.lock": "bundle lock",
}


async def regenerate_lock_files(node: NodeEnvironment, commit: str, paths: Sequence[str]) -> dict[str, bytes]:
    """Return the regenerated content of each lock file in `paths` at `commit`.

    The commands have the network. The result is empty if one fails, or writes a secret into its lock file.
    """
    sandbox = await node.load_sandbox()
    grants = node.get_grants(Grants(network=True))
    contents = {}
    async with node.open_environment(commit) as environment:
        tree = (await environment.prepare_checkout()).path
        for path in paths:
            file = PurePosixPath(path)
            result = await sandbox.run(
                f"cd {shlex.quote(f'./{file.parent}')} && {LOCK_COMMANDS[file.name]}",
                tree,
                grants=grants,
                timeout=LOCK_TIMEOUT_SECONDS,
                extra_secrets=environment.secret_masker.values,
                is_setup=bool(node.plan.setup_commands),
            )
            content = None if result.exit_code else await _read_regular_file(tree, path)
            text = (content or b"").decode(errors="replace")
            masked_text = await wrap_in_thread(sandbox.mask_secrets)(text, grants, environment.secret_masker.values)
            if content is None or masked_text != text:
                logger.info("{} could not be regenerated: {}", path, result.output)
                return {}
            contents[path] = content
    return contents


@wrap_in_thread
def _read_regular_file(tree: Path, path: str) -> bytes | None:
    file_stat = get_file_stat(tree, path)
    return read_blob(tree / path, file_stat)[1] if file_stat and not (tree / path).is_symlink() else None
