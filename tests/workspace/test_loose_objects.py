"""Objects that are written without git must equal those that git writes."""

import os

import pytest

from swarm_ray.workspace import loose_objects
from swarm_ray.workspace.git import EXECUTABLE_MODE, REGULAR_MODE, SYMLINK_MODE, Blob
from swarm_ray.workspace.merge import commit_edits

FILES = {"a.txt": "1", "a/b/c": "2", "a-b": "3", "a0": "4", "only/nested/file": "5"}
MODES_BY_PATH_CASES = [
    {"a.txt": EXECUTABLE_MODE, "a/b/d": SYMLINK_MODE, "new/directory/file": REGULAR_MODE},
    {"only/nested/file": None, "missing/file": None},
    {"a/b/c": None, "a": REGULAR_MODE},
    {"a0/file": REGULAR_MODE, "a0": None},
    {'é "\n/ name': REGULAR_MODE, os.fsdecode(b"\xff"): REGULAR_MODE},
    dict.fromkeys(FILES),
]


@pytest.mark.parametrize("is_packed", [False, True])
async def test_commit_has_same_tree_as_fast_import(project, is_packed):
    base = await project.take_snapshot(FILES)
    git = project.repo.git
    if is_packed:
        await project.repo.prune_objects([base])
    blob_id = loose_objects.write_blob(git, b"content")

    for modes_by_path in MODES_BY_PATH_CASES:
        edits = {path: mode and Blob(mode, blob_id) for path, mode in modes_by_path.items()}
        tree_id = loose_objects.write_tree(git, git.get_tree_id(base), edits)
        commit = loose_objects.write_commit(git, tree_id, "Subject", [base])

        git.run("fsck", "--strict", commit)
        assert tree_id == git.get_tree_id(commit_edits(git, [base], edits, "Subject"))
        assert git.run_for_text("log", "-1", "--format=%T %P %s", commit) == f"{tree_id} {base} Subject"
