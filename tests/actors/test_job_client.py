"""Tests of the job client against a mock dashboard behind a proxy."""

from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from swarm_ray import SwarmError
from swarm_ray.api.remote.jobs import RayJobClient


@pytest.fixture
async def dashboard_url():
    async def handle_request(request):
        if request.headers.get("X-Proxy-Key") != "key":
            raise web.HTTPForbidden
        if request.path.endswith("/logs/tail"):
            await (socket := web.WebSocketResponse()).prepare(request)
            await socket.send_str(request.headers["Authorization"])
            return socket
        return web.json_response({"authentication_mode": "token", "status": "RUNNING"})

    app = web.Application()
    app.router.add_get("/{path:.*}", handle_request)
    async with TestServer(app) as server:
        yield str(server.make_url("/"))


@pytest.mark.parametrize(
    ("headers", "expected_authorization"),
    [('{"X-Proxy-Key": "key"}', "Bearer token"), ('{"X-Proxy-Key": "key", "authorization": "Basic x"}', "Basic x")],
)
async def test_proxy_headers_are_sent_with_every_request(dashboard_url, headers, expected_authorization):
    client = RayJobClient(dashboard_url, {"RAY_JOB_HEADERS": headers, "RAY_AUTH_TOKEN": "token"})

    assert await client.get_exit_reason("job") is None
    async with aclosing(client.stream_logs("job")) as lines:
        assert await anext(lines) == expected_authorization
    await client.close()


async def test_proxy_refusal_names_headers_variable(dashboard_url):
    client = RayJobClient(dashboard_url, {"RAY_AUTH_TOKEN": "token"})

    with pytest.raises(SwarmError, match=r"403.*RAY_JOB_HEADERS"):
        await client.get_exit_reason("job")
    await client.close()


async def test_invalid_headers_are_rejected_without_echoing_them():
    with pytest.raises(SwarmError, match=r"^(?!.*hunter2)RAY_JOB_HEADERS must be a JSON object"):
        RayJobClient("http://dashboard.invalid", {"RAY_JOB_HEADERS": "Key: hunter2", "RAY_AUTH_TOKEN": "token"})
