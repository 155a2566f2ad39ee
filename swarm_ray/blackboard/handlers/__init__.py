"""The requests that workers can send to the blackboard, with one module for each group of handlers.

To add a request, add a public coroutine method to a group. `BlackboardClient` then offers it with the same signature.
"""

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from swarm_ray.blackboard.handlers.activities import ActivityHandlers
from swarm_ray.blackboard.handlers.checks import CheckHandlers
from swarm_ray.blackboard.handlers.leases import LeaseHandlers
from swarm_ray.blackboard.handlers.mail import MailHandlers, make_role_subscriber
from swarm_ray.blackboard.handlers.merges import MergeHandlers
from swarm_ray.blackboard.handlers.model_calls import ModelCallHandlers
from swarm_ray.blackboard.handlers.phases import PhaseHandlers
from swarm_ray.blackboard.handlers.planning import PlanningHandlers
from swarm_ray.blackboard.handlers.results import ResultHandlers
from swarm_ray.blackboard.handlers.run import RunHandlers
from swarm_ray.blackboard.handlers.transcripts import TranscriptHandlers

if TYPE_CHECKING:
    from swarm_ray.blackboard.live_run import LiveRun
    from swarm_ray.blackboard.messages import HandlerRequest
    from swarm_ray.blackboard.session import WorkerSession

__all__ = [
    "ActivityHandlers",
    "CheckHandlers",
    "LeaseHandlers",
    "MailHandlers",
    "MergeHandlers",
    "ModelCallHandlers",
    "PhaseHandlers",
    "PlanningHandlers",
    "ResultHandlers",
    "RunHandlers",
    "TranscriptHandlers",
    "dispatch_request",
    "make_role_subscriber",
]

_HANDLERS_BY_NAME = {
    handler.qualified_name: handler
    for group in (
        RunHandlers,
        ModelCallHandlers,
        TranscriptHandlers,
        MailHandlers,
        PhaseHandlers,
        PlanningHandlers,
        MergeHandlers,
        ResultHandlers,
        LeaseHandlers,
        CheckHandlers,
        ActivityHandlers,
    )
    for handler in group.list_handlers()
}


def dispatch_request(run: LiveRun, session: WorkerSession, request: HandlerRequest) -> Awaitable[Any]:
    """Call the handler that `request` names, on behalf of the worker that owns `session`.

    Raises `RefusedError` if the worker's role may not call that handler.
    """
    handler = _HANDLERS_BY_NAME[request.handler_name]
    handler.permission.check_caller(session.identity, run.state)
    return handler.function(handler.group(run, session), *request.args, **(request.kwargs or {}))
