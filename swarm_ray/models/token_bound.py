"""Computes an upper bound on a prompt's tokens without a tokenizer: every token encodes at least one byte."""

import json
import unicodedata

from swarm_ray.models import text_mode
from swarm_ray.models.images import IMAGE_TOKEN_BOUND, get_images
from swarm_ray.models.native import NativeReplyData
from swarm_ray.models.request import ModelRequest
from swarm_ray.schema.chat import Message, Reply, ToolResult

TEMPLATE_OVERHEAD_TOKENS = 128  # A chat template's preamble, such as today's date.
TOOL_PROMPT_OVERHEAD_TOKENS = 800  # Providers add instructions of their own when there are tools.
MESSAGE_OVERHEAD_TOKENS = 32  # The role and the markers around one message, tool or call.
_ARGUMENT_OVERHEAD_TOKENS = 16  # Some templates put tags around each argument.


def compute_prompt_token_bound(request: ModelRequest, start_index: int = 0) -> int:
    """Return an upper bound on the prompt tokens of `request`.

    With `start_index`, bound only `messages[start_index:]`, to be added to the previous call's reported count. That sum
    is valid while the model, mode, tools and earlier messages are unchanged.
    """
    if request.text_mode:
        system_prompt = text_mode.build_system_prompt(request)
        messages = text_mode.to_plain_messages(request.messages[start_index:])
    else:
        system_prompt = request.system_prompt
        messages = list(request.messages[start_index:])
    total = sum(map(_compute_message_token_bound, messages))
    if start_index:
        return total
    if request.tools and not request.text_mode:
        total += TOOL_PROMPT_OVERHEAD_TOKENS + sum(
            MESSAGE_OVERHEAD_TOKENS + len(json.dumps([tool.name, tool.description, tool.parameters]))
            for tool in request.tools
        )
    return total + TEMPLATE_OVERHEAD_TOKENS + compute_text_token_bound(system_prompt)


def _compute_message_token_bound(message: Message) -> int:
    total = MESSAGE_OVERHEAD_TOKENS + compute_text_token_bound(message.text)
    for image in get_images(message):
        total += IMAGE_TOKEN_BOUND + MESSAGE_OVERHEAD_TOKENS + compute_text_token_bound(image.name)
    if isinstance(message, ToolResult):
        total += compute_text_token_bound(message.call_id + message.name)
    elif isinstance(message, Reply):
        total += max(compute_text_token_bound(message.native), NativeReplyData.from_json(message.native).tokens)
        for call in message.calls:
            total += (
                MESSAGE_OVERHEAD_TOKENS
                + _ARGUMENT_OVERHEAD_TOKENS * len(call.arguments)
                + len(json.dumps([call.id, call.name, call.arguments]))
            )
    return total


def compute_text_token_bound(text: str) -> int:
    if text.isascii():
        return len(text)
    # Some tokenizers normalise first, which can turn one character into eighteen.
    return max(len(form.encode(errors="replace")) for form in (text, unicodedata.normalize("NFKC", text)))
