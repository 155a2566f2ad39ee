import os
from functools import partial

import aiohttp
import pytest
from yarl import URL

from swarm_ray import Swarm
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SwarmError
from swarm_ray.web.server import PageHandlers, serve_page
from tests.web.stored import StoredRunBuilder


@pytest.fixture
def swarm_factory(workspace, cold_environ):
    builder = StoredRunBuilder(workspace, [Task(name="a")])
    builder.state.emit_event(ev.Asked("second", "May I?"))
    builder.save_events()
    return partial(Swarm, workspace=workspace, environ=cold_environ)


@pytest.fixture
async def page_server(swarm_factory):
    async with serve_page(swarm_factory) as page_server:
        yield page_server


async def send_request(method, url, **options):
    async with aiohttp.request(method, url, **options) as response:
        return response.status, await response.text()


async def test_routes_reject_missing_token_and_foreign_origin_or_host(page_server, swarm_factory):
    base_url = URL(page_server.url)
    for route in PageHandlers(swarm_factory).build_routes():
        url = base_url.with_path(route.path, keep_query=True)
        forbidden_requests = [
            (url.with_query(query), {}) for query in ({}, {"token": ""}, {"token": "é"}, {"ticket": ""})
        ]
        forbidden_requests += [
            (url, {"Origin": origin}) for origin in ("http://example.test", "http://127.0.0.1:1", "null")
        ]
        forbidden_requests += [
            (url, {"Host": host}) for host in (f"example.test:{base_url.port}", "localhost.example.test")
        ]
        for address, headers in forbidden_requests:
            assert (await send_request(route.method, address, headers=headers))[0] == 403, (address, headers)
    assert (await send_request("GET", base_url, headers={"Origin": str(base_url.origin())}))[0] == 200
    assert (await send_request("GET", base_url, headers={"Host": "localhost:8000"}))[0] == 200


async def test_launch_url_is_single_use(page_server):
    assert URL(page_server.url).query["token"] not in page_server.launch_url
    assert [(await send_request("GET", page_server.launch_url))[0] for _ in range(2)] == [200, 403]


@pytest.mark.parametrize(
    ("path", "body", "expected_error"),
    [
        ("answer", {"key": "first", "text": "yes"}, "already been answered"),
        ("answer", {"key": "second", "text": " "}, "empty"),
        ("answer", [], "Expected `object`"),
        ("resume", {"tokens": -1}, "tokens"),
        ("resume", {"tokens": "many"}, "tokens"),
        ("cancel", None, "not live"),
        ("apply", {"commit": "0" * 40}, "has changed since the page showed it"),
        ("apply", {"commit": "", "force": True}, "unknown field"),
        ("undo", None, "no delivery to undo"),
        ("follow-up", {"commit": "", "text": " "}, "empty"),
    ],
)
async def test_invalid_command_returns_error_and_adds_no_event(page_server, swarm_factory, path, body, expected_error):
    events_before = swarm_factory().open().events
    status, text = await send_request("POST", URL(page_server.url).with_path(path, keep_query=True), json=body)
    assert status == 400, text
    assert expected_error in text, text
    assert len(swarm_factory().open().events) == len(events_before)


async def test_apply_refuses_run_that_has_not_succeeded(page_server, swarm_factory):
    body = {"commit": swarm_factory().open().state.deliverable_commit}
    status, text = await send_request("POST", URL(page_server.url).with_path("apply", keep_query=True), json=body)
    assert status == 400
    assert "has not succeeded" in text


async def test_unknown_run_and_busy_port_raise_errors(page_server, swarm_factory):
    with pytest.raises(SwarmError, match='"nope" names 0 runs'):
        await serve_page(swarm_factory, "nope").__aenter__()
    with pytest.raises(SwarmError, match="cannot be used"):
        await serve_page(swarm_factory, port=URL(page_server.url).port).__aenter__()


def test_ui_opens_browser_unless_disabled(start_ui, tmp_path):
    os.mkfifo(url_fifo := tmp_path / "opened")
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {url_fifo}\n')
    browser.chmod(0o755)
    start_ui("--no-browser", BROWSER=str(browser))
    base_url = URL(start_ui(BROWSER=str(browser)).url)
    assert url_fifo.read_text().startswith(f"{base_url.origin()}/?ticket=")
