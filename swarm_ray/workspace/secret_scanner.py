"""Prevents granted secrets and API keys, whole or truncated, from being written to the git store."""

import mmap
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from swarm_ray.policy.secret_fragments import list_search_blocks
from swarm_ray.policy.secret_masking import Secret, SecretMasker, contains_secret, find_fragments, mask_values
from swarm_ray.workspace.git import Git

_MAX_SECRETS_PER_FINDING = 5
_MAX_REPORTED_FINDINGS = 20
_REMEDIATION_HINT = "A secret is never committed: read it when the code runs, and keep files that need it in $TMPDIR."


class SecretScanner:
    """Finds and masks the secrets that the files under `root` add, relative to commit `base`."""

    def __init__(self, git: Git, base: str, root: Path, masker: SecretMasker) -> None:
        self.findings: list[str] = []
        self._git = git
        self._base = base
        self._root = root
        self._masker = masker
        self._base_paths_by_value: dict[str, set[str]] = {}

    def sanitize_file(self, path: str) -> bool:
        """Mask the secrets that the file at `path` adds, record a finding, and return whether it may be committed.

        The file must not be committed if its path or its symlink target contains a secret.
        """
        if not self._masker.secrets:
            return True
        file = self._root / path
        file_stat = file.lstat()
        path_and_target = f"{path}\n{file.readlink()}" if stat.S_ISLNK(file_stat.st_mode) else path
        if self._record_new_secrets(path, path_and_target, self._masker.secrets):
            return False
        if stat.S_ISREG(file_stat.st_mode) and file_stat.st_size:
            with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                matched_secrets = [
                    secret
                    for secret in self._masker.secrets
                    if any(data.find(os.fsencode(block)) >= 0 for block in list_search_blocks(secret.value))
                ]
            text = os.fsdecode(file.read_bytes()) if matched_secrets else ""
            if new_secrets := self._record_new_secrets(path, text, matched_secrets):
                text = mask_values(text, (), tuple(secret.value for secret in new_secrets))
                file.unlink()  # It may be a hard link to the user's own file.
                file.write_bytes(os.fsencode(text))
                file.chmod(stat.S_IMODE(file_stat.st_mode))
        return True

    def has_new_secret(self, path: str, content: bytes) -> bool:
        """Return whether committing `content` at `path` would leak a secret."""
        if not self._masker.secrets:
            return False
        text = f"{path}\n{os.fsdecode(content)}"
        return any(self._is_leaked(secret, path, text) for secret in self._masker.secrets)

    def _record_new_secrets(self, path: str, text: str, secrets: Iterable[Secret]) -> list[Secret]:
        """Return the `secrets` that `text` adds to `path`, and record a finding for them."""
        if new_secrets := [secret for secret in secrets if self._is_leaked(secret, path, text)]:
            descriptions = list(dict.fromkeys(map(str, new_secrets)))
            summary = ", ".join(descriptions[:_MAX_SECRETS_PER_FINDING])
            if len(descriptions) > _MAX_SECRETS_PER_FINDING:
                summary += f" and {len(descriptions) - _MAX_SECRETS_PER_FINDING} more"
            self.findings.append(f"{self._masker.mask_secrets(path)} holds {summary}.")
        return new_secrets

    def _is_leaked(self, secret: Secret, path: str, text: str) -> bool:
        """Return whether `text`, the new content of `path`, adds `secret` or a fragment of it."""
        if contains_secret(text, secret.value):
            return self._is_new_secret(secret, path)
        if not (fragments := find_fragments(text, secret.value)):
            return False
        base_text = os.fsdecode(self._git.read_file(self._base, path) or b"")
        return any(fragment not in base_text for fragment in fragments) and self._is_new_secret(secret, path)

    def _is_new_secret(self, secret: Secret, path: str) -> bool:
        """Return whether committing `secret` in `path` would leak it.

        A value that the project's files already contain, such as a development default, may be repeated.
        """
        if secret.value not in self._base_paths_by_value:
            pattern = os.fsencode(secret.value)
            output = self._git.run(
                "grep", "-lzF", "-f", "-", self._base, "--", stdin=pattern, allowed_exit_codes=(0, 1)
            )
            names = (name.partition(":")[2] for name in os.fsdecode(output).split("\0")[:-1])
            self._base_paths_by_value[secret.value] = {
                name
                for name in names
                if contains_secret(os.fsdecode(self._git.read_file(self._base, name) or b""), secret.value)
            }
        base_paths = self._base_paths_by_value[secret.value]
        return path not in base_paths and base_paths <= {secret.source_file}

    @property
    def violations(self) -> list[str]:
        """The findings as error messages, followed by a hint on how to fix them."""
        return [*self.findings[:_MAX_REPORTED_FINDINGS], _REMEDIATION_HINT] if self.findings else []
