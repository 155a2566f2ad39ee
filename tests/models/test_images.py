import io
import json
import random
from base64 import b64encode

import pytest
from PIL import Image as pillow

from swarm_ray.agent.history import count_total_characters, stub_large_content
from swarm_ray.models import ModelRequest, compute_prompt_token_bound, images
from swarm_ray.schema.chat import Prompt, Reply, ToolCall, ToolResult
from tests.scripted import ErrorResponse


def make_image_bytes(image_format="PNG", size=(8, 4), mode="RGB", color="red", **options):
    pillow.new(mode, size, color).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def decode_image(image):
    return pillow.open(io.BytesIO(image.data))


IMAGE = images.encode_image("a.png", make_image_bytes())
IMAGE_BASE64 = b64encode(IMAGE.data).decode()
TOOL_HISTORY = [
    Prompt("Go."),
    Reply("", (ToolCall("1", "read_file", {"path": "a.png"}), ToolCall("2", "read_file", {"path": "b.txt"}))),
    ToolResult("1", "read_file", "a.png is an image.", (IMAGE,)),
    ToolResult("2", "read_file", "second result"),
]


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_large_image_is_scaled_down(image_format):
    image = images.encode_image("a", make_image_bytes(image_format, (3136, 100)))

    assert (image.width, image.height) == (3136, 100)
    assert decode_image(image).size == (1568, 50)
    assert decode_image(image).get_format_mimetype() == image.media_type


def test_photo_is_rotated_and_loses_its_metadata():
    exif = pillow.Exif()
    exif[0x0112] = 6
    exif[0x013B] = "The photographer"

    image = images.encode_image("a", make_image_bytes("JPEG", exif=exif))

    assert decode_image(image).size == (4, 8)
    assert b"photographer" not in image.data


@pytest.mark.parametrize(("mode", "color", "expected"), [("RGBA", (0, 0, 0, 0), 255), ("I;16", 0x8000, 128)])
def test_pixels_are_converted_to_opaque_rgb(mode, color, expected):
    image = images.encode_image("a", make_image_bytes(mode=mode, color=color))

    assert decode_image(image).getpixel((0, 0)) == (expected,) * 3


def test_incompressible_png_becomes_jpeg():
    pillow.frombytes("RGB", (700, 700), random.Random(0).randbytes(3 * 700 * 700)).save(buffer := io.BytesIO(), "PNG")

    assert images.encode_image("a", buffer.getvalue()).media_type == "image/jpeg"


@pytest.mark.parametrize("data", [b"", b"<svg/>", make_image_bytes()[:45], make_image_bytes("BMP")], ids=len)
def test_invalid_image_is_named(data):
    with pytest.raises(ValueError, match=r"a\.png is not a valid PNG"):
        images.encode_image("a.png", data)


def test_image_with_too_many_pixels_is_refused(monkeypatch):
    monkeypatch.setattr(images, "MAX_SOURCE_PIXELS", 31)

    with pytest.raises(ValueError, match="more than 31 pixels"):
        images.encode_image("a.png", make_image_bytes())


@pytest.mark.parametrize("text_mode", [False, True])
def test_token_bound_includes_each_new_image(text_mode):
    request = ModelRequest("", TOOL_HISTORY, (), {}, text_mode=text_mode)

    assert compute_prompt_token_bound(request) > images.IMAGE_TOKEN_BOUND
    assert compute_prompt_token_bound(request, 2) > images.IMAGE_TOKEN_BOUND
    assert compute_prompt_token_bound(request, 3) < 1000


def test_old_tool_image_is_stubbed():
    stubbed_messages = stub_large_content(TOOL_HISTORY)

    assert stubbed_messages[2].images == ()
    assert "call read_file again" in stubbed_messages[2].text
    assert count_total_characters(stubbed_messages) < count_total_characters(TOOL_HISTORY) / 10


@pytest.mark.parametrize("text_mode", [False, True])
async def test_images_follow_the_tool_results_in_every_format(harness, model_name, text_mode):
    history = [Prompt("Go.", (IMAGE,)), *TOOL_HISTORY[1:]]

    await harness.send_request("Done.", model_name, history, text_mode=text_mode)

    body = harness.last_request.body
    encoded_body = json.dumps(body)
    last_message = (body.get("messages") or body["input"])[-1]
    assert encoded_body.count(IMAGE_BASE64) == 2
    assert encoded_body.rindex(IMAGE_BASE64) > encoded_body.index("second result")
    assert last_message["role"] == "user"
    assert last_message["content"][-1]["type"] in ("image_url", "input_image", "image")


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "unknown variant `image_url`, expected `text`"),
        (400, "any is not a multimodal model"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_rejected_tool_image_is_replaced_by_a_note(harness, status, message):
    def respond_to_request(request):
        has_image = IMAGE_BASE64 in json.dumps(request.body)
        return ErrorResponse(status, {"error": {"message": message}}) if has_image else "Done."

    for _ in range(2):
        result = await harness.send_request(respond_to_request, messages=TOOL_HISTORY)

    assert result.reply.text == "Done."
    assert "accepts no images: a.png" in harness.last_request.text
    assert len(harness.server.requests) == 3


async def test_rejected_goal_image_is_fatal_unless_images_are_disabled(harness):
    messages = [Prompt("Go.", (IMAGE,))]

    error = await harness.capture_error(ErrorResponse(400, "Images are not supported."), messages=messages)
    await harness.send_request("Done.", messages=messages, spec={"images": False})

    assert error.kind == "fatal"
    assert "`images: false`" in error.message
    assert "accepts no images: a.png" in harness.last_request.text
    assert IMAGE_BASE64 not in json.dumps(harness.last_request.body)
