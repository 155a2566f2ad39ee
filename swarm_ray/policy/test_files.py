"""Recognizes test files by their paths."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from swarm_ray.utils.path_patterns import split_path

TEST_DIRECTORY_REGEX = r"(tests?|Tests|__tests__|__snapshots__|__mocks__|testdata|e2e|(unit|integration)[_-]tests)/"
TEST_PATH_REGEX = (
    rf"(^|/){TEST_DIRECTORY_REGEX}"
    r"|(^|/)spec/.*\.(rb|[jt]s)$|(^|/)(test[_-][^/]*|tests?)\.(py|[cm]?[jt]s|sh|c|cc|cpp|rb|lua|R)$"
    r"|[_-](test|spec)\.(py|[cm]?[jt]s|go|rs|sh|c|cc|cpp|rb|exs|dart)$|\.(test|spec|cy)\.[cm]?[jt]sx?$"
    r"|Tests?\.(java|kt|cs|php|swift)$|\.bats$|\.snap$|\.[cm]?[jt]sx?\.snapshot$"
)
_TEST_PATH_PATTERN = re.compile(TEST_PATH_REGEX)
# Comments, and imports of a test framework. Any other import may bring tests with it, or be the test.
_TEST_BOILERPLATE_PATTERN = re.compile(
    rb'(?ms)^(""".*?"""|(#(?! *include)|//)[^\n]*|package \w+|import (unittest|pytest|"testing")'
    rb"|from (django\.test|rest_framework\.test|unittest) import [\w, ]+)"
)


class TestOverlay(NamedTuple):
    """The earlier versions of the test files that were extended since `base_commit`.

    `commit_by_path` maps each file to the commit that has its earlier version. `approved_paths` are the files whose
    tests were changed with the user's approval.
    """

    base_commit: str
    commit_by_path: Mapping[str, str]
    approved_paths: tuple[str, ...] = ()


def is_test_path(path: str) -> bool:
    """Return whether `path` is a test file, or is inside a test directory."""
    return bool(_TEST_PATH_PATTERN.search(path))


def is_test_pattern(pattern: str) -> bool:
    """Return whether a plan's file, directory or glob refers to tests, as `tests/` and `**/*.test.js` do."""
    parts = split_path(pattern)
    path = "/".join(parts)
    return "spec" in parts or is_test_path(f"{path}/") or is_test_path(path.replace("*", "x"))


def is_test_stub(path: str, content: bytes) -> bool:
    """Return whether `path` is a test file that contains no test yet, such as the tests.py of a new Django app."""
    return is_test_path(posixpath.basename(path)) and not _TEST_BOILERPLATE_PATTERN.sub(b"", content).strip()
