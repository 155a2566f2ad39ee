"""User consent through MCP elicitation, which bypasses the assistant."""

from mcp.server.mcpserver import Context, Elicit
from pydantic import BaseModel, Field

from swarm_ray.mcp.assistant import ProposedAction
from swarm_ray.mcp.permission_requests import PermissionRequest
from swarm_ray.utils.errors import SwarmError

MAX_LISTED_REQUESTS = 40
_REMEDIES_BY_KIND = {
    "budget": "start `swarm-ray mcp` with a higher --budget-tokens or --budget-usd",
    "pull_request": "run `swarm-ray apply --deliver pr` themselves",
    "held_out": "run `swarm-ray resume`, or `swarm-ray run --from`, themselves",
    "answer": "answer it themselves, with `swarm-ray resume` or `swarm-ray ui`",
}


class Consent(BaseModel):
    allow: bool = Field(default=False, title="Allow all of this")


def request_consent(proposal: ProposedAction, context: Context) -> Consent | Elicit[Consent]:
    """Return consent if `proposal` needs none, or else an elicitation request.

    Raise `SwarmError` if the client does not support form elicitation or there are more than `MAX_LISTED_REQUESTS`
    requests.
    """
    requests = proposal.permission_requests
    if not requests:
        return Consent(allow=True)
    elicitation = context.client_capabilities.elicitation if context.client_capabilities else None
    has_forms = elicitation is not None and (elicitation.form is not None or elicitation.url is None)
    if has_forms and len(requests) <= MAX_LISTED_REQUESTS:
        return Elicit(f"The assistant asks to:\n{_format_requests(requests)}", Consent)
    reason = "this is too much to ask at once" if has_forms else "this client cannot ask them"
    remedies = dict.fromkeys(
        _REMEDIES_BY_KIND.get(request.kind, f"start `swarm-ray mcp` with --allow {request.kind}")
        for request in requests
    )
    raise SwarmError(
        f"Only the user can allow you to:\n{_format_requests(requests)}\nNothing was done, since {reason}. "
        f"Do without, or have the user {', and '.join(remedies)}."
    )


def require_consent(proposal: ProposedAction, consent: Consent) -> None:
    """Raise `SwarmError` unless `consent` allows `proposal`."""
    if not consent.allow:
        raise SwarmError(
            f"Nothing was done. The user did not allow you to:\n{_format_requests(proposal.permission_requests)}"
        )


def _format_requests(requests: list[PermissionRequest]) -> str:
    return "\n".join(f"- {request.description}" for request in requests[:MAX_LISTED_REQUESTS])
