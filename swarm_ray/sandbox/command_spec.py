"""Building the `CommandSpec` of one command from the user's workspace, environment and grants."""

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from swarm_ray.sandbox import environment, installed_copies, toolchains
from swarm_ray.sandbox.backend import CommandSpec
from swarm_ray.sandbox.dependencies import DependencyDirectory, find_dependency_directories
from swarm_ray.sandbox.external_program import ExternalProgram
from swarm_ray.sandbox.granted_values import resolve_exposed_paths
from swarm_ray.sandbox.layers import SetupLayer
from swarm_ray.sandbox.trees import is_path_available
from swarm_ray.schema.plan import Grants, Resources
from swarm_ray.utils.state_paths import get_workspace_cache_root

OVERLAY_VENV_SCRIPT = Path(__file__).with_name("overlay_venv.py")
PIP_INSTALL_PATTERN = re.compile(r"\bpip[\d.]*\s[^;&|]*\binstall\b")
RAY_PATH_VARIABLES = ("RAY_AUTH_TOKEN_PATH", "RAY_TMPDIR")
SETUP_PROGRAMS = ("python3", "node", "ruby", "php", "java", "go", "cargo", "cc")
VENV_CREATION_PATTERN = re.compile(r"venv|virtualenv")

type ReadableAndHiddenPaths = tuple[list[Path], list[Path]]


