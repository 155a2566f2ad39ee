"""The scripted model server that all candidates use. It runs in its own process.

Directives in the prompt select its behavior: `wait=SECONDS`, `write=PATH` or `append=PATH` (a line with the task's
name).
`commands=COUNT` runs one `echo` per turn, and `hold=SECONDS` delays the last reply.
Each line on stdin is answered with the `RequestStats` as JSON; the line `reset` clears them first.
"""

import asyncio
import json
import re
import resource
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from tests.scripted import RecordedRequest, ScriptedModel, make_tool_call

_DIRECTIVE_PATTERN = re.compile(r"\b(wait|write|append|commands|hold)=(\S+)")


@dataclass
class RequestStats:
    """Statistics on the requests received since the last reset. Times are Unix timestamps."""

    call_count: int = 0
    coordination_call_count: int = 0
    waiting_count: int = 0
    conversation_start_times: list[float] = field(default_factory=list)
    command_end_times: list[float] = field(default_factory=list)
    last_reply_time: float = 0
    first_request_body: dict[str, Any] | None = None


class DirectiveResponder:
    def __init__(self) -> None:
        self.stats = RequestStats()

    async def __call__(self, request: RecordedRequest) -> object:
        stats = self.stats
        stats.call_count += 1
        if request.role not in (None, "executor"):
            stats.coordination_call_count += 1
        stats.first_request_body = stats.first_request_body or request.body
        if not request.turn:
            stats.conversation_start_times.append(time.time())
        directives = dict(_DIRECTIVE_PATTERN.findall(request.text))
        if "wait" in directives:
            stats.waiting_count += 1
            await asyncio.sleep(float(directives["wait"]))
            stats.waiting_count -= 1
        stats.last_reply_time = time.time()
        if "write" in directives and not request.turn:
            return make_tool_call("write_file", path=directives["write"], content="written\n")
        if "append" in directives and not request.turn:
            return make_tool_call("run_command", command=f"echo '- {request.task}' >> {directives['append']}")
        if "commands" in directives and request.turn:
            stats.command_end_times.append(time.time())
        if request.turn < int(directives.get("commands", 0)):
            return make_tool_call("run_command", command=f"echo {request.turn}")
        if "hold" in directives:
            await asyncio.sleep(float(directives["hold"]))
        return "Done."


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    responder = DirectiveResponder()
    with ScriptedModel(responder) as server:
        print(server.url, flush=True)
        for line in sys.stdin:
            if line == "reset\n":
                responder.stats = RequestStats()
                server.requests.clear()
            print(json.dumps(asdict(responder.stats)), flush=True)


if __name__ == "__main__":
    main()
