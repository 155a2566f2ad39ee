"""An overlay mount that needs no privileges, and that this process can use like any other directory.

The mount is in a private user and mount namespace, which only this process's descriptors keep alive, so a crash leaves
nothing mounted. The same path reaches it from both sides: in the namespace `mount/view` is a directory, and outside it
is a symlink to the descriptor of that directory in /proc. The text of that descriptor's link is `mount/view` again, so
`Path.resolve` keeps the prefix, as it does for any symlink loop, and resolves the remaining components.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

from swarm_ray.utils.file_removal import force_remove_path

# Runs in the mount's directory. `volatile` omits the sync of the whole file system at unmount.
_MOUNT_SCRIPT = """
import ctypes, os, sys
MS_BIND = 0x1000
libc = ctypes.CDLL(None, use_errno=True)
def mount(source, target, kind, flags=0, options=None):
    if libc.mount(source, target, kind, ctypes.c_ulong(flags), options):
        sys.exit(f"mount {target.decode()}: {os.strerror(ctypes.get_errno())}")
uid, gid = os.geteuid(), os.getegid()
os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
    with open(f"/proc/self/{name}", "w") as file:
        file.write(text)
mount(b"tmpfs", b"mount", b"tmpfs")
os.mkdir("mount/view")
mount(b".", b"mount/view", None, MS_BIND)
options = b"lowerdir=/proc/self/fd/%d,upperdir=tree,workdir=work,userxattr,volatile" % os.open(sys.argv[1], os.O_PATH)
mount(b"overlay", b"mount/view/tree", b"overlay", 0, options)
for directory, names, _ in os.walk("work"):  # The kernel gives these mode 0, on which `rm -r` and `du` fail.
    for name in names:
        os.chmod(f"{directory}/{name}", 0o700)
os.chdir("mount/view")
print(os.readlink("/proc/self"), flush=True)
sys.stdin.read()
"""

_mounts_by_path: dict[Path, OverlayMount] = {}


class OverlayMount:
    """Shows a lower directory at `path`, and stores changes in `upper_directory`. Both are below `directory`.

    The siblings of `path` are those of `upper_directory`. `directory` must have no symlink among its components.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / "mount/view/tree"
        self.upper_directory = directory / "tree"
        self.join_argv: list[str] = []  # Runs a program in the namespace, as git and bubblewrap require.
        self._directory = directory
        self._stack = ExitStack()

    def mount_directory(self, lower_directory: Path) -> None:
        """Mount `lower_directory`, discarding all earlier changes. Blocks, and raises `OSError` on failure."""
        self.close()
        for name in ("mount", "work", "tree"):
            force_remove_path(self._directory / name)
            (self._directory / name).mkdir()
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _MOUNT_SCRIPT, lower_directory],
            cwd=self._directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            assert process.stdout
            if not (line := process.stdout.readline().decode(errors="replace").strip()).isdigit():
                raise OSError(f"Could not mount an overlay in {self._directory}: {line}")
            view, user_namespace, mount_namespace = (
                self._open_descriptor(f"/proc/{line}/{name}") for name in ("cwd", "ns/user", "ns/mnt")
            )
        self.path.parent.symlink_to(view)
        self._stack.callback(self.path.parent.unlink, missing_ok=True)
        options = (f"--user={user_namespace}", f"--mount={mount_namespace}", f"--wd={self.path}")
        self.join_argv = [shutil.which("nsenter") or "nsenter", *options, "--preserve-credentials", "--"]
        _mounts_by_path[self.path] = self
        self._stack.callback(_mounts_by_path.pop, self.path)

    def close(self) -> None:
        """Unmount, as soon as no process is in the namespace. `upper_directory` stays."""
        self._stack.close()

    def _open_descriptor(self, path: str) -> Path:
        """Keep `path` open until `close`, and return the path by which child processes reach the descriptor."""
        descriptor = os.open(path, os.O_RDONLY)
        self._stack.callback(os.close, descriptor)
        return Path("/proc/self/fd").resolve() / str(descriptor)


def get_join_argv(tree: Path) -> list[str]:
    """Return the argv prefix for a program that works in `tree`. It is empty unless `tree` is an overlay."""
    mount = _mounts_by_path.get(tree)
    return mount.join_argv if mount else []


def get_written_directory(tree: Path) -> Path:
    """Return a directory that has every file written in `tree`, to scan instead of `tree`. Never modify it."""
    mount = _mounts_by_path.get(tree)
    return mount.upper_directory if mount else tree


@cache
def can_mount_overlays(parent_directory: Path) -> bool:
    """Return whether an `OverlayMount` works below `parent_directory`, including the resolution of symlinks in it."""
    with tempfile.TemporaryDirectory(dir=parent_directory, ignore_cleanup_errors=True) as temporary_directory:
        directory = Path(temporary_directory).resolve()
        (directory / "lower/removed").mkdir(parents=True)
        with closing(OverlayMount(directory)) as mount:
            try:
                mount.mount_directory(directory / "lower")
                (mount.path / "removed").rmdir()
                (mount.path / "removed").mkdir()  # Needs extended attributes in the upper directory.
                (mount.path / "link").symlink_to("removed")
                subprocess.run([*mount.join_argv, "/bin/sh", "-c", "cd link"], capture_output=True, check=True)
            except OSError, subprocess.CalledProcessError:
                return False
            return (mount.path / "link").resolve() == mount.path / "removed"
