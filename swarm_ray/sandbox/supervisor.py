"""Run one command without a PID namespace, and kill all of its processes when it or its caller exits.

    supervisor.py LIVENESS_FD RULESET_FDS FILTER MEMORY_LIMIT_BYTES WORKING_DIRECTORY PROGRAM [ARGUMENT...]

LIVENESS_FD is a pipe that closes when the caller stops the command or dies. RULESET_FDS are Landlock rulesets.
FILTER is empty for no seccomp filter. Otherwise its lines are "udp" or "no-udp", "gpu" or "no-gpu", and then
each writable directory.
This script starts once per command, so it imports as little as possible.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import ctypes
import os
import resource
import sys

PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION = 0x20080522

libc = ctypes.CDLL(None, use_errno=True)


def check_return_code(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "the command could not be confined")


def drop_capabilities() -> None:
    """Drop all capabilities of the calling thread."""
    check_return_code(libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))


def fork_with_filter(udp_policy: str, gpu_policy: str, *writable_directories: str) -> int:
    """Fork, apply the seccomp filter to the child, and serve its notifications in a thread of the parent."""
    sys.path.append(__file__.rpartition("/")[0])
    syscall_filter = __import__("syscall_filter")  # Importing the package would be slow.
    parent_socket, child_socket = _socket.socketpair()
    if not (pid := os.fork()):
        listener_fd = syscall_filter.install_filter(
            blocks_udp=udp_policy == "no-udp", supervises_opens=gpu_policy == "gpu"
        )
        child_socket.sendmsg([b"0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener_fd.to_bytes(4, sys.byteorder))])
        os.close(listener_fd)
        return 0
    child_socket.close()

    def serve_notifications() -> None:
        drop_capabilities()
        for _, _, data in parent_socket.recvmsg(1, _socket.CMSG_LEN(4))[1]:
            syscall_filter.serve_notifications(int.from_bytes(data, sys.byteorder), writable_directories)

    _thread.start_new_thread(serve_notifications, ())
    return pid


def exec_command(argv: list[str], ruleset_fds: list[int], memory_limit_bytes: int) -> None:
    """Apply the resource limits and Landlock rulesets to this process, and replace it with `argv`."""
    os.setsid()
    for signal_number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(signal_number, _signal.SIG_DFL)  # Python ignores these, and a command would inherit that.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_limit_bytes and sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit_bytes, memory_limit_bytes))
    if ruleset_fds:
        check_return_code(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        drop_capabilities()
    for ruleset_fd in ruleset_fds:
        check_return_code(libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset_fd, 0))
        os.close(ruleset_fd)
    os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *argv])


def kill_process_and_group(pid: int) -> None:
    for target in (-pid, pid):
        try:
            os.kill(target, _signal.SIGKILL)
        except OSError:
            continue


def list_child_pids() -> list[int]:
    child_pids = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            with open(f"/proc/{name}/stat", "rb") as stat_file:  # noqa: PTH123
                if int(stat_file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    child_pids.append(int(name))
        except OSError, IndexError:
            continue
    return child_pids


def kill_orphans() -> None:
    """Kill and reap all remaining children.

    On Linux this process is a subreaper, so it adopts the processes that left the command's group.
    """
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in list_child_pids():
                    kill_process_and_group(pid)
    except ChildProcessError:
        return


def kill_on_pipe_close(liveness_fd: int, command_pid: int) -> None:
    os.read(liveness_fd, 1)
    kill_process_and_group(command_pid)


def main(
    liveness_fd: str, ruleset_fds: str, filter_lines: str, memory_limit_bytes: str, working_directory: str, *argv: str
) -> None:
    os.chdir(working_directory)
    os.set_inheritable(int(liveness_fd), False)
    if sys.platform == "linux":
        libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not (command_pid := fork_with_filter(*filter_lines.split("\n")) if filter_lines else os.fork()):
        exec_command(list(argv), [int(fd) for fd in ruleset_fds.split()], int(memory_limit_bytes))
    _signal.signal(_signal.SIGTERM, lambda *_: kill_process_and_group(command_pid))
    _thread.start_new_thread(kill_on_pipe_close, (int(liveness_fd), command_pid))
    while (wait_result := os.wait())[0] != command_pid:
        pass
    kill_process_and_group(command_pid)
    kill_orphans()
    exit_code = os.waitstatus_to_exitcode(wait_result[1])
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
