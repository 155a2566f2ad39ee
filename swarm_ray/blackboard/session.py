"""The blackboard's in-memory state for one connected worker."""

import asyncio
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from swarm_ray.blackboard.liveness import LivenessTracker
from swarm_ray.blackboard.messages import CheckOutcome, CheckRequest, Lease, RunConfig, WorkerIdentity
from swarm_ray.core.cpu_admission import CpuAdmission

CPU_ADMISSION = CpuAdmission()  # Shared by all runs of this process, since they share the nodes' cores.


@dataclass(eq=False)
class WorkerSession:
    """One worker's connection to a run. It is not stored: after a restart, the worker joins again."""

    identity: WorkerIdentity
    run_config: RunConfig  # The version that the worker last received.
    token: str = field(default_factory=secrets.token_hex)

    # Requests and responses
    request_tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    notification_tasks: set[asyncio.Task[None]] = field(default_factory=set)
    pending_results: list[tuple[int, Any]] = field(default_factory=list)
    update_event: asyncio.Event = field(default_factory=asyncio.Event)  # Ends the worker's long poll.
    is_submitting_requests: bool = False
    is_shutdown_notified: bool = False
    liveness: LivenessTracker = field(default_factory=LivenessTracker)

    # Work that is assigned to the worker
    pending_leases: list[Lease] = field(default_factory=list)  # Assigned, but not yet sent.
    active_lease_count: int = 0
    open_call_ids: set[int] = field(default_factory=set)

    # Checks that are placed on the worker
    cpu_count: float = 1
    check_ids: Iterator[int] = field(default_factory=count)
    check_requests: list[CheckRequest] = field(default_factory=list)  # Placed, but not yet sent.
    cancelled_check_ids: list[int] = field(default_factory=list)
    check_futures: dict[int, asyncio.Future[CheckOutcome | None]] = field(default_factory=dict)

    # Mail to the worker's role
    is_answering_mail: bool = False
    unanswered_mail_offset: int = 0

    def release_checks(self) -> None:
        """Free the CPU capacity of this closed session, and have the checks that were placed on it placed again."""
        CPU_ADMISSION.remove_owner(self.token)
        for future in self.check_futures.values():
            if not future.done():
                future.set_result(None)
