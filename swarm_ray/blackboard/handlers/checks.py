"""Requests that place a list of checks on a node, and that admit each check by its CPU demand."""

import asyncio
from collections import Counter

from swarm_ray.blackboard.handlers.base import ANY_ROLE, HandlerGroup
from swarm_ray.blackboard.messages import CheckOutcome, CheckRequest
from swarm_ray.blackboard.reservations import EXECUTOR_WAIT_TIMEOUT_SECONDS
from swarm_ray.blackboard.resources import get_task_requirements, to_resource_requirements
from swarm_ray.blackboard.session import CPU_ADMISSION, WorkerSession
from swarm_ray.core.cpu_admission import CpuRequest
from swarm_ray.schema import events as ev
from swarm_ray.schema.cpu_usage import CpuUsage
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SandboxKilledError

MAX_KILLED_RUNS = 5


class CheckHandlers(HandlerGroup):
    group_name = "checks"
    permission = ANY_ROLE

    async def run_checks(self, task: Task, commit: str, is_background: bool, is_portable: bool) -> CheckOutcome:
        """Return the results of the checks of `task` on `commit`, or the error that running them raised.

        Checks with resources get a reservation, unless the caller is an executor, whose lease has one. Others run on
        the least loaded node if `is_portable`, or else in the caller. If their worker is lost or their sandbox is
        killed, they are placed again.
        """
        run = self._run
        outcome = None
        killed_count = 0
        async with run.check_slots.acquire_slot(task, self._state.plan, is_background=is_background):
            while outcome is None:
                if self._caller.role != "executor" and to_resource_requirements(task.resources):
                    outcome = await self._run_with_reservation(task, commit, is_background)
                else:
                    session = self._select_session() if is_portable else self._session
                    outcome = await self._run_in_session(session, task, commit, is_background)
                    if session is not self._session and _has_missing_tool(outcome):
                        outcome = None
                        is_portable = False
                if isinstance(outcome, SandboxKilledError) and (killed_count := killed_count + 1) < MAX_KILLED_RUNS:
                    outcome = None
        return outcome

    async def wait_for_check_requests(self, cpu_count: float) -> tuple[list[CheckRequest], list[int]]:
        """Wait for checks to run or to cancel. Return the new requests, and the ids of the cancelled ones."""
        session = self._session
        session.cpu_count = cpu_count
        await self._run.wait_until(lambda: session.check_requests or session.cancelled_check_ids)
        updates = session.check_requests, session.cancelled_check_ids
        session.check_requests = []
        session.cancelled_check_ids = []
        return updates

    async def report_check_outcome(self, check_id: int, outcome: CheckOutcome) -> None:
        if (future := self._session.check_futures.get(check_id)) and not future.done():
            future.set_result(outcome)

    async def wait_for_cpu(self, request_id: int, command_key: str, cpu_count: float, is_background: bool) -> None:
        """Wait until the caller's node has capacity for one check. The caller must then call `release_cpu`."""
        admission_event = asyncio.Event()
        request = self._create_cpu_request(command_key, cpu_count)
        request.is_background = is_background
        request.on_admission = admission_event.set
        CPU_ADMISSION.add_request((self._session.token, request_id), request)
        await admission_event.wait()

    async def register_running_check(self, request_id: int, command_key: str, cpu_count: float) -> None:
        """Count a check that started without `wait_for_cpu`. The caller must then call `release_cpu`."""
        request = self._create_cpu_request(command_key, cpu_count)
        request.is_admitted = True
        request.cores = 1
        CPU_ADMISSION.add_request((self._session.token, request_id), request)

    async def report_cpu_usage(self, request_id: int, usage: CpuUsage) -> None:
        CPU_ADMISSION.record_usage((self._session.token, request_id), usage)

    async def release_cpu(self, request_id: int, usage: CpuUsage | None) -> None:
        CPU_ADMISSION.remove_request((self._session.token, request_id), usage)

    def _create_cpu_request(self, command_key: str, cpu_count: float) -> CpuRequest:
        return CpuRequest(self._caller.node_id, cpu_count, f"{self._run.launch_spec.workspace} {command_key}")

    def _select_session(self) -> WorkerSession:
        """Return the caller's session, or an executor's on a node that has fewer checks for each core."""
        sessions = self._run.sessions.values()
        check_counts: Counter[str] = Counter()
        for session in sessions:
            check_counts[session.identity.node_id] += len(session.check_futures)

        def get_relative_load(session: WorkerSession) -> tuple[float, bool, int]:
            node_id = session.identity.node_id
            load = (check_counts[node_id] + CPU_ADMISSION.get_load(node_id)) / session.cpu_count
            return load, session is not self._session, len(session.check_futures)

        remote_executors = [
            session
            for session in sessions
            if session.identity.role == "executor" and session.identity.node_id != self._caller.node_id
        ]
        return min([self._session, *remote_executors], key=get_relative_load)

    async def _run_with_reservation(self, task: Task, commit: str, is_background: bool) -> CheckOutcome | None:
        """Return the outcome from an executor on a reserved node, or None if it never joins or is lost."""
        run = self._run
        requirements = get_task_requirements(task, self._state.plan, self._state.settings)
        try:
            with run.lease_manager.reservations.reserve_exclusive_resources(requirements) as reservation:
                await run.wait_until(lambda: reservation.node_id or reservation.rejection_reason)
                if reservation.rejection_reason:
                    return (ev.CheckResult(task.verification_commands[0], 1, reservation.rejection_reason),)
                executor = await run.wait_with_timeout(
                    EXECUTOR_WAIT_TIMEOUT_SECONDS, lambda: self._find_executor(reservation.node_id)
                )
                if executor is None:
                    return None
                return await self._run_in_session(executor, reservation.assign_gpus(task), commit, is_background)
        finally:
            run.schedule_update()

    async def _run_in_session(
        self, session: WorkerSession, task: Task, commit: str, is_background: bool
    ) -> CheckOutcome | None:
        """Return the outcome of the checks from the worker of `session`, or None if that session closes."""
        if session.token not in self._run.sessions:
            return None
        check_id = next(session.check_ids)
        future: asyncio.Future[CheckOutcome | None] = asyncio.get_running_loop().create_future()
        session.check_futures[check_id] = future
        session.check_requests.append(CheckRequest(check_id, task, commit, is_background))
        self._run.schedule_update()
        try:
            return await future
        except asyncio.CancelledError:
            session.cancelled_check_ids.append(check_id)
            self._run.schedule_update()
            raise
        finally:
            del session.check_futures[check_id]

    def _find_executor(self, node_id: str) -> WorkerSession | None:
        for session in self._run.sessions.values():
            if session.identity.role == "executor" and session.identity.node_id == node_id:
                return session
        return None


def _has_missing_tool(outcome: CheckOutcome | None) -> bool:
    return isinstance(outcome, tuple) and any(check.missing_tool for check in outcome)
