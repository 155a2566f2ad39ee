"""Output of `swarm-ray logs`: a run's events and model transcripts."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from textwrap import indent

import msgspec

from swarm_ray.api import Run
from swarm_ray.cli.output import print_stderr, print_stdout
from swarm_ray.cli.progress.activity_log import ActivityLogFormatter
from swarm_ray.reporting.event_text import describe_event, is_related_to_task
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message, Reply, ToolResult
from swarm_ray.store import EventLog

OUTPUT_BATCH_LINES = 1000
POLL_INTERVAL_SECONDS = 0.1


async def print_events(run: Run, task: str | None, follow: bool, as_json: bool) -> None:
    """Print the run's events, or only those of `task`. With `follow`, continue until the run ends or pauses.

    The text format of a live run also shows running commands with their output, and waits.
    """
    redactor = Redactor(run.state, run.workspace)
    activity_formatter = ActivityLogFormatter()
    event_count = 0
    while True:
        is_live = run.is_live
        run.refresh()
        lines: list[str] = []
        for event in run.events[event_count:]:
            if task is None or is_related_to_task(event, task):
                lines += _format_event_json(event, redactor) if as_json else _format_event_text(event, task)
        event_count = len(run.events)
        if is_live and not as_json:
            activities = run.read_published_activities() if follow else run.get_activities()
            lines += activity_formatter.format_changes(
                [activity for activity in activities if task in (None, activity.task)]
            )
        for batch in batched(lines, OUTPUT_BATCH_LINES, strict=False):
            print_stdout("\n".join(batch))
        if not (follow and is_live):
            return
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


def print_transcripts(run: Run, task: str | None, as_json: bool) -> None:
    """Print the run's model conversations, or only those of `task`."""
    if task is None:
        with closing(EventLog(run.directory.database_path)) as log:
            conversation_ids = list(dict.fromkeys(conversation_id for conversation_id, _ in log.read_messages()))
    else:
        conversation_ids = list(dict.fromkeys(claim.conversation_id for claim in run.state.graph.tasks[task].claims))
    messages = [
        (conversation_id, message)
        for conversation_id in conversation_ids
        for message in run.read_transcript(conversation_id)
    ]
    if not messages:
        print_stderr("No model was called.")
    redactor = Redactor(run.state, run.workspace)
    for conversation_id, message in messages:
        if as_json:
            print_stdout(
                json.dumps(redactor.redact_json({"conversation": conversation_id} | msgspec.to_builtins(message)))
            )
        else:
            print_stdout(_format_message(conversation_id, message))


def _format_event_json(event: ev.Event, redactor: Redactor) -> Iterator[str]:
    yield json.dumps(redactor.redact_json(json.loads(ev.encode_json(event))))


def _format_event_text(event: ev.Event, task: str | None) -> Iterator[str]:
    if text := describe_event(event):
        yield f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(event.at))}  {text}"
    if task is not None and isinstance(attempt_result := getattr(event, "work", None), ev.AttemptResult):
        yield from (indent(detail.rstrip(), "    ") for detail in _format_attempt_details(attempt_result) if detail)


def _format_attempt_details(attempt_result: ev.AttemptResult) -> Iterator[str]:
    yield attempt_result.summary and f"Summary: {attempt_result.summary}"
    for check in attempt_result.checks:
        yield f"$ {check.command}  (exit {check.exit_code})\n{check.output}"
    if not any(check.exit_code for check in attempt_result.checks):
        yield attempt_result.error
    if attempt_result.dropped:
        yield f"Dropped: {', '.join(attempt_result.dropped)}"


def _format_message(conversation_id: str, message: Message) -> str:
    """Format `message` under a heading. The body is indented so that it cannot imitate a heading."""
    if isinstance(message, Reply):
        calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.calls]
        heading, body = "the model", "\n".join(filter(None, [message.text, *calls]))
    else:
        heading, body = f"result of {message.name}" if isinstance(message, ToolResult) else "prompt", message.text
        body += "".join(f"\n[image: {image.name}]" for image in message.images)
    return f"[{conversation_id}] {heading}:\n{indent(body.rstrip(), '    ')}\n"
