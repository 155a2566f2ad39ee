"""A network namespace that several bubblewrap commands share, so that one can reach another's server on loopback."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from swarm_ray.sandbox.port_forwarding import forward_ports
from swarm_ray.sandbox.processes import ISOLATED_PYTHON_ARGV, kill_process_group, open_process
from swarm_ray.utils.errors import RefusedError

# bubblewrap cannot join a network namespace, so this script joins it and then executes bubblewrap. Joining requires
# membership of the user namespace that owns it, which the ioctl NS_GET_USERNS returns.
JOIN_SCRIPT = """
import _signal, fcntl, os, sys
NS_GET_USERNS = 0xB701
namespace_fd = int(sys.argv[1])
os.setns(fcntl.ioctl(namespace_fd, NS_GET_USERNS), os.CLONE_NEWUSER)
os.setns(namespace_fd, os.CLONE_NEWNET)
os.close(namespace_fd)
for signal_number in _signal.SIGPIPE, _signal.SIGXFSZ:
    _signal.signal(signal_number, _signal.SIG_DFL)
os.execv(sys.argv[2], sys.argv[2:])
"""


@asynccontextmanager
async def open_network_namespace(bwrap_argv: Sequence[str], host_ports: Sequence[int]) -> AsyncIterator[int]:
    """Yield the descriptor of a new network namespace whose loopback interface forwards `host_ports` to the host.

    The descriptor keeps the namespace alive, so no process remains. Raises `RefusedError` if it cannot be created.
    """
    async with AsyncExitStack() as stack:
        argv = [*bwrap_argv, "--unshare-user", "--unshare-net", "--cap-drop", "ALL", "--ro-bind", "/", "/", "--"]
        inherited_fds = []
        if host_ports:
            listener_argv, channel_fd = await stack.enter_async_context(forward_ports(host_ports))
            argv += listener_argv
            inherited_fds.append(channel_fd)
        argv += ["/bin/sh", "-c", "echo $$; read _"]
        async with open_process(argv, {}, inherited_fds, merge_output=False, terminate=kill_process_group) as process:
            assert process.stdout
            assert process.stderr
            if not (pid_line := await process.stdout.readline()):
                error_message = (await process.stderr.read()).decode(errors="replace").strip()
                raise RefusedError(f"The network namespace for background commands was not created: {error_message}")
            namespace_fd = os.open(f"/proc/{int(pid_line)}/ns/net", os.O_RDONLY)
            stack.callback(os.close, namespace_fd)
        yield namespace_fd


def build_join_argv(namespace_fd: int) -> list[str]:
    """Return the argv prefix that runs a program in the namespace `namespace_fd`, which it must inherit."""
    return [*ISOLATED_PYTHON_ARGV, "-c", JOIN_SCRIPT, str(namespace_fd)]
