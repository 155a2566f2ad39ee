"""A copy of each run's usage in its group's directory, which replaces the run's log if that is deleted or corrupt."""

from contextlib import suppress
from pathlib import Path

import msgspec
from loguru import logger
from msgspec import Struct

from swarm_ray.core.ledger import Account, AccountKey, Ledger
from swarm_ray.core.state import RunState
from swarm_ray.utils.atomic_files import write_file_atomically


class UsageRecord(Struct, frozen=True):
    """A run's accounts. `has_succeeded` is true once the run has succeeded and its delivery has ended."""

    accounts: list[tuple[AccountKey, Account]] = []
    has_succeeded: bool = False

    def build_ledger(self) -> Ledger:
        """Return a ledger of `accounts`, in which each open call is charged in full."""
        ledger = Ledger()
        for key, account in self.accounts:
            ledger.accounts[key] = msgspec.structs.replace(
                account,
                calls=account.calls + account.open_call_count,
                input=account.input + account.reserved_tokens,
                estimated=account.estimated + account.reserved_tokens,
                usd=account.usd + account.reserved_usd,
                open_call_count=0,
                reserved_tokens=0,
                reserved_usd=0,
            )
        return ledger


def write_usage_record(group_directory: Path, state: RunState, *, has_succeeded: bool = False) -> None:
    """Replace the record of the run `state`. A failed write is only logged, since the run's log has the same data."""
    record = UsageRecord(list(state.ledger.accounts.items()), has_succeeded)
    try:
        write_file_atomically(_get_record_path(group_directory, state.start_event.run_id), msgspec.json.encode(record))
    except OSError as error:
        logger.warning("The usage of run {} cannot be copied to its group: {}", state.start_event.run_id, error)


def read_usage_record(group_directory: Path, run_id: str) -> UsageRecord:
    """Return the record of `run_id`, or an empty one if there is no readable record."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_get_record_path(group_directory, run_id).read_bytes(), type=UsageRecord)
    return UsageRecord()


def _get_record_path(group_directory: Path, run_id: str) -> Path:
    return group_directory / f"usage-{run_id}.json"
