import pytest

from swarm_ray.utils.overlay_mount import can_mount_overlays
from swarm_ray.workspace import Repo, shared_tree
from tests.in_process import start_run  # noqa: F401
from tests.sandbox.helpers import require_backend


async def test_rename_in_overlay_is_repeated_on_full_copy(start_run, workspace, tmp_path, monkeypatch):  # noqa: F811
    require_backend("bubblewrap")
    if not can_mount_overlays(tmp_path):
        pytest.skip("needs overlays in a user namespace")
    monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", 0)
    for name in ("pkg", "data"):
        (workspace / name).mkdir()
        (workspace / name / "file").write_text(name)
    (workspace / "rename.py").write_text("import os, sys; os.rename(*sys.argv[1:])")
    checks = ["echo x >> build.txt", 'python3 rename.py data old && test "$(cat build.txt)" = x']
    task = {"name": "a", "command": "echo once >> notes; python3 rename.py pkg lib", "max_attempts": 1}

    run = await start_run({"tasks": [task], "verification_commands": checks})
    await run.wait_for_end()

    commit = run.state.accepted_commit
    assert commit, run.state.end_event
    repo = Repo.from_workspace(workspace)
    assert await repo.list_files(commit) == ["data/file", "lib/file", "notes", "rename.py"]
    assert await repo.read_file(commit, "notes") == b"once\n"
