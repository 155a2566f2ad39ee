"""The requests that use each feature, in the order of a run's life."""

import asyncio
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench import graphs
from scripts.bench.harness import Harness
from scripts.bench.interfaces.clients import (
    CLI,
    MCP,
    PAGE,
    PYTHON,
    Clients,
    Samples,
    Timer,
    build_run_options,
    connect_clients,
    start_command,
)
from scripts.bench.runners.trial import MODEL_NAME
from swarm_ray import Swarm, SwarmGroup
from swarm_ray.reporting.candidates import get_candidate_commits
from swarm_ray.reporting.group_report import render_group_markdown
from swarm_ray.reporting.report import render_markdown

CANDIDATE_TASK, CONVERSATION_TASK, LAST_TASK = "t0", "conversation", "last"
SINGLE_TASK_PLAN = [{"name": "single", "description": "Answer."}]


class Size(NamedTuple):
    task_count: int
    file_count: int
    turn_count: int
    workspace_count: int

    def __str__(self) -> str:
        return "{:,} tasks, {:,} files, a conversation of {:,} turns and a group of {:,} workspaces".format(*self)


async def measure_features(harness: Harness, size: Size) -> Samples:
    timer = Timer(harness)
    workspace = harness.create_directory(size.file_count)
    for command in ("init", "add --all", "-c user.name=Bench -c user.email=bench@example.com commit -m Start"):
        harness.run_command(["git", "-c", "maintenance.auto=false", *command.split()], workspace)
    async with connect_clients(harness, workspace) as clients:
        benchmark = RunBenchmark(timer, clients, size)
        await benchmark.measure_live_run()
        await benchmark.measure_status()
        await benchmark.measure_details()
        await benchmark.measure_delivery()
        await benchmark.measure_plan_formats()
        await benchmark.measure_follow_ups()
    await measure_group(harness, timer, size.workspace_count)
    return timer.samples


