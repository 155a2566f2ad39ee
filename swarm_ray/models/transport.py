"""The HTTP transport, which is the only code that sends an API key.

The SDKs get a placeholder key and never receive the real key, even if a response echoes it. Requests use aiohttp,
because the SDKs' connection pool scans every connection on each call.
"""

import asyncio
import json
import os
import re
import socket
import ssl
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
import httpx2
import msgspec

from swarm_ray.models.capabilities import StreamMode
from swarm_ray.models.stream import JsonObject, assemble_stream, parse_json_object
from swarm_ray.models.wire import build_request_body, build_sdk_response_body

# Other SDK headers are telemetry, or come from the environment of a worker that serves many runs.
_FORWARDED_HEADERS = frozenset({"accept", "content-type", "anthropic-version", "anthropic-beta"})
# Comments and pings show that a gateway is alive, not that the model makes progress.
_HEARTBEAT = re.compile(rb'(?:\s|:[^\n]*+|event: ?ping|data: ?\{"type": ?"ping"\})*+')
_STREAM_DATA = re.compile(rb"^data:", re.MULTILINE)
# Probes keep NAT entries alive while a model reasons silently, and detect a dead peer within two minutes.
_TCP_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 6}
_CONNECT_TIMEOUT_SECONDS = 20
_MIN_REAL_KEY_LENGTH = 12


@dataclass(repr=False)
class HttpExchange:
    """The raw request state and response of one HTTP call, independent of how the SDK interprets them.

    `status` is 0 until the whole response has arrived. If `is_stream`, `json` is assembled from the events in `body`.
    `has_fragmented_key` means that `body` has the API key split across events, where it cannot be masked.
    """

    request_headers: Mapping[str, str]
    idle_timeout_seconds: float
    stream_mode: StreamMode
    is_sent: bool = False
    error: Exception | None = None
    status: int = 0
    response_headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    json: JsonObject = field(default_factory=dict)
    is_stream: bool = False
    has_fragmented_key: bool = False

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def has_connect_error(self) -> bool:
        connect_errors = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.ClientHttpProxyError
        return isinstance(self.error, connect_errors)


current_exchange: ContextVar[HttpExchange] = ContextVar("exchange")


class SdkTransport(httpx2.AsyncBaseTransport):
    """The interface that the SDK clients use. As in its base class, an instance of this class cannot send requests."""

    async def send_sdk_request(self, url: str, headers: Mapping[str, str], body: JsonObject) -> tuple[int, JsonObject]:
        raise NotImplementedError


