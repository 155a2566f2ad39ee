"""The PM's requests, which are the only requests that update the head commit."""

from collections.abc import Sequence

from msgspec import Struct

from swarm_ray.blackboard.handlers.base import HandlerGroup, Permission
from swarm_ray.core.merge_queue import Change
from swarm_ray.schema import events as ev


class QueueUpdate(Struct, frozen=True):
    """The `changes` to append to the queue. `submission_count` is the cursor for the next request."""

    head_commit: str
    changes: list[Change]
    submission_count: int
    running_task_count: int


class MergeHandlers(HandlerGroup):
    group_name = "merges"
    permission = Permission(("pm",), "merges")

    async def wait_for_queue_update(self, head_commit: str, submission_count: int) -> QueueUpdate:
        """Wait for a submission after the first `submission_count`, and return the new ones that are unmerged.

        If `head_commit` is stale, return every unmerged change, so that the caller can rebuild its queue.
        """
        graph = self._state.graph
        await self._run.wait_until(
            lambda: len(graph.submissions) > submission_count or graph.head_commit != head_commit
        )
        if graph.head_commit != head_commit:
            submission_count = 0
            for batch in list(graph.testing_batches.values()):
                self._state.emit_event(ev.BatchUpdated(batch.commit, batch.tasks, "cancelled", by="pm"))
        changes = [
            Change(item.task, item.epoch, item.work, bool(task_state.task.locks or task_state.task.host_ports))
            for item in graph.submissions[submission_count:]
            if (task_state := graph.get_leased_task_state(item.task, item.epoch, "merging"))
        ]
        return QueueUpdate(graph.head_commit, changes, len(graph.submissions), len(graph.running_tasks))

    async def record_batch_status(self, batch: ev.BatchUpdated) -> None:
        self._state.emit_event(batch)

    async def record_merges(self, merges: Sequence[ev.Merged]) -> None:
        """Move the head through `merges` and complete their tasks, unless an epoch or the first parent is stale."""
        self._state.graph.record_merges(merges)

    async def record_rejection(
        self, task_name: str, epoch: int, head_commit: str, conflict_paths: tuple[str, ...], error: str
    ) -> None:
        """Requeue a task for its `conflict_paths`, or else for `error`, unless `epoch` or `head_commit` is stale."""
        graph = self._state.graph
        if head_commit != graph.head_commit:
            return
        if conflict_paths:
            graph.record_conflict(task_name, epoch, conflict_paths)
        else:
            graph.record_queue_failure(task_name, epoch, error)

    async def record_published_file(self, path: str, parent_commit: str, commit: str) -> bool:
        """Make `commit`, which adds the file `path`, the head. Return False if `parent_commit` is stale."""
        return self._state.graph.publish_report(path, parent_commit, commit)
