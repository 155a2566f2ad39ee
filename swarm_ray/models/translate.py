"""Converts between swarm-ray messages and pydantic-ai messages."""

import re
from collections.abc import Container, Sequence
from functools import lru_cache
from hashlib import sha256
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Struct
from pydantic_ai import messages as ai
from pydantic_ai._special_tokens import break_special_tokens_in_messages
from pydantic_ai.models import Model

from swarm_ray.models.native import NativePart, NativeReplyData
from swarm_ray.models.providers import Provider
from swarm_ray.models.request import OUTPUT_TRUNCATED_MESSAGE, TranslationCache
from swarm_ray.schema.chat import Image, Message, Prompt, Reply, ToolCall
from swarm_ray.utils.text import replace_surrogates

_EMPTY_TEXT_PLACEHOLDER = "(empty)"  # Some providers refuse a message with no text.


class TargetModel(Struct, frozen=True):
    """The model that receives a conversation."""

    origin: str
    model: Model
    provider: Provider

    def normalize_call_id(self, call_id: str) -> str:
        if self.provider.requires_short_call_ids and not re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
            return sha256(call_id.encode()).hexdigest()[:9]
        return call_id


def to_model_messages(
    system_prompt: str, messages: Sequence[Message], target: TargetModel, cache: TranslationCache
) -> list[ai.ModelMessage]:
    """Return the history for `target`, with chat-template tokens escaped if its server might tokenize them.

    `cache` stores the result, so that the next call translates only the messages that are new objects.
    """
    previous_entries = cache.pop(target.origin, {})
    entries = cache[target.origin] = {}
    result: list[ai.ModelMessage] = []
    for group in _group_messages(messages):
        prompt = "" if result else system_prompt
        key = (prompt, *map(id, group))
        # An entry holds its messages, so that their ids are not reused.
        entries[key] = entry = previous_entries.get(key) or (group, _translate_group(prompt, group, target))
        result += entry[1]
    return result


def _group_messages(messages: Sequence[Message]) -> list[list[Message]]:
    """Split `messages` before each reply. The first group is empty if the first message is a reply."""
    groups: list[list[Message]] = [[]]
    for message in messages:
        if isinstance(message, Reply):
            groups.append([])
        groups[-1].append(message)
    return groups


def _translate_group(system_prompt: str, messages: Sequence[Message], target: TargetModel) -> list[ai.ModelMessage]:
    result: list[ai.ModelMessage] = []
    request_parts: list[ai.ModelRequestPart] = (
        [ai.SystemPromptPart(replace_surrogates(system_prompt))] if system_prompt else []
    )
    for message in messages:
        if isinstance(message, Reply):
            result.append(_to_model_response(message, target))
        elif isinstance(message, Prompt):
            text = _to_nonempty_text(message.text)
            request_parts.append(
                ai.UserPromptPart([text, *_to_image_content(message.images)] if message.images else text)
            )
        else:
            # Results must directly follow their calls, even if a user message arrived between two results.
            insert_index = next(
                (index for index, part in enumerate(request_parts) if isinstance(part, ai.UserPromptPart)),
                len(request_parts),
            )
            request_parts.insert(
                insert_index,
                ai.ToolReturnPart(
                    _sanitize_tool_name(message.name),
                    _to_nonempty_text(message.text),
                    target.normalize_call_id(message.call_id),
                ),
            )
            if message.images:  # Chat Completions accepts images only in user messages.
                request_parts.append(ai.UserPromptPart(_to_image_content(message.images)))
    if request_parts:
        result.append(ai.ModelRequest(request_parts))
    return break_special_tokens_in_messages(result, target.model.profile, target.model.accepts_stateless_artifacts)


