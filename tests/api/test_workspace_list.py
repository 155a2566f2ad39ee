import pytest

from swarm_ray import SwarmError, SwarmGroup
from swarm_ray.api.workspace_list import build_entries


def test_list_file_resolves_paths_against_its_directory_and_names_clones(tmp_path):
    (tmp_path / "my app").mkdir()
    lines = ["\ufeffmy app  # A comment", "", "git@example.com:a/api.git", "https://example.com/b/api", "file:///x/.."]
    (tmp_path / "repos").write_text("\r\n".join(lines))

    entries = build_entries([str(tmp_path / "repos")], tmp_path / "clones")

    expected_names = ["my app", "clones/api", "clones/api-3", "clones/-4"]
    assert [entry.workspace for entry in entries] == [str(tmp_path / name) for name in expected_names]
    assert [entry.url for entry in entries] == ["", *lines[2:]]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("# Nothing\n", "No workspace is given"),
        ("a\nmissing\n", r"repos:2: The workspace .*missing is neither"),
        ("a\n./a/\n", "repos:2: .* is given twice"),
        ("a/b\na\n", "a/b is inside the workspace"),
        ("https://hunter2@example.com/a.git\n", "^(?!.*hunter2).*repos:1: A git URL contains credentials"),
        ("a\0\n\0", "not UTF-8 text"),
    ],
)
def test_invalid_list_is_rejected_before_anything_is_stored(tmp_path, cold_environ, content, expected_error):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "repos").write_text(content)

    with pytest.raises(SwarmError, match=expected_error):
        SwarmGroup(tmp_path / "repos", environ=cold_environ).run([{"name": "t"}])

    assert not (tmp_path / "a/.swarm").exists()


def test_dashboard_address_is_rejected(tmp_path, cold_environ):
    with pytest.raises(SwarmError, match="--address auto"):
        SwarmGroup([tmp_path], environ=cold_environ, address="http://cluster.invalid:8265").run([{"name": "t"}])
