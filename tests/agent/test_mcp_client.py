import asyncio
import re
from types import SimpleNamespace

import pytest
from mcp.shared.exceptions import MCPError

from swarm_ray.agent.tools.mcp_client import _list_tools, build_tool_names


class PagedClient:
    """`pages` maps a cursor to a tool's name and the next cursor."""

    def __init__(self, pages):
        self._pages = pages

    async def list_tools(self, cursor=None):
        if cursor not in self._pages:
            raise MCPError(-32602, "Invalid cursor")
        name, next_cursor = self._pages[cursor]
        tool = SimpleNamespace(name=name, description="", input_schema={})
        return SimpleNamespace(tools=[tool], next_cursor=next_cursor)


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ({None: ("a", ""), "": ("b", None)}, ["wiki__a", "wiki__b"]),
        ({None: ("a", ""), "": ("a", "")}, ["wiki__a"]),
        ({None: ("a", "")}, ["wiki__a"]),
    ],
    ids=["next-page", "first-page-again", "error"],
)
async def test_empty_cursor_is_followed(pages, expected):
    tools = await _list_tools(PagedClient(pages), "wiki", [], asyncio.Event())

    assert [tool.spec.name for tool in tools] == expected


def test_colliding_tool_names_become_distinct():
    tool_names = ["a.b", "a_b", "a/b", "c.d", "x" * 70 + "1", "x" * 70 + "2"]

    names = build_tool_names("wiki", tool_names)

    assert len(set(names)) == len(tool_names)
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
    assert names[1] == "wiki__a_b"
    assert names[3] == "wiki__c_d"
    assert build_tool_names("wiki", tool_names[::-1]) == names[::-1]
