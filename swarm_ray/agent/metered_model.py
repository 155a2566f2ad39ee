"""The model of one conversation: its message history, and calls to it that are budgeted and retried."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from msgspec import Struct, json
from msgspec.structs import replace

from swarm_ray import models
from swarm_ray.agent.call_meter import CallMeter, ReservedCall, build_billing_route
from swarm_ray.agent.context_view import ContextView
from swarm_ray.agent.history import count_total_characters
from swarm_ray.agent.output_limit import adapt_output_limit
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.core.ledger import CHEAP_TIER, BillingRoute, ModelCallRequest
from swarm_ray.core.mail import Subscriber
from swarm_ray.models.estimate import compute_cache_miss_penalty
from swarm_ray.models.model_selection import RoutingInfo, select_model_candidates
from swarm_ray.models.text_mode import append_format_reminder
from swarm_ray.schema.chat import Image, Message, Prompt, Reply, ToolCall, ToolSpec
from swarm_ray.schema.settings import ModelSpec, RoleName
from swarm_ray.utils.deadline import Deadline
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import to_single_line

CHARACTERS_PER_TOKEN = 3
# The fraction of the input limit that the history fills after it is compacted before a call.
COMPACTED_WINDOW_FRACTION = 0.6
# The fraction of the history that remains after the provider reports a context overflow.
OVERFLOW_COMPACTION_RATIO = 0.5


class AgentAbortedError(Exception):
    """The conversation cannot continue. The message gives the reason."""


class HistoryRejectedError(AgentAbortedError):
    """The provider refused the message history, or it exceeds the context window. Resending it would fail again."""


class AgentIdentity(Struct, frozen=True):
    """The role, member and task of one conversation.

    If `is_optional` is set, the conversation is advisory: an exhausted budget aborts it and does not pause the run.
    """

    role: RoleName
    subscriber: Subscriber
    conversation_id: str
    member: str | None = None
    task_name: str = ""
    attempt_number: int = 0
    is_optional: bool = False
    candidate: int = 0  # The candidate's number, or 0 if the task has no candidates.
    model: str = ""  # Overrides the model of the role or member.


def build_request_headers(worker: WorkerContext, agent_identity: AgentIdentity) -> dict[str, str]:
    """Return the HTTP headers that attribute a model request to its run, role, task and attempt."""
    headers = {"X-Swarm-Run": worker.run_config.start_event.run_id, "X-Swarm-Role": agent_identity.role}
    if agent_identity.task_name:
        headers["X-Swarm-Task"] = quote(agent_identity.task_name, safe="")
        headers["X-Swarm-Attempt"] = str(agent_identity.attempt_number)
    if agent_identity.candidate:
        headers["X-Swarm-Candidate"] = str(agent_identity.candidate)
    return headers


@dataclass(frozen=True)
class _PromptCount:
    """The input tokens that the provider counted for the first `message_count` messages of the view."""

    model: str = ""
    is_text_mode: bool = False
    message_count: int = 0
    token_count: int = 0


class MeteredModel:
    """Requests replies within the budget, from the agent's model or from the cheap or fallback tier.

    `messages` is the complete transcript. After the first request, `messages` must be append-only. The model receives a
    `ContextView` of it, which always includes the message at `initial_prompt_index`.
    """

    def __init__(
        self,
        worker: WorkerContext,
        agent_identity: AgentIdentity,
        system_prompt: str,
        tools: Sequence[ToolSpec],
        expected_files: Sequence[str],
        deadline: Deadline,
    ) -> None:
        self.messages: list[Message] = []
        self.initial_prompt_index = 0
        self._worker = worker
        self.agent_identity = agent_identity
        self._meter = CallMeter(worker.blackboard, agent_identity.conversation_id, deadline)
        self._candidates = select_model_candidates(
            worker.settings, agent_identity.role, agent_identity.member, agent_identity.model
        )
        if not self._candidates:
            raise AgentAbortedError(f"No model is set for the {agent_identity.role}.")
        self._primary_spec, self._primary_tier = self._candidates[0]
        self._routing_by_tier: dict[str, RoutingInfo] = {}
        self._request_template = models.ModelRequest(
            system_prompt=system_prompt,
            messages=(),
            tools=tools,
            headers={},
            expected_files=expected_files,
            requires_sampling=agent_identity.candidate > 1,
        )
        self._last_count = _PromptCount()
        self._plan_images: tuple[Image, ...] = ()

    @property
    def is_text_mode(self) -> bool:
        """Whether the primary model replies with whole files in text instead of tool calls."""
        return self._uses_text_mode(self._primary_spec)

    def append_format_reminder(self, prompt: str) -> str:
        """Return `prompt`, with a reminder of text mode's file format if the last reply should have used it."""
        request = replace(self._request_template, messages=self.messages, text_mode=self.is_text_mode)
        return append_format_reminder(prompt, request)

    def append_message(self, message: Message, *, skip_transcript: bool = False) -> None:
        """Append `message` to the history, and to the stored transcript unless `skip_transcript` is set."""
        self.messages.append(message)
        if skip_transcript:
            return
        blackboard = self._worker.blackboard
        conversation_id = self.agent_identity.conversation_id
        blackboard.call_nowait(blackboard.transcripts.append_transcript_message, conversation_id, message)

    async def request_reply(self) -> Reply:
        """Append and return the model's next reply. Raise AgentAbortedError on a failure that a retry cannot fix."""
        if not self._routing_by_tier:
            await self._load_routes_and_connect()
            self._plan_images = await self._worker.load_plan_images()
        if self._view.trim_history_if_cheaper(self._routing_by_tier[self._primary_tier].cache_miss_penalty):
            self._last_count = _PromptCount()
        while True:
            self._fit_context_window()
            try:
                reply = await self._call_model()
            except RefusedError as error:
                raise AgentAbortedError(str(error)) from None
            if reply:
                self.append_message(self._view.record_trim(reply))
                return reply

    @cached_property
    def _view(self) -> ContextView:
        """The context view, created lazily on the first request, after the stored transcript has been loaded."""
        return ContextView(self.messages, self.initial_prompt_index)

    async def _load_routes_and_connect(self) -> None:
        route_cache = self._worker.route_cache
        if self._candidates not in route_cache:
            with self._meter.pause_deadline():
                route_cache[self._candidates] = {
                    tier: await self._load_routing_info(spec, tier) for spec, tier in self._candidates
                }
        self._routing_by_tier = route_cache[self._candidates]
        # Connect before reserving, because a pause during the slow SDK import would charge the reservation.
        # The call itself reports any error.
        with suppress(models.ModelError), self._meter.pause_deadline():
            await self._worker.model_client.get_connection(self._primary_spec)

    async def _load_routing_info(self, spec: ModelSpec, tier: str) -> RoutingInfo:
        context_window = spec.context_tokens
        with suppress(models.ModelError):  # The call itself reports any error.
            context_window = await self._worker.model_client.fetch_context_window(spec)
        # Loading the price data blocks, and other slots share this event loop.
        return await asyncio.to_thread(_build_routing_info, spec, tier, context_window)

    async def _call_model(self) -> Reply | None:
        """Make one metered call. Return its reply, or None if the call must be retried."""
        async with self._meter.reserve_call(self._build_call_request(), self.agent_identity.subscriber) as call:
            if call.admission.mail:
                self.messages.append(Prompt(call.admission.mail))
            spec = next(spec for spec, _ in self._candidates if spec.name == call.admission.model)
            request = self._build_model_request(spec)
            try:
                result = await self._worker.model_client.send_request(spec, request, call.admission.max_output_tokens)
            except models.ModelError as error:
                call.record_failure(error)
            else:
                call.record_success(result.tokens, result.usd, tuple(map(_summarize_tool_call, result.reply.calls)))
        if call.error:
            self._prepare_retry(call, call.error, spec)
            return None
        if result.tokens:
            self._last_count = _PromptCount(spec.name, request.text_mode, len(request.messages), result.tokens.input)
        if self._detect_missing_tool_support(spec, request, result.reply):
            self._switch_to_text_mode(spec)
            return None
        return result.reply

    def _build_model_request(self, spec: ModelSpec) -> models.ModelRequest:
        messages = self._view.get_messages()
        if self._plan_images:  # They are stored once for the run, and not in each transcript.
            messages[0] = replace(messages[0], images=self._plan_images)
        return replace(
            self._request_template,
            messages=messages,
            headers=build_request_headers(self._worker, self.agent_identity),
            text_mode=self._uses_text_mode(spec),
        )

    def _build_call_request(self) -> ModelCallRequest:
        """Return the reservation request for the next call, with every route that the ledger may choose."""
        primary_route, *other_routes = (self._build_bounded_route(spec, tier) for spec, tier in self._candidates)
        other_routes_by_tier: dict[str | None, BillingRoute] = {route.tier: route for route in other_routes}
        return ModelCallRequest(
            role=self.agent_identity.role,
            member=self.agent_identity.member or self._worker.identity.name,
            task=self.agent_identity.task_name,
            candidate=self.agent_identity.candidate,
            route=primary_route,
            cheap_route=other_routes_by_tier.get(CHEAP_TIER),
            fallback_route=other_routes_by_tier.get(self._worker.settings.fallback_tier),
            is_optional=self.agent_identity.is_optional,
        )

    def _build_bounded_route(self, spec: ModelSpec, tier: str) -> BillingRoute:
        """Return the route of `tier`, with an upper bound on the prompt tokens of the next request."""
        request = self._build_model_request(spec)
        count = self._last_count
        if count.model != spec.name or count.is_text_mode != request.text_mode:
            count = _PromptCount()
        prompt_tokens = count.token_count + models.compute_prompt_token_bound(request, count.message_count)
        return replace(self._build_route(spec, tier), prompt_tokens=prompt_tokens)

    def _build_route(self, spec: ModelSpec, tier: str) -> BillingRoute:
        """Return the route of `tier`, with the output limits of the next request."""
        routing = self._routing_by_tier[tier]
        cut_reply_count = sum(1 for message in self.messages if isinstance(message, Reply) and message.cut)
        return adapt_output_limit(routing.route, spec, routing.context_window, cut_reply_count)

    def _prepare_retry(self, call: ReservedCall, error: models.ModelError, spec: ModelSpec) -> None:
        """Adapt the next request to `error`. Raise AgentAbortedError if a retry cannot succeed."""
        if error.kind == "no_tools" and spec.tools == "auto" and not self._uses_text_mode(spec):
            self._switch_to_text_mode(spec)
        elif error.kind == "overflow":
            if not self._compact_messages(OVERFLOW_COMPACTION_RATIO):
                raise HistoryRejectedError(str(error))
        elif error.kind in ("refused", "rejected"):
            raise HistoryRejectedError(str(error))
        elif not call.can_retry or error.kind == "no_tools":
            raise AgentAbortedError(str(error))

    def _uses_text_mode(self, spec: ModelSpec) -> bool:
        return spec.tools == "text" or self._worker.tool_support_by_model.get(spec.name) is False

    def _detect_missing_tool_support(self, spec: ModelSpec, request: models.ModelRequest, reply: Reply) -> bool:
        """Return whether `reply` has file blocks although the model `spec` has never made a tool call.

        If `reply` has tool calls, record that the model supports tools.
        """
        if request.text_mode or spec.tools != "auto":
            return False
        if reply.calls:
            self._worker.tool_support_by_model[spec.name] = True
        return (
            any(tool.name == "write_file" for tool in request.tools)
            and not self._worker.tool_support_by_model.get(spec.name)
            and models.has_file_blocks(reply.text, request.expected_files)
        )

    def _switch_to_text_mode(self, spec: ModelSpec) -> None:
        self._worker.tool_support_by_model[spec.name] = False
        warning = f"{spec.name} does not call tools, so it is asked for whole files in text."
        self._worker.emit_warning(warning)

    def _fit_context_window(self) -> None:
        """Compact the view if its estimated size leaves too little of the context window for the output."""
        context_window = self._routing_by_tier[self._primary_tier].context_window
        if not context_window:
            return
        input_limit = context_window - self._build_route(self._primary_spec, self._primary_tier).max_output_tokens
        messages = self._build_model_request(self._primary_spec).messages
        if (count := self._last_count).token_count:
            uncounted_characters = count_total_characters(messages[count.message_count :])
            estimated_tokens = count.token_count + uncounted_characters / CHARACTERS_PER_TOKEN
        else:
            template = self._request_template
            template_characters = len(template.system_prompt) + len(json.encode(template.tools))
            estimated_tokens = (template_characters + count_total_characters(messages)) / CHARACTERS_PER_TOKEN
        if estimated_tokens > input_limit:
            self._compact_messages(COMPACTED_WINDOW_FRACTION * input_limit / estimated_tokens)

    def _compact_messages(self, target_ratio: float) -> bool:
        """Reduce the view to about `target_ratio` of its size. Return False if it cannot be reduced."""
        if is_reduced := self._view.compact_history(target_ratio):
            self._last_count = _PromptCount()
        return is_reduced


def _build_routing_info(spec: ModelSpec, tier: str, context_window: int | None) -> RoutingInfo:
    route = build_billing_route(spec.model_copy(update={"context_tokens": context_window}), tier)
    return RoutingInfo(route, context_window, compute_cache_miss_penalty(spec))


def _summarize_tool_call(call: ToolCall) -> str:
    """Return one line with the tool's name and its `path` argument, or else its first string argument."""
    first_string = next((value for value in call.arguments.values() if isinstance(value, str)), "")
    return to_single_line(f"{call.name} {call.arguments.get('path', first_string)}", 120)
