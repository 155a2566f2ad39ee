"""Verifying a run's work together with the edits that the user made to the workspace during the run."""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from swarm_ray.blackboard import queries, test_queries
from swarm_ray.blackboard.messages import RunConfig
from swarm_ray.core.state import RunState
from swarm_ray.reporting.event_text import format_list
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.store import StateDirectory
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import truncate_middle
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.check_slots import CheckSlots
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.verification.held_out_checks import HeldOutChecker
from swarm_ray.verification.outcome_comparator import OutcomeComparator

MAX_OUTPUT_CHARACTERS = 2500


async def verify_combined_commit(
    state: RunState, workspace: Path, environ: Mapping[str, str], workspace_commit: str, combined_commit: str
) -> None:
    """Run the gate's checks on `combined_commit`, and compare their tests with those of `workspace_commit`.

    The plan's own checks apply to the complete work, so a partial delivery runs only those of its tasks. Raises
    `SwarmError` for a missing artifact, a failed check, or a setup that needs permission to run again.
    """
    run_config = RunConfig.from_state(state)
    state_directory = StateDirectory.from_workspace(workspace)
    node = NodeEnvironment(lambda: run_config, workspace, state_directory, environ)
    artifacts = {path for task in queries.list_tasks(state) for path in task.expected_artifacts}
    for change in await node.repo.list_changes(state.deliverable_commit, combined_commit):
        if change.status == "deleted" and change.path in artifacts:
            raise SwarmError(f"Merged with your edits, the artifact {change.path} is gone. Nothing was written.")
    _, check_lists = queries.get_gate_check_lists(state, exclude_plan_checks=not state.accepted_commit)
    has_held_out_checks = bool(state.plan.held_out and state.accepted_commit)
    if not (check_lists or has_held_out_checks):
        return
    with closing(node.checkouts):
        if not node.setup.can_rerun_setup and await node.setup.list_paths_requiring_rerun(combined_commit):
            run_config = replace(run_config, setup_commit=workspace_commit)  # The user's files need no permission.
            if paths := await node.setup.list_paths_requiring_rerun(combined_commit):
                raise SwarmError(
                    f"To check the work with your edits, setup must run again on {format_list(paths)}. "
                    "Nothing was written. Allow that with `swarm-ray resume --rerun-setup`."
                )
        approved_paths = test_queries.get_merged_test_overlay(state).approved_paths
        comparator = OutcomeComparator(
            node, partial(_run_checks_in_slot, node, CheckSlots(node.settings.slots)), workspace_commit, approved_paths
        )
        results = await asyncio.gather(
            *(comparator.run_checks(item.task, combined_commit, item.tolerant_commands) for item in check_lists)
        )
        failed_check = next((checks[-1] for checks in results if checks[-1].exit_code), None)
        if has_held_out_checks and not failed_check:
            log_path = state_directory.get_run_directory(state.start_event.run_id).held_out_log_path
            has_passed = await HeldOutChecker(node, state.held_out_commit).verify_commit(combined_commit, log_path)
            tested_tasks = tuple(name for name, task in state.graph.tasks.items() if task.has_held_out_evidence)
            state.emit_event(ev.HeldOutChecked(combined_commit, has_passed, tested_tasks))
            if not has_passed:
                raise SwarmError(
                    f"Merged with your edits, the held-out checks fail. Nothing was written. See {log_path}"
                )
    if failed_check:
        raise SwarmError(
            f"Merged with your edits, the check `{failed_check.command}` fails. Nothing was written.\n"
            f"{truncate_middle(failed_check.output, MAX_OUTPUT_CHARACTERS)}"
        )


async def _run_checks_in_slot(node: NodeEnvironment, slots: CheckSlots, task: Task, commit: str) -> CheckResults:
    async with slots.acquire_slot(task, node.plan):
        return await node.run_checks(task, commit)
