"""Claims checkout directories and reuses them, across attempts and runs."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.overlay_mount import can_mount_overlays
from swarm_ray.utils.state_paths import HIDDEN_DIRECTORY_NAME
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace import shared_tree
from swarm_ray.workspace.checkouts import Checkout
from swarm_ray.workspace.history import HistorySource
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.shared_checkouts import OverlayCheckout, ReflinkCheckout
from swarm_ray.workspace.shared_tree import SharedTree, TreeListing
from swarm_ray.workspace.snapshot import Snapshot

type CheckoutFactory = Callable[[Repo, Path, Snapshot, HistorySource | None], Checkout]


class CheckoutPool:
    """The checkouts of one process. A file lock claims each directory, so other processes and runs can reuse it.

    The checkouts of a large snapshot share its files: through overlays, or else reflinks, if either is available.
    """

    def __init__(
        self,
        repo: Repo,
        directory: Path,
        snapshot: Snapshot,
        history_source: HistorySource | None = None,
        allows_overlays: Callable[[], bool] = lambda: True,
        supports_mounts: Callable[[], bool] = lambda: False,
    ) -> None:
        """Without a `history_source`, the HEAD of each checkout is `snapshot`. Both callbacks may block.

        If the sandbox `supports_mounts`, commands never see a checkout's own path, so it is always below
        `HIDDEN_DIRECTORY_NAME`. Otherwise that name would make the checks' test runners skip it too.
        """
        self._repo = repo
        self._directory = directory.resolve()
        self._snapshot = snapshot
        self._history_source = history_source
        self._allows_overlays = allows_overlays
        self._supports_mounts = supports_mounts
        self._checkouts_directory = self._directory
        self._factory: CheckoutFactory | None = None
        self._factory_lock = asyncio.Lock()
        self._shared_tree: SharedTree | None = None
        self._idle_checkouts: list[Checkout] = []
        self._claimed_indexes: set[int] = set()
        self._user_count = 0
        self._is_closed = False

    @asynccontextmanager
    async def acquire_checkout(
        self,
        commit: str,
        base: str | None = None,
        *,
        is_for_checks: bool = False,
        allows_commands: bool = True,
        is_plain_copy: bool = False,
    ) -> AsyncIterator[Checkout]:
        """Yield a checkout, prepared by `Checkout.begin_attempt`, and return it to the pool when the block exits.

        With `is_plain_copy` it shares no file, so access times work and directories can be moved out of it.
        """
        self._user_count += 1
        try:
            factory = await self._load_factory()
            is_temporary = is_plain_copy and factory is not Checkout
            self._idle_checkouts.sort(key=lambda candidate: candidate.commit == commit)
            if is_temporary:
                checkout = self._claim_checkout(Checkout)
            else:
                checkout = self._idle_checkouts.pop() if self._idle_checkouts else self._claim_checkout(factory)
            try:
                await checkout.begin_attempt(commit, base, is_for_checks=is_for_checks, allows_commands=allows_commands)
                yield checkout
            finally:
                if is_temporary:
                    await wrap_in_thread(checkout.remove_files, cancel_if_pending=False)()
                    self._claimed_indexes.remove(int(checkout.path.parent.name))
                else:
                    self._idle_checkouts.append(checkout)
        finally:
            self._user_count -= 1
            if self._is_closed:
                self.close()

    def close(self) -> None:
        """Unlock each checkout as soon as it is idle. Its files stay for the next run, unless a tree is shared."""
        self._is_closed = True
        while self._idle_checkouts:
            checkout = self._idle_checkouts.pop()
            checkout.hide_tree()
            if self._shared_tree:
                threading.Thread(target=checkout.remove_files, name="checkout-removal").start()
            else:
                checkout.release_lock()
        if self._shared_tree and not self._user_count:
            self._shared_tree.close()
            self._shared_tree = self._factory = None

    async def _load_factory(self) -> CheckoutFactory:
        """Return the constructor of this pool's checkouts. The first call opens the shared tree, if one is needed."""
        async with self._factory_lock:
            if self._factory is None:
                self._checkouts_directory = await wrap_in_thread(self._prepare_checkouts_directory)()
                listing, checkout_class = await wrap_in_thread(self._select_checkout_class)()
                if checkout_class:
                    self._shared_tree = await shared_tree.open_shared_tree(
                        self._repo, self._directory, self._snapshot, listing
                    )
                    self._factory = partial(checkout_class, shared_tree=self._shared_tree)
                else:
                    self._factory = Checkout
            return self._factory

    def _prepare_checkouts_directory(self) -> Path:
        """Hide the trees that a killed process left visible, and return the parent directory of new checkouts."""
        for tree in self._directory.glob("*/tree"):
            with suppress(OSError), acquire_inheritable_lock(tree.with_name("lock"), blocking=False):
                tree.rename(tree.with_name(HIDDEN_DIRECTORY_NAME))
        return self._directory / HIDDEN_DIRECTORY_NAME if self._supports_mounts() else self._directory

    def _select_checkout_class(self) -> tuple[TreeListing, type[OverlayCheckout | ReflinkCheckout] | None]:
        """Return the snapshot's listing, and the class that shares its files, or None for plain copies."""
        listing = TreeListing(self._repo.git, self._snapshot.commit)
        if listing.disk_bytes <= shared_tree.MAX_COPIED_TREE_BYTES:
            return listing, None
        self._directory.mkdir(parents=True, exist_ok=True)
        if self._allows_overlays() and can_mount_overlays(self._directory):
            return listing, OverlayCheckout
        return listing, ReflinkCheckout if shared_tree.can_create_reflinks(self._directory) else None

    def _claim_checkout(self, factory: CheckoutFactory) -> Checkout:
        """Lock the first numbered directory that is free, creating it if necessary."""
        index = -1
        while True:
            index += 1
            if index in self._claimed_indexes:
                continue
            directory = self._checkouts_directory / str(index)
            directory.mkdir(parents=True, exist_ok=True)
            try:
                checkout = factory(self._repo, directory, self._snapshot, self._history_source)
            except BlockingIOError:
                continue
            self._claimed_indexes.add(index)
            return checkout
