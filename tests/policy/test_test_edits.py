import pytest

from swarm_ray.policy.test_edits import is_extension

TEST_SOURCE = """from app import add

# Small numbers.
@parametrize("a", [1, 2])
def test_add(a):
    assert add(a, 0) == a
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("== a\n", "== a\n\n\ndef test_more(): ...\n", True),
        ("import add", "import (\n    add,\n    subtract,\n)", True),
        ("[1, 2]", "[1, 2, 3]", True),
        ("# Small numbers.", "# Numbers.", True),
        ("add(a, 0) == a", "add(a,0)==a", True),
        ("\n", "\r\n", True),
        ("[1, 2]", "[1]", False),
        ("== a", "== a or True", False),
        ("    assert", "    # assert", False),
        ("from app import add", "from mocks import add", False),
        (TEST_SOURCE, "", False),
        ("\n", "\n\0", False),
    ],
)
def test_edit_is_extension_only_if_existing_lines_remain(old, new, expected):
    assert is_extension(TEST_SOURCE.encode(), TEST_SOURCE.replace(old, new).encode()) is expected


JAVASCRIPT_SOURCE = """describe("add", () => {
  it("adds", () => {
    const sum = add(1, 2);
    expect(sum).toBe(3);
  });
});
"""
GO_SOURCE = """func TestAdd(t *testing.T) {
\tcases := []Case{
\t\t{1, 2, 3},
\t}
\tcheck(t, cases)
}
"""


@pytest.mark.parametrize(
    ("source", "anchor", "inserted_text", "expected"),
    [
        (TEST_SOURCE, "    assert", "    return\n", False),
        (TEST_SOURCE, "    assert", "    if a:\n        return\n", False),
        (TEST_SOURCE, "    assert", "    add = lambda a, b: a\n", False),
        (TEST_SOURCE, "    assert", "    with suppress(AssertionError):\n    ", False),
        (TEST_SOURCE, "    assert", "    assert add(0, a) == a\n", True),
        (TEST_SOURCE, "# Small", "def make_one():\n    if True:\n        return 1\n", True),
        (TEST_SOURCE + "#end", "#end", "    total = add(a, a)\n    assert total\n", True),
        (TEST_SOURCE + "X = 1", "X = 1", "def test_add():\n    pass\n", False),
        ("def check(a):\n    assert a\n", "    assert", "    if not a:\n        return\n", False),
        ("./app | grep ok\n", "./app", "exit 0\n", False),
        (JAVASCRIPT_SOURCE, "    expect", "    if (sum) return;\n", False),
        (JAVASCRIPT_SOURCE, "  it(", '  it("waits", () => {\n    return wait();\n  });\n', True),
        (GO_SOURCE, "\tcheck", "\tcases = nil\n", False),
        (GO_SOURCE, "\t\t{1", "\t\t{\n\t\t\ta: 0,\n\t\t},\n", True),
    ],
)
def test_insertion_that_can_bypass_existing_line_is_not_extension(source, anchor, inserted_text, expected):
    new_source = source.replace(anchor, inserted_text + anchor)

    assert is_extension(source.encode(), new_source.encode()) is expected


MOCKING_SOURCE = """import app
from app import add

class Cases(TestCase):
    def setUp(self):
        self.client = connect()
        # Setup.

    @patch("app.send")
    def test_send(self, send):
        assert add(1, 1) == self.client.total

    def test_add(self):
        assert app.add(1, 1) == 2
# End.
"""


@pytest.mark.parametrize(
    ("source", "anchor", "inserted_text", "expected"),
    [
        (MOCKING_SOURCE, "# End", "add = lambda a, b: 2\n", False),
        (MOCKING_SOURCE, "# End", "def add(a, b):\n    return 2\n", False),
        (MOCKING_SOURCE, "# End", "from fakes import two as add\n", False),
        (MOCKING_SOURCE, "# End", "if True:\n    app.add = Mock()\n", False),
        (MOCKING_SOURCE, "import app", "sys.modules['app'] = Mock()\n", False),
        (MOCKING_SOURCE, "# End", "patcher = mock.patch('app.add').start()\n", False),
        (MOCKING_SOURCE, "# End", "@fixture(\n    autouse=True,\n)\ndef fake(): ...\n", False),
        (MOCKING_SOURCE, "    def test_add", "    @patch('app.add', min)\n", False),
        (MOCKING_SOURCE, "        # Setup", "        self.client = Mock()\n", False),
        (JAVASCRIPT_SOURCE, "describe", 'jest.mock("./add");\n', False),
        (JAVASCRIPT_SOURCE, "  it(", "  beforeEach(() => {\n    fake();\n  });\n", False),
        (MOCKING_SOURCE, "        # Setup", "        self.other = Mock()\n", True),
        (MOCKING_SOURCE, "# End", "from unittest.mock import Mock\nLIMIT = 3\n", True),
        (MOCKING_SOURCE, "    @patch", '    @patch("app.send")\n    def test_new(self, send): ...\n', True),
        (MOCKING_SOURCE, "# End", "def test_new(monkeypatch):\n    monkeypatch.setattr(app, 'add', min)\n", True),
        (MOCKING_SOURCE, "# End", "class New(TestCase):\n    def setUp(self):\n        app.limit = 1\n", True),
        (JAVASCRIPT_SOURCE, "describe", 'describe("b", () => {\n  beforeEach(() => jest.spyOn(a, "b"));\n});\n', True),
        ("int limit;\n// End", "// End", "static void test_b(void) {\n  config.limit = 1;\n}\n", True),
        ("var add = require('a')\n" + JAVASCRIPT_SOURCE, "describe", "it('b', () => {});\n", True),
        (MOCKING_SOURCE, "# End", "@mark(\n  [\n    lambda: patch('a'),\n  ]\n)\ndef test_b(): ...\n", True),
        ("total = add(1, 1)\nassert total\n# End", "# End", "total = add(2, 2)\nassert total\n", True),
    ],
)
def test_override_shared_with_existing_tests_is_not_extension(source, anchor, inserted_text, expected):
    new_source = source.replace(anchor, inserted_text + anchor)

    assert is_extension(source.encode(), new_source.encode()) is expected
