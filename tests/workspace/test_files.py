import re

import pytest

from swarm_ray.agent.tools.toolset import MAX_RESULT_CHARACTERS
from swarm_ray.utils.errors import RefusedError
from swarm_ray.workspace import FileOperations
from swarm_ray.workspace import files as files_module

LONG_TEXT = "".join(f"value_{index} = compute({index})\n" for index in range(3000))
MODULE_TEXT = "import os\n\ndef first():\n    return 1\n\ndef second():\n    total = 2\n    return total\n"


@pytest.fixture
def files(project, tmp_path):
    project.write_files({"src/app.py": "one\ntwo\ntwo again\n", "blob": b"\0", ".git": "x", "../secret": "key"})
    project.run_shell("ln -s ../secret out; ln -s .. up; ln -s .git pointer; ln -s loop loop; mkfifo pipe")
    return FileOperations(project.directory, tmp_path / "original", project.create_write_policy())


def test_read_file_maps_workspace_path_and_selects_lines(files, tmp_path):
    assert files.read_file(f"{tmp_path}/original/src/app.py", 2, 2) == "two\n"


def test_list_files_returns_relative_paths(files):
    assert files.list_files("src") == "src/app.py"


def test_search_accepts_regex_or_literal_text(files):
    assert files.search_files("^two|key") == "src/app.py:2: two\nsrc/app.py:3: two again"
    assert files.search_files("two(") == "(No matches.)"


def test_missing_file_error_suggests_closest_path(files):
    with pytest.raises(RefusedError, match=r'Did you mean "src/app\.py"'):
        files.read_file("src/ap.py")


def test_has_path_accepts_files_directories_and_globs(files):
    for path in ("src/app.py", "src/", "src/*.py", "**/app.*", "s*"):
        assert files.has_path(path)
    for path in ("*.py", "missing", "out", "up/*", "../secret"):
        assert not files.has_path(path)


@pytest.mark.parametrize(
    "path", ["../secret", "out", "up/secret", ".git", "pointer", "src/.git/x", "pipe", "loop", "src", "a\0", "x" * 999]
)
def test_paths_that_are_not_project_files_are_refused(files, path, tmp_path):
    for operation in (
        files.read_file,
        lambda path: files.write_file(path, "x"),
        lambda path: files.edit_file(path, "key", "x"),
    ):
        with pytest.raises(RefusedError):
            operation(path)
    assert (tmp_path / "secret").read_text() == "key"


@pytest.mark.parametrize(("old", "reason"), [("two", "more than once"), ("six", "does not contain"), ("", "empty")])
def test_edit_requires_exactly_one_match(files, old, reason):
    with pytest.raises(RefusedError, match=reason):
        files.edit_file("src/app.py", old, "x")


def test_write_is_refused_without_write_policy(project):
    with pytest.raises(RefusedError, match="read-only"):
        FileOperations(project.directory, project.directory, None).write_file("a", "x")


def test_results_are_bounded_in_size_and_time(files, project, monkeypatch):
    project.write_files(
        {"long": "a line\n" * 20_000, "slow": "a" * 60 + "!"} | {f"many/{index}": "" for index in range(400)}
    )
    assert len(files.search_files("line").splitlines()) == files_module.MAX_SEARCH_MATCHES + 1
    assert "many/" in files.list_files().splitlines()
    monkeypatch.setattr(files_module, "SEARCH_TIMEOUT_SECONDS", 0.05)
    assert "timed out" in files.search_files("^(a|aa)+$", "slow")


def test_search_shows_match_in_long_line(files, project):
    project.write_files({"bundle.js": "x" * 5000 + "needle" + "y" * 5000})

    assert "xneedley" in files.search_files("needle")


@pytest.mark.parametrize(
    "text",
    [
        LONG_TEXT,
        "short\n" + "".join(map(str, range(20_000))) + "\nlast",
        "a\fb\rc\u2028\r\n" * 9000,
        "x" * 23_000 + "\ny",
    ],
    ids=["many_lines", "long_line", "other_separators", "page_sized_line"],
)
def test_following_page_footers_shows_every_character_once(files, project, text):
    project.write_files({"long": text.encode()})
    pages = []
    arguments = {}

    while True:
        result = files.read_file("long", **arguments)
        assert len(result) <= MAX_RESULT_CHARACTERS
        page, separator, footer = result.partition("\n(Truncated.")
        pages.append(page)
        if not separator:
            break
        arguments = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", footer)}

    assert "".join(pages) == text