def to_reply(response: ai.ModelResponse, history: Sequence[Message], origin: str, output_tokens: int) -> Reply:
    used_ids = {call.id for message in history if isinstance(message, Reply) for call in message.calls}
    is_truncated = response.finish_reason == "length"
    texts: list[str] = []
    calls: list[ToolCall] = []
    native_parts: list[NativePart] = []
    for part in response.parts:
        if isinstance(part, ai.ThinkingPart):
            reasoning = replace_surrogates(part.content)
            native_parts.append(
                NativePart("thinking", part.id, part.provider_name, part.provider_details, reasoning, part.signature)
            )
        elif isinstance(part, ai.TextPart):
            native_parts.append(NativePart("text", part.id, part.provider_name, part.provider_details))
            texts.append(replace_surrogates(part.content))
        elif isinstance(part, ai.ToolCallPart):
            native_parts.append(NativePart("call", part.id, part.provider_name, part.provider_details))
            calls.append(_to_tool_call(part, is_truncated and part is response.parts[-1], used_ids))
            used_ids.add(calls[-1].id)
    # Providers reject a history with reasoning that no text or call follows.
    while native_parts and native_parts[-1].kind == "thinking":
        native_parts.pop()
    has_native_data = any(native_part.kind == "thinking" or native_part.details for native_part in native_parts)
    text = "\n\n".join(texts)
    return Reply(
        text,
        tuple(calls),
        is_truncated,
        NativeReplyData(origin, output_tokens, native_parts).to_json() if has_native_data else "",
    )


def _to_image_content(images: Sequence[Image]) -> list[ai.UserContent]:
    """Return each image, preceded by its name."""
    content: list[ai.UserContent] = []
    for image in images:
        content += [f"Image {image.name}:", ai.BinaryContent(image.data, media_type=image.media_type)]
    return content


def _to_model_response(reply: Reply, target: TargetModel) -> ai.ModelResponse:
    native = NativeReplyData.from_json(reply.native)
    native_parts = native.pieces if native.origin == target.origin else []
    extra_content = target.provider.unsigned_call_extra_content
    unsigned_call = NativePart(
        "call", None, target.model.system, {"extra_content": extra_content} if extra_content else None
    )
    text = replace_surrogates(reply.text) if reply.text.strip() else "" if reply.calls else _EMPTY_TEXT_PLACEHOLDER
    calls = list(reply.calls)
    parts: list[ai.ModelResponsePart] = []
    for native_part in [*native_parts, NativePart("text"), *[unsigned_call] * len(calls)]:
        metadata: dict[str, Any] = {
            "id": native_part.id,
            "provider_name": native_part.provider,
            "provider_details": native_part.details,
        }
        if native_part.kind == "thinking":
            parts.append(ai.ThinkingPart(native_part.thought, signature=native_part.signature, **metadata))
        elif native_part.kind == "text" and text:
            parts.append(ai.TextPart(text, **metadata))
            text = ""
        elif native_part.kind == "call" and calls:
            call = calls.pop(0)
            parts.append(
                ai.ToolCallPart(
                    _sanitize_tool_name(call.name), call.arguments, target.normalize_call_id(call.id), **metadata
                )
            )
    return ai.ModelResponse(parts, provider_name=target.model.system)


def _to_tool_call(part: ai.ToolCallPart, is_truncated: bool, used_ids: Container[str]) -> ToolCall:
    # Some servers number every reply's calls from zero, and others refuse a history in which an id repeats.
    call_id = f"call_{token_hex(8)}" if part.tool_call_id in used_ids else part.tool_call_id
    if is_truncated:
        return ToolCall(call_id, part.tool_name, {}, OUTPUT_TRUNCATED_MESSAGE)
    try:
        raw = part.args.strip() or "{}" if isinstance(part.args, str) else msgspec.json.encode(part.args or {})
        return ToolCall(call_id, part.tool_name, msgspec.json.decode(raw, type=dict[str, Any]))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        fault = f"The arguments are not a valid JSON object ({error}), so nothing was done. Send the call again."
        return ToolCall(call_id, part.tool_name, {}, fault)


@lru_cache
def _sanitize_tool_name(name: str) -> str:
    """Return `name` as a valid tool name, so that a hallucinated name does not invalidate later requests."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


def _to_nonempty_text(text: str) -> str:
    return replace_surrogates(text) if text.strip() else _EMPTY_TEXT_PLACEHOLDER
