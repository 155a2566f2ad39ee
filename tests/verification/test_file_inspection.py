import pytest

from swarm_ray.verification.file_inspection import is_file_inspection


@pytest.mark.parametrize("command", ["true", "test -f a.txt", "[ -s a ] && ! grep -q 'x = 1' src/*.py", "cmp a b"])
def test_file_inspection_is_recognized(command):
    assert is_file_inspection(command)


@pytest.mark.parametrize(
    "command",
    [
        "test -f a && pytest",
        "test -f a\npytest",
        "test -f a; pytest",
        'test -z "$(make)"',
        "grep x <(pytest)",
        "grep x a > b",
        "test -e .git",
        "tests/run.sh",
        "true=1 pytest",
    ],
)
def test_other_commands_are_not_file_inspection(command):
    assert not is_file_inspection(command)
