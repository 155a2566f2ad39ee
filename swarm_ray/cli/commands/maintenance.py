"""Commands that initialize, diagnose, trust and clean a workspace."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from swarm_ray.cli.app import app
from swarm_ray.cli.options import JsonOption, WorkspaceOption, add_settings_options, resolve_workspace
from swarm_ray.cli.output import print_json, print_stdout

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


@app.command("init")
def initialize_workspace(workspace: WorkspaceOption = None) -> None:
    """Write a starter task.json and swarm.yaml."""
    directory = workspace or Path()
    directory.mkdir(parents=True, exist_ok=True)
    for template in sorted(TEMPLATE_DIRECTORY.iterdir()):
        try:
            with (directory / template.name).open("xb") as file:
                file.write(template.read_bytes())
            print_stdout(f"Wrote {file.name}.")
        except FileExistsError:
            print_stdout(f"{directory / template.name} exists, and is left as it is.")
    print_stdout("Next, in that directory: `swarm-ray doctor`, then `swarm-ray run task.json --model NAME`.")


@app.command("doctor")
@add_settings_options
def diagnose_environment(as_json: JsonOption = False, **settings: Any) -> None:
    """Check that this machine is ready for a run."""
    from swarm_ray.api.maintenance.doctor import run_diagnostics

    workspace = resolve_workspace(settings.pop("workspace"))
    config = settings.pop("config")
    flags = {name: value for name, value in settings.items() if value is not None}
    diagnostics = run_diagnostics(workspace, os.environ, flags, config)
    is_ready = all(diagnostic.level != "problem" for diagnostic in diagnostics)
    if as_json:
        print_json({"ready": is_ready, "findings": [asdict(diagnostic) for diagnostic in diagnostics]})
    else:
        for diagnostic in diagnostics:
            text = f"{diagnostic.text}\n{diagnostic.mend}".strip().replace("\n", "\n" + " " * 19)
            print_stdout(f"{diagnostic.level:9}{diagnostic.topic:10}{text}")
    raise Exit(0 if is_ready else 2)


@app.command("trust")
def trust_workspace(
    runs: Annotated[bool, Option("--runs", help="Instead, accept a .swarm from elsewhere as your own.")] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Approve the endpoints and grants in swarm.yaml."""
    from swarm_ray import config

    if runs:
        from swarm_ray.api.state_access import trust_state_directory

        print_stdout(
            ".swarm now counts as yours."
            if trust_state_directory(resolve_workspace(workspace))
            else "Nothing in .swarm needs your approval."
        )
        return
    lines = config.trust_workspace(resolve_workspace(workspace), os.environ)
    approved = "\n  ".join(["Approved for this workspace, until they change:", *lines])
    print_stdout(approved if lines else "Nothing in swarm.yaml needs your approval.")


@app.command("clean")
def clean_workspace(
    keep: Annotated[int, Option(min=0, metavar="N", help="How many of the latest runs stay.")] = 5,
    undelivered: Annotated[
        bool,
        Option(
            "--undelivered", help="Also remove paused runs, undelivered work and the only copies of replaced files."
        ),
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the runs to be removed.")] = False,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove old runs, and what only they needed."""
    import asyncio

    from swarm_ray.api.maintenance.clean import remove_old_runs
    from swarm_ray.reporting.event_text import format_count, format_list

    result = asyncio.run(
        remove_old_runs(resolve_workspace(workspace), keep_count=keep, include_undelivered=undelivered, dry_run=dry_run)
    )
    run_count_text = format_count(len(result.removed), "run")
    if as_json:
        print_json(asdict(result))
        return
    if dry_run:
        print_stdout("\n  ".join([f"Would remove {run_count_text}.", *result.removed]))
    else:
        print_stdout(f"Removed {run_count_text}, and freed {result.freed_bytes / 2**20:,.1f} MiB.")
    if result.spared:
        print_stdout(
            f"Kept as unfinished, undelivered, or the only copy of a replaced file: {format_list(result.spared)}. "
            "--undelivered removes such runs too."
        )
    if result.unreadable:
        print_stdout(
            f"Kept as unreadable, with all git objects and setup layers: {format_list(result.unreadable)}. "
            "`swarm-ray runs` says why. To discard one, delete its directory in .swarm/runs/."
        )
