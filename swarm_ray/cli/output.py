"""Terminal input and output. Control characters in text are escaped, so that it cannot control the terminal."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TextIO

from swarm_ray.utils.text import escape_control_characters

BROKEN_PIPE_EXIT_CODE = 141
PASTE_TIMEOUT_SECONDS = 0.05


def print_stdout(text: str) -> None:
    """Print a command's result to stdout."""
    write_stdout_bytes(_encode_text(text, sys.stdout))


def print_json(value: object) -> None:
    write_stdout_bytes(json.dumps(value, indent=2 if sys.stdout.isatty() else None).encode() + b"\n")


def write_stdout_bytes(data: bytes) -> None:
    """Write `data` unescaped. Exit with `BROKEN_PIPE_EXIT_CODE` if the reader has closed the pipe."""
    try:
        _write_bytes_unbuffered(1, data)
    except BrokenPipeError:
        sys.exit(BROKEN_PIPE_EXIT_CODE)


def print_stderr(text: str, end: str = "\n") -> None:
    """Print progress or an error to stderr.

    Write errors are ignored, so a run continues after the pipe is closed.
    """
    with suppress(OSError):
        _write_bytes_unbuffered(2, _encode_text(text, sys.stderr, end))


def set_log_sink(sink: Callable[[str], None]) -> None:
    """Send log lines to `sink`."""
    from loguru import logger

    import swarm_ray.api.delivery  # noqa: F401 (its first import disables the package's logger)

    logger.remove()
    logger.enable("swarm_ray")
    logger.add(lambda line: sink(line.rstrip("\n")), level="INFO", format="{message}", diagnose=False, backtrace=False)


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def print_prompt(question: str) -> None:
    """Print `question`, discarding earlier input so that it is not read as the answer."""
    import termios

    with suppress(termios.error):
        termios.tcflush(0, termios.TCIFLUSH)
    print_stderr(question, end=" ")


def read_answer() -> str | None:
    """Return a line from the terminal and any lines pasted with it, or None at end of input."""
    from swarm_ray.utils.text import ESCAPE_SEQUENCE_PATTERN

    with suppress(OSError):
        if line := os.read(0, 65536):
            return ESCAPE_SEQUENCE_PATTERN.sub(b"", line + _read_remaining_paste()).decode(errors="replace").strip()
    print_stderr("")
    return None


def _read_remaining_paste() -> bytes:
    """Return the rest of a multi-line paste.

    Its last line may lack a newline, which the terminal buffers unless it leaves canonical mode.
    """
    import select
    import termios
    import tty

    remaining = b""
    with suppress(termios.error):
        original_mode = termios.tcgetattr(0)
        try:
            tty.setcbreak(0, termios.TCSANOW)
            while select.select([0], [], [], PASTE_TIMEOUT_SECONDS)[0] and (chunk := os.read(0, 65536)):
                remaining += chunk
        finally:
            termios.tcsetattr(0, termios.TCSANOW, original_mode)
    return b"\n".join(remaining.splitlines())


def prompt_for_confirmation(question: str) -> bool:
    print_prompt(f"{question} [y/N]")
    return (read_answer() or "").lower() in ("y", "yes")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    from rich.cells import cell_len

    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def _encode_text(text: str, stream: TextIO | None, end: str = "\n") -> bytes:
    return (escape_control_characters(text) + end).encode(stream.encoding if stream else "utf-8", "backslashreplace")


def _write_bytes_unbuffered(descriptor: int, data: bytes) -> None:
    """Write all of `data` without buffering, so that an error is raised here and not again at interpreter exit."""
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[os.write(descriptor, remaining) :]
