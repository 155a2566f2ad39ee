"""Builds the initial prompt of a task's conversation."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from swarm_ray.agent import consent, prompts
from swarm_ray.agent.directory_rules import format_directory_rules
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease, TaskPromptContext
from swarm_ray.config.work_items import extract_file_paths
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.path_patterns import is_glob
from swarm_ray.verification.task_environment import TaskEnvironment

MAX_INLINED_CHARACTERS = 30_000
MAX_INLINED_INPUT_CHARACTERS = 12_000
_APPROVAL_REQUEST_PATTERN = re.compile(r'\(yes/no\)|"yes"|「确认」')
_READ_FIRST_SECTION_PATTERN = re.compile(r"read first\W*:.*?(?=implement\W*:|\n\n|$)", re.IGNORECASE | re.DOTALL)


def list_expected_files(task: Task) -> list[str]:
    """Return the paths that `task` should write, without globs and names that have no extension."""
    paths = task.expected_artifacts or task.writable_files or ()
    return [path for path in paths if not is_glob(path) and "." in path.rpartition("/")[2].strip(".")]


async def build_task_prompt(
    worker: WorkerContext, lease: Lease, context: TaskPromptContext, environment: TaskEnvironment
) -> str:
    """Render `task.md`, the first message of a task's conversation."""
    task = lease.task
    input_paths = _list_input_paths(task, context)
    # A model in text mode rewrites its files whole and cannot read them, so they have no limit of their own.
    size_limits = dict.fromkeys(list_expected_files(task), MAX_INLINED_CHARACTERS)
    size_limits |= {path: MAX_INLINED_INPUT_CHARACTERS for path in input_paths if path not in size_limits}
    inlined_files = await _read_files(environment, size_limits)
    covered_paths = [*task.declared_writable_paths, *task.expected_artifacts, *input_paths]
    return prompts.render_template(
        "task",
        task=task,
        goal=worker.plan.goal,
        context=context,
        candidate=lease.candidate,
        guidance=await worker.load_guidance(task),
        directory_rules=await format_directory_rules(environment, covered_paths),
        file_listing=await worker.node.format_file_listing(worker.node.snapshot),
        inlined_files=inlined_files,
        paths_to_read=[path for path in task.read_only_files if path not in inlined_files],
        user_answers=[pair for pair in context.user_answers if not _is_approval_decision(*pair)],
        final_checks=[
            command for command in worker.plan.verification_commands if command not in task.verification_commands
        ],
        test_command=worker.settings.test_command,
        has_earlier_changes=lease.start_commit != lease.base_commit,
    )


async def read_files_within_limit(environment: TaskEnvironment, paths: Sequence[str]) -> dict[str, str]:
    """Return the contents, by path, of those readable `paths` that fit in `MAX_INLINED_CHARACTERS` together."""
    return await _read_files(environment, dict.fromkeys(paths, MAX_INLINED_CHARACTERS))


async def _read_files(environment: TaskEnvironment, size_limits: dict[str, int]) -> dict[str, str]:
    """Return the text of each file that fits both its limit in `size_limits` and `MAX_INLINED_CHARACTERS` in total."""
    inlined_files: dict[str, str] = {}
    remaining_characters = MAX_INLINED_CHARACTERS
    for path, size_limit in size_limits.items():
        files = await environment.get_files()
        with suppress(RefusedError):
            if files.has_path(path):
                text = await asyncio.to_thread(files.read_text, path)
                if len(text) <= min(size_limit, remaining_characters):
                    inlined_files[path] = text
                    remaining_characters -= len(text)
    return inlined_files


def _list_input_paths(task: Task, context: TaskPromptContext) -> list[str]:
    """Return the task's `read_only_files`, its "Read first" paths, and the upstream artifacts that it names."""
    section = _READ_FIRST_SECTION_PATTERN.search(task.description)
    words = set(re.findall(r"[\w-]+", task.description, re.ASCII))
    named_artifacts = (
        path
        for upstream_task in context.upstream_tasks
        for path in upstream_task.artifacts
        if PurePosixPath(path).name in task.description or PurePosixPath(path).stem in words
    )
    return [*task.read_only_files, *(extract_file_paths(section[0]) if section else ()), *named_artifacts]


def _is_approval_decision(question: str, answer: str) -> bool:
    """Return whether `answer` is a plain yes or no to a request of the runtime, which the plan already reflects."""
    is_decision = consent.is_affirmative_answer(answer) or consent.is_negative_answer(answer)
    return is_decision and bool(_APPROVAL_REQUEST_PATTERN.search(question.rpartition("\n")[2]))
