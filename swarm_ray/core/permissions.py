"""Rules for which roles may dispatch work and send messages to which other roles."""

from swarm_ray.core.state import RunState
from swarm_ray.schema.settings import RoleName, Settings
from swarm_ray.utils.errors import SwarmError

_DEFAULT_DISPATCH_TARGETS: dict[RoleName, tuple[RoleName, ...]] = {
    "leader": ("pm", "auditor", "advisor", "monitor"),
    "pm": ("executor",),
}


def can_dispatch_role(settings: Settings, role: RoleName, target: RoleName) -> bool:
    """Return whether `role` may dispatch work to `target`."""
    configured_targets = settings.get_role(role).dispatches
    return target in (_DEFAULT_DISPATCH_TARGETS.get(role, ()) if configured_targets is None else configured_targets)


def validate_dispatch_chain(settings: Settings) -> None:
    """Raise `SwarmError` if `settings` let the monitor dispatch, or break the chain leader -> pm -> executor."""
    if settings.get_role("monitor").dispatches:
        raise SwarmError("roles.monitor.dispatches: the monitor cannot dispatch a role. Remove the key.")
    if not (can_dispatch_role(settings, "leader", "pm") and can_dispatch_role(settings, "pm", "executor")):
        raise SwarmError("roles: the leader must be able to dispatch the pm, and the pm the executor.")


def is_relay_required(state: RunState, role: RoleName, to: str) -> bool:
    """Return whether a message from `role` to the address `to` must be relayed by the PM."""
    if state.settings.mail == "direct":
        return False
    is_to_executor = to == "executor" or to in state.settings.members or to in state.graph.tasks
    return (role == "leader" and is_to_executor) or (role == "executor" and to == "leader")
