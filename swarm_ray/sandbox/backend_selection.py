"""Selecting the sandbox backend."""

from collections.abc import Callable
from functools import cache

from swarm_ray.sandbox import backend
from swarm_ray.sandbox.backend import Backend, SandboxUnavailableError
from swarm_ray.sandbox.bubblewrap import BubblewrapBackend
from swarm_ray.sandbox.landlock import LandlockBackend
from swarm_ray.sandbox.unconfined import UnconfinedBackend
from swarm_ray.schema.settings import SandboxKind

BACKENDS: dict[str, Callable[[], Backend]] = {
    "bubblewrap": BubblewrapBackend,
    "landlock": LandlockBackend,
    "none": UnconfinedBackend,
}
AUTO_REQUIRED_GUARANTEES = (
    backend.NO_MODE_CHANGES,
    backend.NO_SIGNALS,
    backend.NO_HOST_SOCKETS,
    backend.NO_HOST_PORTS,
    backend.NO_UDP,
    backend.NO_NETWORK,
)


@cache
def select_backend(kind: SandboxKind) -> Backend:
    """Return the backend named `kind`, or for "auto" the available backend with the highest isolation level.

    "auto" never selects "none".

    Raises `SandboxUnavailableError` if there is no such backend on this machine. A backend that lacks one of
    `AUTO_REQUIRED_GUARANTEES` must be selected by name, which is the user's consent.
    """
    reasons = []
    for name in ("bubblewrap", "landlock") if kind == "auto" else (kind,):
        try:
            candidate = BACKENDS[name]()
        except SandboxUnavailableError as error:
            reasons.append(str(error))
            continue
        missing = [f'"{guarantee}"' for guarantee in AUTO_REQUIRED_GUARANTEES if not candidate.guarantees[guarantee]]
        if kind != "auto" or not missing:
            return candidate
        reasons.append(
            f"On this machine, {name} cannot guarantee that a command {', '.join(missing)}. "
            f"To accept that, pass `--sandbox {name}`, or set `sandbox: {name}` once in your user settings."
        )
    raise SandboxUnavailableError(
        f"Commands cannot be confined here. {' '.join(reasons)} "
        "To run them unconfined, with your own permissions, choose `--sandbox none`."
    )
