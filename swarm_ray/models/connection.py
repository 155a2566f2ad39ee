"""A connection to one model at one base URL. Importing this module loads pydantic-ai."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

import aiohttp
import msgspec
from msgspec.structs import replace
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from swarm_ray.models import ollama, text_mode, translate
from swarm_ray.models.capabilities import ServerCapabilities, StreamMode
from swarm_ray.models.diagnosis import FailureClassifier
from swarm_ray.models.errors import ModelError
from swarm_ray.models.finish import get_finish_reason
from swarm_ray.models.images import get_images, is_image_rejection, remove_images
from swarm_ray.models.model_settings import build_model_settings, needs_cache_markers, requires_responses_api
from swarm_ray.models.prices import calculate_cost
from swarm_ray.models.providers import LOCAL_PROVIDER, MESSAGES_MODEL_CLASS
from swarm_ray.models.request import ModelRequest, ModelResult
from swarm_ray.models.route import resolve_api_key, resolve_base_url, resolve_route
from swarm_ray.models.sdks import build_model
from swarm_ray.models.token_bound import compute_prompt_token_bound
from swarm_ray.models.transport import AuthenticatedTransport, HttpExchange, current_exchange
from swarm_ray.models.usage import parse_reported_cost, parse_token_usage
from swarm_ray.schema.chat import Prompt, TokenUsage, ToolSpec
from swarm_ray.schema.settings import ModelSpec

_BYTES_PER_TOKEN = 4


class ModelConnection:
    def __init__(self, spec: ModelSpec, environ: Mapping[str, str]) -> None:
        self._route = resolve_route(spec)
        self._url = resolve_base_url(spec, environ)
        key_header = "X-Api-Key" if self._route.provider.model_class == MESSAGES_MODEL_CLASS else "Authorization"
        self._transport = AuthenticatedTransport(
            self._url, resolve_api_key(spec, environ), key_header, environ, needs_cache_markers(self._route)
        )
        self._classifier = FailureClassifier(
            spec.name, self._url, self._route.api_key_variables, self._transport.mask_api_key
        )
        # Adapting tool schemas takes 20% of a call's CPU time, so `_schema_model` does it once per tool set.
        self._schema_model = build_model(self._route, self._url, self._transport)
        self._model = build_model(self._route, self._url, self._transport, adapts_schemas=False)
        self._parameter_cache = dict[bytes, ModelRequestParameters]()
        self._target_model = translate.TargetModel(f"{spec.name} {self._url}", self._model, self._route.provider)
        model_output_limit = cast(int | None, self._model.profile.get("anthropic_max_output_tokens"))
        self._capabilities = ServerCapabilities(max_output_tokens=model_output_limit)
        self._is_usage_support_known = False
        self._transport.is_llama_cpp = self._route.provider is LOCAL_PROVIDER
        self._can_report_window = ollama.is_ollama_server(self._route, self._url)
        self._server_window: int | None = None
        self._accepts_images = self._route.provider is not LOCAL_PROVIDER and bool(
            self._model.profile.get("supports_image_input", True)
        )

    async def send_request(self, spec: ModelSpec, request: ModelRequest, max_output: int) -> ModelResult:
        """Make one billable call, limited to `max_output` tokens. Raises `ModelError` unless the reply is usable."""
        if any(map(get_images, request.messages)) and not (spec.images and self._accepts_images):
            request = self._remove_images(spec, request)
        await self._validate_request(spec, request)
        send = partial(self._request_response, spec, request)
        exchange, outcome = await self._run_exchange(spec, request.headers, max_output, send)
        if isinstance(outcome, ModelError):
            if (
                outcome.kind in ("rejected", "fatal", "down")
                and any(map(get_images, request.messages))
                and is_image_rejection(exchange.status, exchange.text)
            ):
                # A rejection is not billed. It is attributed to the images once a request without them succeeds.
                request = self._remove_images(spec, request, exchange.text)
                result = await self.send_request(spec, request, max_output)
                self._accepts_images = False
                return result
            raise outcome
        tokens, usd = self._read_usage(spec, exchange)
        self._probe_usage_support(exchange, has_usage=tokens is not None)
        output_tokens = tokens.output if tokens else max_output
        reply = translate.to_reply(outcome, request.messages, self._target_model.origin, output_tokens)
        parse_calls = text_mode.parse_tool_calls if request.text_mode else text_mode.recover_tagged_calls
        return ModelResult(parse_calls(reply, request), tokens, usd)

    async def fetch_server_window(self, spec: ModelSpec) -> int | None:
        """Return the context window that the server reports, or None.

        Only an Ollama server is queried, and its first response is cached.
        """
        if self._can_report_window:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(spec.timeout_seconds):
                    window = await ollama.fetch_context_window(self._transport, self._url, self._route.model)
                self._server_window = window
                self._can_report_window = False
        return self._server_window

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _remove_images(self, spec: ModelSpec, request: ModelRequest, server_error: str = "") -> ModelRequest:
        """Return `request` with notes in place of its images.

        Raises `ModelError` if they include the user's images, unless the user has set `images` to false.
        """
        if spec.images and any(isinstance(message, Prompt) and message.images for message in request.messages):
            cause = (
                "it does not accept the run's images. Resume with another model, "
                "or set `images: false` in its options to let it work from the text alone"
            )
            raise self._classifier.build_error("fatal", cause, server_error)
        return replace(request, messages=remove_images(request.messages))

    async def _validate_request(self, spec: ModelSpec, request: ModelRequest) -> None:
        """Raise `ModelError` if the server is known to reject `request`, or to truncate it silently."""
        if request.tools and not request.text_mode and requires_responses_api(self._route, self._model.profile):
            prefix = "azure-responses" if self._route.provider.pricing_id == "azure" else "openai"
            cause = f'it calls tools only through the Responses API. Use the name "{prefix}:{self._route.model}"'
            raise self._classifier.build_error("fatal", cause, "")
        window = await self.fetch_server_window(spec)
        if window and _estimate_text_tokens(request) > window:
            cause = (
                f"the conversation exceeds Ollama's context window of {window:,} tokens. "
                "Restart Ollama with OLLAMA_CONTEXT_LENGTH=64000"
            )
            raise self._classifier.build_error("overflow", cause, "")

    async def _run_exchange[T](
        self, spec: ModelSpec, headers: Mapping[str, str], max_output: int, send: Callable[[int], Awaitable[T]]
    ) -> tuple[HttpExchange, T | ModelError]:
        """Call `send` with the output limit, and return the exchange with its result or its error.

        If the server rejects streaming or the limit, which it does not bill, the request is adapted and sent again.
        """
        capabilities = initial_capabilities = self._capabilities
        while True:
            limit = capabilities.clamp_output_limit(max_output)
            exchange = HttpExchange(headers, spec.timeout_seconds, capabilities.stream_mode)
            with current_exchange.set(exchange):
                try:
                    result = await send(limit)
                except Exception as exception:
                    # The error must not have `exception` as its context, whose frames could expose the API key.
                    error = self._classifier.find_error(exchange, exception)
                else:
                    error = self._classifier.find_error(exchange, None)
            if error is None:
                if capabilities is not initial_capabilities and not capabilities.depends_on_prompt:
                    self._capabilities = capabilities
                return exchange, result
            adapted_capabilities = capabilities.adapt_to_rejection(exchange.status, exchange.text, limit)
            if adapted_capabilities is None or error.kind == "empty":  # The model has run, and its output is quoted.
                tokens, usd = self._read_usage(spec, exchange, may_lack_output=error.kind in ("empty", "refused"))
                return exchange, ModelError(error.kind, error.message, error.retry_after_seconds, tokens, usd)
            capabilities = adapted_capabilities

    def _probe_usage_support(self, exchange: HttpExchange, has_usage: bool) -> None:
        """Disable streaming for a server that reports usage only in non-streaming responses.

        A call with no reported usage is charged its full reservation.
        """
        if self._is_usage_support_known:
            return
        self._is_usage_support_known = has_usage or not exchange.is_stream
        if not has_usage:
            stream_mode: StreamMode = "off" if exchange.is_stream else "with_usage_option"
            self._capabilities = replace(self._capabilities, stream_mode=stream_mode)

    def _read_usage(
        self, spec: ModelSpec, exchange: HttpExchange, may_lack_output: bool = False
    ) -> tuple[TokenUsage | None, float | None]:
        """Return the tokens and the cost of `exchange`. The counts in an interrupted stream are not final."""
        usage = exchange.json.get("usage")
        has_ended = get_finish_reason(exchange.json) or exchange.json.get("error")
        tokens = parse_token_usage(usage, may_lack_output) if has_ended else None
        if tokens is None:
            return None, None
        reported_cost = parse_reported_cost(usage) if self._route.provider.reports_cost else None
        return tokens, calculate_cost(spec, tokens) if reported_cost is None else reported_cost

    async def _request_response(self, spec: ModelSpec, request: ModelRequest, max_output: int) -> ModelResponse:
        settings = build_model_settings(self._route, self._model.profile, spec.thinking, max_output)
        if request.requires_sampling:
            settings.pop("temperature", None)
        if request.text_mode:
            system_prompt = text_mode.build_system_prompt(request)
            messages = text_mode.to_plain_messages(request.messages)
            if self._transport.is_llama_cpp and (schema := text_mode.build_reply_schema(request)):
                response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
                settings.setdefault("extra_body", {})["response_format"] = response_format
        else:
            system_prompt = request.system_prompt
            messages = list(request.messages)
        return await self._model.request(
            translate.to_model_messages(system_prompt, messages, self._target_model, request.translation_cache),
            cast(ModelSettings, settings),
            self._get_request_parameters(() if request.text_mode else request.tools),
        )

    def _get_request_parameters(self, tools: Sequence[ToolSpec]) -> ModelRequestParameters:
        cache_key = msgspec.json.encode(tools)
        if cache_key not in self._parameter_cache:
            definitions = [
                ToolDefinition(
                    name=tool.name, description=tool.description, parameters_json_schema=tool.parameters, strict=False
                )
                for tool in tools
            ]
            self._parameter_cache[cache_key] = self._schema_model.customize_request_parameters(
                ModelRequestParameters(function_tools=definitions)
            )
        return self._parameter_cache[cache_key]


def _estimate_text_tokens(request: ModelRequest) -> int:
    return compute_prompt_token_bound(replace(request, messages=remove_images(request.messages))) // _BYTES_PER_TOKEN
