"""Choosing and building the setup layer for a commit."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from swarm_ray.policy.manifests import MANIFEST_PATH_PATTERN
from swarm_ray.sandbox import SetupLayer
from swarm_ray.sandbox.generated_files import iter_relative_paths
from swarm_ray.sandbox.layer_cache import ProjectFiles, get_file_group
from swarm_ray.sandbox.setup_inputs import copy_regular_files
from swarm_ray.schema.plan import Grants
from swarm_ray.utils.errors import SandboxKilledError, SwarmError
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.command_observer import CommandObserver, report_command
from swarm_ray.workspace.git import Delta
from swarm_ray.workspace.shared_tree import TreeListing

if TYPE_CHECKING:
    from swarm_ray.verification.environment import NodeEnvironment

# The build tools of these manifests resolve dependencies in every build, so a check cannot use old ones.
_SELF_RESOLVING_MANIFEST_PATTERN = re.compile(
    r"(^|/)(Cargo\.(toml|lock)|go\.(mod|sum)|pom\.xml|build\.gradle(\.kts)?)$"
)


class SetupManager:
    """Runs the plan's setup commands on one node, once for each version of the manifests and files that they read.

    After a change to a file that setup read, it runs again offline, which needs no permission. It runs with the
    network on a task's files only if `can_rerun_setup`.
    """

    def __init__(self, node: NodeEnvironment, on_setup_failure: Callable[[str], Awaitable[None]] | None) -> None:
        self._node = node
        self._on_setup_failure = on_setup_failure
        self._layers: dict[str, SetupLayer] = {}
        self._offline_errors: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._has_installed_copy: bool | None = None

    @property
    def can_rerun_setup(self) -> bool:
        """Whether setup may run with the network on a task's files. Network access for the run implies that."""
        settings = self._node.settings
        return settings.rerun_setup or "setup_commands" in settings.allow or self._node.get_grants().network

    async def ensure_setup_layer(self, commit: str, observer: CommandObserver | None = None) -> SetupLayer | None:
        """Return the layer for commands on `commit`, or None if none is needed. Raises `SwarmError` if setup fails.

        If `commit` breaks only a build in setup, the initial layer is returned, so that commands can repair it.
        """
        layer = await self._ensure_dependency_layer(commit, observer)
        if layer is None:
            return None
        try:
            return await self._rebuild_layer(layer, commit, observer) or layer
        except SandboxKilledError:
            raise
        except SwarmError:
            return layer

    async def prepare_check(self, commit: str, tree: Path, observer: CommandObserver | None) -> SetupLayer | None:
        """Return the layer for a check on `commit`, and apply setup's changes to committed files to `tree`.

        Raises `SwarmError` if setup fails on `commit`.
        """
        layer = await self._ensure_dependency_layer(commit, observer)
        if layer is None or (current_layer := await self._rebuild_layer(layer, commit, observer)) is None:
            return layer
        if (directory := current_layer.modified_files_directory).exists():
            await wrap_in_thread(copy_regular_files)(directory, tree.resolve(), iter_relative_paths(directory))
        return current_layer

    async def list_paths_requiring_rerun(self, commit: str, observer: CommandObserver | None = None) -> list[str]:
        """Return the changed paths of `commit` for which setup may need the network.

        Unless `can_rerun_setup`, checks on `commit` use an outdated layer if there are any.
        """
        if not self._node.plan.setup_commands or commit == self._node.run_config.setup_commit:
            return []
        if manifests := await self.list_changed_manifests(commit):
            return manifests
        layer = await self.run_initial_setup(self._node.run_config.setup_commit, observer)
        with suppress(SwarmError):  # The checks report a build that `commit` breaks.
            if self.can_rerun_setup or await self._rebuild_layer(layer, commit, observer) is None:
                return list(await self._find_changed_inputs(commit, layer.input_paths))
        return []

    async def list_uninstalled_manifests(self, commit: str) -> list[str]:
        """Return the manifests whose dependencies `commit` changes, if the plan has no setup to install them."""
        node = self._node
        if node.plan.setup_commands:
            return []
        await node.fetch_commit(node.snapshot)
        await node.fetch_commit(commit)
        manifests = await node.repo.list_changed_manifests(node.snapshot, commit)
        return [path for path in manifests if not _SELF_RESOLVING_MANIFEST_PATTERN.search(path)]

    async def list_changed_manifests(self, commit: str) -> list[str]:
        """Return the manifests whose dependencies differ between `commit` and the commit of the initial setup."""
        node = self._node
        setup_commit = node.run_config.setup_commit
        if not node.plan.setup_commands or commit == setup_commit:
            return []
        await node.fetch_commit(setup_commit)
        await node.fetch_commit(commit)
        changed_paths = await node.repo.list_changed_manifests(setup_commit, commit)
        requirements_files = {path for path in changed_paths if Path(path).name.startswith("requirements")}
        if requirements_files and "requirements" not in " ".join(node.plan.setup_commands):
            # Setup commands that name their packages would not read a new requirements file if they ran again.
            new_files = requirements_files.difference(await node.repo.list_files(setup_commit))
            return [path for path in changed_paths if path not in new_files]
        return changed_paths

    async def run_initial_setup(self, commit: str, observer: CommandObserver | None = None) -> SetupLayer:
        """Return the layer for `commit`. If setup fails, call `on_setup_failure` and raise `SwarmError`."""
        try:
            return await self._get_or_build_layer(commit, commit, observer=observer)
        except SwarmError as error:
            if self._on_setup_failure and not isinstance(error, SandboxKilledError):
                await self._on_setup_failure(str(error))
            raise

    async def validate_setup_commands(self, commit: str, extra_commands: tuple[str, ...]) -> None:
        """Run the plan's setup commands and `extra_commands` on `commit`. Raises `SwarmError` if one fails."""
        await self._node.fetch_commit(commit)
        await self._get_or_build_layer(commit, commit, extra_commands)

    async def _ensure_dependency_layer(self, commit: str, observer: CommandObserver | None) -> SetupLayer | None:
        """Return the layer for the manifests of `commit` if setup may run on them, or else the initial layer."""
        node = self._node
        sandbox = await node.load_sandbox()
        if not node.plan.setup_commands and self._has_installed_copy is None:
            async with self._lock:  # Concurrent tasks would each repeat the scan.
                self._has_installed_copy = await wrap_in_thread(lambda: sandbox.needs_layer)()
        if not (node.plan.setup_commands or self._has_installed_copy):
            return None
        setup_commit = node.run_config.setup_commit
        await node.fetch_commit(setup_commit)
        layer = await self.run_initial_setup(setup_commit, observer)
        if commit != setup_commit and (
            node.settings.rerun_setup or (self.can_rerun_setup and await self.list_changed_manifests(commit))
        ):
            fingerprint = await node.repo.fingerprint_manifests(commit)
            if fingerprint != await node.repo.fingerprint_manifests(setup_commit):
                return await self._build_current_layer(layer, commit, observer, fingerprint=fingerprint)
        return layer

    async def _rebuild_layer(
        self, layer: SetupLayer, commit: str, observer: CommandObserver | None
    ) -> SetupLayer | None:
        """Return `layer` updated for the files of `commit`, or None if that needs the permission to rerun setup.

        Raises `SwarmError` if setup fails because of those files.
        """
        setup_commit = self._node.run_config.setup_commit
        is_initial = layer is await self.run_initial_setup(setup_commit, observer)
        if not (is_initial and await self._find_changed_inputs(commit, layer.input_paths)):
            return layer
        if await self.list_changed_manifests(commit):
            return None
        try:
            return await self._build_current_layer(layer, commit, observer, is_offline=True)
        except SandboxKilledError:
            raise
        except SwarmError:
            if await self._can_run_offline(layer, observer):
                raise
        return await self._build_current_layer(layer, commit, observer) if self.can_rerun_setup else None

    async def _can_run_offline(self, initial_layer: SetupLayer, observer: CommandObserver | None) -> bool:
        """Return whether setup succeeds without the network on the commit of `initial_layer`."""
        setup_commit = self._node.run_config.setup_commit
        try:
            await self._get_or_build_layer(setup_commit, setup_commit, observer=observer, base_layer=initial_layer)
        except SandboxKilledError:
            raise
        except SwarmError:
            return False
        return True

    async def _build_current_layer(
        self,
        initial_layer: SetupLayer,
        commit: str,
        observer: CommandObserver | None,
        *,
        fingerprint: str = "",
        is_offline: bool = False,
    ) -> SetupLayer:
        """Return a layer that was built from the same version of each of its inputs as `commit` has.

        A build can read files that the previous one did not, so the lookup repeats until no changed input is new.
        """
        layer = initial_layer
        input_paths = set(layer.input_paths)
        previous_changes = None
        while (changes := await self._find_changed_inputs(commit, input_paths)) != previous_changes:
            version = compute_digest(self._node.run_config.setup_commit, fingerprint, ascii(changes))
            layer = await self._get_or_build_layer(
                commit, version, observer=observer, base_layer=initial_layer if is_offline else None
            )
            input_paths |= layer.input_paths
            previous_changes = changes
        return layer

    async def _find_changed_inputs(self, commit: str, input_paths: Collection[str]) -> dict[str, Delta]:
        """Return the changes to `input_paths` since the initial setup, and new files that a glob could add to them."""
        node = self._node
        if not input_paths or commit == node.run_config.setup_commit:
            return {}
        await node.fetch_commit(commit)
        deltas = await wrap_in_thread(node.repo.git.diff_trees)(node.run_config.setup_commit, commit)
        groups = {get_file_group(path) for path in input_paths if not MANIFEST_PATH_PATTERN.search(path)}
        return {
            path: delta
            for path, delta in deltas.items()
            if path in input_paths or (not (delta.old and delta.new) and get_file_group(path) in groups)
        }

    async def _get_or_build_layer(
        self,
        commit: str,
        version: str,
        extra_commands: tuple[str, ...] = (),
        observer: CommandObserver | None = None,
        base_layer: SetupLayer | None = None,
    ) -> SetupLayer:
        """Return the layer cached for `version`, or build it on `commit`: offline from `base_layer`, if given."""
        node = self._node
        await node.load_sandbox()
        commands = node.plan.merge_setup_commands(extra_commands)
        grants = node.get_grants().merge_grants(Grants(network=True))
        base_name = base_layer.directory.name if base_layer else ""
        cache_key = compute_digest(version, base_name, *commands, grants.model_dump_json())
        if cache_key in self._layers:
            return self._layers[cache_key]
        async with self._lock:
            if error_message := self._offline_errors.get(cache_key):
                raise SwarmError(error_message)
            if cache_key not in self._layers:
                try:
                    if version == commit and not base_layer:
                        layer = await self._reuse_or_build_layer(commit, commands, grants, observer)
                    else:
                        run_key = compute_digest(node.run_config.start_event.run_id, cache_key)
                        layer = await self._build_layer(commit, commands, grants, run_key, observer, base_layer)
                except SwarmError as error:
                    if base_layer and not isinstance(error, SandboxKilledError):
                        self._offline_errors[cache_key] = str(error)
                    raise
                self._layers[cache_key] = layer
        return self._layers[cache_key]

    async def _reuse_or_build_layer(
        self, commit: str, commands: Sequence[str], grants: Grants, observer: CommandObserver | None
    ) -> SetupLayer:
        """Return a layer that any run built from the inputs in `commit`, or build one. Remove those it supersedes."""
        node = self._node
        start_event = node.run_config.start_event
        cache = node.sandbox.layer_cache
        environment_digest = await wrap_in_thread(node.sandbox.digest_setup_environment)(commands, grants)
        if start_event.withheld_patterns:  # Another run's setup may have read those files, or their history.
            environment_digest = compute_digest(environment_digest, *start_event.withheld_patterns)
        listing = await wrap_in_thread(TreeListing)(node.repo.git, commit)
        files = ProjectFiles(listing.blobs, start_event.history_commit)
        layer = await wrap_in_thread(cache.find_reusable_layer)(environment_digest, files, start_event.run_id)
        if layer is None:
            cache_key = compute_digest(commit, start_event.history_commit, environment_digest)
            layer = await self._build_layer(commit, commands, grants, cache_key, observer)
            if commands:
                await wrap_in_thread(cache.publish_layer)(layer, commands, environment_digest, files)
        await wrap_in_thread(cache.remove_superseded_layers)(commands, start_event.run_id)
        return layer

    async def _build_layer(
        self,
        commit: str,
        commands: Sequence[str],
        grants: Grants,
        cache_key: str,
        observer: CommandObserver | None,
        base_layer: SetupLayer | None = None,
    ) -> SetupLayer:
        """Run `commands` on `commit`, unless another process has stored their layer under `cache_key`."""
        node = self._node
        masked_commands = await wrap_in_thread(node.sandbox.mask_secrets)("; ".join(commands), grants)
        run_id = node.run_config.start_event.run_id
        async with node.checkouts.acquire_checkout(commit, is_plain_copy=True) as checkout:
            with report_command(observer, "setup", masked_commands) as on_output:
                return await node.sandbox.ensure_setup_layer(
                    commands, checkout.path, grants, cache_key, on_output, base_layer, run_id
                )
