"""A client of Ray's job API. Ray's own client would import Ray into the user's process."""

import io
import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec

from swarm_ray.actors.protocol import read_auth_token
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import to_single_line

CONNECT_TIMEOUT_SECONDS = 5
READ_TIMEOUT_SECONDS = 20
HEADERS_VARIABLE = "RAY_JOB_HEADERS"
_PROXY_REFUSAL_STATUSES = (301, 302, 303, 307, 308, 401, 403)  # A redirect usually leads to a login page.


class ClusterUnreachableError(SwarmError):
    """A connection or server error, for which a retry may succeed."""


class RayJobClient:
    def __init__(self, address: str, environ: Mapping[str, str]) -> None:
        self._address = address.rstrip("/")
        self._token = read_auth_token(environ)
        self._headers: dict[str, str] | None = None
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)
        self._session = aiohttp.ClientSession(timeout=timeout, headers=_read_proxy_headers(environ))

    async def close(self) -> None:
        await self._session.close()

    async def submit_job(self, job_id: str, command: str, metadata: dict[str, str]) -> None:
        await self._send_request(
            "POST", "/api/jobs/", json={"submission_id": job_id, "entrypoint": command, "metadata": metadata}
        )

    async def upload_package(self, name: str, data: bytes) -> None:
        await self._send_request("PUT", f"/api/packages/gcs/{name}", data=io.BytesIO(data))

    async def stop_job(self, job_id: str) -> None:
        await self._send_request("POST", f"/api/jobs/{job_id}/stop")

    async def get_exit_reason(self, job_id: str) -> str | None:
        """Return the last line of the job's exit message, or None while it is pending or running."""
        response_text = await self._send_request("GET", f"/api/jobs/{job_id}")
        if response_text is None:
            return "The cluster has no record of the job: its head was restarted."
        details = json.loads(response_text)
        if details["status"] in ("PENDING", "RUNNING"):
            return None
        return str(details["message"] or details["status"]).strip().rpartition("\n")[2]

    async def stream_logs(self, job_id: str) -> AsyncGenerator[str]:
        """Yield the job's output from its start, and then as it arrives."""
        url = f"{self._address}/api/jobs/{job_id}/logs/tail"
        timeout = aiohttp.ClientWSTimeout(READ_TIMEOUT_SECONDS, 1)
        with self._translate_connection_errors():
            async with self._session.ws_connect(
                url, headers=await self._get_auth_headers(), timeout=timeout
            ) as websocket:
                async for message in websocket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        yield message.data

    async def _get_auth_headers(self) -> dict[str, str]:
        """Return the authorization header, if any. A cluster with token auth disabled rejects requests that have
        one.
        """
        if self._headers is None:
            url = f"{self._address}/api/authentication_mode"
            timeout = aiohttp.ClientTimeout(2 * CONNECT_TIMEOUT_SECONDS)
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                    response.raise_for_status()
                if response.status in _PROXY_REFUSAL_STATUSES:
                    raise SwarmError(
                        f"{self._address} answers {response.status}. If a proxy is in front of the dashboard, "
                        f"set {HEADERS_VARIABLE} to a JSON object of the headers that it requires."
                    )
                try:
                    mode = json.loads(await response.read())["authentication_mode"]
                except ValueError, LookupError, TypeError:
                    raise SwarmError(f"{self._address} is not a Ray dashboard. Its port is usually 8265.") from None
            needs_token = self._token and mode != "disabled" and "Authorization" not in self._session.headers
            self._headers = {"Authorization": f"Bearer {self._token}"} if needs_token else {}
        return self._headers

    async def _send_request(self, method: str, path: str, **body: Any) -> str | None:
        """Return the response's text, or None for a GET that returns 404."""
        with self._translate_connection_errors():
            headers = await self._get_auth_headers()
            async with self._session.request(
                method, self._address + path, headers=headers, allow_redirects=False, **body
            ) as response:
                text = await response.text(errors="replace")
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SwarmError(
                f"The cluster at {self._address} {'refuses this token' if self._token else 'requires a token'}. "
                "Put its token into ~/.ray/auth_token, or set RAY_AUTH_TOKEN."
            )
        if response.status == HTTPStatus.NOT_FOUND and method == "GET":
            return None
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ClusterUnreachableError(
                f"The cluster at {self._address} answers {response.status}: {to_single_line(text[-300:], 300)}"
            )
        return text

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            reason = str(error) or "no answer"
            raise ClusterUnreachableError(f"The cluster at {self._address} cannot be reached: {reason}.") from None


def _read_proxy_headers(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the headers in `HEADERS_VARIABLE`. The error omits its value, which may hold credentials."""
    try:
        return msgspec.json.decode(environ.get(HEADERS_VARIABLE) or "{}", type=dict[str, str])
    except msgspec.DecodeError:
        raise SwarmError(f'{HEADERS_VARIABLE} must be a JSON object of strings, such as {{"Name": "value"}}.') from None
