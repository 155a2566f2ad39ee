"""Git operations on the user's workspace: snapshots, the checkouts that attempts run in, merges, and delivery."""

from typing import TYPE_CHECKING

from swarm_ray.utils.module_discovery import create_export_loader

if TYPE_CHECKING:
    from swarm_ray.workspace.checkout_pool import CheckoutPool
    from swarm_ray.workspace.checkouts import Checkout, CommitResult
    from swarm_ray.workspace.delivery import (
        DeliveryBlockedError,
        DeliveryResult,
        deliver_changes,
        exclude_reverted_changes,
        merge_with_workspace,
    )
    from swarm_ray.workspace.files import FileOperations
    from swarm_ray.workspace.git import GitError
    from swarm_ray.workspace.history import HistorySource
    from swarm_ray.workspace.merge import MergeConflict
    from swarm_ray.workspace.repo import FileChange, Repo
    from swarm_ray.workspace.snapshot import Snapshot
    from swarm_ray.workspace.tracked_state import reject_tracked_state
else:
    __getattr__ = create_export_loader(__name__)

__all__ = [
    "Checkout",
    "CheckoutPool",
    "CommitResult",
    "DeliveryBlockedError",
    "DeliveryResult",
    "FileChange",
    "FileOperations",
    "GitError",
    "HistorySource",
    "MergeConflict",
    "Repo",
    "Snapshot",
    "deliver_changes",
    "exclude_reverted_changes",
    "merge_with_workspace",
    "reject_tracked_state",
]
