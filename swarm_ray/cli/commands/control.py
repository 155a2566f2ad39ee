"""Commands that control a live run, and that apply or undo a delivery."""

from collections.abc import Coroutine
from typing import Annotated, Any, Literal

from typer import Argument, Option

from swarm_ray.cli.app import app
from swarm_ray.cli.options import (
    RunIdArgument,
    WorkspaceOption,
    WorkspacesOption,
    find_group,
    get_single_workspace,
    open_run,
)
from swarm_ray.cli.output import has_terminal, print_stdout, prompt_for_confirmation
from swarm_ray.utils.errors import SwarmError

RunIdOption = Annotated[str | None, Option("--run", metavar="RUN", help="Default: the live one, or the latest.")]


@app.command("send")
def send_message(
    to: Annotated[str, Argument(help='A member, a role, a task\'s name, or "*" for everyone.')],
    text: Annotated[str, Argument(help="The message.")],
    run_id: RunIdOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Message a member of a live run."""
    _run_coroutine(open_run(workspace, run_id).send(to, text))
    print_stdout(f"Sent to {to}.")


@app.command("answer")
def answer_question(
    text: Annotated[str, Argument(help="The answer.")], run_id: RunIdOption = None, workspace: WorkspaceOption = None
) -> None:
    """Answer a run's open question."""
    run = open_run(workspace, run_id)
    if run.is_live:
        _run_coroutine(run.answer(text))
        print_stdout("Answered.")
    else:
        with run.edit_state() as state:
            state.answer_question(text)
        print_stdout(f"Answered. `swarm-ray resume {run.id}` continues the run.")


@app.command("cancel")
def cancel_run(run_id: RunIdArgument = None, workspace: WorkspacesOption = None) -> None:
    """Stop a live run. Its verified work is kept."""
    run = find_group(workspace, run_id) or open_run(get_single_workspace(workspace), run_id)
    _run_coroutine(run.cancel())
    _run_coroutine(run.wait())
    print_stdout(f"Run {run.id}: {run.result().status}.")


@app.command("apply")
def apply_run(
    run_id: RunIdArgument = None,
    partial: Annotated[bool, Option("--partial", help="Take the verified work of a run that did not succeed.")] = False,
    merge: Annotated[bool, Option("--merge", help="Merge with your later edits, and check again.")] = False,
    allow_deletions: Annotated[
        bool, Option("--allow-deletions", help="Also delete files that git does not track.")
    ] = False,
    deliver: Annotated[
        Literal["apply", "branch", "pr"] | None, Option(help="Default: apply. pr pushes, and opens a pull request.")
    ] = None,
    branch: Annotated[str | None, Option(metavar="NAME", help="Deliver to a new branch of this name.")] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="KIND", help="Let the pull request publish your uncommitted_files or unpushed_commits."),
    ] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Write a run's work to the workspace, a branch or a pull request."""
    from swarm_ray.api import branch_delivery
    from swarm_ray.api.branch_delivery import UNCOMMITTED_FILES_KIND, UNPUSHED_COMMITS_KIND
    from swarm_ray.reporting.event_text import describe_branch, describe_delivered_paths
    from swarm_ray.schema.events import Noticed

    if branch is not None and (deliver == "apply" or not branch):
        raise SwarmError("--branch needs a name, and cannot be combined with --deliver apply.")
    if unknown_kinds := set(allow or ()) - {UNCOMMITTED_FILES_KIND, UNPUSHED_COMMITS_KIND}:
        raise SwarmError(f"--allow takes uncommitted_files or unpushed_commits, not {min(unknown_kinds)}.")
    run = open_run(workspace, run_id)
    allowed_kinds = {*(allow or ()), *run.state.settings.allow}
    if deliver == "pr" and has_terminal():
        if UNCOMMITTED_FILES_KIND not in allowed_kinds and (
            paths := _run_coroutine(run.list_uncommitted_paths(branch or ""))
        ):
            branch_delivery.request_uncommitted_files_consent(paths, prompt_for_confirmation)
            allowed_kinds.add(UNCOMMITTED_FILES_KIND)
        if UNPUSHED_COMMITS_KIND not in allowed_kinds and (
            commit_listing := _run_coroutine(run.describe_unpushed_commits(branch or ""))
        ):
            branch_delivery.request_unpushed_commits_consent(commit_listing, prompt_for_confirmation)
            allowed_kinds.add(UNPUSHED_COMMITS_KIND)
    previous_delivery_count = len(run.state.deliveries)
    previous_event_count = len(run.events)
    delivery = _run_coroutine(
        run.apply(
            partial=partial,
            merge=merge,
            branch=branch or deliver == "branch",
            pull_request=deliver == "pr",
            allow_deletions=allow_deletions,
            allow_uncommitted_files=UNCOMMITTED_FILES_KIND in allowed_kinds,
            allow_unpushed_commits=UNPUSHED_COMMITS_KIND in allowed_kinds,
        )
    )
    if delivery.branch:
        print_stdout(describe_branch(delivery.branch, delivery.pull_request))
    elif len(run.state.deliveries) == previous_delivery_count:
        print_stdout("That work has been delivered already.")
    elif delivery.paths:
        print_stdout(f"{describe_delivered_paths(delivery.paths, delivery.deleted)} `swarm-ray undo` reverts that.")
    else:
        print_stdout("There is no change to deliver.")
    for notice in (event for event in run.events[previous_event_count:] if isinstance(event, Noticed)):
        print_stdout(notice.text)


@app.command("undo")
def undo_delivery(run_id: RunIdArgument = None, workspace: WorkspaceOption = None) -> None:
    """Revert a run's last delivery."""
    from swarm_ray.reporting.event_text import format_count, format_list

    paths = _run_coroutine(open_run(workspace, run_id).undo()).paths
    print_stdout(
        f"Reverted {format_count(len(paths), 'file')}: {format_list(paths)}."
        if paths
        else "That delivery changed no file."
    )


def _run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    import asyncio

    return asyncio.run(coroutine)
