"""Run the blackboard and the workers in the test's own event loop, without Ray.

Import the `start_run` fixture into a test module:

    run = await start_run(plan, server, pipeline="six-phase")
    state = await run.wait_for_end()

With `roles=()` no worker starts, and the test acts as the workers through `run.connect_worker(role)`.
Only `run.deliver_work()` writes to the workspace. Tasks with resource requirements are never placed.
"""

import asyncio
import pickle
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from swarm_ray.api import preflight
from swarm_ray.api.delivery import deliver_run_if_succeeded
from swarm_ray.api.run_setup import SwarmOptions, load_validated_settings, read_plan
from swarm_ray.blackboard.client import BlackboardClient
from swarm_ray.blackboard.messages import DisconnectedError, LaunchSpec, WorkerIdentity
from swarm_ray.blackboard.service import BlackboardService
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import ROLE_NAMES, RunState
from swarm_ray.models.images import load_image
from swarm_ray.roles.worker import run_worker
from swarm_ray.schema import events as ev
from swarm_ray.store import RunDirectory, StateDirectory
from swarm_ray.workspace import Repo

NODE_ID = "local-node"


class InMemoryTransport:
    """Call a `BlackboardService` directly. Arguments and results are pickled, as they are between actors."""

    def __init__(self, service):
        self._service = service

    async def __call__(self, method, *args):
        result = await getattr(self._service, method)(*pickle.loads(pickle.dumps(args)))
        return pickle.loads(pickle.dumps(result))


class RecordingDashboard:
    """A `DashboardReporter` that records the workers' reports."""

    def __init__(self):
        self.activities = ()
        self.snapshots = []

    def set_activities(self, titles):
        self.activities = titles

    def publish_metrics(self, snapshot):
        self.snapshots.append(snapshot)


class InProcessRun:
    """An open run, with the workers and clients that are connected to it."""

    def __init__(self, service):
        self.service = service
        self.live_run = service.live_run
        self.state = self.live_run.state
        self.transport = InMemoryTransport(service)
        self.dashboard = RecordingDashboard()
        self._tasks_by_worker = {}

    @property
    def events(self):
        """The events that are committed to the run's database."""
        if not self.live_run.is_closed:
            return list(self.live_run.event_log.read_events())
        with RunDirectory(self.live_run.launch_spec.run_directory).open_log_for_writing() as event_log:
            return list(event_log.read_events())

    def start_worker(self, role, name=None, node_id=NODE_ID):
        """Start a real worker, which runs all the coroutines of `role`."""
        identity = WorkerIdentity(name or role, role, node_id)
        self._start_task(identity.name, run_worker(identity, self.transport, self.dashboard))

    async def connect_worker(self, role, name=None, node_id=NODE_ID):
        """Join the run as a worker of `role`, and return its `BlackboardClient`.

        The worker runs no role coroutines: the test controls it through the client.
        """
        identity = WorkerIdentity(name or role, role, node_id)
        client = BlackboardClient(self.transport, await self.transport("join_run", identity))
        self._start_task(identity.name, client.run_send_loop())
        self._start_task(identity.name, client.run_poll_loop())
        return client

    async def kill_worker(self, name):
        """Stop a worker or client without closing its session, as a crash does."""
        tasks = self._tasks_by_worker.pop(name)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            with suppress(asyncio.CancelledError, DisconnectedError):
                task.result()

    async def send_user_command(self, command, *args):
        """Send "send", "answer", "add_task", "pause" or "cancel", as `Run` does."""
        await self.transport("handle_user_command", self.state.start_event.run_id, command, *args)

    async def wait_until(self, predicate):
        """Return the first truthy result of `predicate`, which is evaluated after every change of the state."""
        return await self.live_run.wait_until(predicate)

    async def wait_for_end(self):
        """Wait until the run has ended or paused, and return its `RunState`."""
        update = await self._wait_for_final_update()
        assert not update.error
        return self.state

    async def deliver_work(self):
        """Wait for the end, deliver as the driver does, and return the resulting state, which is not stored."""
        await self.wait_for_end()
        state = RunState(self.events)
        await deliver_run_if_succeeded(state, self.live_run.launch_spec.workspace, self.live_run.launch_spec.environ)
        return state

    async def close(self):
        """Stop every worker, and cancel the run if it is still open."""
        for name in list(self._tasks_by_worker):
            await self.kill_worker(name)
        if not self.live_run.is_closed:
            self.live_run.request_stop(ev.Ended("cancelled", "The test has ended."))
            for session in list(self.live_run.sessions.values()):
                self.live_run.close_session(session, "paused")
        await self._wait_for_final_update()

    async def _wait_for_final_update(self):
        update = None
        while not (update and update.is_finished):
            update = await self.transport("wait_for_status_update", update)
        return update

    def _start_task(self, worker_name, coroutine):
        self._tasks_by_worker.setdefault(worker_name, []).append(asyncio.create_task(coroutine))


