"""Tools that read, search and change the files of the checkout."""

import asyncio
from collections.abc import Callable
from functools import partial

from swarm_ray.agent.tools.base import ConversationContext, Tool, encode_tool_image
from swarm_ray.core.state import ROLE_NAMES
from swarm_ray.models.images import IMAGE_SUFFIXES
from swarm_ray.schema.chat import Image


class ReadFileTool(Tool, name="read_file"):
    """Read a file, a line range or an image."""

    default_roles = ROLE_NAMES

    path: str
    start_line: int | None = None
    end_line: int | None = None
    start_column: int | None = None

    async def execute_call(self, conversation: ConversationContext) -> str | Image:
        files = await conversation.environment.get_files()
        if self.path.lower().endswith(IMAGE_SUFFIXES):
            return await encode_tool_image(self.path, await asyncio.to_thread(files.read_bytes, self.path))
        return await asyncio.to_thread(files.read_file, self.path, self.start_line, self.end_line, self.start_column)


class WriteFileTool(Tool, name="write_file"):
    """Create or replace a file."""

    default_roles = ("executor",)
    required_role = "executor"

    path: str
    content: str

    async def execute_call(self, conversation: ConversationContext) -> str:
        files = await conversation.environment.get_files()
        return await _write_in_thread(partial(files.write_file, self.path, self.content))


class EditFileTool(Tool, name="edit_file"):
    """Replace text that occurs exactly once in a file."""

    default_roles = ("executor",)
    required_role = "executor"

    path: str
    old: str
    new: str

    async def execute_call(self, conversation: ConversationContext) -> str:
        files = await conversation.environment.get_files()
        return await _write_in_thread(partial(files.edit_file, self.path, self.old, self.new))


class ListFilesTool(Tool, name="list_files"):
    """List the files in a directory and below."""

    default_roles = ("leader", "auditor", "advisor")

    path: str = "."

    async def execute_call(self, conversation: ConversationContext) -> str:
        files = await conversation.environment.get_files()
        return await asyncio.to_thread(files.list_files, self.path)


class SearchTool(Tool, name="search"):
    """Find lines that match a regular expression."""

    default_roles = ("leader", "auditor", "advisor", "executor")

    pattern: str
    path: str = "."

    async def execute_call(self, conversation: ConversationContext) -> str:
        files = await conversation.environment.get_files()
        return await asyncio.to_thread(files.search_files, self.pattern, self.path)


async def _write_in_thread(write: Callable[[], str]) -> str:
    """Run `write` in a thread. Cancellation waits for it, so that it never writes to a checkout that was released."""
    future = asyncio.get_running_loop().run_in_executor(None, write)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(future, return_exceptions=True)
        raise