class RunBenchmark:
    """Measures the features of one run in the workspace of `clients`. `measure_live_run` must be called first."""

    def __init__(self, timer: Timer, clients: Clients, size: Size) -> None:
        self._timer = timer
        self._clients = clients
        self._harness = clients.harness
        self._input_directory = self._harness.create_directory()
        self._swarm = Swarm(workspace=clients.directory, **_build_swarm_options(self._harness))
        self._run_id = ""
        graph = graphs.assign_prompts(graphs.build_layered_graph(size.task_count, 8), "write={}.txt")
        self._tasks = graphs.convert_to_tasks(graph, include_checks=True)
        for task in self._tasks[::10]:
            task["candidates"] = 2
        self._tasks.append({"name": CONVERSATION_TASK, "description": f"commands={size.turn_count}", "blocked_by": []})
        blockers = [task["name"] for task in self._tasks]
        self._tasks.append({"name": LAST_TASK, "description": "wait=86400", "blocked_by": blockers})
        self._plan_path = self._write_input("task.json", json.dumps(self._tasks))

    async def measure_live_run(self) -> None:
        """Execute the run to its end, with a pause while its last task waits for the model."""
        harness, timer, clients, swarm = self._harness, self._timer, self._clients, self._swarm
        harness.get_request_stats(reset=True)
        with start_command(harness, clients.directory, "run", self._plan_path, *build_run_options(harness)) as process:
            harness.wait_for_requests(lambda stats: stats.waiting_count > 0, process)
            self._run_id = swarm.open().id
            await self._time_status("Status and activity, live")
            message = {"to": LAST_TASK, "text": "wait=0"}  # The model reads it after the resume.
            await timer.time_query("Message", CLI, partial(clients.run_command, "send", *message.values()))
            await timer.time_query("Message", PYTHON, lambda: swarm.open().send(**message))
            await timer.time_query("Message", MCP, partial(clients.call_tool, "send_message", **message))
            await timer.time_query("Message", PAGE, partial(self._request_page, "/send", message))
            await swarm.open().pause()
            process.communicate()
        await timer.time_first_model_call("Resume", CLI, partial(clients.run_command, "resume"))

    async def measure_status(self) -> None:
        time_query, clients = self._timer.time_query, self._clients
        await self._time_status("Status, with evidence")
        await time_query("Report", CLI, partial(clients.run_command, "report"))
        await time_query("Report", PYTHON, lambda: render_markdown(self._swarm.open()))
        await time_query("Report", MCP, partial(clients.call_tool, "report"))
        await time_query("Report", PAGE, partial(self._request_page, "/result"))
        html_path = self._input_directory / "report.html"
        await time_query("Report as HTML", CLI, partial(clients.run_command, "report", "--html", html_path))
        await time_query("Log", CLI, partial(clients.run_command, "logs"))

    async def measure_details(self) -> None:
        time_query, clients, swarm = self._timer.time_query, self._clients, self._swarm
        state = swarm.open().state
        commits = {"old": state.start_event.snapshot, "new": state.deliverable_commit}
        await time_query("Diff", CLI, partial(clients.run_command, "diff"))
        await time_query("Diff", PYTHON, lambda: swarm.open().diff())
        await time_query("Diff", PAGE, partial(self._request_page, "/diff", index=0, **commits))

        async def diff_candidate() -> None:
            run = swarm.open()
            await run.diff(*get_candidate_commits(run.state, CANDIDATE_TASK, 2))

        async def show_candidate() -> None:
            await self._request_page("/task", name=CANDIDATE_TASK)
            await self._request_page("/attempt", name=CANDIDATE_TASK, epoch=2)

        feature = "Comparing candidates"
        await time_query(feature, CLI, partial(clients.run_command, "diff", "--task", CANDIDATE_TASK, "--candidate=2"))
        await time_query(feature, PYTHON, diff_candidate)
        await time_query(feature, MCP, partial(clients.call_tool, "task_status", name=CANDIDATE_TASK))
        await time_query(feature, PAGE, show_candidate)

        feature, claim = "A task's conversation", state.graph.tasks[CONVERSATION_TASK].claims[-1]
        await time_query(
            feature, CLI, partial(clients.run_command, "logs", "--transcript", "--task", CONVERSATION_TASK)
        )
        await time_query(feature, PYTHON, lambda: swarm.open().read_transcript(claim.conversation_id))
        await time_query(
            feature, PAGE, partial(self._request_page, "/attempt", name=CONVERSATION_TASK, epoch=claim.epoch)
        )

    async def measure_delivery(self) -> None:
        time_operation, clients, swarm = self._timer.time_operation, self._clients, self._swarm
        request = {"commit": swarm.open().state.deliverable_commit}
        await time_operation("Apply", CLI, partial(clients.run_command, "apply"))
        await time_operation("Undo", CLI, partial(clients.run_command, "undo"))
        await time_operation("Apply", PYTHON, lambda: swarm.open().apply())
        await time_operation("Undo", PYTHON, lambda: swarm.open().undo())
        await time_operation("Apply", PAGE, partial(self._request_page, "/apply", request))
        await time_operation("Undo", PAGE, partial(self._request_page, "/undo", {}))
        feature = "Delivery to a branch"
        await time_operation(feature, CLI, partial(clients.run_command, "apply", "--branch", CLI))
        await time_operation(feature, PYTHON, lambda: swarm.open().apply(branch=PYTHON))
        await time_operation(feature, MCP, partial(clients.call_tool, "deliver", branch=MCP))
        await time_operation(feature, PAGE, partial(self._request_page, "/apply", request | {"branch": PAGE}))

    async def measure_plan_formats(self) -> None:
        plan_paths = {
            "JSON": self._plan_path,
            "Markdown checklist": self._write_input(
                "tasks.md", "".join(f"- [ ] Do {task['name']}\n  {task['description']}\n" for task in self._tasks)
            ),
            "Task Master": self._write_input(
                "tasks.json", json.dumps({"tasks": list(map(_convert_to_task_master, self._tasks))})
            ),
            "beads": self._write_input("issues.jsonl", "\n".join(map(_convert_to_beads_line, self._tasks))),
        }
        for format_name, path in plan_paths.items():
            feature = f"Validation, {format_name}"
            await self._timer.time_query(feature, CLI, partial(self._clients.run_command, "validate", path))
            await self._timer.time_query(feature, PYTHON, partial(self._swarm.validate, path))
        create_draft = partial(self._clients.call_tool, "dag_create", tasks=self._tasks)
        await self._timer.time_query("Validation, JSON", MCP, create_draft)

    async def measure_follow_ups(self) -> None:
        harness, clients, swarm, run_id = self._harness, self._clients, self._swarm, self._run_id
        time_follow_up = partial(self._timer.time_first_model_call, "Follow-up")
        plan_path = self._write_input("follow-up.json", json.dumps(SINGLE_TASK_PLAN))
        commit = swarm.open().state.deliverable_commit

        async def request_changes() -> None:
            await self._request_page("/follow-up", {"commit": commit, "text": "wait=86400"})
            while swarm.open().is_live and not harness.get_request_stats().call_count:
                await asyncio.sleep(0.1)
            await swarm.open().cancel()
            await swarm.open().wait()

        await time_follow_up(
            CLI, partial(clients.run_command, "run", plan_path, "--from", run_id, *build_run_options(harness))
        )
        await time_follow_up(PYTHON, partial(swarm.arun, plan_path, follows=run_id))
        await clients.call_tool("dag_create", tasks=SINGLE_TASK_PLAN)
        await time_follow_up(MCP, partial(clients.call_tool, "dag_execute", follows=run_id))
        await time_follow_up(PAGE, request_changes)

    async def _time_status(self, feature: str) -> None:
        time_query, clients = self._timer.time_query, self._clients
        await time_query(feature, CLI, partial(clients.run_command, "status"))
        await time_query(feature, PYTHON, lambda: self._swarm.open().result())
        await time_query(feature, MCP, partial(clients.call_tool, "task_list"))
        await time_query(feature, PAGE, partial(clients.load_page, self._run_id))

    async def _request_page(self, path: str, body: object = None, /, **query: str | int) -> None:
        await self._clients.request_page(path, body, run=self._run_id, **query)

    def _write_input(self, filename: str, text: str) -> Path:
        path = self._input_directory / filename
        path.write_text(text, "utf-8")
        return path


