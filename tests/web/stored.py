"""Builders that write runs directly to the store through the task graph, without a cluster."""

import asyncio
import heapq
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.core.state import RunState
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.workspace import Repo


class StoredRunBuilder:
    """Builds a stored run: emit events into `state`, advance `now`, and call `save_events`."""

    def __init__(self, workspace, tasks=(), **plan):
        self.now = time.time() - 600
        self.state_directory = TrustedStateDirectory.from_workspace(workspace)
        self.repo = Repo(self.state_directory.git_directory)
        self.run = self.state_directory.allocate_run_directory()
        self.state = RunState(clock=lambda: self.now)
        with self.state_directory.acquire_lock(), ThreadPoolExecutor(1) as pool:
            snapshot = pool.submit(asyncio.run, self.repo.create_snapshot(workspace)).result()
        self.state.emit_event(
            ev.Started(self.run.id, Plan(**plan), Settings(), snapshot.commit, "", users_head=snapshot.user_head_commit)
        )
        self.state.graph.add_tasks(tasks, "user")
        self.state_directory.create_run(self.run, self.state.unsaved_events)
        self.state.unsaved_events = []

    def save_events(self):
        with self.run.open_log_for_writing() as log:
            log.append_events(self.state.unsaved_events)
        self.state.unsaved_events = []

    def merge_files(self, text_by_path):
        """Complete the next ready task, with no check, by a commit that writes `text_by_path`."""
        graph = self.state.graph
        task_state = graph.claim_task("executor-0", "node")
        base = graph.head_commit
        stream = f"commit refs/test/merged\ncommitter Test <test@example.test> 0 +0000\ndata 0\nfrom {base}\n"
        for path, text in text_by_path.items():
            stream += f"M 100644 inline {path}\ndata {len(text.encode())}\n{text}\n"
        git = ["git", "--git-dir", self.state_directory.git_directory]
        subprocess.run([*git, "fast-import", "--quiet"], input=stream.encode(), check=True)
        commit = subprocess.check_output([*git, "rev-parse", "refs/test/merged"], text=True).strip()
        graph.submit_attempt(
            task_state.name, task_state.epoch, ev.AttemptResult(base, commit, changed=tuple(text_by_path))
        )
        self.state.emit_event(ev.Merged(task_state.name, task_state.epoch, base, commit))
        self.state.emit_event(ev.Completed(task_state.name, task_state.epoch))
        self.save_events()

    def accept_work(self):
        """End the run as succeeded, with nothing delivered."""
        self.state.emit_event(ev.Accepted(self.state.graph.head_commit))
        self.state.emit_event(ev.Ended("succeeded"))
        self.save_events()

    def simulate_attempts(
        self, count, slots=1, get_duration_seconds=lambda name: 1, check_output="ok", failing_tasks=()
    ):
        """Finish `count` attempts on `slots` slots, and leave any other claimed attempts running."""
        graph = self.state.graph
        running = []
        idle_members = [f"executor-{slot // 8}" for slot in reversed(range(slots))]
        for _ in range(count):
            while idle_members and (task_state := graph.claim_task(idle_members[-1], "node")):
                heapq.heappush(
                    running,
                    (
                        self.now + get_duration_seconds(task_state.name),
                        task_state.name,
                        task_state.epoch,
                        idle_members.pop(),
                    ),
                )
            self.now, name, epoch, member = heapq.heappop(running)
            idle_members.append(member)
            attempt_result = ev.AttemptResult(
                graph.head_commit,
                graph.head_commit,
                checks=(ev.CheckResult("make check", int(name in failing_tasks), check_output),),
            )
            if name in failing_tasks:
                graph.release_claim(name, epoch, "failed", attempt_result)
            else:
                graph.submit_attempt(name, epoch, attempt_result)
        self.save_events()


def make_layered_tasks(count, width):
    """Return `count` shuffled tasks in layers of `width`, each blocked by 1 to 3 neighbours in the previous layer."""
    rng = random.Random(1)

    def select_blockers(index):
        layer, position = divmod(index, width)
        neighbours = range(max(0, position - 2), min(width, position + 3)) if layer else ()
        return [
            f"task {(layer - 1) * width + neighbour}"
            for neighbour in rng.sample(neighbours, min(len(neighbours), rng.randint(1, 3)))
        ]

    tasks = [Task(name=f"task {index}", blocked_by=select_blockers(index)) for index in range(count)]
    rng.shuffle(tasks)
    return tasks
