"""Restores the secrets in files that an external agent wrote back after its model had read them masked."""

import os
import stat
from pathlib import Path

from swarm_ray.policy.secret_masking import SECRET_MASK, SecretMasker
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.checkpoints import get_file_stat
from swarm_ray.workspace.git import Git


@wrap_in_thread
def restore_masked_files(git: Git, root: Path, base: str, commit: str, masker: SecretMasker) -> None:
    """Restore each masked line in the files under `root` that `commit` changed, from their versions in `base`.

    Raises `RefusedError` if a line that contains a mask is not in `base`.
    """
    for path in git.diff_trees(base, commit):
        file_stat = get_file_stat(root, path)
        if not (file_stat and stat.S_ISREG(file_stat.st_mode)):
            continue
        file = root / path
        text = os.fsdecode(file.read_bytes())
        if SECRET_MASK not in text:
            continue
        try:
            restored_text = masker.restore_secrets(text, os.fsdecode(git.read_file(base, path) or b""))
        except RefusedError as error:
            raise RefusedError(f"{path}: {error}") from None
        file.unlink()  # It may be a hard link.
        file.write_bytes(os.fsencode(restored_text))
        file.chmod(stat.S_IMODE(file_stat.st_mode))
