"""Requests about the run as a whole: queries, notices, questions, records and the caller's session."""

import asyncio
from collections.abc import Sequence
from typing import Any

from swarm_ray.blackboard.handlers.base import ANY_ROLE, HandlerGroup, Permission
from swarm_ray.blackboard.query_registry import get_query
from swarm_ray.config.guidance import Guidance, read_guidance
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace import Snapshot
from swarm_ray.workspace.history import HistoryCache, HistorySource, HistoryTransfer

_SUCCESS_PERMISSION = Permission(("leader",), "ends a run as a success")


class RunHandlers(HandlerGroup):
    group_name = "run"
    permission = ANY_ROLE

    async def run_query(self, query_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of a registered query. Call it through `BlackboardClient.query`, which is typed."""
        return get_query(query_name)(self._state, *args, **kwargs)

    async def emit_notice(self, notice: ev.Noticed) -> None:
        notice.by = notice.by or self._caller.name
        self._state.emit_event(notice)

    async def stop_run(self, end_event: ev.Ended) -> None:
        """End or pause the run. Raises `RefusedError` if a role other than the leader reports success."""
        if end_event.status == "succeeded":
            _SUCCESS_PERMISSION.check_caller(self._caller, self._state)
        end_event.by = self._caller.name
        self._run.request_stop(end_event)

    async def ask_user(self, key: str, question: str) -> str:
        """Return the user's answer to `question`, or "" under `--yes`. An unattended run pauses instead.

        The answer is stored under `key`, so a resumed run does not ask again.
        """
        state = self._state
        if key not in state.answers and state.settings.yes:
            if key in state.questions:
                state.emit_event(ev.Answered(key, ""))
            return ""
        if key not in state.questions:
            state.emit_event(ev.Asked(key, question, by=self._caller.name))
        if key not in state.answers and not self._run.launch_spec.attended:
            await self.stop_run(ev.Ended("paused", "The run has a question for you.", "question"))
        await self._run.wait_until(lambda: key in state.answers)
        return state.answers[key]

    async def record_amendment(self, amendment: ev.Amended) -> None:
        self._state.emit_event(amendment)

    async def record_held_out_result(self, result: ev.HeldOutChecked) -> None:
        self._state.emit_event(result)

    async def get_record(self, key: str) -> dict[str, Any] | None:
        record = self._state.records.get(key)
        return record.value if record else None

    async def save_record(self, key: str, value: dict[str, Any], lasting: bool) -> None:
        """Store `value` under `key`. A resume that retries the run keeps only the `lasting` records."""
        self._state.emit_event(ev.Recorded(key, value, lasting, by=self._caller.name))

    async def get_guidance(self, task: Task | None) -> Guidance:
        """Read the workspace's rules and the skills for `task`, for a worker on another node."""
        return await read_guidance(self._run.launch_spec.workspace, self._state.plan, self._state.settings, task)

    async def record_prompt_skills(self, task_name: str, skills: tuple[str, ...]) -> None:
        """Record which skills were added to a task's prompt."""
        self._state.emit_event(ev.Briefed(task_name, skills, by="pm"))

    async def create_bundle(self, commit: str, excluded_commits: Sequence[str]) -> bytes:
        """Return a git bundle of `commit`, without the objects that `excluded_commits` contain."""
        return await self._run.repo.create_bundle(commit, excluded_commits)

    async def export_history(self, known_paths: frozenset[str]) -> HistoryTransfer | None:
        """Return the history that checkouts show, without the object files `known_paths`, or None if there is none."""
        start_event = self._state.start_event
        snapshot = Snapshot(start_event.snapshot, start_event.ignore_rules, start_event.history_commit)
        exposed_patterns = self._state.plan.merge_grants(self._state.graph.env_and_file_grants).expose
        source = HistorySource(self._run.launch_spec.workspace, tuple(exposed_patterns))
        return await wrap_in_thread(HistoryCache(self._run.repo.git).create_transfer)(snapshot, source, known_paths)

    async def close_session(self) -> None:
        """Close the caller's session once its earlier notifications have been handled."""
        await asyncio.gather(*self._session.notification_tasks - {asyncio.current_task()})
        self._run.close_session(self._session, "paused")
