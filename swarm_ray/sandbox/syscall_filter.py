"""A seccomp filter for what Landlock does not control: file modes, owners and ACLs, and UDP on older kernels.

The kernel passes each chmod and chown call to the supervisor, which makes the change itself if the file is in a
writable directory. It resolves the path once, so a symlink that changes during the call cannot redirect it.

CUDA fails to initialize if it cannot write its threads' names in /proc, and a Landlock rule could allow only all of
/proc. So for a command with a GPU, the supervisor opens /dev/null in place of those files.

supervisor.py imports this module for every command, so it imports as little as possible.
"""

import ctypes
import errno
import os
import struct

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_EMPTY_PATH = 0x1000
PATH_MAX = 4096
PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER = 1
FLAG_NEW_LISTENER = 1 << 3
FLAG_WAIT_KILLABLE = 1 << 5
IOCTL_RECEIVE = 0xC0502100
IOCTL_SEND = 0xC0182101
IOCTL_ADD_FD = 0x40182103
ADD_FD_FLAG_SEND = 1 << 1
RESPONSE_FLAG_CONTINUE = 1
NOTIFICATION_FORMAT = "QIIiIQ6Q"
BPF_LOAD, BPF_AND, BPF_JUMP_EQUAL, BPF_JUMP_AT_LEAST, BPF_RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
RETURN_ALLOW, RETURN_NOTIFY, RETURN_ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
NUMBER_OFFSET, ARCHITECTURE_OFFSET, FIRST_ARGUMENT_OFFSET, SECOND_ARGUMENT_OFFSET = 0, 4, 16, 24
THIRD_ARGUMENT_OFFSET = 32
X32_SYSCALL_BIT = 0x40000000
AF_INET, AF_INET6, SOCK_DGRAM, SOCKET_TYPE_MASK = 2, 10, 2, 0xF

AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_COMMON_NUMBERS = {"io_uring_setup": 425, "fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}
SYSCALL_NUMBERS = {
    "x86_64": _COMMON_NUMBERS
    | {"seccomp": 317, "socket": 41, "openat": 257, "chmod": 90, "fchmod": 91, "fchmodat": 268}
    | {"chown": 92, "fchown": 93, "lchown": 94, "fchownat": 260, "setxattr": 188, "lsetxattr": 189, "fsetxattr": 190}
    | {"removexattr": 197, "lremovexattr": 198, "fremovexattr": 199},
    "aarch64": _COMMON_NUMBERS
    | {"seccomp": 277, "socket": 198, "openat": 56, "fchmod": 52, "fchmodat": 53, "fchownat": 54, "fchown": 55}
    | {"setxattr": 5, "lsetxattr": 6, "fsetxattr": 7, "removexattr": 14, "lremovexattr": 15, "fremovexattr": 16},
}
SUPERVISED_SIGNATURES = {
    "chmod": "path mode",
    "fchmod": "fd mode",
    "fchmodat": "fd path mode",
    "fchmodat2": "fd path mode flags",
    "chown": "path owner group",
    "lchown": "path owner group",
    "fchown": "fd owner group",
    "fchownat": "fd path owner group flags",
}

libc = ctypes.CDLL(None, use_errno=True)


class FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def install_filter(*, blocks_udp: bool, supervises_opens: bool = False) -> int:
    """Apply the filter to the calling thread and its future children, and return the listener descriptor.

    Raises `OSError` if the architecture is unsupported, or if the kernel refuses, as it does for a second listener.
    """
    machine = os.uname().machine
    if machine not in SYSCALL_NUMBERS:
        raise OSError(errno.ENOSYS, f"no seccomp filter for {machine}")
    instructions = [
        struct.pack("HBBI", *fields) for fields in _build_instructions(machine, blocks_udp, supervises_opens)
    ]
    program = FilterProgram(len(instructions), b"".join(instructions))
    libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener_fd: int = libc.syscall(
        SYSCALL_NUMBERS[machine]["seccomp"],
        SET_MODE_FILTER,
        FLAG_NEW_LISTENER | FLAG_WAIT_KILLABLE,
        ctypes.byref(program),
    )
    if listener_fd < 0:
        raise OSError(ctypes.get_errno(), "the seccomp filter could not be installed")
    return listener_fd


def _build_instructions(machine: str, blocks_udp: bool, supervises_opens: bool) -> list[tuple[int, int, int, int]]:
    """Return the BPF program as (opcode, jump if true, jump if false, operand) tuples."""
    numbers = SYSCALL_NUMBERS[machine]
    actions = {number: RETURN_NOTIFY for name, number in numbers.items() if name in SUPERVISED_SIGNATURES}
    # An ACL is an extended attribute that sets the mode, and io_uring makes calls that seccomp does not see.
    actions |= {number: RETURN_ERRNO | errno.EOPNOTSUPP for name, number in numbers.items() if "xattr" in name}
    actions[numbers["io_uring_setup"]] = RETURN_ERRNO | errno.ENOSYS
    instructions = [
        (BPF_LOAD, 0, 0, ARCHITECTURE_OFFSET),
        (BPF_JUMP_EQUAL, 0, 2, AUDIT_ARCHITECTURES[machine]),
        (BPF_LOAD, 0, 0, NUMBER_OFFSET),
        (BPF_JUMP_AT_LEAST, 0, 1, X32_SYSCALL_BIT),
        (BPF_RETURN, 0, 0, RETURN_ERRNO | errno.ENOSYS),  # Another ABI has other syscall numbers.
    ]
    for number, action in actions.items():
        instructions += [(BPF_JUMP_EQUAL, 0, 1, number), (BPF_RETURN, 0, 0, action)]
    if supervises_opens:
        instructions += [
            (BPF_JUMP_EQUAL, 0, 5, numbers["openat"]),
            (BPF_LOAD, 0, 0, THIRD_ARGUMENT_OFFSET),
            (BPF_AND, 0, 0, os.O_ACCMODE),
            (BPF_JUMP_EQUAL, 1, 0, os.O_RDONLY),
            (BPF_RETURN, 0, 0, RETURN_NOTIFY),
            (BPF_RETURN, 0, 0, RETURN_ALLOW),
        ]
    if blocks_udp:
        instructions += [
            (BPF_JUMP_EQUAL, 0, 7, numbers["socket"]),
            (BPF_LOAD, 0, 0, FIRST_ARGUMENT_OFFSET),
            (BPF_JUMP_EQUAL, 1, 0, AF_INET),
            (BPF_JUMP_EQUAL, 0, 4, AF_INET6),
            (BPF_LOAD, 0, 0, SECOND_ARGUMENT_OFFSET),
            (BPF_AND, 0, 0, SOCKET_TYPE_MASK),
            (BPF_JUMP_EQUAL, 0, 1, SOCK_DGRAM),
            (BPF_RETURN, 0, 0, RETURN_ERRNO | errno.EACCES),
        ]
    return [*instructions, (BPF_RETURN, 0, 0, RETURN_ALLOW)]


def serve_notifications(listener_fd: int, writable_directories: tuple[str, ...]) -> None:
    """Execute or refuse each supervised call, until the listener fails."""
    names = {number: name for name, number in SYSCALL_NUMBERS[os.uname().machine].items()}
    prefixes = tuple(f"{directory}/" for directory in writable_directories)
    while True:
        notification = ctypes.create_string_buffer(struct.calcsize(NOTIFICATION_FORMAT))
        if libc.ioctl(listener_fd, ctypes.c_ulong(IOCTL_RECEIVE), notification):
            if ctypes.get_errno() in (errno.EINTR, errno.ENOENT):  # ENOENT: the caller was killed.
                continue
            return
        call_id, pid, _, number, _, _, *values = struct.unpack(NOTIFICATION_FORMAT, notification.raw)
        if names[number] == "openat":
            if not _redirect_thread_name_file(listener_fd, call_id, pid, path_address=values[1], flags=values[2]):
                response = struct.pack("QqiI", call_id, 0, 0, RESPONSE_FLAG_CONTINUE)  # Landlock then decides.
                libc.ioctl(listener_fd, ctypes.c_ulong(IOCTL_SEND), response)
            continue
        arguments = dict(zip(SUPERVISED_SIGNATURES[names[number]].split(), values, strict=False))
        if names[number] == "lchown":
            arguments["flags"] = AT_SYMLINK_NOFOLLOW
        error_number = 0
        try:
            _change_metadata(pid, arguments, prefixes)
        except OSError as error:
            error_number = error.errno or errno.EPERM
        except OverflowError:
            error_number = errno.EFAULT
        libc.ioctl(listener_fd, ctypes.c_ulong(IOCTL_SEND), struct.pack("QqiI", call_id, 0, -error_number, 0))


def _redirect_thread_name_file(listener_fd: int, call_id: int, pid: int, *, path_address: int, flags: int) -> bool:
    """Return whether the call opens /proc/PID/task/TID/comm, and has been answered with a descriptor of /dev/null."""
    try:
        parts = _read_path(pid, path_address).split(b"/")
    except OSError, OverflowError:
        return False
    if parts[:2] != [b"", b"proc"] or parts[3:4] != [b"task"] or parts[5:] != [b"comm"]:
        return False
    null_fd = os.open(os.devnull, os.O_RDWR)
    request = struct.pack("QIIII", call_id, ADD_FD_FLAG_SEND, null_fd, 0, flags & os.O_CLOEXEC)
    added_fd: int = libc.ioctl(listener_fd, ctypes.c_ulong(IOCTL_ADD_FD), request)
    os.close(null_fd)
    return added_fd >= 0


def _read_path(pid: int, address: int) -> bytes:
    memory_fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory_fd, PATH_MAX, address).partition(b"\0")[0]
    finally:
        os.close(memory_fd)


