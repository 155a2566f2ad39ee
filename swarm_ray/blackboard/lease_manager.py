"""Assignment of ready tasks to the workers that hold the fewest leases."""

from collections import Counter
from collections.abc import Iterable

from swarm_ray.blackboard import test_queries
from swarm_ray.blackboard.messages import Lease
from swarm_ray.blackboard.prompt_context import build_prompt_context
from swarm_ray.blackboard.reservations import ReservationTable, ResourceReservation
from swarm_ray.blackboard.resources import ResourceRequirements, get_task_requirements
from swarm_ray.blackboard.session import WorkerSession
from swarm_ray.core.candidates import describe_progress, find_best_claim, list_finalists
from swarm_ray.core.continuation import count_used_turns, get_feedback, get_starting_commits, is_attempt_interrupted
from swarm_ray.core.scheduler import QueueName, TaskPredicate
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.schema.plan import Task


class LeaseManager:
    def __init__(self, state: RunState) -> None:
        self.reservations = ReservationTable(state)
        self._state = state
        self._last_scan_key: tuple[object, ...] = ()

    def assign_leases(self, sessions: Iterable[WorkerSession], queue_name: QueueName, slot_count: int) -> None:
        """Lease tasks from `queue_name` to the sessions of that role, until `slot_count` tasks are running."""
        role_sessions = [session for session in sessions if session.identity.role == queue_name]
        if queue_name == "advisor":
            self._fill_slots(role_sessions, queue_name, slot_count, None)
        elif role_sessions:
            self._assign_tasks_with_resources(role_sessions, slot_count)
            self._assign_tasks_without_resources(role_sessions, slot_count)

    def _assign_tasks_with_resources(self, role_sessions: list[WorkerSession], slot_count: int) -> None:
        """Lease a matching task for each idle reservation, and release the reservations that are no longer needed."""
        for reservation_id, reservation in self.reservations.iter_idle_reservations():
            node_sessions = [session for session in role_sessions if session.identity.node_id == reservation.node_id]
            if node_sessions and self._state.graph.lease_count < slot_count:
                predicate = self._make_requirements_predicate(reservation.requirements)
                if task_state := self._lease_next_task(node_sessions, "executor", predicate, reservation):
                    reservation.lease = task_state.name, task_state.epoch
                else:
                    self.reservations.release_reservation(reservation_id)
            elif reservation.lease:
                self.reservations.release_reservation(reservation_id)

    def _assign_tasks_without_resources(self, role_sessions: list[WorkerSession], slot_count: int) -> None:
        """Lease the tasks without resource requirements, and request reservations for those that were skipped."""
        if self.reservations and self._last_scan_key == self._compute_scan_key(slot_count):
            return  # Scanning a long queue again would give the same result.
        skipped_requirements: dict[str, ResourceRequirements] = {}

        def accept_or_record_task(task: Task) -> bool:
            if requirements := self._get_requirements(task):
                skipped_requirements[task.name] = requirements
            return not requirements

        self._fill_slots(role_sessions, "executor", slot_count, accept_or_record_task)
        if skipped_requirements or self.reservations:
            free_slot_count = slot_count - self._state.graph.lease_count
            waiting_counts: Counter[ResourceRequirements] = Counter()
            for name, requirements in skipped_requirements.items():
                waiting_counts[requirements] += max(1, self._state.graph.count_startable_claims(name))
            self.reservations.request_reservations(
                waiting_counts, max(free_slot_count, 1), is_count_complete=free_slot_count > 0
            )
            self._last_scan_key = self._compute_scan_key(slot_count)

    def _compute_scan_key(self, slot_count: int) -> tuple[object, ...]:
        """Return a value that changes whenever a scan of the ready queue could have another result."""
        return (
            slot_count,
            self._state.updated_at,
            self._state.graph.scheduler.count_ready_tasks("executor"),
            *self.reservations.requirements_by_id,
        )

    def _fill_slots(
        self,
        role_sessions: list[WorkerSession],
        queue_name: QueueName,
        slot_count: int,
        predicate: TaskPredicate | None,
    ) -> None:
        while role_sessions and self._state.graph.lease_count < slot_count:
            if not self._lease_next_task(role_sessions, queue_name, predicate):
                break

    def _lease_next_task(
        self,
        role_sessions: list[WorkerSession],
        queue_name: QueueName,
        predicate: TaskPredicate | None,
        reservation: ResourceReservation | None = None,
    ) -> TaskState | None:
        """Lease the next task that satisfies `predicate` to the least loaded session, and return it, if any."""
        # A worker that is inside `submit_requests` gets its lease in that call's response, which saves a round trip.
        session = min(role_sessions, key=lambda other: (other.active_lease_count, not other.is_submitting_requests))
        identity = session.identity
        if task_state := self._state.graph.claim_task(identity.name, identity.node_id, queue_name, predicate):
            session.active_lease_count += 1
            session.pending_leases.append(_build_lease(self._state, task_state, reservation))
        return task_state

    def _get_requirements(self, task: Task) -> ResourceRequirements:
        return get_task_requirements(task, self._state.plan, self._state.settings)

    def _make_requirements_predicate(self, requirements: ResourceRequirements) -> TaskPredicate:
        return lambda task: self._get_requirements(task) == requirements


def _build_lease(state: RunState, task_state: TaskState, reservation: ResourceReservation | None) -> Lease:
    """Return the lease for the last claim of `task_state`."""
    task = task_state.task
    claim = task_state.claims[-1]
    head_commit = state.graph.head_commit
    best = find_best_claim(task_state) if task.objective and claim.kind == "candidate" else None
    finalists = list_finalists(task_state) if claim.kind == "selection" else []
    own_state = task_state.filter_candidate(claim.candidate)
    base_commit, start_commit = get_starting_commits(own_state, head_commit) if claim.candidate else (head_commit,) * 2
    loop_progress = ""
    if best and best.result and not is_attempt_interrupted(own_state):
        base_commit, start_commit = best.result.base, best.result.commit
        loop_progress = describe_progress(task_state, claim.candidate)
        if best.epoch > task_state.reopened_at_epoch:
            head_commit = base_commit  # Metrics are comparable only on one base.
    task_state = own_state
    claims = task_state.claims
    checkpoint = task_state.checkpoint
    leased_task = reservation.assign_gpus(task) if reservation else task
    is_user_task = test_queries.is_user_task(state, task.name)
    if not (task.needs_model and claim.candidate):
        return Lease(
            leased_task,
            task_state.epoch,
            task_state.attempt_count,
            base_commit,
            start_commit,
            is_user_task=is_user_task,
            kind=claim.kind,
            finalists={finalist.epoch: finalist.result for finalist in finalists if finalist.result},
        )
    return Lease(
        task=leased_task,
        epoch=task_state.epoch,
        attempt=task_state.attempt_count,
        base_commit=base_commit,
        start_commit=start_commit,
        is_resumed=len(claims) > 1 and claims[-1].conversation_id == claims[-2].conversation_id,
        prompt_context=build_prompt_context(state, task_state, loop_progress),
        feedback=get_feedback(task_state),
        head_commit=head_commit,
        used_turn_count=count_used_turns(task_state),
        conflict_marker_paths=checkpoint.conflict_marker_paths if checkpoint else (),
        is_stash_restored=bool(checkpoint and checkpoint.has_stash and checkpoint.commit == start_commit),
        is_user_task=is_user_task,
        kind=claim.kind,
        candidate=claim.candidate if task_state.has_candidates else 0,
        model=claim.model,
    )
