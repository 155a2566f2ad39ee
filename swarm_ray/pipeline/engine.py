"""The engine that validates and runs every pipeline.

After a crash or a pause it restarts from the first phase, and phases with a recorded result return immediately.
For any pipeline, a run succeeds only if every task completed or was cancelled, and the final tree passed the gate.
"""

import asyncio
import json
from collections.abc import Iterable
from itertools import count

from pydantic import ValidationError

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import mutation_queries, queries
from swarm_ray.blackboard.messages import PhaseRequest
from swarm_ray.config.guidance import append_unique_list_items
from swarm_ray.config.validation.problems import convert_schema_error
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.pipeline import steps, task_change_tools  # noqa: F401 (importing them registers steps and tools)
from swarm_ray.pipeline.baseline_overlap import wait_for_slow_baseline
from swarm_ray.pipeline.conversations import load_run_pipeline
from swarm_ray.pipeline.definitions import load_pipeline
from swarm_ray.pipeline.step_context import STEP_REGISTRY, run_phase
from swarm_ray.pipeline.step_data import ControlData
from swarm_ray.pipeline.steps.fix import FixData
from swarm_ray.schema.pipeline import Phase, Pipeline, StepResult
from swarm_ray.store import RunDirectory
from swarm_ray.utils.errors import SwarmError, suggest_closest_match
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.text import to_single_line

MAX_REPORTED_ISSUES = 5
HELD_OUT_PHASE_NAME = "held-out checks"


def validate_pipeline(name: str, pipeline: Pipeline) -> None:
    """Raise `SwarmError` for an unknown step, invalid options, a duplicate phase name or an invalid `mends`."""
    previous_names: list[str] = []
    for phase in pipeline.phases:
        location = f'{name}: phase "{phase.name}"'
        if phase.step not in STEP_REGISTRY:
            suggestion = suggest_closest_match(phase.step, STEP_REGISTRY)
            raise SwarmError(f'{location} has no such step as "{phase.step}".{suggestion}')
        options_model = STEP_REGISTRY[phase.step].options_model
        try:
            options_model.model_validate(phase.options)
        except ValidationError as error:
            problem = convert_schema_error(options_model, error.errors()[0], f"{location}, in its options,")
            raise SwarmError(str(problem)) from None
        if phase.name in previous_names:
            raise SwarmError(f"{location} is defined twice. Give each phase a unique name.")
        for target_name in phase.mends:
            if target_name not in previous_names:
                suggestion = suggest_closest_match(target_name, previous_names)
                raise SwarmError(f'{location} mends "{target_name}", which is not an earlier phase.{suggestion}')
        previous_names.append(phase.name)


