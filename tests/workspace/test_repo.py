import random

import pytest

from swarm_ray.workspace import FileChange, GitError, MergeConflict, Repo

INITIAL_FILES = {"text": "".join(f"{number}\n" for number in range(1, 21)), "blob": b"\0a", "d/a": "a"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("echo 1 > x", "echo 2 > d/y; rm blob"),
        ("sed -i s/^2$/two/ text", "sed -i s/^19$/nineteen/ text"),
        ("chmod +x blob", "printf '\\0b' > blob"),
        ("echo same > x; rm -f blob", "echo same > x; rm -f blob; touch y"),
        ("touch x", "rm -r d blob; echo 1 > d; mkdir blob; touch blob/a"),
    ],
)
async def test_merge_equals_applying_both_changes(project, ours, theirs):
    await project.take_snapshot(INITIAL_FILES)
    our_commit = (await project.run_attempt(ours)).commit
    their_commit = (await project.run_attempt(theirs)).commit
    expected_commit = (await project.run_attempt(f"{ours}; {theirs}")).commit

    head = await project.repo.merge_commit(our_commit, their_commit, "merge\0 合并")

    assert await project.repo.list_changes(head, expected_commit) == []
    assert await project.repo.merge_commit(head, their_commit, "again, after a crash") == head


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [
        ("sed -i s/^2$/a/ text", "sed -i s/^2$/b/ text", "text"),
        ("rm text", "echo 21 >> text", "text"),
        ("echo 1 > x", "echo 2 > x", "x"),
        ("printf '\\0b' > blob", "printf '\\0c' > blob", "blob"),
        ("touch d/b", "rm -r d; touch d", "d"),
        ("touch x", "mkdir x; touch x/a", "x"),
    ],
)
async def test_merge_conflict_lists_its_paths(project, ours, theirs, path):
    await project.take_snapshot(INITIAL_FILES)
    our_result = await project.run_attempt(ours)
    their_result = await project.run_attempt(theirs)
    assert await project.repo.merge_commit(our_result.commit, their_result.commit, "merge") == MergeConflict((path,))


async def test_child_of_head_fast_forwards_and_can_be_inspected(project):
    base = await project.take_snapshot(INITIAL_FILES)
    commit = (await project.run_attempt("rm blob; echo 21 >> text; touch new")).commit
    assert await project.repo.merge_commit(base, commit, "merge") == commit
    expected_changes = [FileChange("blob", "deleted"), FileChange("new", "added"), FileChange("text", "modified")]
    assert await project.repo.list_changes(base, commit) == expected_changes
    assert "\n+21\n" in await project.repo.get_diff(base, commit)
    assert await project.repo.read_file(commit, "d/a") == b"a"
    assert await project.repo.read_file(commit, "d") is None
    assert await project.repo.read_file(commit, "blob") is None


async def test_only_manifests_change_fingerprint(project):
    base_fingerprint = await project.repo.fingerprint_manifests(await project.take_snapshot(INITIAL_FILES))
    for path, is_manifest in {
        "d/a": False,
        "requirements-dev.txt": True,
        "d/package.json": True,
        "uv.lock": True,
    }.items():
        commit = (await project.run_attempt(f"echo x >> {path}")).commit
        assert (await project.repo.fingerprint_manifests(commit) != base_fingerprint) == is_manifest


async def test_bundle_contains_only_missing_objects(project, tmp_path):
    rng = random.Random(2)
    invalid_gitmodules = {".gitmodules": '[submodule "../x"]\nurl = -x\n'}
    base = await project.take_snapshot({f"f{number}": rng.randbytes(500) for number in range(120)} | invalid_gitmodules)
    commit = (await project.run_attempt("echo x >> f1")).commit
    remote_repo = Repo(tmp_path / "node")
    incremental_bundle = await project.repo.create_bundle(commit, [base, "f" * 40])
    with pytest.raises(GitError):
        await remote_repo.import_bundle(incremental_bundle)
    assert not await remote_repo.has_commit(commit)
    await remote_repo.import_bundle(await project.repo.create_bundle(base, []))
    for _ in range(2):
        await remote_repo.import_bundle(incremental_bundle)
    await remote_repo.import_bundle(await project.repo.create_bundle(commit, [commit]))
    assert await remote_repo.read_file(commit, "f1") == await project.repo.read_file(commit, "f1")
    next_snapshot_bundle = await project.repo.create_bundle(await project.take_snapshot({"new": "x"}), [base])
    assert len(incremental_bundle) < 5000
    assert len(next_snapshot_bundle) < 5000


async def test_prune_keeps_listed_commits_and_store_stays_usable(project):
    base = await project.take_snapshot(INITIAL_FILES)
    kept_result = await project.run_attempt("echo 1 > x")
    pruned_result = await project.run_attempt("echo 2 > y")
    await project.repo.prune_objects([kept_result.commit, "f" * 40])
    assert await project.repo.has_commit(base)
    assert await project.repo.has_commit(kept_result.commit)
    assert not await project.repo.has_commit(pruned_result.commit)
    assert (await project.run_attempt("echo 3 > z")).changed_paths == ("z",)
    await project.repo.prune_objects([])
    assert not await project.repo.has_commit(base)
    assert await project.repo.read_file(await project.take_snapshot(), "d/a") == b"a"
