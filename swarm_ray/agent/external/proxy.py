"""The model server that an external agent uses: it listens on loopback for one attempt and requires a token."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

from swarm_ray.agent.external.metered_relay import MeteredRelay
from swarm_ray.models.raw_request import ENDPOINT_PATHS, RawRequest
from swarm_ray.models.relay import RelayResponse
from swarm_ray.policy.secret_masking import EMPTY_SECRET_MASKER, SecretMasker
from swarm_ray.schema.external_agent import ApiFormat
from swarm_ray.utils.errors import RefusedError

MAX_REQUEST_BYTES = 64 * 2**20
HEARTBEAT_INTERVAL_SECONDS = 20.0


class ModelProxy:
    """Serves the endpoints of `api_formats` and passes their requests to `relay`, with secrets masked.

    `last_error` is the error of the agent's last main request, if it failed. Agents report success even after a failed
    request.
    """

    def __init__(
        self, relay: MeteredRelay, api_formats: tuple[ApiFormat, ...], secret_masker: SecretMasker = EMPTY_SECRET_MASKER
    ) -> None:
        self._secret_masker = secret_masker
        self.token = f"sk-swarm-{secrets.token_hex(16)}"
        self.port = 0
        self.last_error = ""
        self._relay = relay
        self._api_formats = api_formats
        self._has_served_tool_request = False
        self._is_accepting = True
        self._relay_tasks: set[asyncio.Task[RelayResponse]] = set()

    @asynccontextmanager
    async def run_server(self) -> AsyncIterator[None]:
        """Listen on a free `port` during the block. On exit, cancel the requests in flight and close the relay."""
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        for api_format in self._api_formats:
            app.router.add_post(f"/v1{ENDPOINT_PATHS[api_format]}", partial(self._handle_request, api_format))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            listener = socket.create_server(("127.0.0.1", 0))
            self.port = listener.getsockname()[1]
            await web.SockSite(runner, listener).start()
            yield
        finally:
            self._is_accepting = False
            for relay_task in self._relay_tasks:
                relay_task.cancel()
            await asyncio.gather(*self._relay_tasks, return_exceptions=True)
            await runner.cleanup()
            await self._relay.aclose()

    async def drain_requests(self) -> None:
        """Refuse new requests and wait for those in flight, which are billed even if the agent has exited."""
        self._is_accepting = False
        if self._relay_tasks:
            with self._relay.pause_deadline():
                await asyncio.wait(self._relay_tasks)

    async def _handle_request(self, api_format: ApiFormat, http_request: web.Request) -> web.StreamResponse:
        if not self._is_authorized(http_request):
            return _build_error_response(401, "The API key is not the token of this attempt.")
        try:
            mask_text = self._secret_masker.mask_secrets if self._secret_masker.values else None
            request = await asyncio.to_thread(RawRequest, api_format, await http_request.read(), mask_text)
            return await self._send_response(http_request, request)
        except RefusedError as error:
            if self._is_agent_waiting(http_request):
                self.last_error = str(error)
            return _build_error_response(400, str(error))

    def _is_authorized(self, http_request: web.Request) -> bool:
        headers = http_request.headers
        tokens = (headers.get("X-Api-Key", ""), headers.get("Authorization", "").removeprefix("Bearer "))
        return any(secrets.compare_digest(token.encode(errors="replace"), self.token.encode()) for token in tokens)

    def _is_agent_waiting(self, http_request: web.Request) -> bool:
        return self._is_accepting and http_request.transport is not None

    async def _send_response(self, http_request: web.Request, request: RawRequest) -> web.StreamResponse:
        if not self._is_accepting:
            raise RefusedError("The attempt has ended.")
        relay_task = asyncio.create_task(self._relay_request(http_request, request))
        self._relay_tasks.add(relay_task)
        relay_task.add_done_callback(self._relay_tasks.discard)
        started_response = await _send_heartbeats(http_request, relay_task, request.is_streaming)
        upstream = await relay_task
        if started_response is None:
            if upstream.error and not upstream.body:
                return _build_error_response(upstream.status, str(upstream.error))
            headers = {"Content-Type": upstream.content_type}
            return web.Response(status=upstream.status, body=upstream.body, headers=headers)
        if upstream.status >= 300 and http_request.transport:
            # Status 200 is already sent. A dropped connection makes the agent retry and receive the real status.
            http_request.transport.abort()
        with suppress(ConnectionError):
            await started_response.write(upstream.body)
        return started_response

    async def _relay_request(self, http_request: web.Request, request: RawRequest) -> RelayResponse:
        is_agent_waiting = partial(self._is_agent_waiting, http_request)
        response = await self._relay.relay_request(request, http_request.headers, is_agent_waiting)
        # Once the agent has used tools, a request without tools is auxiliary, such as one for a session title.
        if request.has_tools or not self._has_served_tool_request:
            self.last_error = str(response.error or "")
        if request.has_tools and not response.error:
            self._has_served_tool_request = True
        return response


async def _send_heartbeats(
    http_request: web.Request, relay_task: asyncio.Task[RelayResponse], is_streaming: bool
) -> web.StreamResponse | None:
    """Send keep-alive bytes until `relay_task` is done, so that the agent's client does not time out.

    Returns the response that the heartbeats started, or None if `relay_task` finished before the first heartbeat.
    """
    response = None
    with suppress(ConnectionError):
        while not (await asyncio.wait([relay_task], timeout=HEARTBEAT_INTERVAL_SECONDS))[0]:
            if response is None:
                content_type = "text/event-stream" if is_streaming else "application/json"
                response = web.StreamResponse(headers={"Content-Type": content_type})
                await response.prepare(http_request)
            await response.write(b": waiting\n\n" if is_streaming else b"\n")
    return response


def _build_error_response(status: int, message: str) -> web.Response:
    """Return an error response whose body the clients of all three API formats can parse."""
    error = {"type": "invalid_request_error", "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)
