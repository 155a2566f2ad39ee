"""The run's result cache. It is kept in memory only, so no result outlives a pause or a crash."""

from math import inf

from swarm_ray.verification.result_cache import CacheEntry, CacheRequest


class ResultTable:
    """Check results by command key and rerun number, and the request that is running each missing one."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], CacheEntry] = {}
        self.owners: dict[tuple[str, str], tuple[str, str]] = {}  # The session token and the request id.

    def find_entry(self, request: CacheRequest, earlier_entry: CacheEntry | None) -> CacheEntry | None:
        """Return the entry that answers `request`, if any.

        A failed first run is repeated unless it is a known failure, or is newer than `earlier_entry` and therefore
        ran concurrently with the request.
        """
        entry = self.entries.get((request.key, request.rerun_number))
        if entry is None or request.is_refresh or entry.check.seconds > request.timeout_seconds:
            return None
        if entry.base_commit not in ("", request.base_commit):
            return None
        if not entry.check.exit_code:
            return None if request.needs_side_effects and entry.has_side_effects is None else entry
        is_known = request.accepts_known_failures and _count_failures(entry) < inf
        return entry if is_known or request.rerun_number or entry is not earlier_entry else None

    def store_entry(self, request: CacheRequest, entry: CacheEntry) -> None:
        """Store `entry` unless it timed out or lacked a program, which another timeout or node may change.

        A rerun with fewer failures also replaces the first run.
        """
        if entry.check.exit_code and (entry.check.missing_tool or entry.check.seconds >= request.timeout_seconds):
            return
        self.entries[request.key, request.rerun_number] = entry
        first_entry = self.entries.get((request.key, ""))
        if first_entry and _count_failures(entry) < _count_failures(first_entry):
            self.entries[request.key, ""] = entry


def _count_failures(entry: CacheEntry) -> float:
    """Return the number of failed tests, or infinity for a failure that no complete report explains."""
    tests = entry.check.tests
    if not entry.check.exit_code:
        return 0
    return tests.failed if tests and tests.failed and not (tests.is_incomplete or tests.has_other_failure) else inf
