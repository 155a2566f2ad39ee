"""Reservations of node resources, each for one task at a time. The blackboard requests them, and Ray places them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from time import monotonic

from swarm_ray.blackboard.messages import PlacementResult
from swarm_ray.blackboard.resources import ResourceRequirements, get_task_requirements
from swarm_ray.core.state import RunState
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task

RESERVATION_REUSE_WINDOW_SECONDS = 10  # An older reservation is released after its task, so other runs are not starved.
EXECUTOR_WAIT_TIMEOUT_SECONDS = 60


@dataclass
class ResourceReservation:
    requirements: ResourceRequirements
    node_id: str = ""  # Empty until the reservation is placed.
    gpu_ids: str = ""
    placed_at: float = 0
    lease: tuple[str, int] | None = None  # The name and epoch of the task that last used it.
    rejection_reason: str = ""

    def assign_gpus(self, task: Task) -> Task:
        """Return `task` with `CUDA_VISIBLE_DEVICES` set to the reserved GPUs, if there are any."""
        if not self.gpu_ids:
            return task
        return task.model_copy(update={"env": task.env | {"CUDA_VISIBLE_DEVICES": self.gpu_ids}})


class ReservationTable:
    """A run's reservations: pooled ones, which any matching task may use, and exclusive ones, for the gate's checks.

    The table is truthy while it has a pooled reservation.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._pooled: dict[int, ResourceReservation] = {}
        self._exclusive: dict[int, ResourceReservation] = {}
        self._reservation_ids = count()

    def __bool__(self) -> bool:
        return bool(self._pooled)

    @property
    def requirements_by_id(self) -> dict[int, ResourceRequirements]:
        """The requirements of every reservation, placed or not."""
        reservations = self._pooled | self._exclusive
        return {reservation_id: reservation.requirements for reservation_id, reservation in reservations.items()}

    @contextmanager
    def reserve_exclusive_resources(self, requirements: ResourceRequirements) -> Iterator[ResourceReservation]:
        """Request a reservation that no task can use. Yield it, and release it on exit."""
        reservation_id = next(self._reservation_ids)
        self._exclusive[reservation_id] = ResourceReservation(requirements)
        try:
            yield self._exclusive[reservation_id]
        finally:
            del self._exclusive[reservation_id]

    def request_reservations(
        self, waiting_task_counts: Counter[ResourceRequirements], max_count: int, *, is_count_complete: bool
    ) -> None:
        """Request a reservation for each waiting task, up to `max_count` for each distinct set of requirements.

        If `is_count_complete`, also withdraw the unplaced reservations that exceed `waiting_task_counts`.
        """
        unused_counts: Counter[ResourceRequirements] = Counter()
        for reservation_id, reservation in list(self._pooled.items()):
            if reservation.lease is None:
                unused_counts[reservation.requirements] += 1
                is_surplus = unused_counts[reservation.requirements] > waiting_task_counts[reservation.requirements]
                if is_count_complete and is_surplus and not reservation.node_id:
                    del self._pooled[reservation_id]
        for requirements, task_count in waiting_task_counts.items():
            for _ in range(min(task_count, max_count) - unused_counts[requirements]):
                self._pooled[next(self._reservation_ids)] = ResourceReservation(requirements)

    def apply_placement_result(self, placement: PlacementResult) -> None:
        """Record a reservation's node, delay or rejection. A rejected pooled one fails the tasks that need it."""
        reservation_id = placement.reservation_id
        reservation = self._pooled.get(reservation_id) or self._exclusive.get(reservation_id)
        if reservation is None:
            return
        if placement.node_id:
            reservation.node_id = placement.node_id
            reservation.gpu_ids = placement.gpu_ids
            reservation.placed_at = monotonic()
        elif placement.wait_reason:
            notice = ev.Noticed("queue", placement.wait_reason, key=f"no room {reservation.requirements}")
            self._state.emit_event(notice)
        elif reservation_id in self._exclusive:
            reservation.rejection_reason = placement.rejection_reason
        else:
            del self._pooled[reservation_id]
            self._fail_pending_tasks(reservation.requirements, placement.rejection_reason)

    def iter_idle_reservations(self) -> Iterator[tuple[int, ResourceReservation]]:
        """Yield (id, reservation) for each reservation available to a task, and release expired reservations."""
        for reservation_id, reservation in list(self._pooled.items()):
            if not reservation.node_id or (
                reservation.lease and self._state.graph.get_leased_task_state(*reservation.lease)
            ):
                continue
            max_age_seconds = RESERVATION_REUSE_WINDOW_SECONDS if reservation.lease else EXECUTOR_WAIT_TIMEOUT_SECONDS
            if monotonic() - reservation.placed_at > max_age_seconds:
                self.release_reservation(reservation_id)
            else:
                yield reservation_id, reservation

    def release_pooled_reservations(self) -> None:
        """Release all pooled reservations."""
        self._pooled.clear()

    def release_reservation(self, reservation_id: int) -> None:
        del self._pooled[reservation_id]

    def _fail_pending_tasks(self, requirements: ResourceRequirements, error: str) -> None:
        state = self._state
        for task_state in list(state.graph.tasks.values()):
            if (
                task_state.status == "pending"
                and get_task_requirements(task_state.task, state.plan, state.settings) == requirements
            ):
                state.graph.fail_task(task_state.name, error)
