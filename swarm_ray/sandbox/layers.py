"""Setup layers: the stored results of setup commands, cached per node."""

import filecmp
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from swarm_ray.sandbox.dependencies import DependencyDirectory, find_dependency_directories
from swarm_ray.sandbox.generated_files import iter_relative_paths
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.state_paths import HIDDEN_DIRECTORY_NAME


@dataclass(frozen=True)
class SetupLayer:
    """The home directory, dependency directories and generated files that one run of setup produced.

    The layer is outdated for a commit that changes one of `input_paths`.
    """

    directory: Path
    dependencies: tuple[DependencyDirectory, ...] = ()
    input_paths: frozenset[str] = frozenset()

    @property
    def home_directory(self) -> Path:
        return self.directory / HIDDEN_DIRECTORY_NAME / "home"

    @property
    def dependencies_directory(self) -> Path:
        return self.directory / HIDDEN_DIRECTORY_NAME / "files"

    @property
    def generated_files_directory(self) -> Path:
        return self.directory / HIDDEN_DIRECTORY_NAME / "leftovers"

    @property
    def modified_files_directory(self) -> Path:
        """Setup's versions of the committed files that it modified."""
        return self.directory / HIDDEN_DIRECTORY_NAME / "modified"

    @property
    def input_record_path(self) -> Path:
        return self.directory / "inputs.json"

    @property
    def access_record_path(self) -> Path:
        return self.directory / "accessed.json"

    @property
    def reuse_record_path(self) -> Path:
        return self.directory / "reuse.json"

    @property
    def lock_path(self) -> Path:
        return self.directory.with_suffix(".lock")

    @property
    def build_record_path(self) -> Path:
        return self.directory / "compiled.json"

    @property
    def completion_marker_path(self) -> Path:
        """The file written last. It contains the setup's working directory."""
        return self.directory / "origin"

    def read_access_record(self) -> tuple[set[str], bool]:
        """Return the project's files that setup read or modified, and whether it wrote build output among them."""
        paths, has_build_output = json.loads(self.access_record_path.read_text())
        return set(paths), has_build_output

    def read_last_run_id(self) -> str:
        """Return the id of the last run that used this layer, or "" if none is recorded."""
        with suppress(FileNotFoundError):
            return (self.directory / "run").read_text()
        return ""

    def get_last_use_time(self) -> float:
        with suppress(FileNotFoundError):
            return (self.directory / "run").stat().st_mtime
        return 0

    def load_dependencies(self, run_id: str) -> SetupLayer:
        """Return this layer with `dependencies` and `input_paths` read from disk, and mark it as used by `run_id`."""
        (self.directory / "run").write_text(run_id)
        project_root = Path(self.completion_marker_path.read_text())
        dependencies = tuple(find_dependency_directories(self.dependencies_directory, project_root))
        return SetupLayer(self.directory, dependencies, frozenset(json.loads(self.input_record_path.read_text())))

    def link_identical_files(self, base_layer: SetupLayer) -> None:
        """Replace each file that is identical in `base_layer` with a hard link, so that it is stored once."""
        for path in iter_relative_paths(self.directory):
            file = self.directory / path
            base_file = base_layer.directory / path
            with suppress(OSError):
                if (
                    len(path.parts) > 1
                    and file.is_file(follow_symlinks=False)
                    and base_file.resolve() == base_file
                    and file.stat().st_mode == base_file.stat().st_mode
                    and filecmp.cmp(file, base_file, shallow=False)
                ):
                    os.link(base_file, self.directory / "link")
                    (self.directory / "link").replace(file)

    def write_completion_marker(self, project_root: Path) -> None:
        write_file_atomically(self.completion_marker_path, bytes(project_root))
