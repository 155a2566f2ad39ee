"""Which git histories a run with held-out files may show."""

import subprocess

import pytest

from swarm_ray.workspace import Repo
from swarm_ray.workspace.held_out_files import commit_held_out_files
from swarm_ray.workspace.held_out_history import can_show_history

SHELL_PRELUDE = """
export GIT_AUTHOR_NAME=u GIT_AUTHOR_EMAIL=u@localhost GIT_COMMITTER_NAME=u GIT_COMMITTER_EMAIL=u@localhost
commit() { git add -A; git commit -qm "${1:-Change}" --allow-empty; }
git init -qb main; mkdir project; cd project; echo 'import library' > app.py; commit
"""
ASSERTION = "assert double(21) == 42"


@pytest.mark.parametrize("subdirectory", ["", "project"])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo more >> app.py; commit", True),
        ("mkdir hidden; touch hidden/empty; commit; rm -r hidden; commit", False),
        (f"echo '  {ASSERTION}' > old.py; commit; rm old.py; commit", False),
        (f"echo '{ASSERTION}' > old.py; commit; rm old.py", False),
        (f"commit 'Prepare for `{ASSERTION}`'", False),
        ("echo '{run: check --expect 42}' > old.yaml; commit; rm old.yaml", False),
        ("cp ../../data.bin old.bin; commit; rm old.bin", False),
        (
            "git checkout -qb side; commit Side; git checkout -q main; commit; git merge --no-ff --no-commit side; "
            f"echo '{ASSERTION}' > old.py; commit; rm old.py",
            False,
        ),
    ],
    ids=["readable line", "path", "earlier name", "uncommitted move", "message", "command", "binary file", "merge"],
)
async def test_history_is_shown_only_without_held_out_text(tmp_path, subdirectory, script, expected):
    (tmp_path / "check.py").write_text(f"import library\n{ASSERTION}\n")
    (tmp_path / "data.bin").write_bytes(b"\0\1" * 20)
    (root := tmp_path / "repository").mkdir()
    subprocess.run(["sh", "-ec", SHELL_PRELUDE + script], cwd=root, check=True)
    repo = Repo(tmp_path / "store")
    sources = {name: tmp_path / name for name in ("check.py", "data.bin")}

    is_shown = await can_show_history(
        repo.git,
        workspace=root / subdirectory,
        snapshot=await repo.create_snapshot(root / subdirectory),
        held_out_commit=await commit_held_out_files(repo.git, sources),
        commands=["check --expect 42"],
        withheld_patterns=["hidden" if subdirectory else "project/hidden"],
    )

    assert is_shown is expected
