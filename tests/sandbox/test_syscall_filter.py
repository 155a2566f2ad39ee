"""Permission changes and UDP, which Landlock's file rules do not cover."""

import os
import socket
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from swarm_ray.sandbox import SandboxUnavailableError, backend, backend_selection, landlock
from swarm_ray.sandbox.command_spec import CommandSpecBuilder
from tests.sandbox.helpers import PYTHON, SandboxProject, require_backend, write_file


@pytest.mark.parametrize(
    "command",
    [
        "chmod 644 .env",
        "chmod 644 {workspace}/.env",
        "ln -s {workspace}/.env link && chmod 644 link",
        "{python} -c \"import os; os.fchmod(os.open('.env', os.O_RDONLY), 0o644)\"",
        "{python} -c \"import os; os.chown('.env', -1, os.getgid())\"",
    ],
)
async def test_metadata_change_outside_tree_fails(project, command):
    project.require_guarantee(backend.NO_MODE_CHANGES)
    dotenv = write_file(project.workspace / ".env", "MODE=test\n", 0o600)

    result = await project.run_command(command.format(workspace=project.workspace, python=PYTHON), expose=".env")

    assert result.exit_code == 1
    assert stat.S_IMODE(dotenv.stat().st_mode) == 0o600


async def test_metadata_changes_inside_tree_succeed(project):
    script = "import os, shutil; shutil.copy2('a', 'c'); os.fchmod(os.open('c', 0), 0o640); os.lchown('link', -1, -1)"

    output = await project.check_output(
        "mkdir sub; cd sub; touch a; chmod 751 a; cp -a a b; ln -s a link; tar cf t.tar a link; "
        f'tar xpf t.tar -C $TMPDIR; {PYTHON} -c "{script}"; stat -c %a a b c $TMPDIR/a'
    )

    assert output.split() == ["751", "751", "640", "751"]


@pytest.mark.parametrize("max_abi_version", [landlock.MIN_ABI_FOR_UDP, landlock.MIN_ABI_FOR_UDP - 1])
async def test_landlock_sends_udp_only_with_network_grant(tmp_path, monkeypatch, max_abi_version):
    require_backend("landlock")
    project = SandboxProject("landlock", tmp_path)
    project.require_guarantee(backend.NO_MODE_CHANGES)
    selected_backend = project.sandbox.backend
    monkeypatch.setattr(selected_backend, "abi_version", min(selected_backend.abi_version, max_abi_version))
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        script = f"import socket, sys; socket.socket(type=2).sendto(sys.argv[1].encode(), {server.getsockname()})"

        result = await project.run_command(f'{PYTHON} -c "{script}" blocked')
        await project.check_output(f'{PYTHON} -c "{script}" granted', network=True)

        assert "PermissionError" in result.output
        assert server.recv(100) == b"granted"


def test_auto_requires_consent_for_landlock_with_missing_guarantee(monkeypatch):
    require_backend("landlock")

    def raise_unavailable():
        raise SandboxUnavailableError("bubblewrap is not installed.")

    monkeypatch.setitem(backend_selection.BACKENDS, "bubblewrap", raise_unavailable)
    monkeypatch.setattr(landlock, "_probe_syscall_filter", lambda: False)
    select_uncached = backend_selection.select_backend.__wrapped__

    with pytest.raises(SandboxUnavailableError, match=f"{backend.NO_MODE_CHANGES}.*--sandbox landlock"):
        select_uncached("auto")
    assert select_uncached("landlock").name == "landlock"


async def test_landlock_lets_a_gpu_command_name_threads_but_not_write_other_files(tmp_path, monkeypatch):
    require_backend("landlock")
    project = SandboxProject("landlock", tmp_path)
    project.require_guarantee(backend.NO_MODE_CHANGES)
    build_spec = CommandSpecBuilder.build_spec
    monkeypatch.setattr(
        CommandSpecBuilder,
        "build_spec",
        lambda *args, **kwargs: replace(build_spec(*args, **kwargs), devices=[Path(os.devnull)]),
    )
    command = (
        "echo cuda > /proc/self/task/$$/comm && echo named; echo written > own.txt; cat own.txt; "
        f"(echo 1 > /proc/self/oom_score_adj || echo 1 > {tmp_path}/outer.txt) 2>/dev/null || echo denied"
    )

    assert (await project.check_output(command)).split() == ["named", "written", "denied"]
