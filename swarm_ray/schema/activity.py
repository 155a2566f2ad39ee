"""The current activity of a task or role. Activities are transient, and are never part of the event log."""

from typing import Literal

from msgspec import Struct

ActivityKind = Literal[
    "command", "check", "setup", "model", "provider", "budget", "mail", "user", "tool", "starting", "merging"
]


class Activity(Struct, frozen=True):
    """The activity of the worker `by` on `task`, which started at the Unix time `started_at`.

    A role's `task` is empty.

    `detail` is the command, model name, mail recipient or tool call, depending on `kind`. `turn` numbers a task's model
    call within its conversation. `output` holds the last of the `line_count` lines that a command has printed.
    """

    by: str
    task: str
    kind: ActivityKind
    started_at: float
    detail: str = ""
    turn: int = 0
    output: tuple[str, ...] = ()
    line_count: int = 0
    has_ended: bool = False

    @property
    def name(self) -> str:
        return self.task or self.by
