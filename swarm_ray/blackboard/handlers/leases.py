"""Requests by which executors and the advisor receive tasks and report their attempts."""

from collections.abc import Sequence
from typing import Literal

from swarm_ray.blackboard.handlers.base import HandlerGroup, Permission
from swarm_ray.blackboard.messages import Lease
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message


class LeaseHandlers(HandlerGroup):
    group_name = "leases"
    permission = Permission(("executor", "advisor"), "runs tasks")

    async def wait_for_leases(self) -> list[Lease]:
        """Wait until `LeaseManager` has assigned at least one lease to the caller, and return all of them."""
        session = self._session
        await self._run.wait_until(lambda: session.pending_leases)
        leases = session.pending_leases
        session.pending_leases = []
        return leases

    async def wait_for_revocations(self, known_count: int) -> list[tuple[str, int]]:
        """Wait until more than `known_count` leases are revoked, and return the task name and epoch of each."""
        graph = self._state.graph
        await self._run.wait_until(lambda: len(graph.revoked_leases) > known_count)
        return list(graph.revoked_leases)

    async def record_checkpoint(self, checkpoint: ev.Checkpointed, messages: Sequence[Message], bundle: bytes) -> None:
        """Store `checkpoint` and append `messages` to its conversation in one transaction.

        Nothing is stored if the lease is stale.

        `bundle` is as in `finish_lease`. Importing a bundle yields to the event loop, so a caller that passes `bundle`
        must wait for the response.
        """
        graph = self._state.graph
        if bundle and graph.get_leased_task_state(checkpoint.task, checkpoint.epoch):
            await self._run.repo.import_bundle(bundle)
        if graph.record_checkpoint(checkpoint):
            claim = graph.tasks[checkpoint.task].claims[checkpoint.epoch - 1]
            for message in messages:
                self._run.append_transcript_message(claim.conversation_id, message)

    async def finish_selection(self, task_name: str, epoch: int, scores: tuple[ev.CandidateScore, ...]) -> None:
        """End a selection's lease, and submit the result that is first in `scores`."""
        self._session.active_lease_count -= 1
        self._state.graph.select_winner(task_name, epoch, scores)

    async def finish_lease(
        self,
        task_name: str,
        epoch: int,
        outcome: ev.ReturnReason | Literal["passed"],
        result: ev.AttemptResult | None,
        bundle: bytes,
    ) -> None:
        """End a lease with `outcome`. A stale `epoch` leaves the task unchanged.

        `bundle` is a git bundle of the result's commit, or empty if the caller is on the workspace's node.
        """
        graph = self._state.graph
        self._session.active_lease_count -= 1
        if bundle and graph.get_leased_task_state(task_name, epoch):
            await self._run.repo.import_bundle(bundle)
        if outcome == "passed":
            graph.submit_attempt(task_name, epoch, result)
        else:
            graph.release_claim(task_name, epoch, outcome, result)
