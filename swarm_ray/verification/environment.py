"""`NodeEnvironment`: the repository, checkouts, sandbox and setup layers of one run on one node."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from swarm_ray.core.exit_conditions import apply_exit_condition
from swarm_ray.policy.secret_masking import SecretMasker
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.sandbox import Sandbox, select_backend
from swarm_ray.sandbox.build_cache import BuildCache, find_caching_programs, is_cache_applicable
from swarm_ray.sandbox.granted_values import build_secret_masker
from swarm_ray.schema import events as ev
from swarm_ray.schema.cpu_usage import CpuUsage
from swarm_ray.schema.plan import Grants, Plan, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.store import StateDirectory
from swarm_ray.utils.path_patterns import has_scope_overlap
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.command_observer import CommandObserver
from swarm_ray.verification.result_cache import ResultStore, run_cached_checks
from swarm_ray.verification.run_config import VerificationConfig
from swarm_ray.verification.run_secrets import build_run_masker
from swarm_ray.verification.setup_layers import SetupManager
from swarm_ray.verification.task_environment import TaskEnvironment
from swarm_ray.workspace import CheckoutPool, HistorySource, Repo, Snapshot

MAX_LISTED_FILES = 60

# Waits for the capacity to run a check's command, and yields the callback for samples of its usage.
type CheckAdmitter = Callable[[str], AbstractAsyncContextManager[Callable[[CpuUsage], None] | None]]


class NodeEnvironment:
    """The resources that a node requires to run commands on a commit.

    `get_run_config` returns the current configuration, which changes during a run. `fetch_commit` copies a commit to
    this node's repository. `on_setup_failure` receives the error message if the initial setup fails.
    """

    def __init__(
        self,
        get_run_config: Callable[[], VerificationConfig],
        workspace: Path,
        state_directory: StateDirectory,
        environ: Mapping[str, str],
        *,
        fetch_commit: Callable[[str], Awaitable[None]] | None = None,
        on_setup_failure: Callable[[str], Awaitable[None]] | None = None,
        result_store: ResultStore | None = None,
        admit_check: CheckAdmitter = lambda _: nullcontext(),
    ) -> None:
        self.admit_check = admit_check
        self.workspace = workspace
        self.result_store = result_store
        self._tree_ids: dict[str, str] = {}
        self.state_directory = state_directory
        self.repo = Repo(state_directory.git_directory)
        start_event = get_run_config().start_event
        self.checkouts = CheckoutPool(
            self.repo,
            state_directory.slots_directory,
            Snapshot(start_event.snapshot, start_event.ignore_rules, start_event.history_commit),
            HistorySource(workspace, tuple(get_run_config().env_and_file_grants.expose))
            if state_directory.path.parent == workspace
            else None,
            allows_overlays=lambda: self.sandbox.backend.supports_mounts and not self.settings.copy_checkouts,
            supports_mounts=lambda: select_backend(self.settings.sandbox).supports_mounts,
        )
        self.setup = SetupManager(self, on_setup_failure)
        self._get_run_config = get_run_config
        self._environ = environ
        self._fetch_commit = fetch_commit
        self._run_masker: SecretMasker | None = None
        self._run_masker_lock = asyncio.Lock()
        self._cached_programs: tuple[str, ...] | None = None
        self._file_listings: dict[str, asyncio.Task[list[str]]] = {}

    @property
    def run_config(self) -> VerificationConfig:
        return self._get_run_config()

    @property
    def plan(self) -> Plan:
        return self.run_config.plan

    @property
    def settings(self) -> Settings:
        return self.run_config.settings

    @property
    def snapshot(self) -> str:
        """The commit of the workspace at the start of the run."""
        return self.run_config.start_event.snapshot

    @cached_property
    def sandbox(self) -> Sandbox:
        return Sandbox(self.settings.sandbox, self.workspace, self.state_directory.sandbox_directory, self._environ)

    async def load_sandbox(self) -> Sandbox:
        """Return `sandbox`. Its first access probes the backend with a subprocess, so the access runs in a thread."""
        return self.sandbox if "sandbox" in vars(self) else await wrap_in_thread(lambda: self.sandbox)()

    def get_grants(self, task_grants: Grants | None = None) -> Grants:
        """Return the union of the plan's grants, the `network` setting and `task_grants`.

        No grant exposes a withheld path.
        """
        grants = self.plan.merge_grants(Grants(network=self.settings.network)).merge_grants(task_grants or Grants())
        if not (withheld_patterns := self.run_config.start_event.withheld_patterns):
            return grants
        exposed_patterns = tuple(item for item in grants.expose if not has_scope_overlap([item], withheld_patterns))
        return grants.model_copy(update={"expose": exposed_patterns})

    async def load_secret_masker(self, task: Task | None) -> SecretMasker:
        """Return a masker for the secrets of the whole run, since every role can read the same files.

        The grants of `task` and those of its external agent are included. Exposed files are read in a thread.
        """
        grants = self.run_config.env_and_file_grants
        if task and (task.pass_env or task.expose):
            grants = grants.merge_grants(task)
        run_masker = await self._load_run_masker()
        if task and (member := self.settings.members.get(task.assignee or "")) and member.agent:
            grants = grants.merge_grants(Grants(pass_env=member.agent.pass_env))
            if member.agent.home:
                home = Path(self._environ.get("HOME") or Path.home()).resolve()
                home_masker = await wrap_in_thread(build_secret_masker)(Grants(expose=member.agent.home), home, {})
                run_masker = run_masker.merge_masker(home_masker)
        if not (grants.pass_env or grants.expose):
            return run_masker
        grant_masker = await wrap_in_thread(build_secret_masker)(grants, self.workspace.resolve(), self._environ)
        return grant_masker.merge_masker(run_masker)

    async def _load_run_masker(self) -> SecretMasker:
        async with self._run_masker_lock:
            if self._run_masker is None:
                await self.fetch_commit(self.snapshot)
                self._run_masker = await wrap_in_thread(build_run_masker)(
                    self.settings, self._environ, self.repo.path, self.snapshot
                )
            return self._run_masker

    async def fetch_commit(self, commit: str) -> None:
        """Ensure that `commit` is in this node's repository. On the user's machine, `commit` is always present."""
        if self._fetch_commit:
            await self._fetch_commit(commit)

    async def get_tree_id(self, commit: str) -> str:
        if commit not in self._tree_ids:
            await self.fetch_commit(commit)
            self._tree_ids[commit] = await wrap_in_thread(self.repo.git.get_tree_id)(commit)
        return self._tree_ids[commit]

    async def load_build_cache(self, *, is_writable: bool) -> BuildCache | None:
        """Return the compiler caches for this run's snapshot, or None if no installed compiler's cache applies."""
        if self._cached_programs is None:
            programs = await wrap_in_thread(find_caching_programs)(self._environ.get("PATH"))
            if programs:
                await self.fetch_commit(self.snapshot)
                paths = await self.repo.list_files(self.snapshot)
                programs = await wrap_in_thread(
                    lambda: [name for name in programs if is_cache_applicable(name, paths)]
                )()
            self._cached_programs = tuple(programs)
        directory = self.state_directory.sandbox_directory.resolve() / "caches" / self.snapshot
        return BuildCache(directory, self._cached_programs, is_writable) if self._cached_programs else None

    async def format_file_listing(self, commit: str) -> str:
        """Return the files of `commit`, comma-separated; only the top level if there are over `MAX_LISTED_FILES`."""
        await self.fetch_commit(commit)
        if commit not in self._file_listings:
            self._file_listings[commit] = asyncio.create_task(self.repo.list_files(commit))
        names = await asyncio.shield(self._file_listings[commit])
        if len(names) > MAX_LISTED_FILES:
            file_counts = Counter("".join(path.partition("/")[:2]) for path in names)
            names = [f"{name} ({count} files)" if name.endswith("/") else name for name, count in file_counts.items()]
        if len(names) > MAX_LISTED_FILES:
            names = [*names[:MAX_LISTED_FILES], "..."]
        return ", ".join(names)

    async def run_checks(
        self, task: Task, commit: str, observer: CommandObserver | None = None, base: str | None = None
    ) -> tuple[ev.CheckResult, ...]:
        """Run the checks of `task` on a clean checkout of `commit`. A loop task must also meet its exit condition.

        `base` is as in `open_environment`.
        """
        async with self.open_environment(commit, task, observer=observer, base=base) as environment:
            results = await run_cached_checks(self, environment, task)
            return apply_exit_condition(task.exit_condition, results)

    @asynccontextmanager
    async def open_environment(
        self,
        commit: str,
        task: Task | None = None,
        write_policy: WritePolicy | None = None,
        observer: CommandObserver | None = None,
        base: str | None = None,
    ) -> AsyncIterator[TaskEnvironment]:
        """Yield an environment for `commit`. Its checkout, if it acquired one, is released when the block exits.

        In a command, `git diff` compares the files with `base`. The default of `base` is `commit`, or the run's
        snapshot if there is no `write_policy`.
        """
        secret_masker = await self.load_secret_masker(task)
        async with AsyncExitStack() as exit_stack:
            yield TaskEnvironment(
                node=self,
                commit=commit,
                base=base or (commit if write_policy else self.snapshot),
                task=task,
                write_policy=write_policy,
                secret_masker=secret_masker,
                exit_stack=exit_stack,
                observer=observer,
            )
