"""Rewriting a plan's commands so that the shell exits at their first failure.

`set -e` does most of this. It ignores failures in `! a`, `a && b` and `a | tee`, and it exits too early in
`a; test $? -eq 2`, so statements of those forms are rewritten, at any depth. The inserted code is POSIX, so it also
works without bash. No line is added, so the line numbers in the shell's errors remain correct.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest

from swarm_ray.sandbox.shell_syntax import Block, Statement, parse_blocks

# Without `inherit_errexit`, bash turns `set -e` off inside `$(...)`.
_ERREXIT_PREFIX = 'set -e; [ -z "${BASH_VERSION-}" ] || shopt -s inherit_errexit 2>/dev/null || :; '
_PIPEFAIL_PREFIX = '[ -z "${BASH_VERSION-}" ] || set -o pipefail; '
# Not `head`: it closes the pipe, which makes a valid command fail.
_OUTPUT_FILTER_PATTERN = re.compile(r"(?:\S*/)?(?:tee|tail|cat|sed|cut|tr|sort|uniq)")

type Insertion = tuple[int, str]
"""A byte offset in the script, and the text to insert there."""


def rewrite_task_command(command: str) -> str:
    """Add `set -e` to a multi-line `command`. A single line keeps its interactive semantics."""
    return _ERREXIT_PREFIX + command if "\n" in command.strip() else command


def rewrite_check_command(command: str) -> str:
    """Return `command` rewritten to exit at its first failure. If it cannot be parsed, `pipefail` applies instead."""
    script = command.encode(errors="surrogatepass")
    if (blocks := parse_blocks(script)) is None:
        return _ERREXIT_PREFIX + _PIPEFAIL_PREFIX + command
    insertions = [insertion for block in blocks for insertion in _iter_insertions(block)]
    pieces = []
    copied_offset = 0
    for offset, text in sorted(insertions, key=lambda insertion: insertion[0]):
        pieces += [script[copied_offset:offset], text.encode()]
        copied_offset = offset
    return _ERREXIT_PREFIX + b"".join([*pieces, script[copied_offset:]]).decode(errors="surrogatepass")


def _iter_insertions(block: Block) -> Iterator[Insertion]:
    """Yield the insertions that correct the behaviour of `set -e` in the statements of `block`."""
    follows_kill = False
    for statement, next_statement in zip_longest(block.statements, block.statements[1:]):
        waits_for_killed_process = follows_kill and statement.command_name == "wait"
        follows_kill = statement.command_name == "kill"
        if statement.is_background or (next_statement and next_statement.is_variable_expanded_first("PIPESTATUS")):
            continue
        pipelines = statement.split_on_operators("&&", "||")
        for pipeline in pipelines:
            yield from _iter_pipefail_insertions(pipeline)
        is_last = block.is_top_level and not next_statement
        if next_statement and (waits_for_killed_process or next_statement.is_variable_expanded_first("?")):
            # On the left of `&&`, a failure does not exit the shell, and `$?` keeps its value.
            yield statement.end_byte, " && :"
        elif not (is_last or pipelines[-1].is_jump) and (len(pipelines) > 1 or statement.is_negated):
            yield statement.end_byte, "; (exit $?)"


def _iter_pipefail_insertions(pipeline: Statement) -> Iterator[Insertion]:
    """Yield insertions that make `pipeline` fail if its last stage other than an output filter fails.

    `pipefail` would count every stage, and `yes | head -1` would fail. So that stage writes its exit code to a file.
    """
    stages = Statement(pipeline.nodes[1:] if pipeline.is_negated else pipeline.nodes).split_on_operators("|", "|&")
    significant_stage = next(
        (stage for stage in stages[::-1] if not _OUTPUT_FILTER_PATTERN.fullmatch(stage.command_name)), stages[0]
    )
    if significant_stage is not stages[-1]:
        start_byte = stages[0].start_byte
        status_file = f"${{TMPDIR:-/tmp}}/.status-${{BASHPID:-$$}}-{start_byte}"
        variable = f"_status_file_{start_byte}"
        yield start_byte, f'{{ {variable}="{status_file}"; echo 0 >|"${variable}"; '
        yield significant_stage.start_byte, f"(trap 'echo $? >|\"${variable}\"' EXIT; "
        yield significant_stage.end_byte, " )"
        yield pipeline.end_byte, f'; (code=$?; [ $code != 0 ] || read code <"${variable}"; exit $code); }}'
