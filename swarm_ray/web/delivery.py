"""Where a run's work has been delivered, and which delivery commands the page offers."""

from typing import Literal

from swarm_ray.api.branch_delivery import get_default_branch
from swarm_ray.core.state import RunState
from swarm_ray.reporting.event_text import describe_branch, describe_delivered_paths
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.web.json_types import JsonObject


def build_delivery_status(state: RunState, redactor: Redactor) -> JsonObject | None:
    """Return the delivery state of a run that is not live, or None if it has no merged change."""
    commit = state.deliverable_commit
    if commit == state.start_event.snapshot:
        return None
    applied = state.last_workspace_delivery
    on_branch = next((item for item in reversed(state.deliveries) if item.branch and item.head == commit), None)
    sentences = []
    if applied:
        sentences.append(describe_delivered_paths(applied.paths, applied.deleted))
        if applied.head != commit:
            sentences.append("The work since then is not in your workspace.")
    else:
        sentences.append("The work is not in your workspace.")
    if on_branch:
        sentences.append(describe_branch(on_branch.branch, None).replace("The work", "It", 1))
    if not state.accepted_commit:
        sentences.append("The run has not succeeded, so it holds only the tasks that completed.")
    return {
        "commit": commit,
        "title": "Applied" if _is_applied(state) else "On a branch" if on_branch else "Not delivered",
        "text": redactor(" ".join(sentences)),
        "is_applied": _is_applied(state),
        "is_partial": not state.accepted_commit,
        "can_undo": applied is not None,
        "branch": get_default_branch(state) if state.start_event.users_head else None,
        "pull_request": on_branch and on_branch.pull_request,
        "follow_up_source": select_follow_up_source(state),
    }


def select_follow_up_source(state: RunState) -> Literal["branch", "workspace"]:
    """Return where the run's work must be delivered, so that a follow-up run starts from it."""
    needs_branch = state.branch_name or (state.start_event.users_head and not _is_applied(state))
    return "branch" if needs_branch else "workspace"


def _is_applied(state: RunState) -> bool:
    delivery = state.last_workspace_delivery
    return delivery is not None and delivery.head == state.deliverable_commit
