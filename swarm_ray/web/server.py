"""The HTTP and WebSocket server of the live page."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct
from yarl import URL

from swarm_ray.api import Run, RunGroup, Swarm
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.utils.errors import SwarmError
from swarm_ray.web import details
from swarm_ray.web.auth import SECURITY_HEADERS, AuthMiddleware
from swarm_ray.web.commands import ApplyRequest, RunController
from swarm_ray.web.diffs import split_diff
from swarm_ray.web.document import render_document
from swarm_ray.web.group_page import GroupRunSource, render_group_page
from swarm_ray.web.updates import UpdateBuilder

ACTIVE_POLL_INTERVAL_SECONDS = 0.2
IDLE_POLL_INTERVAL_SECONDS = 1.0
RUN_CACHE_SIZE = 4

type CommitHash = Annotated[str, Meta(pattern=r"^[0-9a-f]{40,64}\Z")]


@dataclass(frozen=True)
class ServerUrls:
    """`url` contains the access token; `launch_url` contains a one-time token."""

    url: str
    launch_url: str


class AnswerRequest(Struct):
    key: str
    text: str


class SendMessageRequest(Struct):
    to: str
    text: str


class ResumeRequest(Struct):
    tokens: int | None = None
    usd: float | None = None


class FollowUpRequest(Struct):
    commit: str
    text: str


class FileDiffRequest(Struct):
    """Selects the file at `index` in the diff from `old` to `new`."""

    old: CommitHash
    new: CommitHash
    index: Annotated[int, Meta(ge=0)]


@asynccontextmanager
async def serve_page(
    create_swarm: Callable[..., Swarm], run_id: str | None = None, port: int = 0, group: RunGroup | None = None
) -> AsyncIterator[ServerUrls]:
    """Serve the page on loopback. On exit, pause any run that was resumed or started from the page.

    `create_swarm(**settings)` returns a `Swarm` for the workspace. With `group`, the index is its overview,
    which links to the page of each of its runs.
    """
    page, auth = PageHandlers(create_swarm, group), AuthMiddleware()
    run_query = {"run": page.open_run(run_id).id} if run_id else {}
    app = web.Application(middlewares=[auth.authenticate_request, _convert_errors_to_responses])
    app.add_routes(page.build_routes())
    app.on_response_prepare.append(_add_security_headers)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise SwarmError(f"Port {port} cannot be used: {cause}. Give another --port, or none.") from error
        home = URL(f"http://127.0.0.1:{runner.addresses[0][1]}/").with_query(run_query)
        yield ServerUrls(str(home.update_query(token=auth.token)), str(home.update_query(ticket=auth.one_time_token)))
    finally:
        await runner.cleanup()
        await page.run_controller.close()


class PageHandlers:
    def __init__(self, create_swarm: Callable[..., Swarm], group: RunGroup | None = None) -> None:
        self._group = group
        self._run_source = GroupRunSource(group, create_swarm) if group else create_swarm()
        self.open_run = lru_cache(RUN_CACHE_SIZE)(self._run_source.open)
        self.run_controller = RunController(create_swarm)

    def build_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self.serve_index),
            web.get("/updates", self.stream_updates),
            web.get("/task", self.get_task),
            web.get("/attempt", self.get_attempt),
            web.get("/result", self.get_result),
            web.get("/diff", self.get_file_diff),
            web.post("/apply", self.apply_run),
            web.post("/undo", self.undo_run),
            web.post("/follow-up", self.start_follow_up),
            web.post("/answer", self.answer_question),
            web.post("/send", self.send_message),
            web.post("/resume", self.resume_run),
            web.post("/cancel", self.cancel_run),
        ]

    async def serve_index(self, request: web.Request) -> web.Response:
        if self._group and "run" not in request.query:
            page = render_group_page(self._group, request.query["token"])
            return web.Response(body=page.encode(errors="replace"), content_type="text/html", charset="utf-8")
        return web.Response(text=render_document(), content_type="text/html")

    async def stream_updates(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False)
        await socket.prepare(request)
        closed = asyncio.create_task(socket.receive())
        try:
            with suppress(ConnectionError):
                await self._send_updates(socket, request.query.get("run"), closed)
        except SwarmError as error:
            await socket.send_json({"run": None, "error": str(error)})
        finally:
            closed.cancel()
        return socket

    async def get_task(self, request: web.Request) -> web.Response:
        run = self._get_run(request)
        task_state = run.state.graph.get_task_state(request.query.get("name", ""))
        return web.json_response(details.build_task_details(run.state, task_state, Redactor(run.state, run.workspace)))

    async def get_attempt(self, request: web.Request) -> web.Response:
        run = self._get_run(request)
        task_state = run.state.graph.get_task_state(request.query.get("name", ""))
        for claim in task_state.claims:
            if str(claim.epoch) == request.query.get("epoch"):
                return web.json_response(
                    await details.build_attempt_details(run, task_state, claim, Redactor(run.state, run.workspace))
                )
        raise SwarmError(f'"{task_state.name}" has no attempt with epoch {request.query.get("epoch")}.')

    async def get_result(self, request: web.Request) -> web.Response:
        run = self._get_run(request)
        return web.json_response(await details.build_result_details(run, Redactor(run.state, run.workspace)))

    async def get_file_diff(self, request: web.Request) -> web.Response:
        run = self._get_run(request)
        selection = msgspec.convert(dict(request.query), FileDiffRequest, strict=False)
        files = split_diff(await run.diff(selection.old, selection.new))
        if selection.index >= len(files):
            raise SwarmError(f"index is {selection.index}, but the diff has {len(files)} files.")
        return web.json_response(files[selection.index].serialize(Redactor(run.state, run.workspace)))

    async def apply_run(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=ApplyRequest)
        return web.json_response(await self.run_controller.apply_run(self._get_run(request), body))

    async def undo_run(self, request: web.Request) -> web.Response:
        await self.run_controller.undo_run(self._get_run(request))
        return web.json_response(None)

    async def start_follow_up(self, request: web.Request) -> web.Response:
        if self._group:
            raise SwarmError(f"A follow-up covers the whole group: `swarm-ray run --from {self._group.id}`.")
        body = msgspec.json.decode(await request.read(), type=FollowUpRequest)
        run = await self.run_controller.start_follow_up(self._get_run(request), body.commit, body.text)
        return web.json_response(run.id)

    async def answer_question(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=AnswerRequest)
        await self.run_controller.answer_question(self._get_run(request), body.key, body.text)
        return web.json_response(None)

    async def send_message(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=SendMessageRequest)
        await self._get_run(request).send(body.to, body.text)
        return web.json_response(None)

    async def resume_run(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=ResumeRequest)
        await self.run_controller.resume_run(self._get_run(request), budget_tokens=body.tokens, budget_usd=body.usd)
        return web.json_response(None)

    async def cancel_run(self, request: web.Request) -> web.Response:
        await self._get_run(request).cancel()
        return web.json_response(None)

    def _get_run(self, request: web.Request) -> Run:
        run = self.open_run(request.query.get("run", ""))
        run.refresh()
        return run

    async def _send_updates(
        self, socket: web.WebSocketResponse, pinned_run_id: str | None, closed: asyncio.Task[object]
    ) -> None:
        """Send updates until the page is closed. The interval grows with the build duration of an update."""
        updates: UpdateBuilder | None = None
        sent_context, last_update_time = None, 0.0
        while not closed.done():
            start_time, runs = time.monotonic(), self._run_source.runs()
            if updates and pinned_run_id and updates.run.id not in runs:
                raise SwarmError(f"Run {updates.run.id} has been removed, as by `swarm-ray clean`.")
            run = self.open_run(pinned_run_id or runs[-1]) if runs else None
            if not (run and updates and updates.run.id == run.id):
                updates = UpdateBuilder(run) if run else None
            context = runs, run and self.run_controller.errors_by_run_id.get(run.id)
            if updates and (update := updates.build_next_update(force=context != sent_context)):
                update["run"]["driver_error"], last_update_time = context[1], start_time
                await socket.send_json(update | {"runs": runs, "group": self._group and self._group.id})
            elif context != sent_context:
                await socket.send_json({"run": None})
            sent_context = context
            poll_interval = (
                ACTIVE_POLL_INTERVAL_SECONDS if start_time - last_update_time < 5 else IDLE_POLL_INTERVAL_SECONDS
            )
            await asyncio.wait([closed], timeout=min(max(poll_interval, 10 * (time.monotonic() - start_time)), 2))


@web.middleware
async def _convert_errors_to_responses(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (SwarmError, OSError, msgspec.DecodeError) as error:
        raise web.HTTPBadRequest(text=str(error)) from error


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)
