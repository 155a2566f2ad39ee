"""Forwards an external agent's model requests to the provider, within the budget and with retries."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from msgspec.structs import replace

from swarm_ray.agent.call_meter import CallMeter
from swarm_ray.agent.metered_model import AgentIdentity, build_request_headers
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.core.ledger import BillingRoute, ModelCallRequest
from swarm_ray.models.raw_request import RawRequest
from swarm_ray.models.relay import RelayConnection, RelayResponse
from swarm_ray.schema.settings import ModelSpec
from swarm_ray.utils.deadline import Deadline
from swarm_ray.utils.errors import RefusedError

# Retrying the same request cannot fix these errors, so the agent receives them.
_REQUEST_ERROR_KINDS = ("overflow", "no_tools", "rejected")


class MeteredRelay:
    """Relays the requests of one attempt to the model `spec`. At `max_turns`, calls `stop_agent` with the reason."""

    def __init__(
        self,
        *,
        worker: WorkerContext,
        agent_identity: AgentIdentity,
        deadline: Deadline,
        spec: ModelSpec,
        route: BillingRoute,
        stop_agent: Callable[[str], None],
    ) -> None:
        self.call_count = 0
        self._worker = worker
        self._agent_identity = agent_identity
        self._spec = spec
        self._route = route
        self._stop_agent = stop_agent
        self._meter = CallMeter(worker.blackboard, agent_identity.conversation_id, deadline)
        self._connection = RelayConnection(spec, worker.launch_spec.environ)
        # The last request for which the provider reported a count, which tightens the next request's bound.
        self._counted_request: RawRequest | None = None
        self._counted_input_tokens = 0

    async def relay_request(
        self, request: RawRequest, agent_headers: Mapping[str, str], is_agent_waiting: Callable[[], bool]
    ) -> RelayResponse:
        """Forward `request`, and retry it while `is_agent_waiting()`.

        An error response is returned if the agent must handle the error. Raises RefusedError if the agent has reached
        `max_turns` or has stopped waiting, or if the ledger refuses.
        """
        max_turns = self._worker.settings.max_turns
        if self.call_count >= max_turns:
            reason = f"The agent was still not done after {max_turns} model calls (`max_turns`)."
            self._stop_agent(reason)
            raise RefusedError(reason)
        self.call_count += 1
        headers = build_request_headers(self._worker, self._agent_identity)
        # Mail in an admission is marked as read, but it cannot be inserted into the agent's history. Subscribe to none.
        subscriber = replace(self._agent_identity.subscriber, direct_addresses=(), group_addresses=())
        while is_agent_waiting():
            async with self._meter.reserve_call(self._build_call_request(request), subscriber) as call:
                if not is_agent_waiting():
                    break
                response = await self._connection.forward_request(
                    self._spec, request, call.admission.max_output_tokens, headers, agent_headers
                )
                if response.error:
                    call.record_failure(response.error)
                else:
                    call.record_success(response.tokens, response.usd)
            if not response.error and response.tokens:
                self._counted_request = request
                self._counted_input_tokens = response.tokens.input
            if not response.error or not call.can_retry or response.error.kind in _REQUEST_ERROR_KINDS:
                return response
        raise RefusedError("The agent no longer waits for this request.")

    def pause_deadline(self) -> AbstractContextManager[None]:
        """Exclude the time spent in the block from the attempt's timeout."""
        return self._meter.pause_deadline()

    async def aclose(self) -> None:
        await self._connection.aclose()

    def _build_call_request(self, request: RawRequest) -> ModelCallRequest:
        output_limit = self._route.max_output_tokens
        route = replace(
            self._route,
            max_output_tokens=min(output_limit, request.max_output_tokens or output_limit),
            prompt_tokens=request.compute_prompt_token_bound(self._counted_request, self._counted_input_tokens),
        )
        return ModelCallRequest(
            role=self._agent_identity.role,
            member=self._agent_identity.subscriber.name,
            task=self._agent_identity.task_name,
            candidate=self._agent_identity.candidate,
            route=route,
        )
