"""The secrets that are masked in every run, whatever it is granted: its API keys, and those in the project's files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from swarm_ray.policy.secret_masking import Secret, SecretMasker
from swarm_ray.policy.secret_tokens import consists_of_words
from swarm_ray.schema.settings import Settings
from swarm_ray.workspace.secret_index import find_snapshot_credentials

MIN_RANDOM_KEY_LENGTH = 8
MIN_WORD_KEY_LENGTH = 16  # Local servers accept placeholders such as "not-needed".


def build_run_masker(settings: Settings, environ: Mapping[str, str], store_path: Path, snapshot: str) -> SecretMasker:
    """Return a masker for the API keys in `environ` and the credentials in the commit `snapshot`. Blocks."""
    return SecretMasker(
        secrets=find_api_keys(settings, environ), project_secrets=find_snapshot_credentials(store_path, snapshot)
    )


def find_api_keys(settings: Settings, environ: Mapping[str, str]) -> tuple[Secret, ...]:
    """Return the values of the variables named `*API_KEY`, and of those that an `api_key_env` setting names."""
    configured_names = set(_iter_key_variables(settings.model_dump()))
    keys = (
        Secret(name, value.strip())
        for name, value in environ.items()
        if name.endswith("API_KEY") or name in configured_names
    )
    return tuple(
        key
        for key in keys
        if "\n" not in key.value
        and len(key.value) >= (MIN_WORD_KEY_LENGTH if consists_of_words(key.value) else MIN_RANDOM_KEY_LENGTH)
    )


def _iter_key_variables(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _iter_key_variables(value)
        elif name == "api_key_env" and isinstance(value, str):
            yield value