@pytest.mark.parametrize(
    "transform",
    [
        lambda page: page,
        lambda page: page.partition("(Truncated")[0],
        lambda page: page.partition("(Truncated")[0].replace("compute(7)", "7") + "extra = 1\n",
    ],
    ids=["with_footer", "without_footer", "edited"],
)
def test_writing_back_truncated_read_is_refused(files, project, transform):
    project.write_files({"long.py": LONG_TEXT})

    with pytest.raises(RefusedError, match="truncated read"):
        files.write_file("long.py", transform(files.read_file("long.py")))

    assert (project.directory / "long.py").read_text() == LONG_TEXT


@pytest.mark.parametrize(
    "content", ["value = 1\n", LONG_TEXT.replace("value_7 = compute(7)\n", "")], ids=["new", "edit"]
)
def test_long_file_can_be_rewritten(files, project, content):
    project.write_files({"long.py": LONG_TEXT})

    assert files.write_file("long.py", content) == "Wrote long.py."


@pytest.mark.parametrize(
    "placeholder",
    [
        "# ... rest unchanged ...",
        "    // ... existing code ...",
        "<!-- rest of the file remains the same -->",
        "/* ... */",
        "# rest of file",
        "... (other functions omitted)",
        "[... 1,200 characters left out ...]",
        "# 其余代码不变",
    ],
)
def test_placeholder_that_replaces_lines_is_refused(files, project, placeholder):
    project.write_files({"module.py": MODULE_TEXT})
    content = f"import os\n\ndef first():\n    return 10\n\n{placeholder}\n"

    with pytest.raises(RefusedError, match="is a placeholder"):
        files.write_file("module.py", content)
    with pytest.raises(RefusedError, match="is a placeholder"):
        files.edit_file("module.py", MODULE_TEXT, content)


@pytest.mark.parametrize(
    ("original", "content"),
    [
        ("", "# ... rest unchanged ...\n"),
        (MODULE_TEXT, MODULE_TEXT + "# ... rest unchanged ...\n"),
        (MODULE_TEXT + "# ... rest unchanged ...\n", "# ... rest unchanged ...\n"),
        (MODULE_TEXT, "def first():\n    ...\n"),
        (MODULE_TEXT, "const {\n  ...rest\n} = props;\nconst all = [\n  ...existing,\n  ...other.items\n];\n"),
        (MODULE_TEXT, "[first, ...rest] = items\n# Return the input unchanged.\n"),
    ],
)
def test_text_that_resembles_placeholder_is_written(files, project, original, content):
    project.write_files({"module.py": original})

    files.write_file("module.py", content)

    assert (project.directory / "module.py").read_text() == content


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_rewriting_non_utf8_file_is_refused(files, project, encoding):
    project.write_files({"legacy": "café\n".encode(encoding)})

    with pytest.raises(RefusedError, match="not UTF-8"):
        files.write_file("legacy", "caf\ufffd\nmore\n")


def test_edit_preserves_non_utf8_bytes_that_model_copies(files, project):
    project.write_files({"legacy": b"caf\xe9 \xe0\r\na\r\n\xff\r\n"})
    first_line = files.read_file("legacy").splitlines()[0]

    files.edit_file("legacy", f"{first_line}\na", f"{first_line}!\nb\n\\1")

    assert (project.directory / "legacy").read_bytes() == b"caf\xe9 \xe0!\r\nb\r\n\\1\r\n\xff\r\n"


@pytest.mark.parametrize(("old", "new"), [("end", "não"), ("end", "\ufffd"), ("\ufffd \ufffd", "\ufffd")])
def test_edit_that_needs_unknown_encoding_is_refused(files, project, old, new):
    project.write_files({"legacy": b"caf\xe9 \xe0 end"})

    with pytest.raises(RefusedError, match="not UTF-8"):
        files.edit_file("legacy", old, new)


def test_write_and_edit_preserve_byte_order_mark_and_line_endings(files, project):
    project.write_files({"dos": b"\xef\xbb\xbfa\r\nstray\nb\r\nc\r\n"})

    files.write_file("dos", "a\nstray\nb\nnew\nc\n")
    files.edit_file("dos", "\nnew", "\nx\ny")

    assert (project.directory / "dos").read_bytes() == b"\xef\xbb\xbfa\r\nstray\nb\r\nx\r\ny\r\nc\r\n"


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        ("total = 2\nreturn total", "only in whitespace, is at lines 7 to 8:\n    total = 2\n    return total\n"),
        ("def second():\n    total = 3", "lines 6 to 7:\ndef second():\n    total = 2\n"),
        ("def secnd():", "lines 6 to 6:\ndef second():\n"),
        ("class Unrelated", "Nothing in it is similar"),
        ("return", "(lines 4, 8)"),
    ],
)
def test_failed_edit_shows_nearest_match(files, project, old, expected):
    project.write_files({"module.py": MODULE_TEXT})

    with pytest.raises(RefusedError, match=re.escape(expected)):
        files.edit_file("module.py", old, "x")
