"""Start and stop the warm cluster, and sign in to a cluster's dashboard."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from swarm_ray.actors.host_client import HostClient
from swarm_ray.actors.protocol import Cluster
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.utils.errors import SwarmError

_AUTH_COOKIE_NAME = "ray-authentication-token"


async def start_warm_cluster(environ: Mapping[str, str]) -> tuple[Cluster, bool]:
    """Start the warm cluster unless it is running. Return the cluster and whether this call started it."""
    if host := HostClient.find_warm_host(environ):
        return await host.get_cluster(), False
    host = HostClient.start_process(environ, is_warm=True)
    try:
        host.register_as_warm_host(environ)
        cluster = await host.get_cluster()
        await host.preload_actors()
        host.detach_process(environ)
    finally:
        host.close()
    return cluster, True


async def stop_warm_cluster(environ: Mapping[str, str]) -> bool:
    """Pause the warm cluster's runs and stop it. Return False if there was none."""
    if host := HostClient.find_warm_host(environ):
        await host.shut_down_cluster()
    return host is not None


async def get_current_cluster(workspace: Path, environ: Mapping[str, str]) -> Cluster:
    """Return the cluster of the workspace's live run, or else the warm one.

    Raise `SwarmError` if there is neither, or it has no dashboard.
    """
    runs = TrustedStateDirectory.from_workspace(workspace, environ).list_runs()
    socket_path = next(filter(None, (run.get_driver_socket() for run in reversed(runs))), None)
    host = HostClient(socket_path.parent) if socket_path else HostClient.find_warm_host(environ)
    if host is None:
        raise SwarmError("No run is live here, and no warm cluster is running. Start one with `swarm-ray up`.")
    cluster = await host.get_cluster()
    if not cluster.dashboard_url:
        raise SwarmError("That cluster was started without its dashboard.")
    return cluster


def is_loopback_url(dashboard_url: str) -> bool:
    return urlsplit(dashboard_url).hostname in ("127.0.0.1", "localhost")


@asynccontextmanager
async def serve_sign_in_link(dashboard_url: str, token: str) -> AsyncIterator[tuple[str, asyncio.Event]]:
    """Yield a single-use URL that signs in to the local `dashboard_url`, and an event that is set on its use.

    The dashboard accepts no token in its URL. But cookies ignore ports, so this server can set the dashboard's
    cookie.
    """
    from aiohttp import web

    used_event = asyncio.Event()
    path = f"/{secrets.token_urlsafe()}"

    async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
        if used_event.is_set() or not secrets.compare_digest(request.raw_path.encode(errors="replace"), path.encode()):
            return web.Response(status=404)
        used_event.set()
        response = web.Response(status=302, headers={"Location": dashboard_url})
        response.set_cookie(_AUTH_COOKIE_NAME, token, httponly=True, samesite="Strict")
        return response

    runner = web.ServerRunner(web.Server(handle_request))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://{urlsplit(dashboard_url).hostname}:{runner.addresses[0][1]}{path}", used_event
    finally:
        await runner.cleanup()
