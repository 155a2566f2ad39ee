"""Prepares images for model requests. Pillow is imported on first use."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from swarm_ray.schema.chat import Image, Message, Reply
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import replace_surrogates

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
IMAGE_TOKEN_BOUND = 50_000  # The highest known count: gpt-4o-mini uses up to 48,169 tokens per image.
MAX_SOURCE_BYTES = 20_000_000
MAX_SOURCE_PIXELS = 64_000_000
MAX_EDGE_PIXELS = 1568
MAX_PNG_BYTES = 1_000_000  # A larger image is encoded as JPEG.

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
# OpenRouter responds with 404, and llama.cpp and Ollama with 500.
_REJECTION_STATUSES = (400, 404, 415, 422, 500, 501)
_REJECTION_PATTERN = re.compile(r"(?i)(?<![a-z])(images?|multi-?modal|vision)(?![a-z])")


def encode_image(name: str, data: bytes) -> Image:
    """Return the first frame of `data`, upright, opaque, without metadata, and at most `MAX_EDGE_PIXELS` on each edge.

    Raises ValueError, with a message that names `name`, if `data` is not a supported image.
    """
    from PIL import Image as pillow
    from PIL import ImageOps

    try:
        with pillow.open(io.BytesIO(data), formats=_FORMATS) as source:
            if source.width * source.height > MAX_SOURCE_PIXELS:
                raise pillow.DecompressionBombError
            is_jpeg = source.format in ("JPEG", "MPO")
            frame = ImageOps.exif_transpose(source)
    except pillow.DecompressionBombError:
        raise ValueError(f"{name} has more than {MAX_SOURCE_PIXELS:,} pixels. Scale it down.") from None
    except OSError, SyntaxError, ValueError:
        raise ValueError(f"{name} is not a valid PNG, JPEG, GIF or WebP image.") from None
    width, height = frame.size
    if frame.mode.startswith("I"):  # `convert` clips 16-bit samples instead of scaling them.
        frame = frame.point(lambda sample: sample / 256)
    frame = frame.convert("RGBA")
    frame.thumbnail((MAX_EDGE_PIXELS, MAX_EDGE_PIXELS))
    canvas = pillow.new("RGB", frame.size, "white")
    canvas.paste(frame, mask=frame)
    if not is_jpeg:
        canvas.save(png_buffer := io.BytesIO(), "PNG")
        if png_buffer.tell() <= MAX_PNG_BYTES:
            return Image(name, "image/png", png_buffer.getvalue(), width, height)
    canvas.save(jpeg_buffer := io.BytesIO(), "JPEG", quality=85)
    return Image(name, "image/jpeg", jpeg_buffer.getvalue(), width, height)


def load_image(path: Path) -> Image:
    """Read and encode the user's image at `path`. Raise SwarmError if it is missing, too large or invalid."""
    try:
        if not path.is_file():
            raise SwarmError(f"The image {path} is not an existing file.")
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise SwarmError(f"The image {path} is larger than {MAX_SOURCE_BYTES:,} bytes. Scale it down.")
        return encode_image(replace_surrogates(path.name), path.read_bytes())
    except OSError as error:
        raise SwarmError(f"The image {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise SwarmError(str(error)) from None


def get_images(message: Message) -> tuple[Image, ...]:
    return () if isinstance(message, Reply) else message.images


def remove_images(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with each image replaced by a note that the model does not accept images."""
    return [_replace_images_with_note(message) if get_images(message) else message for message in messages]


def _replace_images_with_note(message: Message) -> Message:
    names = ", ".join(image.name for image in get_images(message))
    return replace(message, text=f"{message.text}\n[Not shown, since your model accepts no images: {names}]", images=())


def is_image_rejection(status: int, body: str) -> bool:
    """Return whether an error response names the request's images as its cause."""
    return status in _REJECTION_STATUSES and bool(_REJECTION_PATTERN.search(body))
