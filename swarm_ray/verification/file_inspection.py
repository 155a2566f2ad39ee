"""Recognizing the checks that only inspect files, for which no git directory or test report hooks are prepared."""

import re

# The arguments have no expansion, redirection or operator, so no other program runs and no file is written.
_COMMAND = r"""(?:! )?(?:test|\[|grep|cmp|true)(?: [\w ./=!\]'"*^,:+-]*)?"""
_INSPECTION_PATTERN = re.compile(rf"{_COMMAND}(?:&& {_COMMAND})*")


def is_file_inspection(command: str) -> bool:
    """Return whether `command` certainly runs no test runner, reads no git state and writes no file."""
    return "git" not in command and bool(_INSPECTION_PATTERN.fullmatch(command))
