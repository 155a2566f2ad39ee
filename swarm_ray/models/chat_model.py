"""pydantic-ai's Chat Completions model, which converts each message object once. Importing this loads the SDK."""

from collections.abc import AsyncIterable
from typing import override

from openai.types.chat import ChatCompletionMessageParam
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models.openai import OpenAIChatModel


class MemoizingChatModel(OpenAIChatModel):
    """Returns copies of the stored conversions, because the base class modifies them."""

    @override
    async def _map_user_message(self, message: ModelRequest) -> AsyncIterable[ChatCompletionMessageParam]:
        conversions = _get_conversions(message)
        if None not in conversions:
            conversions[None] = [item async for item in super()._map_user_message(message)]
        for item in conversions[None]:
            yield item.copy()

    @override
    def _map_response_with_carried_thinking(
        self, message: ModelResponse, backfill_field: str | None
    ) -> list[ChatCompletionMessageParam]:
        conversions = _get_conversions(message)
        if backfill_field not in conversions:
            conversions[backfill_field] = super()._map_response_with_carried_thinking(message, backfill_field)
        return [item.copy() for item in conversions[backfill_field]]


def _get_conversions(message: ModelMessage) -> dict[str | None, list[ChatCompletionMessageParam]]:
    """Return the conversions of `message` by backfill field. `dataclasses.replace` does not copy them."""
    conversions: dict[str | None, list[ChatCompletionMessageParam]] = vars(message).setdefault("_conversions", {})
    return conversions
