"""Keeps the changes that `git stash` removed from the disk in a task's checkpoints."""

import tempfile
from pathlib import Path

from swarm_ray.workspace.git import SYMLINK_MODE, Blob, Git


def merge_stashed_version(git: Git, reverted: Blob, stashed: Blob, later: Blob, later_content: bytes) -> Blob:
    """Return a stored blob with the changes from `reverted` to both `stashed` and `later`.

    `later` takes precedence on lines that both changed, and in a binary file or a symlink.
    """
    content = later_content
    if SYMLINK_MODE not in (reverted.mode, stashed.mode, later.mode):
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, name) for name in ("later", "reverted", "stashed")]
            for path, version in zip(paths, [later_content, *git.read_blobs([reverted.id, stashed.id])], strict=True):
                path.write_bytes(version)
            result = git.run_unchecked("merge-file", "--stdout", "--ours", *map(str, paths))
        content = later_content if result.returncode else result.stdout
    return Blob(later.mode, git.run_for_text("hash-object", "-w", "--stdin", stdin=content))
