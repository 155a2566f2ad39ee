"""Validates and rewrites an external agent's model request so that its cost is bounded before it is sent."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from swarm_ray.models.images import IMAGE_TOKEN_BOUND
from swarm_ray.models.model_settings import MIN_ANTHROPIC_THINKING_TOKENS, build_thinking_budget_settings
from swarm_ray.models.providers import MESSAGES_MODEL_CLASS, RESPONSES_MODEL_CLASS
from swarm_ray.models.route import resolve_route
from swarm_ray.models.token_bound import (
    MESSAGE_OVERHEAD_TOKENS,
    TEMPLATE_OVERHEAD_TOKENS,
    TOOL_PROMPT_OVERHEAD_TOKENS,
    compute_text_token_bound,
)
from swarm_ray.schema.external_agent import ApiFormat
from swarm_ray.schema.settings import ModelSpec
from swarm_ray.utils.errors import RefusedError

type RequestBody = dict[str, Any]

ENDPOINT_PATHS: dict[ApiFormat, str] = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}

_OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# Other fields are dropped: they could raise the price, override the limit or select another model.
_ALLOWED_FIELDS = frozenset(
    "messages input system instructions tools tool_choice parallel_tool_calls stream stop stop_sequences temperature "
    "top_p top_k seed presence_penalty frequency_penalty response_format text verbosity output_config include "
    "reasoning reasoning_effort thinking enable_thinking prompt_cache_key cache_control".split()
)
_UNBOUNDED_FIELDS = (
    "previous_response_id conversation prompt background container mcp_servers web_search_options enable_search "
    "search_parameters plugins audio".split()
)
_CLIENT_TOOL_TYPES = (None, "function", "custom", "namespace", "local_shell", "apply_patch")
_UNBOUNDED_INPUT_TYPES = (
    "item_reference",
    "document",
    "file",
    "input_file",
    "input_audio",
    "video_url",
    "container_upload",
)
_IMAGE_TYPES = ("image", "image_url", "input_image")


def get_supported_formats(spec: ModelSpec) -> tuple[ApiFormat, ...]:
    """Return the provider's API formats, default first. A custom server is assumed to support all of them."""
    provider = resolve_route(spec).provider
    if provider.model_class == MESSAGES_MODEL_CLASS:
        return ("messages",)
    both: tuple[ApiFormat, ...] = (
        ("responses", "chat") if provider.model_class == RESPONSES_MODEL_CLASS else ("chat", "responses")
    )
    if spec.base_url or not provider.requires_api_key:
        return (*both, "messages")
    return (
        both
        if provider.model_class == RESPONSES_MODEL_CLASS or provider.pydantic_ai_name in ("openai", "openrouter")
        else ("chat",)
    )