async def store_run(plan, goal, options):
    """Validate a plan or goal as `Swarm.start` does, store it as a new run, and return its `RunDirectory`."""
    plan_file = read_plan(plan, goal, options.workspace)
    settings, sandbox = load_validated_settings(plan_file, options)
    state_directory = StateDirectory.from_workspace(options.workspace)
    snapshot = await Repo(state_directory.git_directory).create_snapshot(options.workspace)
    run_directory = state_directory.allocate_run_directory()
    state = RunState(clock=time.time)
    state.emit_event(
        ev.Started(
            run_id=run_directory.id,
            plan=plan_file.plan.model_copy(update={"tasks": ()}),
            settings=settings,
            snapshot=snapshot.commit,
            ignore_rules=snapshot.ignore_rules,
            users_head=snapshot.user_head_commit,
            sandbox=sandbox.name,
            guarantees=dict(sandbox.guarantees),
            pipeline=preflight.get_default_pipeline(plan_file.plan),
        )
    )
    state.graph.add_tasks(plan_file.plan.tasks, USER_ADDRESS)
    images = [load_image(Path(path)) for path in plan_file.plan.images]
    state_directory.create_run(run_directory, state.unsaved_events, images)
    return run_directory


def assert_invariants(run):
    """Assert the invariants of the closed `run`."""
    state = run.state
    graph = state.graph
    assert graph.status_counts == Counter(task_state.status for task_state in graph.tasks.values())
    assert set(graph.merging_tasks) == {name for name, task in graph.tasks.items() if task.status == "merging"}
    assert not graph.running_tasks
    assert not state.ledger.open_reservations
    for task_state in graph.tasks.values():
        assert [claim.epoch for claim in task_state.claims] == list(range(1, task_state.epoch + 1))
        assert all(claim.outcome for claim in task_state.claims)
        if task_state.status == "completed":
            assert all(graph.tasks[blocker].status == "completed" for blocker in task_state.task.blocked_by)
    merge_counts = Counter(merge.task for merge in graph.merges)
    assert all(count == 1 for count in merge_counts.values())
    if not run.live_run.error:  # After a failed write, the state is ahead of the log.
        replayed = RunState(run.events)
        assert replayed.graph.tasks == graph.tasks
        assert replayed.graph.head_commit == graph.head_commit
        assert replayed.ledger.total == state.ledger.total
        assert replayed.end_event == state.end_event


@pytest.fixture
async def start_run(workspace, cold_environ):
    """Provide `start_run(plan, server, goal=..., roles=..., attended=..., **settings)`.

    It returns an `InProcessRun`. `roles` lists the workers to start; pass the setting of that name as `role_settings`.
    After the test, each run is closed and its invariants are checked.
    """
    runs = []

    async def start_in_process_run(
        plan=None, server=None, *, goal=None, roles=ROLE_NAMES, role_settings=None, attended=False, **settings
    ):
        model_settings = {"model": "scripted", "base_url": server.url} if server else {}
        flags = model_settings | settings | ({"roles": role_settings} if role_settings else {})
        options = SwarmOptions(flags=flags, workspace=workspace, config_path=None, environ=cold_environ)
        run_directory = await store_run(plan, goal, options)
        service = BlackboardService(NODE_ID)
        await service.open_run(LaunchSpec(workspace, run_directory.path, cold_environ, attended=attended))
        run = InProcessRun(service)
        runs.append(run)
        for role in roles:
            run.start_worker(role)
        return run

    yield start_in_process_run
    for run in runs:
        await run.close()
        assert_invariants(run)
