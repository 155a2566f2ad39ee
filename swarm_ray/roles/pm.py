"""The PM runs the merge queue, and forwards its mail to the leader."""

import asyncio
from contextlib import suppress

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.core.merge_queue import MergeQueue, QueueEntry
from swarm_ray.pipeline.batch_verification import find_batch_failure
from swarm_ray.roles.base import register_for_roles
from swarm_ray.roles.merging import merge_change
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import RefusedError
from swarm_ray.workspace import MergeConflict


@register_for_roles("pm")
async def run_merge_queue(worker: WorkerContext) -> None:
    """Merge submitted changes speculatively, test them in batches, and record each merge and rejection.

    The event log defines the head and the queue's order, so a crash loses only unreferenced commits and running tests.
    """
    async with asyncio.TaskGroup() as group:
        await _QueueRunner(worker, group).run()


class _QueueRunner:
    """Executes the decisions of a `MergeQueue`."""

    def __init__(self, worker: WorkerContext, group: asyncio.TaskGroup) -> None:
        self._worker = worker
        self._group = group
        self._queue = MergeQueue("", worker.settings.merge_window)
        self._submission_count = 0
        self._running_task_count = 0
        self._test_tasks: dict[QueueEntry, asyncio.Task[str]] = {}

    async def run(self) -> None:
        while True:
            await self._wait_for_change_or_verdict()
            self._record_decisions()
            while change := self._queue.get_next_change():
                tip_commit = self._queue.tip_commit
                merge_result = (
                    change.result.commit
                    if change.result.base == tip_commit
                    else await merge_change(self._worker, tip_commit, change.result.commit, change.name)
                )
                if isinstance(merge_result, MergeConflict):
                    self._queue.append_entry(tip_commit, merge_result.paths)
                    self._record_decisions()
                else:
                    self._queue.append_entry(merge_result)
            self._update_tests()

    async def _wait_for_change_or_verdict(self) -> None:
        """Wait until a change is submitted, a test ends or a report moves the head, and update the queue."""
        request = self._worker.blackboard.merges.wait_for_queue_update(self._queue.head_commit, self._submission_count)
        update_task = self._group.create_task(request)
        if not any(test_task.done() for test_task in self._test_tasks.values()):  # Otherwise no request is sent.
            await asyncio.wait([update_task, *self._test_tasks.values()], return_when=asyncio.FIRST_COMPLETED)
        for entry, test_task in list(self._test_tasks.items()):
            if test_task.done():
                entry.error = self._test_tasks.pop(entry).result()
                entry.status = "failed" if entry.error else "passed"
        if update_task.cancel():
            return
        update = update_task.result()
        if update.head_commit != self._queue.head_commit:
            self._queue = MergeQueue(update.head_commit, self._queue.window_size)
        self._queue.waiting_changes += update.changes
        self._submission_count = update.submission_count
        self._running_task_count = update.running_task_count

    def _record_decisions(self) -> None:
        blackboard = self._worker.blackboard
        merged_entries, rejected_entries = self._queue.pop_decided_entries()
        if merged_entries:
            merges = [
                ev.Merged(entry.change.name, entry.change.epoch, entry.parent, entry.commit, by="pm")
                for entry in merged_entries
            ]
            blackboard.call_nowait(blackboard.merges.record_merges, merges)
        for entry in rejected_entries:
            blackboard.call_nowait(
                blackboard.merges.record_rejection,
                entry.change.name,
                entry.change.epoch,
                self._queue.head_commit,
                entry.conflict_paths,
                entry.error,
            )

    def _update_tests(self) -> None:
        """Start and cancel tests, so that they match the queue's schedule."""
        scheduled_entries = self._queue.schedule_tests(self._running_task_count)
        for entry in self._test_tasks.keys() - scheduled_entries:
            self._test_tasks.pop(entry).cancel()
        for entry in scheduled_entries:
            if entry not in self._test_tasks:
                changes = self._queue.list_batch(entry)
                self._test_tasks[entry] = self._group.create_task(
                    find_batch_failure(self._worker, changes, self._queue.head_commit, entry.commit), eager_start=True
                )


@register_for_roles("pm")
async def forward_mail(worker: WorkerContext) -> None:
    """Forward to the leader each message that the leader did not send."""
    blackboard = worker.blackboard
    while True:
        messages, message_count = await blackboard.mail.wait_for_mail()
        for message in messages:
            if message.by != "leader":
                with suppress(RefusedError):
                    await blackboard.mail.forward_mail_to_leader(message)
        blackboard.call_nowait(blackboard.mail.mark_mail_read, message_count)