class AuthenticatedTransport(SdkTransport):
    def __init__(
        self, url: str, key: str, key_header: str, environ: Mapping[str, str], has_cache_markers: bool
    ) -> None:
        self._has_cache_markers = has_cache_markers
        self._key = key.encode()
        key_encodings = (key, key.replace("/", "\\/"), quote(key, safe=""))
        self._key_pattern = re.compile("|".join(map(re.escape, key_encodings)).encode()) if key else None
        self._default_headers = {"User-Agent": "swarm-ray"}
        if key:
            self._default_headers[key_header] = f"Bearer {key}" if key_header == "Authorization" else key
        proxy = select_proxy(url, {**os.environ, **environ})
        # Servers close idle connections after as little as 5 s, and a call on a closed one counts as lost.
        self._pooled_session = _create_session(url, proxy, keepalive_timeout=4)
        self._unpooled_session = _create_session(url, proxy, force_close=True)
        self.is_llama_cpp = False

    @property
    def _session(self) -> aiohttp.ClientSession:
        # llama.cpp closes the connection after a stream, although its headers offer to keep it alive.
        return self._unpooled_session if self.is_llama_cpp else self._pooled_session

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Stream an SDK's non-streaming `request`, and return the assembled response."""
        headers = {name: value for name, value in request.headers.items() if name in _FORWARDED_HEADERS}
        status, body = await self.send_sdk_request(str(request.url), headers, msgspec.json.decode(request.content))
        return httpx2.Response(status, headers={"content-type": "application/json"}, content=json.dumps(body))

    async def send_sdk_request(self, url: str, headers: Mapping[str, str], body: JsonObject) -> tuple[int, JsonObject]:
        """Stream the non-streaming request `body`, and return the status and the assembled response body."""
        exchange = current_exchange.get()
        await self.post(url, headers, build_request_body(body, url, exchange.stream_mode, self._has_cache_markers))
        return exchange.status, build_sdk_response_body(exchange.json)

    async def post(self, url: str, headers: Mapping[str, str], content: bytes) -> None:
        """Send `content`, and record the response in the current exchange with the API key masked."""
        exchange = current_exchange.get()
        if exchange.is_sent:
            raise RuntimeError("The SDK attempted a second HTTP request, which has no budget reservation.")
        exchange.is_sent = True
        try:
            status, body = await self._read_response(exchange, url, headers, content)
        except Exception as error:
            exchange.error = error
            raise
        # A placeholder key such as "ollama", or a key from the prompt, can be valid reply content.
        must_mask = status != 200 or (len(self._key) >= _MIN_REAL_KEY_LENGTH and self._key not in content)
        exchange.status = status
        exchange.body = json_body = self.mask_api_key(body) if must_mask else body
        if status < 300 and _STREAM_DATA.search(body):
            exchange.is_stream = True
            assembled_body = assemble_stream(exchange.body)
            json_body = self.mask_api_key(assembled_body) if must_mask else assembled_body
            exchange.has_fragmented_key = json_body != assembled_body
        exchange.json = parse_json_object(json_body)

    async def fetch_json(self, url: str, payload: JsonObject | None = None) -> JsonObject:
        """GET `url`, or POST `payload` to it, and return the JSON object in the response. Not for model calls."""
        async with self._session.request(
            "POST" if payload else "GET", url, json=payload, headers=self._default_headers, allow_redirects=False
        ) as response:
            return parse_json_object(await response.read())

    async def _read_response(
        self, exchange: HttpExchange, url: str, headers: Mapping[str, str], content: bytes
    ) -> tuple[int, bytes]:
        """Return the status and the body. Raises `TimeoutError` if only heartbeats arrive for the idle timeout."""
        loop = asyncio.get_running_loop()
        chunks = []
        async with (
            asyncio.timeout(exchange.idle_timeout_seconds) as timeout,
            self._session.post(
                url,
                data=aiohttp.BytesPayload(content),
                headers={**headers, **exchange.request_headers, **self._default_headers},
                allow_redirects=False,
            ) as response,
        ):
            exchange.response_headers = {name.lower(): value for name, value in response.headers.items()}
            self.is_llama_cpp = self.is_llama_cpp or exchange.response_headers.get("server") == "llama.cpp"
            async for chunk in response.content.iter_any():
                chunks.append(chunk)
                if not response.content.at_eof() and not _HEARTBEAT.fullmatch(chunk):
                    timeout.reschedule(loop.time() + exchange.idle_timeout_seconds)
        return response.status, b"".join(chunks)

    def mask_api_key(self, data: bytes) -> bytes:
        if not self._key_pattern:
            return data
        if len(self._key) >= _MIN_REAL_KEY_LENGTH:
            return self._key_pattern.sub(b"***", data)
        return re.sub(rb"(?<!\w)(%s)(?!\w)" % self._key_pattern.pattern, b"***", data)

    async def aclose(self) -> None:
        try:
            await self._pooled_session.close()
        finally:
            await self._unpooled_session.close()


def _create_session(url: str, proxy: str | None, **pool_options: Any) -> aiohttp.ClientSession:
    ssl_context = url.startswith("http:") or _get_ssl_context()
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, ssl=ssl_context, socket_factory=create_keepalive_socket, **pool_options
        ),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=proxy,
    )


def create_keepalive_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    family, socket_type, protocol, _, _ = address_info
    tcp_socket = socket.socket(family, socket_type, protocol)
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):  # macOS calls the idle time TCP_KEEPALIVE.
            tcp_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return tcp_socket


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def select_proxy(url: str, environ: Mapping[str, str]) -> str | None:
    parts = urlsplit(url)
    proxies = {name.lower()[:-6]: value for name, value in environ.items() if name.lower().endswith("_proxy") and value}
    if parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass_environment(parts.netloc, proxies):
        return None
    proxy = proxies.get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
