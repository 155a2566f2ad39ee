"""Merges that follow renames and keep both sides' insertions in prose."""

import pytest

from swarm_ray.policy.insertions import has_duplicate_definition, is_prose_path
from swarm_ray.workspace import MergeConflict, merge

NUMBERED_LINES = "".join(f"{number}\n" for number in range(1, 21))


async def merge_commands(project, files, ours, theirs):
    """Run the commands `ours` and `theirs` on `files`, and return the result of merging their commits."""
    await project.take_snapshot(files)
    our_result = await project.run_attempt(ours)
    their_result = await project.run_attempt(theirs)
    return await project.repo.merge_commit(our_result.commit, their_result.commit, "merge")


@pytest.mark.parametrize(("ours", "theirs"), [("mv a b", "echo 21 >> a"), ("echo 21 >> a", "mv a b")])
async def test_edit_follows_rename(project, ours, theirs):
    head = await merge_commands(project, {"a": NUMBERED_LINES}, ours, theirs)

    assert await project.repo.list_files(head) == ["b"]
    assert await project.repo.read_file(head, "b") == f"{NUMBERED_LINES}21\n".encode()


async def test_renames_to_different_paths_conflict(project):
    assert await merge_commands(project, {"a": NUMBERED_LINES}, "mv a b", "mv a c") == MergeConflict(("a", "b", "c"))


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "expected"),
    [
        ("# Log\n\n- old\n", "# Log\n\n- a\n- old\n", "# Log\n\n- b\n- old\n", "# Log\n\n- a\n- b\n- old\n"),
        ("old", "old\na", "old\nb\n", "old\na\nb\n"),
        ("old\r\n", "old\r\na\r\n", "old\r\nb\r\n", "old\r\na\r\nb\r\n"),
        ("## 1\n", "## 2\n\n- a\n\n## 1\n", "## 2\n\n- b\n\n## 1\n", "## 2\n\n- a\n\n- b\n\n## 1\n"),
        ("x\n", "x\n```\na\n```\n", "x\n```\nb\n```\n", "x\n```\na\n```\n```\nb\n```\n"),
        ("x\n", "x\nA\n=======\n", "x\nB\n=======\n", "x\nA\n=======\nB\n=======\n"),
        (None, "# Log\n- a\n", "# Log\n- b\n", "# Log\n- a\n- b\n"),
    ],
)
async def test_insertions_at_one_position_of_prose_are_both_kept(project, base, ours, theirs, expected):
    files = {"ours": ours, "theirs": theirs} | ({"CHANGELOG.md": base} if base else {})

    head = await merge_commands(project, files, "cp ours CHANGELOG.md", "cp theirs CHANGELOG.md")

    assert await project.repo.read_file(head, "CHANGELOG.md") == expected.encode()


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [
        ("echo a >> a.py", "echo b >> a.py", "a.py"),
        ("echo a >> a.md; sed -i s/^1$/a/ a.md", "echo b >> a.md; sed -i s/^1$/b/ a.md", "a.md"),
        ("echo a > new.md", "echo b > new.md", "new.md"),
    ],
)
async def test_code_modified_lines_and_new_documents_conflict(project, ours, theirs, path):
    files = {"a.py": NUMBERED_LINES, "a.md": NUMBERED_LINES}

    assert await merge_commands(project, files, ours, theirs) == MergeConflict((path,))


@pytest.mark.parametrize(
    ("ours", "theirs", "expected_files"),
    [("touch x", "mkdir x; touch x/a", ["x"]), ("mkdir x; touch x/a", "touch x", ["x/a"])],
)
async def test_file_and_directory_conflict_keeps_version_of_head(project, ours, theirs, expected_files):
    base = await project.take_snapshot({})
    head = (await project.run_attempt(ours)).commit

    commit, conflicts = await project.repo.merge_with_markers(head, base, (await project.run_attempt(theirs)).commit)

    assert conflicts == ("x",)
    assert await project.repo.list_files(commit) == expected_files


async def test_git_without_merge_tree_merges_lines_and_reports_conflicts(project, monkeypatch):
    monkeypatch.setattr(merge, "_run_merge_tree", merge._merge_in_index)
    base = await project.take_snapshot({"a": NUMBERED_LINES, "b.md": "x\n", "c": "x\n"})
    ours = await project.run_attempt("sed -i s/^1$/a/ a; echo a >> b.md; rm c")
    theirs = await project.run_attempt("sed -i s/^20$/b/ a; echo b >> b.md; echo b >> c; touch d")

    commit, conflicts = await project.repo.merge_with_markers(ours.commit, base, theirs.commit)

    assert conflicts == ("c",)
    assert await project.repo.list_files(commit) == ["a", "b.md", "c", "d"]
    assert (await project.repo.read_file(commit, "a")).split()[::19] == [b"a", b"b"]
    assert await project.repo.read_file(commit, "b.md") == b"x\na\nb\n"


def test_prose_excludes_code_manifests_and_test_data():
    prose_paths = ["docs/a.rst", "README", "NEWS", "ChangeLog", "notes.txt"]
    other_paths = ["requirements.txt", "CMakeLists.txt", "tests/expected.txt", "history.py", "bin/news", "Makefile"]

    assert list(filter(is_prose_path, prose_paths + other_paths)) == prose_paths


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("def f(a):\n    x = 1\n", "async def f(b):\n    y = 2\n", True),
        ("@cache\ndef f():\n    x = 1\n", "@cache\ndef g():\n    x = 1\n", False),
        ("    return 1\n\ndef f():\n", "    return 2\n\nf = 1\n", True),
        ('  "a": 1,\n', "  'a': 2,\n", True),
        ('  "a": 1,\n', '  "b": 1,\n', False),
        ("    timeout: int = 1,\n", "    timeout: float = 2,\n", True),
        ("export const a = 1\n", "export function a() {\n}\n", True),
        ("func (s *S) Run() {\n}\n", "func (t *T) Run() {\n}\n", False),
        ("func (s *S) Run() {\n}\n", "func (x S) Run() {\n}\n", True),
        ('test("a", () => {\n})\n', 'test("b", () => {\n})\n', False),
        ('HANDLERS["a"] = f\n', 'HANDLERS["a"] = g\n', True),
        ("from a import x\n", "from b import x\n", True),
        ("from a import x\n", "from a import y\n", False),
        ("[a]\nx = 1\n", "[b]\nx = 2\n", False),
        ("[a]\nx = 1\n", "[a]\ny = 2\n", True),
        ("static int f(int a) {\n}\n", "void f() {\n}\n", True),
        ("if (a) {\n}\n", "if (b) {\n}\n", False),
        ("try:\n    a()\nfinally:\n    b()\n", "try:\n    c()\nfinally:\n    d()\n", False),
    ],
)
def test_duplicate_definitions_are_detected(ours, theirs, expected):
    assert has_duplicate_definition(ours.encode(), theirs.encode()) is expected
