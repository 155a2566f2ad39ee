"""The command that serves the web UI."""

import os
import signal
import sys
from typing import Annotated

from typer import Option

from swarm_ray.cli.app import app
from swarm_ray.cli.options import RunIdArgument, WorkspacesOption, find_group, get_single_workspace, resolve_workspace
from swarm_ray.cli.output import print_stderr, print_stdout


@app.command("ui")
def serve_ui(
    run_id: RunIdArgument = None,
    workspace: WorkspacesOption = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="Default: any free one.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
) -> None:
    """Watch and control runs on a live page, until Ctrl-C."""
    import asyncio

    asyncio.run(_serve_page_until_signal(workspace, run_id, port, browser))


async def _serve_page_until_signal(workspaces: list[str] | None, run_id: str | None, port: int, browser: bool) -> None:
    import asyncio
    from functools import partial

    from swarm_ray.api import Swarm
    from swarm_ray.web.server import serve_page

    loop = asyncio.get_running_loop()
    stop_requested = asyncio.Event()
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP.
        signals.append(signal.SIGHUP)
    for signal_number in signals:
        loop.add_signal_handler(signal_number, stop_requested.set)
    if group := find_group(workspaces, run_id):
        page = serve_page(Swarm, None, port, group)
    else:
        page = serve_page(partial(Swarm, workspace=resolve_workspace(get_single_workspace(workspaces))), run_id, port)
    async with page as server:
        print_stdout(server.url)
        print_stderr("Whoever has this address can control the workspace's runs. Ctrl-C stops the page.")
        if browser:
            _open_browser(server.launch_url)
        await stop_requested.wait()
        for signal_number in signals:  # A second signal exits without waiting for a run to pause.
            loop.remove_signal_handler(signal_number)


def _open_browser(url: str) -> None:
    """Open `url`, but never in a text-mode browser. A thread is used since some browsers block until closed."""
    import threading
    import webbrowser

    if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
