"""Resolving the `expose` and `pass_env` grants, and finding the secrets in the files and variables that they name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from swarm_ray.policy import secret_detection
from swarm_ray.policy.secret_masking import Secret, SecretMasker, mask_values
from swarm_ray.policy.secret_rules import find_rule_matches
from swarm_ray.sandbox.toolchains import filter_outermost_paths
from swarm_ray.schema.plan import Grants
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.path_patterns import is_glob

MAX_SECRET_FILE_BYTES = 256 * 1024
MAX_NESTED_FILES = 200
RESERVED_DIRECTORY_NAMES = (".swarm", ".git")

type ExposedFile = tuple[Path, int, int, int]
"""Path, inode, change time and size."""


def resolve_exposed_paths(workspace: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the outermost existing paths that match `patterns`, relative to `workspace`.

    Raises `SwarmError` if a pattern is outside `workspace`, or in .swarm or .git.
    """
    matches: list[Path] = []
    for pattern in patterns:
        path = Path(os.path.normpath(workspace / pattern))
        if workspace not in path.parents or path.relative_to(workspace).parts[0] in RESERVED_DIRECTORY_NAMES:
            raise SwarmError(f'`expose` names "{pattern}". Name a file of your project, inside {workspace}.')
        matches += workspace.glob(str(path.relative_to(workspace))) if is_glob(pattern) else [path]
    relative_paths = filter_outermost_paths(path.relative_to(workspace) for path in matches if path.exists())
    return [path for path in relative_paths if path.parts[0] not in RESERVED_DIRECTORY_NAMES]


def build_secret_masker(grants: Grants, workspace: Path, environ: Mapping[str, str]) -> SecretMasker:
    """Return a masker for the granted values that must not appear in project files. Blocks while it reads files."""
    variable_secrets, variable_candidates = secret_detection.classify_variables(environ, grants.pass_env)
    files = tuple(_iter_exposed_files(grants, workspace))
    file_candidates, file_secrets = _scan_files(workspace, files) if files else (frozenset(), ())
    return SecretMasker(
        secrets=(*variable_secrets, *file_secrets),
        has_grants=bool(grants.expose) or any(name in environ for name in grants.pass_env),
        possible_secrets=file_candidates.union(variable_candidates),
    )


def iter_values_to_mask(grants: Grants, workspace: Path, environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the secrets and possible secrets. Output is never delivered, so a false positive there is harmless."""
    masker = build_secret_masker(grants, workspace, environ)
    yield from masker.values
    yield from _iter_possible_secrets(grants, environ, masker)


def mask_output(
    output: str, grants: Grants, workspace: Path, environ: Mapping[str, str], extra_secrets: Iterable[str]
) -> str:
    """Mask the values from `iter_values_to_mask`, `extra_secrets` and the matches of the rule set in `output`."""
    masker = build_secret_masker(grants, workspace, environ)
    candidates = (value for value in _iter_possible_secrets(grants, environ, masker) if value in output)
    values = chain(filter(secret_detection.is_maskable_value, candidates), find_rule_matches(output))
    return mask_values(output, values, (*masker.values, *extra_secrets))


def _iter_possible_secrets(grants: Grants, environ: Mapping[str, str], masker: SecretMasker) -> Iterator[str]:
    yield from secret_detection.find_possible_secrets_in_variables(environ, grants.pass_env)
    yield from secret_detection.find_possible_secrets_in_variables(grants.env, ())
    yield from masker.possible_secrets


def _iter_exposed_files(grants: Grants, workspace: Path) -> Iterator[ExposedFile]:
    """Yield the files that `grants` exposes: in a directory, its children and up to `MAX_NESTED_FILES` deeper paths."""
    for pattern in grants.expose:
        with suppress(SwarmError):  # An invalid pattern is reported by the command that uses it.
            for root in (workspace / path for path in resolve_exposed_paths(workspace, [pattern])):
                nested_paths = islice(chain(root.glob("*/*"), root.glob("*/*/*")), MAX_NESTED_FILES)
                for file in (root, *root.glob("*"), *nested_paths):
                    with suppress(OSError):
                        if file.is_file() and (stat_result := file.stat()).st_size <= MAX_SECRET_FILE_BYTES:
                            yield file, stat_result.st_ino, stat_result.st_ctime_ns, stat_result.st_size


@lru_cache(maxsize=8)
def _scan_files(workspace: Path, files: tuple[ExposedFile, ...]) -> tuple[frozenset[str], tuple[Secret, ...]]:
    """Return the possible secrets and the secrets in `files`.

    The result is cached for the whole tuple, since every command needs it and a directory may have thousands of files.
    """
    possible_secrets: set[str] = set()
    secrets: list[Secret] = []
    for file, *_ in files:
        with suppress(OSError, UnicodeError):
            text = file.read_text("utf-8-sig")
            classification = secret_detection.classify_file(text, str(file.relative_to(workspace)))
            possible_secrets |= classification.possible_secrets
            secrets += classification.credentials
    return frozenset(possible_secrets), tuple(secrets)
