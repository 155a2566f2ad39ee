"""Exceptions with a user-facing message that states the problem, its location and the corrective action."""

from collections.abc import Iterable
from difflib import get_close_matches


class SwarmError(Exception):
    """Invalid input or configuration. The CLI prints the message without a traceback and exits with code 2."""


class RefusedError(SwarmError):
    """A rule forbids an agent's request. A model receives the message as its tool result."""


class SandboxKilledError(SwarmError):
    """A sandbox was killed externally, as when its node fails. Its command neither passed nor failed."""


def get_first_leaf_exception(error: BaseException) -> BaseException:
    """Return `error`, or the first exception in it that is not an exception group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def suggest_closest_match(word: str, candidates: Iterable[str]) -> str:
    """Return ` Did you mean "x"?`, with a leading space, for the candidate closest to `word`; "" if none is close."""
    matches = get_close_matches(word, list(candidates), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""
