"""The request and result types of a model call."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from swarm_ray.schema.chat import Message, Reply, TokenUsage, ToolSpec

OUTPUT_TRUNCATED_MESSAGE = "This was cut off by the output limit, so nothing was done. Send less at a time."

# The last history that was sent to each model, in pydantic-ai's types, which this module must not import.
type TranslationCache = dict[str, dict[tuple[object, ...], tuple[list[Message], list[Any]]]]


class ModelRequest(Struct, frozen=True):
    """The input of a model call. Text mode uses `expected_files` to infer the path of an unnamed code block.

    With `requires_sampling`, decoding must not be greedy, or identical requests would get identical replies.
    The requests of one conversation share `translation_cache`.
    """

    system_prompt: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    headers: Mapping[str, str]
    text_mode: bool = False
    expected_files: Sequence[str] = ()
    requires_sampling: bool = False
    translation_cache: TranslationCache = {}


class ModelResult(Struct, frozen=True):
    """The output of a model call. `tokens` and `usd` are None without valid usage; `usd` also without a price."""

    reply: Reply
    tokens: TokenUsage | None
    usd: float | None