class RawRequest:
    """A parsed request body, with `mask_text` applied to its strings. Raises `RefusedError` at unbounded cost."""

    def __init__(self, api_format: ApiFormat, data: bytes, mask_text: Callable[[str], str] | None = None) -> None:
        body = _map_strings(_parse_body(data), mask_text) if mask_text else _parse_body(data)
        if reason := next(_find_unbounded_features(body), None):
            raise RefusedError(f"The budget cannot bound the cost of {reason}, so the request was not sent.")
        self.format = api_format
        self.max_output_tokens = min(
            (limit for key in _OUTPUT_LIMIT_FIELDS if type(limit := body.get(key)) is int and limit > 0), default=None
        )
        self.is_streaming = bool(body.get("stream"))
        self.has_tools = bool(body.get("tools"))
        self._body = {key: value for key, value in body.items() if key in _ALLOWED_FIELDS}
        for part in (self._body, *_walk_parts(self._body)):
            if isinstance(marker := part.get("cache_control"), dict):
                marker.pop("ttl", None)  # Writes to a one-hour cache cost more than the reserved price.
        history = self._body.get("input" if api_format == "responses" else "messages")
        self._items = history if isinstance(history, list) else [history]
        self._fields_without_history = {key: value for key, value in self._body.items() if value is not history}

    def compute_prompt_token_bound(self, previous: RawRequest | None = None, previous_tokens: int = 0) -> int:
        """Return an upper bound on the prompt's tokens.

        `previous_tokens` is the provider's count for the `previous` request, which may share a prefix with this one.
        """
        full_bound = (
            TEMPLATE_OVERHEAD_TOKENS
            + TOOL_PROMPT_OVERHEAD_TOKENS
            + sum(map(self._compute_item_token_bound, [self._fields_without_history, *self._items]))
        )
        if previous is None or (previous.format, previous._fields_without_history) != (
            self.format,
            self._fields_without_history,
        ):
            return full_bound
        pairs = enumerate(zip(previous._items, self._items, strict=False))
        prefix_length = next((index for index, (old, new) in pairs if old != new), len(previous._items))
        return min(
            full_bound,
            previous_tokens
            + TEMPLATE_OVERHEAD_TOKENS
            + sum(map(self._compute_item_token_bound, self._items[prefix_length:])),
        )

    def build_body(self, spec: ModelSpec, limit: int) -> RequestBody:
        """Return the body with the model of `spec`, the output `limit`, and usage reporting enabled."""
        route = resolve_route(spec)
        body = self._body | {"model": route.model}
        if self.format == "responses":
            return body | {"max_output_tokens": limit, "store": False}
        if self.format == "messages":
            return _cap_thinking_budget(body, limit) | {"max_tokens": limit}
        if self.is_streaming:
            body["stream_options"] = {"include_usage": True}
        if route.provider.thinking_mode == "budget":
            budget_settings = build_thinking_budget_settings(spec.thinking, limit)
            return {**body, **budget_settings["extra_body"], "max_tokens": budget_settings["max_tokens"]}
        return body | {route.provider.output_limit_parameter: limit}

    def _compute_item_token_bound(self, item: Any) -> int:
        images = [part for part in _walk_parts({"content": [item]}) if part.get("type") in _IMAGE_TYPES]
        # Chat Completions accepts images only in user messages. A server may tokenize others as text.
        accepts_images = self.format != "chat" or (isinstance(item, dict) and item.get("role") == "user")
        image_data_length = sum(len(_get_image_data(self.format, part)) for part in images) if accepts_images else 0
        return (
            MESSAGE_OVERHEAD_TOKENS
            + compute_text_token_bound(json.dumps(item, ensure_ascii=False))
            - image_data_length
            + len(images) * IMAGE_TOKEN_BOUND
        )


def _parse_body(data: bytes) -> RequestBody:
    try:
        body = json.loads(data)
    except ValueError, RecursionError:
        body = None
    if not isinstance(body, dict):
        raise RefusedError("The request is not a JSON object.")
    return body


def _map_strings(value: Any, convert_text: Callable[[str], str]) -> Any:
    match value:
        case str():
            return convert_text(value)
        case list():
            return [_map_strings(item, convert_text) for item in value]
        case dict():
            return {key: _map_strings(item, convert_text) for key, item in value.items()}
    return value


def _find_unbounded_features(body: RequestBody) -> Iterator[str]:
    """Yield a description of each feature in `body` whose cost has no upper bound."""
    yield from (f"`{key}`" for key in _UNBOUNDED_FIELDS if body.get(key) not in (None, False, []))
    yield from (f"`{key}` above 1" for key in ("n", "best_of") if body.get(key) not in (None, 1))
    for tool in _filter_objects(body.get("tools")):
        if tool.get("type") not in _CLIENT_TOOL_TYPES and tool.get("execution") != "client":
            yield f"the server's tool `{tool['type']}`"
    yield from (
        f"input of the type `{part['type']}`"
        for part in _walk_parts(body)
        if part.get("type") in _UNBOUNDED_INPUT_TYPES
    )


def _walk_parts(container: RequestBody) -> Iterator[RequestBody]:
    """Yield messages, tools and content blocks recursively, excluding schemas and call arguments."""
    for key in ("messages", "input", "system", "tools", "content", "output"):
        if isinstance(parts := container.get(key), list):
            for part in _filter_objects(parts):
                yield part
                yield from _walk_parts(part)


def _filter_objects(value: Any) -> list[RequestBody]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _get_image_data(api_format: ApiFormat, part: RequestBody) -> str:
    """Return the encoded image in `part` if it exactly matches the image syntax of `api_format`.

    Return "" otherwise, since the server may tokenize it as text.
    """
    match api_format, part:
        case "messages", {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return data
        case "chat", {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
            return url
        case "responses", {"type": "input_image", "image_url": str(url)} if url.startswith("data:image/"):
            return url
    return ""


def _cap_thinking_budget(body: RequestBody, limit: int) -> RequestBody:
    thinking = body.get("thinking")
    if not isinstance(thinking, dict) or type(budget := thinking.get("budget_tokens")) is not int or budget < limit:
        return body
    fits = limit // 2 >= MIN_ANTHROPIC_THINKING_TOKENS
    return body | {"thinking": thinking | {"budget_tokens": limit // 2} if fits else {"type": "disabled"}}
