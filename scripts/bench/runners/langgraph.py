"""Benchmark runner for LangGraph with its SQLite saver.

The modes are `graph`, the `functional` API, and the prebuilt `agent`.
"""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph

from scripts.bench.graphs import Graph, Node
from scripts.bench.runners.trial import MODEL_NAME, TaskRunner, TrialSpec

spec = TrialSpec()
model = None
if spec.needs_model:
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL_NAME, base_url=spec.url, api_key="none", use_responses_api=False)


class State(TypedDict):
    """The graph's state schema. The saver records which nodes have run, so nodes need not write state."""

    started: bool


def build_thread_config(name: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": name}, "recursion_limit": 10**6}


async def run_state_graph(graph: Graph, saver: Any) -> None:
    task_runner = TaskRunner(spec, graph, model.ainvoke if model else None)
    builder = StateGraph(State)

    async def run_node(name: str, _: State) -> None:
        await task_runner.run_task(name)

    for node in graph:
        builder.add_node(node.name, partial(run_node, node.name), input_schema=State)
        builder.add_edge(list(node.parents) if node.parents[1:] else next(iter(node.parents), START), node.name)
    await builder.compile(checkpointer=saver).ainvoke({"started": True}, build_thread_config("run"))
    task_runner.assert_all_completed()


async def run_functional_api(graph: Graph, saver: Any) -> None:
    task_runner = TaskRunner(spec, graph, model.ainvoke if model else None)
    futures: dict[str, Awaitable[str]] = {}

    # Tasks are replayed by the order of their calls, so all are called at once and wait inside.
    async def run_node(name: str, parents: list[str]) -> str:
        for parent in parents:
            await futures[parent]
        return await task_runner.run_task(name)

    async def run_workflow(_: bool) -> None:
        durable_step = task(run_node)
        futures.update({node.name: durable_step(node.name, node.parents) for node in graph})
        await asyncio.gather(*futures.values())

    await entrypoint(checkpointer=saver)(run_workflow).ainvoke(True, build_thread_config("run"))
    task_runner.assert_all_completed()


async def run_prebuilt_agents(graph: Graph, saver: Any) -> None:
    from langchain.agents import create_agent

    async def read_file(path: str, start_line: int = 1, end_line: int | None = None) -> str:
        """Read a file or a line range."""
        return "".join(Path(path).read_text("utf-8").splitlines(keepends=True)[start_line - 1 : end_line])

    async def write_file(path: str, content: str) -> str:
        """Create or replace a file."""
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(content, "utf-8")
        return f"Wrote {path}."

    agent = create_agent(model, [read_file, write_file], checkpointer=saver)
    semaphore = asyncio.Semaphore(spec.options["slots"])

    async def run_conversation(node: Node) -> None:
        async with semaphore:
            await agent.ainvoke({"messages": [("user", node.prompt)]}, build_thread_config(node.name))

    await asyncio.gather(*map(run_conversation, graph))


VARIANTS: dict[str, Callable[[Graph, Any], Awaitable[None]]] = {
    "graph": run_state_graph,
    "functional": run_functional_api,
    "agent": run_prebuilt_agents,
}


async def run_graph(graph: Graph, directory: Path) -> None:
    async with AsyncSqliteSaver.from_conn_string(str(directory / "state.db")) as saver:
        await VARIANTS[spec.variant](graph, saver)


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
spec.run_timed_trial(run_graph)
