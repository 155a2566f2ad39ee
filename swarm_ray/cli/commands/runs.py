"""Commands that execute a run: `run`, `resume` and `plan`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from swarm_ray.cli.app import app
from swarm_ray.cli.options import (
    GoalFileOption,
    GoalOption,
    ImagesOption,
    JsonOption,
    PreviousRunOption,
    RunIdArgument,
    WorkspacesOption,
    add_settings_options,
    find_group,
    get_single_workspace,
    is_group_selection,
    read_goal,
)
from swarm_ray.cli.output import print_json, print_stderr, print_stdout
from swarm_ray.utils.errors import SwarmError

if TYPE_CHECKING:
    from swarm_ray.api import Run, Swarm
    from swarm_ray.cli.progress.follow import RunOutcome

# Records the output path in the directory of a `plan` run, until the task file is written.
_PENDING_OUTPUT_FILENAME = "output.json"
_MAX_EARLY_VALIDATION_BYTES = 100_000


@app.command("run")
@add_settings_options
def start_run(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="A task file, in JSON or YAML.")] = None,
    goal: GoalOption = None,
    goal_file: GoalFileOption = None,
    images: ImagesOption = None,
    follows: PreviousRunOption = None,
    as_json: JsonOption = False,
    workspace: WorkspacesOption = None,
    **settings: Any,
) -> None:
    """Run a task file or a goal, and deliver the verified work."""
    goal = read_goal(goal, goal_file)
    if file is None and goal is None:
        raise SwarmError('Give a task file, or --goal "...". `swarm-ray init` writes a task file to start from.')
    if is_group_selection(workspace, follows):
        from swarm_ray.cli.progress.group import execute_group

        execute_group(
            lambda swarm: swarm.start(file, goal=goal, images=images or (), follows=follows),
            workspace,
            settings,
            as_json,
        )
    settings["workspace"] = get_single_workspace(workspace)
    if file:
        _validate_small_plan(file, settings["workspace"])
    from swarm_ray.cli.progress.follow import execute_run, print_outcome_and_exit

    print_outcome_and_exit(
        execute_run(lambda swarm: swarm.start(file, goal=goal, images=images or (), follows=follows), settings), as_json
    )


@app.command("resume")
@add_settings_options
def resume_run(
    run_id: RunIdArgument = None,
    answer: Annotated[str | None, Option(metavar="TEXT", help="The answer to the run's open question.")] = None,
    plan: Annotated[Path | None, Option(metavar="FILE", help="An edited task file to continue with.")] = None,
    as_json: JsonOption = False,
    workspace: WorkspacesOption = None,
    **settings: Any,
) -> None:
    """Continue after a pause, a failure or a crash."""
    from swarm_ray.cli.progress.follow import execute_run

    if group := find_group(workspace, run_id):
        from swarm_ray.cli.progress.group import execute_group

        if answer is not None or plan:
            raise SwarmError(
                f"--answer and --plan apply to one run, not to {group.id}. Select it with one --workspace."
            )
        execute_group(lambda swarm: swarm.reopen(group.id), workspace, settings, as_json)
    settings["workspace"] = get_single_workspace(workspace)
    _report_outcome(execute_run(lambda swarm: swarm.reopen(run_id, answer=answer, plan=plan), settings), as_json)


@app.command("plan")
@add_settings_options
def write_plan(
    text: Annotated[str | None, Argument(metavar="[GOAL]", help="The same as --goal.")] = None,
    goal: GoalOption = None,
    goal_file: GoalFileOption = None,
    images: ImagesOption = None,
    follows: PreviousRunOption = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: task.json.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite that file.")] = False,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Write a task file for a goal, without running it."""
    if text and goal:
        raise SwarmError("Give the goal once.")
    if not (goal := read_goal(goal or text, goal_file)):
        raise SwarmError('Give a goal: swarm-ray plan --goal "..."')
    if settings["pipeline"]:
        raise SwarmError("`plan` runs nothing. Give --pipeline to `swarm-ray run`.")
    output_path = output or (settings["workspace"] or Path()) / "task.json"
    if output_path.exists() and not force:
        raise SwarmError(f"{output_path} exists. Name another file with --output, or pass --force.")
    if not output_path.parent.is_dir():
        raise SwarmError(f"There is no directory {output_path.parent}.")
    from swarm_ray.cli.progress.follow import execute_run

    async def start_planning(swarm: Swarm) -> Run:
        run = await swarm.start(goal=goal, images=images or (), follows=follows)
        (run.directory.path / _PENDING_OUTPUT_FILENAME).write_text(
            json.dumps({"path": str(output_path.resolve()), "force": force}), "utf-8"
        )
        return run

    _report_outcome(execute_run(start_planning, settings | {"pipeline": "plan"}), as_json)


def _report_outcome(outcome: RunOutcome, as_json: bool) -> NoReturn:
    """Write the task file if the run has a pending output and a draft plan; otherwise print `outcome`. Then exit."""
    from swarm_ray.cli.progress.follow import print_outcome_and_exit

    if not (pending_output_path := outcome.run.directory.path / _PENDING_OUTPUT_FILENAME).exists():
        print_outcome_and_exit(outcome, as_json)
    from swarm_ray.reporting.report import extract_draft_plan

    output = json.loads(pending_output_path.read_bytes())
    output_path = Path(os.path.relpath(output["path"]))
    if (draft := extract_draft_plan(outcome.run, output_path.parent)) is None:
        print_outcome_and_exit(outcome, as_json)
    try:
        with output_path.open("w" if output["force"] else "x", encoding="utf-8") as file:
            file.write(json.dumps(draft, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise SwarmError(
            f"{output_path}: {error.strerror}. Fix that, and `swarm-ray resume` writes the plan."
        ) from None
    pending_output_path.unlink()
    (print_stderr if as_json else print_stdout)(f"Wrote {output_path}. Edit it, then: swarm-ray run {output_path}")
    if as_json:
        print_json(draft)
    raise Exit


def _validate_small_plan(file: Path, workspace: Path | None) -> None:
    """Reject an invalid plan before the slow import of the API. A large plan is parsed only once, by the API."""
    if file.is_file() and file.stat().st_size < _MAX_EARLY_VALIDATION_BYTES:
        from swarm_ray.config import load_plan

        load_plan(file, workspace)