async def measure_group(harness: Harness, timer: Timer, workspace_count: int) -> None:
    """Measure a group that runs one task in each of `workspace_count` workspaces of ten files."""
    workspaces = [harness.create_directory(10) for _ in range(workspace_count)]
    swarm_group = SwarmGroup(workspaces, **_build_swarm_options(harness))
    await timer.time_operation("Group, whole run", PYTHON, partial(swarm_group.arun, SINGLE_TASK_PLAN))

    def render_report() -> None:
        group = swarm_group.open()
        render_group_markdown(group.result(), group.runs.values())

    workspace_options = [f"--workspace={workspace}" for workspace in workspaces]
    async with connect_clients(harness, harness.create_directory(), workspace_options) as clients:
        await timer.time_query("Group, status", CLI, partial(clients.run_command, "status", *workspace_options))
        await timer.time_query("Group, status", PYTHON, lambda: swarm_group.open().result())
        await timer.time_query("Group, status", MCP, partial(clients.call_tool, "dag_execute"))
        await timer.time_query("Group, status", PAGE, partial(clients.request_page, "/"))
        await timer.time_query("Group, report", CLI, partial(clients.run_command, "report", *workspace_options))
        await timer.time_query("Group, report", PYTHON, render_report)
        await timer.time_query("Group, report", MCP, partial(clients.call_tool, "report"))


def _build_swarm_options(harness: Harness) -> dict[str, Any]:
    return {"model": MODEL_NAME, "base_url": harness.url, "environ": harness.environ, "deliver": "none"}


def _convert_to_task_master(task: dict[str, Any]) -> dict[str, Any]:
    return {"id": task["name"], "title": task["description"], "dependencies": task["blocked_by"]}


def _convert_to_beads_line(task: dict[str, Any]) -> str:
    dependencies = [{"depends_on_id": name} for name in task["blocked_by"]]
    return json.dumps({"id": task["name"], "title": task["description"], "dependencies": dependencies})