def _change_metadata(pid: int, arguments: dict[str, int], writable_prefixes: tuple[str, ...]) -> None:
    """Execute the call of process `pid`. Raises `PermissionError` for a file outside `writable_prefixes`."""
    target_fd = _open_target(pid, arguments)
    try:
        target = f"/proc/self/fd/{target_fd}"
        real_path = os.readlink(target)  # noqa: PTH115
        is_anonymous = not real_path.startswith("/") or not os.fstat(target_fd).st_nlink
        if not (is_anonymous or f"{real_path}/".startswith(writable_prefixes)):
            raise PermissionError(errno.EPERM, real_path)
        if "mode" in arguments:
            os.chmod(target, arguments["mode"] & 0o7777)  # noqa: PTH101
        else:
            owner, group = (ctypes.c_int(arguments[name]).value for name in ("owner", "group"))
            os.chown(target, owner, group)
    finally:
        os.close(target_fd)


def _open_target(pid: int, arguments: dict[str, int]) -> int:
    """Return an O_PATH descriptor of the file that `arguments` identify for process `pid`."""
    process_directory = f"/proc/{pid}/".encode()
    directory_fd = ctypes.c_int(arguments.get("fd", AT_FDCWD)).value
    base = process_directory + (b"cwd" if directory_fd == AT_FDCWD else b"fd/%d" % directory_fd)
    flags = arguments.get("flags", 0)
    path = b""
    if "path" in arguments:
        path = _read_path(pid, arguments["path"])
        if not path and not flags & AT_EMPTY_PATH:
            raise FileNotFoundError(errno.ENOENT, "empty path")
    if not path:
        return os.open(base, os.O_PATH)
    for alias, replacement in ((b"/proc/self/", b""), (b"/proc/thread-self/", b""), (b"/dev/fd/", b"fd/")):
        if path.startswith(alias):
            path = process_directory + replacement + path.removeprefix(alias)
    open_flags = os.O_PATH | (os.O_NOFOLLOW if flags & AT_SYMLINK_NOFOLLOW else 0)
    return os.open(path if path.startswith(b"/") else base + b"/" + path, open_flags)
