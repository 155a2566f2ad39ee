"""Options and argument handling shared by several commands."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.git_urls import is_git_url

if TYPE_CHECKING:
    from swarm_ray.api import Run, RunGroup

_ALLOW_HELP = (
    "Approve in advance: protected_files, uncommitted_files, unpushed_commits, setup_commands, network, host_ports, "
    "env, pass_env, expose, or rules, which only an MCP assistant requests. May be repeated."
)


def _expand_home_directory(path: Path | None) -> Path | None:
    return path and Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)


RunIdArgument = Annotated[
    str | None, Argument(metavar="[RUN]", help="A run's id, or its start or end. Default: the live one, or the latest.")
]
WorkspaceOption = Annotated[
    Path | None,
    Option("--workspace", "-w", metavar="DIR", callback=_expand_home_directory, help="The project's directory."),
]
WorkspacesOption = Annotated[
    list[str] | None,
    Option(
        "--workspace",
        "-w",
        metavar="DIR",
        help="The project's directory. For a group, repeat it, or give git URLs or a file that lists both.",
    ),
]
ConfigOption = Annotated[Path | None, Option(metavar="FILE", help="A settings file, which overrides swarm.yaml.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
GoalOption = Annotated[str | None, Option(metavar="TEXT", help="What you want, or the URL of an issue.")]
GoalFileOption = Annotated[Path | None, Option(metavar="FILE", help="A file that holds the goal.")]
ImagesOption = Annotated[
    list[Path] | None, Option("--image", metavar="FILE", help="An image for the models to see. May be repeated.")
]
PreviousRunOption = Annotated[
    str | None, Option("--from", metavar="RUN", help="An earlier run that this one follows up.")
]


def _declare_settings_options(
    *,
    workspace: WorkspaceOption = None,
    config: ConfigOption = None,
    model: Annotated[str | None, Option(metavar="NAME", help="provider:name, or a name at --base-url.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible server, for every role.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="A ready-made team, such as six-agent.")] = None,
    pipeline: Annotated[str | None, Option(metavar="NAME", help="dag, swarm, six-phase, sop, or a file.")] = None,
    slots: Annotated[int | None, Option(metavar="N", help="Tasks at once, in all. Default: 8.")] = None,
    candidates: Annotated[int | None, Option(metavar="N", help="Conversations for each task; one is merged.")] = None,
    escalate_to: Annotated[str | None, Option(metavar="NAME", help="The model that takes over a failing task.")] = None,
    budget_tokens: Annotated[
        int | None, Option(metavar="N", help="The run's total. Default: $20, or 10,000,000 if a model has no price.")
    ] = None,
    budget_usd: Annotated[float | None, Option(metavar="USD", help="The run's total, in US dollars.")] = None,
    address: Annotated[str | None, Option(help="A Ray cluster: auto, HOST:PORT, a dashboard's URL, or local.")] = None,
    network: Annotated[bool | None, Option(help="Give all commands the network.")] = None,
    sandbox: Annotated[Literal["auto", "bubblewrap", "landlock", "none"] | None, Option(help="Default: auto.")] = None,
    deliver: Annotated[
        Literal["apply", "branch", "pr", "none"] | None,
        Option(help="Default: apply, to the workspace. pr pushes a branch and opens a pull request."),
    ] = None,
    branch: Annotated[str | None, Option(metavar="NAME", help="Deliver to a new branch of this name.")] = None,
    test_command: Annotated[
        str | None,
        Option(metavar="COMMAND", help="The test suite, compared test by test. Default: detected for a goal."),
    ] = None,
    mutation: Annotated[
        bool | None, Option(help="Find the changed lines that no check notices. Default: only for a goal.")
    ] = None,
    rerun_setup: Annotated[bool | None, Option("--rerun-setup", help="Rerun setup when a manifest changes.")] = None,
    keep_cluster: Annotated[bool | None, Option("--keep-cluster", help="Leave the cluster up for later runs.")] = None,
    yes: Annotated[bool | None, Option("--yes/--no-yes", "-y", help="Ask nothing, and grant nothing.")] = None,
    allow: Annotated[list[str] | None, Option(metavar="KIND", help=_ALLOW_HELP)] = None,
) -> None:
    """Declare the options that `add_settings_options` copies. Only the signature is used."""


def add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the settings options to `command`, which receives them as `**settings`. An omitted option is None."""
    command_parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    own_names = {parameter.name for parameter in command_parameters}
    options = inspect.signature(_declare_settings_options).parameters
    signature = inspect.Signature([*command_parameters, *(options[name] for name in options if name not in own_names)])
    vars(command)["__signature__"] = signature
    command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    return command


def read_goal(goal: str | None, file: Path | None) -> str | None:
    """Return `goal` or the contents of `file`. Raise `SwarmError` if both are set, or `file` is empty or not UTF-8."""
    if file is None:
        return goal
    if goal is not None:
        raise SwarmError("Give --goal or --goal-file, not both.")
    try:
        text = file.read_text("utf-8-sig").strip()
    except UnicodeError:
        raise SwarmError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if not text:
        raise SwarmError(f"{file} is empty. Write the goal in it.")
    return text


def resolve_workspace(workspace: Path | None) -> Path:
    """Return the absolute workspace path. Raise `SwarmError` if it is not a directory."""
    path = (workspace or Path()).resolve()
    if not path.is_dir():
        raise SwarmError(f"The workspace {path} is not an existing directory.")
    return path


def is_group_selection(workspaces: list[str] | None, run_id: str | None = None) -> bool:
    """Return whether `run_id` is a group's id, or the `--workspace` values are several, a git URL or a list file."""
    if run_id:
        from swarm_ray.store.groups import GROUP_ID_PREFIX

        if run_id.startswith(GROUP_ID_PREFIX):
            return True
    return any(
        index or is_git_url(source) or Path(os.path.expanduser(source)).is_file()  # noqa: PTH111 (never raises)
        for index, source in enumerate(workspaces or ())
    )


def get_single_workspace(workspaces: list[str] | None) -> Path | None:
    return _expand_home_directory(Path(workspaces[0])) if workspaces else None


def find_group(workspaces: list[str] | None, run_id: str | None) -> RunGroup | None:
    """Return the group that the arguments select, or None if they select a single run."""
    from swarm_ray.api.run_group import find_default_group, open_group

    if is_group_selection(workspaces, run_id):
        return open_group(workspaces or (), run_id, os.environ)
    return None if workspaces or run_id else find_default_group(os.environ)


def open_run(workspace: Path | None, run_id: str | None) -> Run:
    """Open the run `run_id`, by default the live run or else the latest."""
    from swarm_ray.api import Run
    from swarm_ray.api.state_access import TrustedStateDirectory

    path = resolve_workspace(workspace)
    return Run(path, TrustedStateDirectory.from_workspace(path).find_run(run_id), os.environ)
