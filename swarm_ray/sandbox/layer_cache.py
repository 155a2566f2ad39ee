"""The setup layers of one node: which of them a later run can reuse, and which are removed. All functions block."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from swarm_ray.policy.manifests import MANIFEST_PATH_PATTERN
from swarm_ray.sandbox.layers import SetupLayer
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.file_locks import acquire_lock
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.hashing import compute_digest

MAX_OTHER_LAYER_COUNT = 2  # Layers of earlier runs whose setup commands differ from the current ones.
# Installers read these files if they exist, so a new one invalidates a layer.
_OPTIONAL_INPUT_PATTERN = re.compile(r"^\.[^/]+$|\.patch$")


class ProjectFiles(msgspec.Struct, frozen=True):
    """What setup could see of a project: the mode and blob id of each path, and the user's HEAD."""

    versions_by_path: Mapping[str, tuple[str, str]]
    user_head_commit: str


class _ReuseRecord(msgspec.Struct, frozen=True):
    """The digests of a layer's commands, of everything outside the project that they depend on, and of their inputs."""

    commands_digest: str
    environment_digest: str
    input_digest: str


class LayerCache:
    """The layers below `directory`. Each records the last run that used it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def list_layers(self) -> list[SetupLayer]:
        """Return the complete and incomplete layers, most recently used first."""
        layers = [SetupLayer(path) for path in self._directory.glob("*") if path.is_dir()]
        return sorted(layers, key=SetupLayer.get_last_use_time, reverse=True)

    def find_reusable_layer(self, environment_digest: str, files: ProjectFiles, run_id: str) -> SetupLayer | None:
        """Return a layer that was built in the same environment from the same inputs, and assign it to `run_id`."""
        for layer in self.list_layers():
            if (record := _read_reuse_record(layer)) and record.environment_digest == environment_digest:
                with acquire_lock(layer.lock_path), suppress(FileNotFoundError):  # It was just removed.
                    if layer.completion_marker_path.exists() and record.input_digest == _digest_inputs(layer, files):
                        return layer.load_dependencies(run_id)
        return None

    def publish_layer(
        self, layer: SetupLayer, commands: Iterable[str], environment_digest: str, files: ProjectFiles
    ) -> None:
        """Make `layer`, which `commands` built from `files`, available to `find_reusable_layer`."""
        record = _ReuseRecord(compute_digest(*commands), environment_digest, _digest_inputs(layer, files))
        write_file_atomically(layer.reuse_record_path, msgspec.json.encode(record))

    def remove_superseded_layers(self, commands: Iterable[str], run_id: str) -> None:
        """Remove the layers unused by `run_id`, except the newest `MAX_OTHER_LAYER_COUNT` with other `commands`."""
        commands_digest = compute_digest(*commands)
        other_layers = [
            layer
            for layer in self.list_layers()
            if (record := _read_reuse_record(layer)) and record.commands_digest != commands_digest
        ]
        kept_layers = other_layers[:MAX_OTHER_LAYER_COUNT]
        self.remove_layers(lambda layer: layer in kept_layers or layer.read_last_run_id() == run_id)

    def remove_layers(self, should_keep: Callable[[SetupLayer], bool]) -> None:
        """Remove each layer that is not being built and for which `should_keep`, called with its lock, is false."""
        for layer in self.list_layers():
            with suppress(SwarmError), acquire_lock(layer.lock_path, timeout=0):
                if not should_keep(layer):
                    layer.completion_marker_path.unlink(missing_ok=True)
                    force_remove_path(layer.directory, ignore_errors=True)


def get_file_group(path: str) -> tuple[str, str]:
    """Return the top-level directory of `path`, which is empty for a top-level file, and its suffix."""
    return path[: path.find("/") + 1], PurePosixPath(path).suffix


def _read_reuse_record(layer: SetupLayer) -> _ReuseRecord | None:
    try:
        return msgspec.json.decode(layer.reuse_record_path.read_bytes(), type=_ReuseRecord)
    except FileNotFoundError, msgspec.DecodeError:
        return None


def _digest_inputs(layer: SetupLayer, files: ProjectFiles) -> str:
    """Return a digest of the parts of `files` that could change the result of the setup that built `layer`.

    Access times show only which files were read. So the names that setup may have listed count too: every name if it
    wrote into the project, and otherwise the top-level directories and the names that resemble a file that it read.
    """
    accessed_paths, has_build_output = layer.read_access_record()
    groups = {get_file_group(path) for path in accessed_paths if not MANIFEST_PATH_PATTERN.search(path)}
    directories = {directory for directory, _ in groups}
    parts = {files.user_head_commit if has_build_output else ""}
    for path, version in files.versions_by_path.items():
        directory = path[: path.find("/") + 1]
        if path in accessed_paths or MANIFEST_PATH_PATTERN.search(path) or _OPTIONAL_INPUT_PATTERN.search(path):
            parts.add(" ".join((*version, path)))
        elif has_build_output or (directory in directories and get_file_group(path) in groups):
            parts.add(path)
        parts.add(directory)
    return compute_digest(*sorted(parts))
