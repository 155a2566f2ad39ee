"""The merge queue: which speculative commits to test, which changes to merge, and which to reject.

Each change is merged speculatively onto the one ahead of it. A batch is a prefix of the queue, and is tested on the
commit of its last entry. The head moves only to a commit that passed, and a change is rejected only when it is first in
the queue, so that no unmerged change can be the cause.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from swarm_ray.schema import events as ev

MAX_SPECULATIVE_BATCHES = 3
MAX_SPLIT_COUNT = 4


class Change(Struct, frozen=True):
    """The `result` that the task `name` submitted under the lease `epoch`. `has_locks` includes host ports."""

    name: str
    epoch: int
    result: ev.AttemptResult
    has_locks: bool = False


@dataclass(eq=False)
class QueueEntry:
    """A change whose merge onto `parent` gave `commit`.

    If it has `conflict_paths`, `commit` equals `parent` and is never tested. `error` describes the failed check.
    """

    change: Change
    parent: str
    commit: str
    conflict_paths: tuple[str, ...] = ()
    status: Literal["untested", "testing", "passed", "failed"] = "untested"
    error: str = ""


class MergeQueue:
    """The changes that wait to be merged into `head_commit`, of which at most `window_size` are `entries`."""

    def __init__(self, head_commit: str, window_size: int) -> None:
        self.head_commit = head_commit
        self.window_size = window_size
        self.entries: list[QueueEntry] = []
        self.waiting_changes: list[Change] = []

    @property
    def tip_commit(self) -> str:
        """The commit onto which the next change is merged."""
        return self.entries[-1].commit if self.entries else self.head_commit

    def get_next_change(self) -> Change | None:
        """Return the change to merge onto `tip_commit`, or None if there is none or the window is full."""
        return self.waiting_changes[0] if self.waiting_changes and len(self.entries) < self.window_size else None

    def append_entry(self, commit: str, conflict_paths: tuple[str, ...] = ()) -> None:
        """Move the next change into `entries`, with the result of its merge onto `tip_commit`."""
        self.entries.append(QueueEntry(self.waiting_changes.pop(0), self.tip_commit, commit, conflict_paths))

    def list_batch(self, last_entry: QueueEntry) -> list[Change]:
        """Return the changes that the commit of `last_entry` adds to the head."""
        prefix = self.entries[: self.entries.index(last_entry) + 1]
        return [entry.change for entry in prefix if not entry.conflict_paths]

    def schedule_tests(self, running_task_count: int) -> list[QueueEntry]:
        """Update which entries have the status "testing", and return those entries.

        After a failure, the entries ahead of it are split and the tests behind it are cancelled. Otherwise the tip is
        tested: at once if nothing else is, or speculatively once no more tasks are running than it would add.
        """
        entries = [entry for entry in self.entries if not entry.conflict_paths]
        failed_index = next((index for index, entry in enumerate(entries) if entry.status == "failed"), len(entries))
        for entry in entries[failed_index:]:
            if entry.status == "testing":
                entry.status = "untested"
        testing_indexes = [index for index, entry in enumerate(entries) if entry.status == "testing"]
        if failed_index < len(entries):
            new_indexes = [] if testing_indexes else select_split_indexes(failed_index)
        else:
            untested_count = len(list(takewhile(lambda entry: entry.status == "untested", reversed(entries))))
            can_speculate = len(testing_indexes) < MAX_SPECULATIVE_BATCHES and untested_count >= running_task_count
            new_indexes = [len(entries) - 1] if untested_count and (can_speculate or not testing_indexes) else []
        for index in new_indexes:
            entries[index].status = "testing"
        return [entry for entry in entries if entry.status == "testing"]

    def pop_decided_entries(self) -> tuple[list[QueueEntry], list[QueueEntry]]:
        """Remove and return the entries to merge, and then those to reject. `head_commit` moves past the former.

        A pass counts only once no batch ahead of it is testing or failed, since an intermittent failure would be lost.
        The entries behind a failed one contain its change, so they wait to be merged again.
        Merging a change releases its locks, so it also waits for the batches behind it, which run its checks.
        """
        prefix = takewhile(lambda entry: entry.status in ("untested", "passed"), self.entries)
        passed_count = max((index + 1 for index, entry in enumerate(prefix) if entry.status == "passed"), default=0)
        if self._has_locks_in_use(passed_count):
            return [], []
        while passed_count < len(self.entries) and self.entries[passed_count].conflict_paths:
            passed_count += 1
        decided_entries = self.entries[:passed_count]
        del self.entries[:passed_count]
        merged_entries = [entry for entry in decided_entries if not entry.conflict_paths]
        rejected_entries = [entry for entry in decided_entries if entry.conflict_paths]
        if merged_entries:
            self.head_commit = merged_entries[-1].commit
        if self.entries and self.entries[0].status == "failed":
            rejected_entries.append(self.entries[0])
            self.waiting_changes[:0] = [entry.change for entry in self.entries[1:]]
            self.entries.clear()
        return merged_entries, rejected_entries

    def _has_locks_in_use(self, entry_count: int) -> bool:
        """Return whether one of the first `entry_count` entries has locks, and a batch behind them is still needed."""
        later_entries = takewhile(lambda entry: entry.status != "failed", self.entries[entry_count:])
        return any(entry.change.has_locks for entry in self.entries[:entry_count]) and any(
            entry.status == "testing" for entry in later_entries
        )


def select_split_indexes(candidate_count: int) -> list[int]:
    """Return up to `MAX_SPLIT_COUNT` evenly spaced indexes of the `candidate_count` commits ahead of a failed one."""
    split_count = min(candidate_count, MAX_SPLIT_COUNT)
    return [(candidate_count + 1) * number // (split_count + 1) - 1 for number in range(1, split_count + 1)]
