"""Run the spec's `tasks` in the working directory with LangGraph's prebuilt agent.

With `database`, the agent has a SQLite checkpointer, and a later process resumes the stored conversations.
"""

import asyncio
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from scripts.bench.runners.trial import MODEL_NAME


async def read_file(path: str) -> str:
    """Read a file."""
    return Path(path).read_text("utf-8")


async def write_file(path: str, content: str) -> str:
    """Create or replace a file."""
    Path(path).write_text(content, "utf-8")
    return f"Wrote {path}."


async def run_command(command: str) -> str:
    """Run a shell command."""
    process = await asyncio.create_subprocess_shell(command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    return f"Exit code {process.returncode}\n{output.decode()}"


async def run_conversation(agent: Any, task: dict[str, Any]) -> None:
    config = {"configurable": {"thread_id": task["name"]}}
    initial_state = {"messages": [("user", task["description"])]}
    if agent.checkpointer:
        is_stored = bool((await agent.aget_state(config)).values)
        await agent.ainvoke(None if is_stored else initial_state, config, durability="sync")
    else:
        await agent.ainvoke(initial_state, config)


async def run_tasks(spec: dict[str, Any]) -> None:
    model = ChatOpenAI(model=MODEL_NAME, base_url=spec["url"], api_key="none", use_responses_api=False)
    async with AsyncSqliteSaver.from_conn_string(spec["database"]) if "database" in spec else nullcontext() as saver:
        agent = create_agent(model, [read_file, write_file, run_command], checkpointer=saver)
        await asyncio.gather(*(run_conversation(agent, task) for task in spec["tasks"]))


asyncio.run(run_tasks(json.loads(Path(sys.argv[1]).read_text("utf-8"))))
