"""The measured CPU demand of a command. It is transient, and never part of the event log."""

from msgspec import Struct


class CpuUsage(Struct, frozen=True):
    """What a command has used since it started.

    `cores` is the mean number of cores that it would occupy on an idle machine, and `recent_cores` is the same for its
    last few seconds. `seconds` is its duration without the time that it waited for a core.
    """

    cores: float = 0
    recent_cores: float = 0
    seconds: float = 0

    @property
    def cpu_seconds(self) -> float:
        return self.cores * self.seconds