class PipelineEngine:
    """Runs the phases of one run on the leader. A failure reason is an empty string if nothing failed."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._blackboard = worker.blackboard
        self._pipeline = load_run_pipeline(worker)
        self._results: dict[str, StepResult] = {}  # The latest result of each phase, oldest first.

    async def run(self) -> None:
        """Run the phases, the final gate and the finalizers, then end the run."""
        failure_reason = await self._run_main_phases()
        if self._pipeline.executes and not failure_reason:
            failure_reason = await self._accept_head_commit()
        for phase in self._pipeline.phases:
            if STEP_REGISTRY[phase.step].is_finalizer:
                await self._run_stage([phase], failure_reason=failure_reason)
        await self._save_lessons()
        await self._worker.stop_run("failed" if failure_reason else "succeeded", failure_reason)

    async def _run_main_phases(self) -> str:
        """Run all phases but the finalizers, and return the failure reason.

        A blocking issue stops the run unless a later phase lists its phase in `mends`.
        """
        stages = [stage for stage in self._pipeline.stages if not STEP_REGISTRY[stage[0].step].is_finalizer]
        while stages:
            stage = stages.pop(0)
            if stage[0].mends:
                await self._run_fix_rounds(stage[0])
            elif stages and self._can_overlap_stages(stage, stages[0]):
                await self._run_baseline_with_tasks(stage, stages.pop(0))
            else:
                await self._run_stage(stage)
            fixable_names = {name for later_stage in stages for name in later_stage[0].mends}
            final_results = (result for name, result in self._results.items() if name not in fixable_names)
            if failure_reason := _format_failure_reason(final_results):
                return failure_reason
            if any(ControlData.from_result(result).answer for result in self._results.values()):
                break
            if selected_pipeline := self._find_selected_pipeline(stage[0]):
                self._pipeline = selected_pipeline
                return await self._run_main_phases()
        return ""

    def _can_overlap_stages(self, stage: list[Phase], next_stage: list[Phase]) -> bool:
        """Return whether `stage` is a baseline with checks to run, and `next_stage` only dispatches the tasks."""
        has_checks = bool(self._worker.settings.test_command or self._worker.plan.verification_commands)
        step_names = [phase.step for phase in (*stage, *next_stage)]
        return has_checks and step_names == ["baseline", "execute"] and not next_stage[0].mends

    async def _run_baseline_with_tasks(self, baseline_stage: list[Phase], execute_stage: list[Phase]) -> None:
        """Run both stages. The second starts when the first ends, or when `wait_for_slow_baseline` returns."""
        async with asyncio.TaskGroup() as group:
            baseline_task = group.create_task(self._run_stage(baseline_stage))
            overlap_task = group.create_task(wait_for_slow_baseline(self._worker))
            await asyncio.wait([baseline_task, overlap_task], return_when=asyncio.FIRST_COMPLETED)
            overlap_task.cancel()
            await self._run_stage(execute_stage)

    def _find_selected_pipeline(self, phase: Phase) -> Pipeline | None:
        """Return the different pipeline that the leader selected in `phase`, unless the user set one."""
        name = ControlData.from_result(self._results.get(phase.name, StepResult())).pipeline
        if not name or self._worker.settings.pipeline:
            return None
        pipeline = load_pipeline(name)
        return None if pipeline is self._pipeline else pipeline

    async def _run_fix_rounds(self, fix_phase: Phase) -> None:
        """Run `fix_phase` and rerun the phases in its `mends` while they report blocking issues.

        The number of iterations is at most `rounds`.
        """
        for round_number in range(1, fix_phase.rounds + 1):
            if not any(_is_fixable(self._results[name]) for name in fix_phase.mends if name in self._results):
                break
            await self._run_stage([fix_phase], round_number)
            control = ControlData.from_result(self._results[fix_phase.name])
            if control.changed:
                for stage in self._pipeline.stages:
                    target_phases = [phase for phase in stage if phase.name in fix_phase.mends]
                    await self._run_stage(target_phases, round_number, key_prefix=fix_phase.name)
            if control.given_up:
                break
        self._write_artifact(fix_phase, self._results.get(fix_phase.name) or FixData(tried=()).to_result())

    async def _accept_head_commit(self) -> str:
        """Accept the head commit for delivery, or return the failure reason.

        Tasks can be added until it is accepted, so the pending tasks and the gate run until the head commit has passed
        the gate.
        """
        for round_number in count():
            head_commit = await self._blackboard.query(queries.get_head_commit)
            if self._has_passed_gate(head_commit) and not await self._blackboard.query(queries.list_failed_tasks):
                if failure_reason := await self._run_held_out_checks(head_commit):
                    if not await self._run_held_out_fix_round(head_commit):
                        return failure_reason
                else:
                    if await self._blackboard.query(mutation_queries.is_mutation_enabled):  # It may add a task.
                        await self._run_stage([Phase(name="mutation", step="mutate")], key_prefix=head_commit)
                    if await self._blackboard.planning.accept_commit(head_commit):
                        break
            for step_name in ("execute", "gate"):
                phase = Phase(name=f"final {step_name}", step=step_name)
                await self._run_stage([phase], round_number)
                if failure_reason := _format_failure_reason([self._results[phase.name]]):
                    return failure_reason
        return ""

    async def _run_held_out_checks(self, commit: str) -> str:
        """Return the failure reason of the held-out checks on `commit`."""
        if not (held_out := self._worker.plan.held_out):
            return ""
        phase = Phase(name=HELD_OUT_PHASE_NAME, step="held_out")
        # A resume reads the held-out files again, so their commit is part of the record's key.
        held_out_commit = await self._blackboard.query(queries.get_held_out_commit)
        input_digest = compute_digest(commit, held_out_commit, *held_out.commands)
        await self._run_stage([phase], key_prefix=input_digest)
        return _format_failure_reason([self._results[phase.name]])

    async def _run_held_out_fix_round(self, failed_commit: str) -> bool:
        """Run a fix round if any remains, and return whether it moved the head from `failed_commit`.

        After the last round, a task that is added meanwhile gets no further verdict.
        """
        assert self._worker.plan.held_out
        failure_count = await self._blackboard.query(queries.count_held_out_failures)
        if failure_count > self._worker.plan.held_out.fix_rounds:
            return False
        await self._run_stage([Phase(name="held-out fix", step="fix", mends=(HELD_OUT_PHASE_NAME,))], failure_count)
        return await self._blackboard.query(queries.get_head_commit) != failed_commit

    def _has_passed_gate(self, commit: str) -> bool:
        return any(
            ControlData.from_result(result).gated == commit and not result.blockers for result in self._results.values()
        )

    async def _run_stage(
        self, stage: list[Phase], round_number: int = 0, *, key_prefix: str = "", failure_reason: str = ""
    ) -> None:
        """Run the phases of `stage` concurrently, and store their results and artifacts.

        `key_prefix` precedes `round_number` in a record key. They distinguish the repetitions of a phase.
        """
        is_simple = any(ControlData.from_result(result).complexity == "simple" for result in self._results.values())
        phases = [phase for phase in stage if not (is_simple and phase.skip_if_simple)]
        if not phases:
            return
        self._blackboard.call_nowait(self._blackboard.planning.start_phase, " + ".join(phase.name for phase in phases))
        requests = [
            PhaseRequest(
                key=f"{phase.name}/{key_prefix}{round_number}",
                phase=phase,
                round=round_number,
                outcomes=dict(self._results),
                verdict=failure_reason,
            )
            for phase in phases
        ]
        async with asyncio.TaskGroup() as group:
            phase_runs = [group.create_task(run_phase(self._worker, request)) for request in requests]
        for phase, phase_run in zip(phases, phase_runs, strict=True):
            self._results.pop(phase.name, None)
            self._results[phase.name] = phase_run.result()
            self._write_artifact(phase, phase_run.result())

    def _write_artifact(self, phase: Phase, result: StepResult) -> None:
        if not phase.artifact:
            return
        path = RunDirectory(self._worker.launch_spec.run_directory).artifacts_directory / phase.artifact
        if path.suffix == ".json":
            issues = [issue.model_dump() for issue in result.issues]
            content = json.dumps(result.data | {"issues": issues}, indent=2, ensure_ascii=False)
        else:
            content = ControlData.from_result(result).text
        path.parent.mkdir(exist_ok=True)
        path.write_text(content + "\n", encoding="utf-8", errors="replace")

    async def _save_lessons(self) -> None:
        """Append the leader's and the user's notes, and the auditor's lessons, to the workspace's lessons file."""
        notes = await self._blackboard.query(queries.list_notes)
        lessons = [note.text for note in notes if note.by in ("leader", USER_ADDRESS)]
        for result in self._results.values():
            if result.step == "lessons":
                lessons += ControlData.from_result(result).lessons
        append_unique_list_items(self._worker.node.state_directory.lessons_path, lessons)


def _is_fixable(result: StepResult) -> bool:
    return bool(result.blockers) and not ControlData.from_result(result).unmendable


def _format_failure_reason(results: Iterable[StepResult]) -> str:
    """Return the first blocking issues of `results`, one per line."""
    lines = [to_single_line(issue.desc, 300) for result in results for issue in result.blockers]
    if len(lines) > MAX_REPORTED_ISSUES:
        lines[MAX_REPORTED_ISSUES:] = [f"And {len(lines) - MAX_REPORTED_ISSUES} more."]
    return "\n".join(lines)
