"""Distinguishes a lost worker from a CPU-starved one."""

from dataclasses import dataclass

from swarm_ray.utils.process_state import count_runnable_threads

EXPECTED_SILENCE_TICKS = 5  # One long poll.
LATENESS_FACTOR = 10
MAX_SILENCE_TICKS = 600


@dataclass
class LivenessTracker:
    """The heartbeats of one worker. `local_pid` is its process if it is on this node, or else 0."""

    local_pid: int = 0
    _silent_ticks: int = 0
    _runnable_ticks: int = 0
    _max_late_ticks: int = 0

    def record_heartbeat(self) -> None:
        self._max_late_ticks = max(self._max_late_ticks, self._silent_ticks - EXPECTED_SILENCE_TICKS)
        self._silent_ticks = self._runnable_ticks = 0

    def advance_tick(self, timeout_ticks: float) -> bool:
        """Count one tick, and return whether the worker is lost.

        A tick in which its process runs or waits for a core does not count toward `timeout_ticks`. On any node, a
        heartbeat that has arrived late extends the timeout by a multiple of its delay.
        """
        self._silent_ticks += 1
        if self.local_pid and self._silent_ticks > EXPECTED_SILENCE_TICKS and count_runnable_threads(self.local_pid):
            self._runnable_ticks += 1
        allowed_ticks = self._runnable_ticks + LATENESS_FACTOR * self._max_late_ticks
        return self._silent_ticks > timeout_ticks + min(allowed_ticks, MAX_SILENCE_TICKS)
