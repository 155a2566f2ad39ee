"""The file operations before and after the setup commands of a layer. All of them block."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from swarm_ray.sandbox import pnpm_state, setup_inputs
from swarm_ray.sandbox.backend import Backend
from swarm_ray.sandbox.command_spec import CommandSpecBuilder
from swarm_ray.sandbox.compiled_extensions import write_build_record
from swarm_ray.sandbox.dependencies import find_dependency_directories
from swarm_ray.sandbox.generated_files import iter_relative_paths, save_generated_files
from swarm_ray.sandbox.installed_copies import convert_to_editable_installs
from swarm_ray.sandbox.layers import SetupLayer
from swarm_ray.sandbox.relocate import relocate_dependency
from swarm_ray.sandbox.trees import is_path_available, remove_path
from swarm_ray.utils.errors import SwarmError

LAYER_FORMAT_VERSION = 4


class PreparedTree(NamedTuple):
    """The paths that a scratch tree had before setup, and the modification times of its regular files."""

    original_paths: set[Path]
    modification_times: setup_inputs.ModificationTimes


class LayerBuilder:
    """Prepares a scratch tree for setup commands, and stores their results below `layers_directory`."""

    def __init__(
        self, backend: Backend, spec_builder: CommandSpecBuilder, workspace: Path, layers_directory: Path
    ) -> None:
        self._backend = backend
        self._spec_builder = spec_builder
        self._workspace = workspace
        self._layers_directory = layers_directory

    def locate_layer(self, commands: Sequence[str], cache_key: str) -> SetupLayer:
        """Return the layer, built or not, for `commands` and the current state of the user's installed packages."""
        versions = [
            (dependency.relative_path, dependency.modification_times) for dependency in self._spec_builder.dependencies
        ]
        identity = repr(
            (LAYER_FORMAT_VERSION, cache_key, list(commands), self._backend.name, self._workspace, versions)
        )
        return SetupLayer(self._layers_directory / hashlib.sha256(identity.encode()).hexdigest()[:16])

    def prepare_tree(
        self, layer: SetupLayer, tree: Path, base_layer: SetupLayer | None, *, has_commands: bool
    ) -> PreparedTree:
        """Copy the user's dependency directories into `tree`, where setup may modify them, and reset `layer`.

        With a `base_layer`, its dependency directories and home directory are copied instead. Without commands, only
        virtual environments with an installed copy of the project are needed, and their files are hard-linked.
        """
        original_paths = set(iter_relative_paths(tree))
        remove_path(layer.directory)
        layer.home_directory.mkdir(parents=True, exist_ok=True)
        copy_function = shutil.copy2 if has_commands else _link_or_copy_file
        dependencies = self._spec_builder.dependencies if has_commands else self._spec_builder.venvs_with_installed_copy
        if base_layer:
            dependencies = list(base_layer.dependencies)
            with suppress(shutil.Error):  # Sockets and FIFOs cannot be copied.
                shutil.copytree(base_layer.home_directory, layer.home_directory, symlinks=True, dirs_exist_ok=True)
        for dependency in dependencies:
            target = tree / dependency.relative_path
            if target.parent.is_dir() and is_path_available(tree, dependency.relative_path):
                remove_path(target)
                if self._backend.supports_mounts:
                    shutil.copytree(dependency.source_path, target, symlinks=True, copy_function=copy_function)
                else:
                    relocate_dependency(dependency, tree, copy_function=copy_function)
        if base_layer is None:
            pnpm_state.remove_state_files(dependencies, tree)
        return PreparedTree(original_paths, setup_inputs.reset_access_times(tree, original_paths))

    def save_layer(
        self,
        layer: SetupLayer,
        tree: Path,
        prepared_tree: PreparedTree,
        commands: Sequence[str],
        base_layer: SetupLayer | None,
    ) -> None:
        """Store the files that setup added to `tree` in `layer`, and mark the layer complete.

        Raises `SwarmError` if checks would import an installed copy of the project from a Python installation outside
        the project.
        """
        original_paths, modification_times = prepared_tree
        read_paths, modified_paths = setup_inputs.list_accessed_files(tree, modification_times)
        setup_inputs.copy_regular_files(tree, layer.modified_files_directory, modified_paths)
        pnpm_state.restore_state_files(self._spec_builder.dependencies, tree)
        dependencies = find_dependency_directories(tree, tree)
        has_isolated_venv = any(dependency.is_isolated_venv for dependency in dependencies)
        if not has_isolated_venv and (dist_info := self._spec_builder.external_installed_copy):
            raise SwarmError(
                f"{dist_info} is an installed copy of this project, and checks would test it instead of the new code. "
                "Install the project there with `pip install -e`, uninstall it, or give the project a .venv."
            )
        sandbox_path = self._spec_builder.get_sandbox_path(tree)
        built_paths = convert_to_editable_installs(tree, original_paths, sandbox_path, self._workspace)
        write_build_record(layer.build_record_path, tree, original_paths, built_paths)
        for dependency in dependencies:
            if dependency.source_path == tree / dependency.relative_path:  # A symlink could point anywhere on the host.
                target = layer.dependencies_directory / dependency.relative_path
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(dependency.source_path, target)
        save_generated_files(tree, original_paths, layer.generated_files_directory)
        has_build_output = bool(modified_paths) or setup_inputs.contains_build_output(
            layer.generated_files_directory, commands
        )
        input_paths = setup_inputs.select_input_paths(
            commands, modification_times, read_paths, modified_paths, has_build_output=has_build_output
        )
        accessed_paths = sorted(
            map(str, {*(modification_times if read_paths is None else read_paths), *modified_paths})
        )
        layer.access_record_path.write_text(json.dumps([accessed_paths, has_build_output]))
        layer.input_record_path.write_text(json.dumps(input_paths if commands else []))
        if base_layer:
            layer.link_identical_files(base_layer)
        layer.write_completion_marker(sandbox_path)


def _link_or_copy_file(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
