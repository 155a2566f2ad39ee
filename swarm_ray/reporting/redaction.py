"""Redact secrets from a run's text before it is displayed."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from swarm_ray.core.state import RunState
from swarm_ray.policy import secret_detection
from swarm_ray.policy.secret_masking import SECRET_MASK, mask_values
from swarm_ray.sandbox import granted_values
from swarm_ray.store import StateDirectory
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import escape_control_characters, truncate_middle
from swarm_ray.verification.run_secrets import find_api_keys
from swarm_ray.workspace.secret_index import find_snapshot_credentials


class Redactor:
    """Mask the values granted to a run, its API keys, and the credentials in its snapshot.

    Short values with non-secret names, such as MODE=test, are not masked: masking them would corrupt unrelated text.
    The log holds no secret from `expose` or `pass_env`, but a diff can contain a secret that was in the user's own
    files.
    """

    def __init__(self, state: RunState, workspace: Path) -> None:
        grants = state.plan.merge_grants(state.graph.env_and_file_grants)
        masker = granted_values.build_secret_masker(grants, workspace.resolve(), os.environ)
        self._credentials = (*masker.values, *(key.value for key in find_api_keys(state.settings, os.environ)))
        store_path = StateDirectory.from_workspace(workspace).git_directory
        if store_path.is_dir():
            with suppress(SwarmError, OSError):  # Without the snapshot, there is no diff to display.
                self._credentials += find_snapshot_credentials(store_path, state.start_event.snapshot)
        self._secret_values: set[str] = set()
        for plan_or_task in (state.plan, *(task_state.task for task_state in state.graph.tasks.values())):
            if env := plan_or_task.env:
                names = [
                    name for name, value in env.items() if len(value) >= secret_detection.MIN_UNNAMED_SECRET_LENGTH
                ]
                names += filter(secret_detection.SECRET_NAME_PATTERN.search, env)
                self._secret_values.update(
                    filter(
                        secret_detection.is_maskable_value,
                        secret_detection.find_possible_secrets_in_variables(env, names),
                    )
                )

    def __call__(self, text: str, limit: int = 20_000) -> str:
        """Return `text` masked, truncated to `limit` characters, and with control characters escaped."""
        return escape_control_characters(
            truncate_middle(mask_values(text, self._secret_values, self._credentials), limit)
        )

    def redact_value[T](self, value: T) -> T:
        """Return a copy of `value`, such as an event, with every string masked.

        Call this method before code that truncates text, which could split a secret so that it no longer matches.
        """
        if not (self._secret_values or self._credentials):
            return value
        redacted: object = value
        if isinstance(value, str):
            redacted = mask_values(value, self._secret_values, self._credentials)
        elif isinstance(value, tuple):
            redacted = tuple(map(self.redact_value, value))
        elif isinstance(value, Struct):
            redacted = replace(value, **{name: self.redact_value(field) for name, field in asdict(value).items()})
        return redacted  # type: ignore[return-value]

    def redact_json(self, value: object, key: str = "") -> object:
        """Return the JSON `value` with secrets masked.

        Every value under an `env` key is masked, because the current plan may no longer contain that value.
        """
        if isinstance(value, dict):
            return {name: SECRET_MASK if key == "env" else self.redact_json(item, name) for name, item in value.items()}
        return (
            [self.redact_json(item) for item in value] if isinstance(value, list | tuple) else self.redact_value(value)
        )
