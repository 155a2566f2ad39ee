from swarm_ray.web import diffs

DIFF = """\
diff --git a/old name.txt b/new name.txt
similarity index 100%
rename from old name.txt
rename to new name.txt
diff --git a/a b/image.png b/a b/image.png
new file mode 100644
Binary files /dev/null and b/a b/image.png differ
diff --git a/change.patch b/change.patch
--- a/change.patch
+++ b/change.patch
@@ -1,2 +1,2 @@
--- a/inner
+++ b/inner
+diff --git a/inner b/inner
"""


def keep_text(text, limit=0):
    return text


def test_files_have_own_paths_notes_and_counts():
    files = diffs.serialize_diff(DIFF, keep_text)

    assert [(file["path"], file["note"], file["added"], file["removed"]) for file in files] == [
        ("new name.txt", "rename from old name.txt", 0, 0),
        ("a b/image.png", "new file, Binary", 0, 0),
        ("change.patch", "", 2, 1),
    ]


def test_only_largest_file_is_truncated(monkeypatch):
    monkeypatch.setattr(diffs, "MAX_DIFF_CHARACTERS", 200)
    large_file = "diff --git a/large b/large\n@@ -0,0 +1,100 @@\n" + "+line\n" * 100

    large, *others = diffs.serialize_diff(large_file + DIFF, keep_text)

    assert large["added"] == large["text"].count("+line\n") + large["omitted_line_count"] == 100
    assert large["omitted_line_count"] > 0
    assert not any(file["omitted_line_count"] for file in others)
