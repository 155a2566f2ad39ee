"""The budget, provider rate limits and slots that the runs of a group share."""

import asyncio
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from copy import copy
from typing import TYPE_CHECKING

import msgspec

from swarm_ray.blackboard.messages import GroupSpec
from swarm_ray.blackboard.rate_limiter import ProviderRateLimiter
from swarm_ray.blackboard.usage_records import read_usage_record, write_usage_record
from swarm_ray.core.ledger import Account, Ledger
from swarm_ray.core.state import RunState
from swarm_ray.store import EventLog, RunDirectory
from swarm_ray.store.groups import GroupDirectory
from swarm_ray.utils.errors import SwarmError

if TYPE_CHECKING:
    from swarm_ray.blackboard.live_run import LiveRun


class GroupLimits:
    """The shared state of a group's open runs.

    `ledger` is the sum of the ledgers of all the group's runs. It has no log of its own: each call is committed to
    the log of its run, and `load_ledger` adds up those logs. A `UsageRecord` replaces a log that has been lost.
    """

    def __init__(self, spec: GroupSpec) -> None:
        self.ledger = Ledger.create_joint(spec.settings)
        self.rate_limiters: dict[str, ProviderRateLimiter] = defaultdict(ProviderRateLimiter)
        self.open_runs: list[LiveRun] = []
        self._spec = spec
        self._last_usage = (0, 0, 0)
        self._recorded_totals: dict[str, Account] = {}  # By run id.

    async def load_ledger(self) -> None:
        """Rebuild `ledger` from the logs, unless a run is open and so keeps it current."""
        if not self.open_runs:
            self.ledger = await asyncio.to_thread(self._read_ledger)

    def count_available_slots(self, run: LiveRun) -> int:
        """Return the group's slot limit minus the slots in use by runs other than `run`."""
        return self._spec.settings.slots - self._count_occupied_slots() + run.occupied_slot_count

    def count_leases_by_worker(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for run in self.open_runs:
            counts.update({session.identity.name: session.active_lease_count for session in run.sessions.values()})
        return counts

    def record_usage(self, state: RunState) -> None:
        """Update the `UsageRecord` of the run `state`, if its usage has changed."""
        run_id = state.start_event.run_id
        if state.ledger.total != self._recorded_totals.get(run_id):
            self._recorded_totals[run_id] = copy(state.ledger.total)
            write_usage_record(self._spec.directory, state)

    def wake_runs_if_usage_changed(self) -> None:
        """Make every open run retry its queued calls and tasks, if a slot or a call has started or ended."""
        total = self.ledger.total
        usage = (self._count_occupied_slots(), total.open_call_count, total.calls)
        if usage != self._last_usage:
            self._last_usage = usage
            for run in self.open_runs:
                run.call_queue.request_admission()
                run.schedule_update()

    def _count_occupied_slots(self) -> int:
        return sum(run.occupied_slot_count for run in self.open_runs)

    def _read_ledger(self) -> Ledger:
        """Sum the stored runs' ledgers. A call that a crash left open counts in full."""
        ledger = Ledger.create_joint(self._spec.settings)
        for entry in GroupDirectory(self._spec.directory).read_manifest().entries:
            if directory := entry.run_directory:
                ledger.add_accounts(self._read_run_ledger(directory))
        return ledger

    def _read_run_ledger(self, directory: RunDirectory) -> Ledger:
        with suppress(SwarmError, OSError, sqlite3.Error, msgspec.DecodeError):
            if directory.database_path.exists():
                with closing(EventLog(directory.database_path)) as log:
                    state = RunState(log.read_events())
                state.release_orphaned_resources()
                return state.ledger
        return read_usage_record(self._spec.directory, directory.id).build_ledger()
