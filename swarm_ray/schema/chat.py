"""Provider-independent chat messages. Their tags and field names are part of the storage format."""

from typing import Any

from msgspec import Struct

# The conversation whose only message holds the images of the run's plan.
PLAN_IMAGES_CONVERSATION_ID = "plan/images"


class TokenUsage(Struct, frozen=True, omit_defaults=True):
    """Token counts of one call.

    `cached` (cache reads) and `cache_written` are included in `input`; `reasoning` is included in `output`.
    """

    input: int = 0
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output


class ToolSpec(Struct, frozen=True):
    """A tool definition sent to a model: `name`, `description`, and the JSON Schema of its `parameters`."""

    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A model's request to run the tool `name` with `arguments`. `id` links it to its `ToolResult`.

    `fault` is a parse error, such as invalid JSON. A call that has one is never run: the model receives the error.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    fault: str = ""


class Image(Struct, frozen=True):
    """An image for a model, encoded as `data` of `media_type`. `width` and `height` are those of its source, `name`."""

    name: str
    media_type: str
    data: bytes
    width: int
    height: int


class Prompt(Struct, frozen=True, tag="prompt", omit_defaults=True):
    """A message to the model, with `text` and `images` as its content."""

    text: str
    images: tuple[Image, ...] = ()


class HistoryTrim(Struct, frozen=True, array_like=True):
    """The trimming applied to a transcript before it is sent. Each `*_end` is an exclusive message index.

    Messages before `drop_end` are removed, those before `stub_end` have their large content replaced by stubs, and
    those before `truncate_end` are truncated to `character_limit`.
    """

    drop_end: int = 0
    stub_end: int = 0
    truncate_end: int = 0
    character_limit: int = 0

    def shift_indexes(self, offset: int) -> HistoryTrim:
        return HistoryTrim(
            self.drop_end + offset, self.stub_end + offset, self.truncate_end + offset, self.character_limit
        )


class Reply(Struct, frozen=True, tag="reply", omit_defaults=True):
    """A model's response: `text`, and the tool `calls` that it requests.

    `cut` is true if the output limit truncated it. `native` is serialized provider data, such as reasoning, that must
    be sent back in later requests. `trim` is that of its request, with indexes relative to this reply.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut: bool = False
    native: str = ""
    trim: HistoryTrim | None = None


class ToolResult(Struct, frozen=True, tag="result", omit_defaults=True):
    """The output `text` and `images` of the tool `name`, for the call whose id is `call_id`."""

    call_id: str
    name: str
    text: str
    images: tuple[Image, ...] = ()


Message = Prompt | Reply | ToolResult
