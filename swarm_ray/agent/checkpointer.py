"""Stores a task's files together with the messages that produced them, so that both stay consistent."""

from collections.abc import Sequence

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message
from swarm_ray.verification.task_environment import TaskEnvironment
from swarm_ray.workspace.masked_files import restore_masked_files
from swarm_ray.workspace.private_repository import BASE_REF_NAME

MAX_REPORTED_VIOLATIONS = 10
MAX_REPORTED_REVERTS = 30
_RESTORE_COMMAND = f"git restore --source={BASE_REF_NAME} -- PATH"
STASH_REMINDER = (
    "You still have a git stash, and only the files on disk are submitted. "
    "Run `git stash pop` if you need its changes, then finish."
)
_REVERT_WARNING = (
    "Warning: these files now match HEAD, which undoes the user's uncommitted edits or another task's work. "
    f"Unless you intend that, run `{_RESTORE_COMMAND}`."
)


class Checkpointer:
    """The checkpoints of one lease. Without a `write_policy`, the checkout is read-only."""

    def __init__(
        self, worker: WorkerContext, lease: Lease, environment: TaskEnvironment, write_policy: WritePolicy | None
    ) -> None:
        self._worker = worker
        self._lease = lease
        self._environment = environment
        self._write_policy = write_policy
        self._commit = lease.start_commit
        self._stored_commit = lease.base_commit
        self._reported_violations: tuple[str, ...] = ()
        self._reported_reverts: tuple[str, ...] = ()
        self.has_stash = False  # As of the last `create_checkpoint_commit`.

    async def create_checkpoint_commit(self) -> bool:
        """Commit the files on disk for the next checkpoint, and return whether they or `has_stash` have changed."""
        checkout = self._environment.active_checkout
        if checkout is None or self._write_policy is None:
            return False
        commit = await checkout.create_checkpoint(
            self._lease.base_commit,
            self._environment.secret_masker,
            self._write_policy,
            excluded_paths=self._environment.list_temporary_paths(),
        )
        self._commit = commit or self._commit
        had_stash, self.has_stash = self.has_stash, checkout.has_stash()
        return commit is not None or self.has_stash != had_stash

    async def restore_stashed_files(self) -> None:
        """If there is a stash, reset the checkout to the last commit, which includes the stashed files."""
        if self.has_stash and (checkout := self._environment.active_checkout):
            await checkout.reset_to_commit(self._commit, self._lease.base_commit)
            await self.create_checkpoint_commit()

    async def restore_masked_files(self) -> None:
        """Put the secrets back in the masked lines of the changed files. Raises `RefusedError` for any other mask."""
        checkout = self._environment.active_checkout
        masker = self._environment.secret_masker
        if checkout and masker.values:
            git = self._worker.node.repo.git
            await restore_masked_files(git, checkout.path, self._lease.base_commit, self._commit, masker)

    async def open_inherited_changes(self) -> bool:
        """Return whether the lease started with earlier changes, and if so, ensure that they are checked out."""
        if has_changes := self._lease.start_commit != self._lease.base_commit:
            await self._environment.get_files()
        return has_changes

    async def store_checkpoint(
        self, messages: Sequence[Message] = (), message_count: int = 0, conflicts: tuple[str, ...] = ()
    ) -> None:
        """Store the last commit and `messages`, after which the conversation has `message_count` messages."""
        worker = self._worker
        lease = self._lease
        leases = worker.blackboard.leases
        commit = self._commit
        checkpoint = ev.Checkpointed(
            lease.task.name, lease.epoch, lease.base_commit, commit, message_count, conflicts, self.has_stash
        )
        if worker.is_local or commit == self._stored_commit:
            worker.blackboard.call_nowait(leases.record_checkpoint, checkpoint, tuple(messages), b"")
        else:
            bundle = await worker.node.repo.create_bundle(commit, [lease.base_commit, self._stored_commit])
            await leases.record_checkpoint(checkpoint, tuple(messages), bundle)
        self._stored_commit = commit

    def describe_new_reverts(self) -> str:
        """Return a warning about the newly reverted paths, if any. A stash reverts paths only until it is popped."""
        if self.has_stash:
            return ""
        reverted_paths = self._get_reverted_paths()
        new_paths = [path for path in reverted_paths if path not in self._reported_reverts]
        self._reported_reverts = reverted_paths
        return f"\n{self._format_revert_warning(new_paths)}" if new_paths else ""

    def describe_unreported_reverts(self, messages: Sequence[Message]) -> str:
        """Return a warning about the reverted paths, unless a warning in `messages` has listed them."""
        paths = self._get_reverted_paths()
        reported_lines = {
            line for message in messages for line in message.text.partition(_REVERT_WARNING)[2].split("\n")
        }
        listed_paths = self._environment.secret_masker.mask_secrets("\n".join(paths[:MAX_REPORTED_REVERTS]))
        is_reported = not paths or reported_lines.issuperset(listed_paths.split("\n"))
        return "" if is_reported else self._format_revert_warning(paths)

    def _get_reverted_paths(self) -> tuple[str, ...]:
        checkout = self._environment.active_checkout
        return checkout.get_reverted_paths() if checkout else ()

    def _format_revert_warning(self, paths: Sequence[str]) -> str:
        return self._format_warning(_REVERT_WARNING, paths, MAX_REPORTED_REVERTS)

    def _format_warning(self, heading: str, items: Sequence[str], max_item_count: int) -> str:
        lines = [heading, *items[:max_item_count]]
        if omitted_count := len(items[max_item_count:]):
            lines.append(f"({omitted_count} more)")
        return self._environment.secret_masker.mask_secrets("\n".join(lines))

    async def describe_new_violations(self) -> str:
        """Return a warning about the violations of the write policy that are new since the last call, if any."""
        checkout = self._environment.active_checkout
        if checkout is None or self._write_policy is None:
            return ""
        violations = await checkout.find_violations(
            self._lease.base_commit, self._write_policy, excluded_paths=self._environment.list_temporary_paths()
        )
        new_violations = [violation for violation in violations if violation not in self._reported_violations]
        self._reported_violations = violations
        if not new_violations:
            return ""
        heading = f"\nWarning: these changes will not be accepted. `{_RESTORE_COMMAND}` undoes a change to a file."
        return self._format_warning(heading, new_violations, MAX_REPORTED_VIOLATIONS)