class CommandSpecBuilder:
    """Determines the paths and environment variables of a command.

    Its methods scan the file system, so they block.
    """

    def __init__(
        self, workspace: Path, state_directory: Path, environ: Mapping[str, str], *, supports_mounts: bool
    ) -> None:
        self._workspace = workspace
        self._state_directory = state_directory
        self._environ = environ
        self._supports_mounts = supports_mounts
        self._user_home = Path(environ.get("HOME") or Path.home()).resolve()
        self._home_directories = [self._user_home, Path.home().resolve()]
        self._private_directories = [
            workspace,
            state_directory,
            get_workspace_cache_root(environ),
            *self._home_directories,
        ]
        self._search_path = environment.get_search_path(environ)
        self.base_variables = environment.get_base_variables(environ, self._user_home)
        self._host_paths_cache: dict[tuple[Path, ...], ReadableAndHiddenPaths] = {}

    @cached_property
    def dependencies(self) -> list[DependencyDirectory]:
        """The dependency directories in the user's workspace."""
        return find_dependency_directories(self._workspace, self._workspace)

    @cached_property
    def venvs_with_installed_copy(self) -> list[DependencyDirectory]:
        """The virtual environments in the user's workspace that contain an installed copy of the project."""
        venvs = [dependency for dependency in self.dependencies if dependency.is_venv]
        project_names = installed_copies.read_project_names(self._workspace) if venvs else {}

        def has_installed_copy(venv: DependencyDirectory) -> bool:
            site_directories = venv.source_path.glob(installed_copies.SITE_PACKAGES_GLOB)
            return any(installed_copies.find_installed_copies(site_directories, [self._workspace], project_names))

        return list(filter(has_installed_copy, venvs))

    @cached_property
    def external_installed_copy(self) -> Path | None:
        """The .dist-info of an installed copy of the project in a Python on PATH, which no layer can replace.

        A copy of swarm-ray itself is ignored, because users install it from a clone and then run it in that clone.
        """
        prefixes = {*self._toolchain_paths, *(directory.parent for directory in self._search_path)}
        patterns = [f"{parent}python3*/*-packages" for parent in ("", "lib/", "versions/*/lib/")]
        site_directories = sorted(
            site_directory
            for prefix in prefixes
            if not prefix.is_relative_to(self._workspace)
            for pattern in patterns
            for site_directory in prefix.glob(pattern)
        )
        for dist_info, project_path in installed_copies.find_installed_copies(site_directories, [self._workspace], {}):
            if (self._workspace / project_path).is_dir() and not dist_info.name.startswith("swarm_ray-"):
                return dist_info
        return None

    @cached_property
    def shell(self) -> str:
        """The path of the first bash on the user's PATH or in a system directory, or else of sh."""
        directories = [str(path) for path in self._search_path if not path.is_relative_to(self._workspace)]
        return shutil.which("bash", path=":".join([*directories, os.defpath])) or "/bin/sh"

    def get_sandbox_path(self, tree: Path) -> Path:
        """Return the path of `tree` inside the sandbox."""
        return self._workspace if self._supports_mounts else tree

    def get_pre_setup_commands(self, setup_commands: Sequence[str]) -> list[str]:
        """Return the commands to run before `setup_commands`, so that pip never installs into the user's Python."""
        script = "\n".join(setup_commands)
        has_venv = any(dependency.is_venv and dependency.depth == 1 for dependency in self.dependencies)
        if has_venv or VENV_CREATION_PATTERN.search(script) or not PIP_INSTALL_PATTERN.search(script):
            return []
        user_base = shlex.quote(str(self._user_home / ".local"))
        return [f"PYTHONUSERBASE={user_base} python3 -c {shlex.quote(OVERLAY_VENV_SCRIPT.read_text())}"]

    def list_exposed_paths(self, grants: Grants) -> list[Path]:
        """Return the existing paths that `grants.expose` matches, relative to the workspace."""
        return resolve_exposed_paths(self._workspace, grants.expose)

    def describe_setup_environment(self, grants: Grants) -> str:
        """Return a text that changes with `grants`, the values and files that they give, and the toolchains."""
        search_path = ":".join(map(str, self._search_path))
        files = [Path(path) for name in SETUP_PROGRAMS if (path := shutil.which(name, path=search_path))]
        for exposed_path in self.list_exposed_paths(grants):
            files += [self._workspace / exposed_path, *(self._workspace / exposed_path).rglob("*")]
        versions = sorted((str(file.resolve()), file.stat().st_mtime_ns) for file in files if file.exists())
        variables = self.base_variables | {name: self._environ.get(name, "") for name in grants.pass_env}
        return ascii((grants.model_dump_json(), sorted(variables.items()), versions))

    def build_spec(
        self,
        argv: Sequence[str],
        tree: Path,
        grants: Grants,
        layer: SetupLayer | None,
        quota: Resources,
        *,
        is_setup: bool,
    ) -> CommandSpec:
        """Return the spec for running `argv` in `tree`. A dependency directory of `layer` overrides the user's."""
        dependencies_by_path = {
            dependency.relative_path: dependency
            for dependency in (*self.dependencies, *(layer.dependencies if layer else ()))
        }
        dependencies = [
            dependency
            for path, dependency in dependencies_by_path.items()
            if (tree / path).parent.is_dir() and is_path_available(tree, path)
        ]
        network_variables = self._get_network_variables(is_setup) if grants.network else {}
        readable_paths, hidden_paths = self._get_host_paths(
            environment.list_referenced_paths(network_variables), grants.network
        )
        env = self.base_variables | network_variables | self._get_project_variables(tree, dependencies, layer, is_setup)
        if quota.cpus:
            env["OMP_NUM_THREADS"] = str(math.ceil(quota.cpus))
        return CommandSpec(
            argv=argv,
            tree=tree,
            workspace=self._workspace,
            env=env | {name: self._environ[name] for name in grants.pass_env if name in self._environ} | grants.env,
            dependencies=[] if is_setup else dependencies,
            exposed_paths=[path for path in self.list_exposed_paths(grants) if is_path_available(tree, path)],
            readable_paths=readable_paths,
            hidden_paths=hidden_paths,
            home_directory=layer.home_directory if layer else None,
            is_setup=is_setup,
            has_network=grants.network,
            host_ports=grants.host_ports,
            memory_limit_bytes=quota.memory,
            devices=[*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dri")] if quota.gpus else [],
        )

    def add_external_program(self, spec: CommandSpec, program: ExternalProgram) -> CommandSpec:
        """Return `spec` extended with the installation and the writable home directory of `program`."""
        program_paths = toolchains.add_resolved_paths(program.iter_readable_paths())
        readable_paths, hidden_paths = self._classify_paths({*spec.readable_paths, *program_paths})
        return replace(
            spec,
            env=spec.env | {"HOME": str(program.home_directory)},
            readable_paths=readable_paths,
            hidden_paths=hidden_paths,
            writable_paths=[program.home_directory],
        )

    def _get_network_variables(self, is_setup: bool) -> dict[str, str]:
        index_variables = environment.get_package_index_variables(
            self._environ, self._user_home, include_credentials=is_setup
        )
        return environment.get_network_variables(self._environ) | index_variables

    def _get_project_variables(
        self, tree: Path, dependencies: Sequence[DependencyDirectory], layer: SetupLayer | None, is_setup: bool
    ) -> dict[str, str]:
        """Return PATH and the variables that point Python tools at the tree and its virtual environment."""
        root = self.get_sandbox_path(tree)
        if is_setup:
            dependencies = find_dependency_directories(tree, root)
        search_path = [
            root / dependency.bin_directory
            for dependency in sorted(dependencies, key=lambda dependency: dependency.depth)
        ]
        if layer:
            search_path.append(Path("~/.local/bin"))  # The backend replaces the tilde with the command's home.
        search_path += [
            root / directory.relative_to(self._workspace) if directory.is_relative_to(self._workspace) else directory
            for directory in self._search_path
        ]
        env = {"PATH": ":".join(dict.fromkeys(map(str, search_path)))}
        if is_setup:
            return env | environment.SETUP_VARIABLES
        if any(not dependency.is_venv for dependency in dependencies):
            env["pnpm_config_verify_deps_before_run"] = "false"  # Otherwise `pnpm run` reinstalls node_modules.
        if venv := next((dependency for dependency in dependencies if dependency.is_venv), None):
            env["UV_NO_SYNC"] = "1"
            if venv.depth == 1:
                env["VIRTUAL_ENV"] = str(root / venv.relative_path)
        elif (self._user_home / ".local/lib") in self._toolchain_paths:
            env["PYTHONUSERBASE"] = str(self._user_home / ".local")
        if not self._supports_mounts:  # The tree's code must shadow an editable install in an external interpreter.
            env["PYTHONPATH"] = str(root / "src" if (tree / "src").is_dir() else root)
        return env

    @cached_property
    def _toolchain_paths(self) -> set[Path]:
        prefixes = [
            Path(self.base_variables[name])
            for name in (*environment.TOOLCHAIN_HOME_DIRECTORIES, "JAVA_HOME")
            if name in self.base_variables
        ]
        # The prefix may be a symlink, such as uv's or pyenv's link from the minor version to the patch version.
        prefixes += [Path(sys.base_prefix), Path(sys.base_prefix).resolve(), self._user_home / ".local/lib"]
        bin_directories = [path for path in self._search_path if not path.is_relative_to(self._workspace)]
        # A layer's symlinks are not followed, because an install script could point them at any file.
        bin_directories += [dependency.source_path / "bin" for dependency in self.dependencies if dependency.is_venv]
        readable_prefixes = {prefix for prefix in prefixes if os.access(prefix, os.R_OK)}
        return toolchains.find_toolchain_paths(bin_directories, self._private_directories) | readable_prefixes

    def _get_host_paths(self, referenced_paths: list[Path], has_network: bool) -> ReadableAndHiddenPaths:
        """Return the host paths that a command may read, and the paths below them that must be inaccessible."""
        extra_paths = tuple(referenced_paths)
        if has_network:
            extra_paths += (Path("/etc/resolv.conf"),)  # With systemd, this is a symlink into /run.
        if extra_paths not in self._host_paths_cache:
            paths = {
                *toolchains.SYSTEM_DIRECTORIES,
                *self._toolchain_paths,
                *toolchains.add_resolved_paths(extra_paths),
            }
            self._host_paths_cache[extra_paths] = self._classify_paths(
                path for path in paths if os.access(path, os.F_OK)
            )
        return self._host_paths_cache[extra_paths]

    def _classify_paths(self, candidates: Iterable[Path]) -> ReadableAndHiddenPaths:
        """Return the outermost `candidates` that are not private, and the private paths below them."""
        allowed_paths = {
            path
            for path in candidates
            if path not in (*self._home_directories, Path("/"), Path("/tmp"))
            and not any(path.is_relative_to(directory) for directory in (self._workspace, self._state_directory))
        }
        paths_in_home = {
            path
            for path in allowed_paths
            if any(home in path.parents for home in self._home_directories if home != Path("/"))
        }
        readable_paths = [
            *toolchains.filter_outermost_paths(allowed_paths - paths_in_home),
            *toolchains.filter_outermost_paths(paths_in_home),
        ]
        private_paths = toolchains.filter_outermost_paths(set(self._private_directories) - {Path("/")})
        private_paths += toolchains.list_restricted_system_paths()
        # `os.environ` is included because it says where this node's Ray keeps its token and sockets.
        ray_paths = [environ.get(name, "") for environ in (self._environ, os.environ) for name in RAY_PATH_VARIABLES]
        private_paths += {Path(path).resolve() for path in ray_paths if path}
        hidden_paths = [
            path for path in private_paths if path.exists() and not set(path.parents).isdisjoint(readable_paths)
        ]
        return readable_paths, hidden_paths
