"""Steps for work that starts from a written design: `inspect` reviews it, and `endpoints` checks its test coverage."""

import re
from contextlib import suppress

from pydantic import Field

from swarm_ray.agent import prompts
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.agent.task_prompt import read_files_within_limit
from swarm_ray.agent.tools import ConversationContext, Tool
from swarm_ray.blackboard import queries
from swarm_ray.pipeline.conversations import ResultToolMixin
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.pipeline.step_data import StepData
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import Issue, StepResult
from swarm_ray.schema.plan import StringList
from swarm_ray.utils.path_patterns import is_path_in_scope

_ENDPOINT_PATTERN = re.compile(r"\b(GET|POST|PUT|PATCH|DELETE)\b[ \t|`*:]+(/[\w/{}<>:.-]*)")


class ApproveDesignTool(ResultToolMixin, Tool, name="approve_design"):
    """Hand in your check of the design."""

    required_role = "leader"

    problems: StringList = Field(
        default=(), description="Gaps or contradictions that must be fixed first. None: approved."
    )
    test_command: str = Field(default="", description="The one shell command that will run all the tests.")
    frontend_needs_backend: bool = Field(default=False, description="True if it cannot be built against the mock.")
    assumptions: StringList = ()


class DesignData(StepData):
    frontend_needs_backend: bool
    assumptions: tuple[str, ...]


@register_step("inspect", role="leader", persists_on_resume=True)
async def inspect_design(step: StepContext, *, files: StringList, test_command: str = "") -> StepResult:
    """Request the leader's review of the design in `files`.

    `test_command` applies if neither the plan nor the leader sets a test command.
    """
    worker = step.worker

    async def build_prompt(conversation: ConversationContext) -> str:
        file_contents = await read_files_within_limit(conversation.environment, files)
        return prompts.render_template("inspect", plan=worker.plan, files=files, file_contents=file_contents)

    reply: object = None
    with suppress(AgentAbortedError):
        reply = await step.run_conversation(build_prompt, ["approve_design"], is_optional=True)
    if not isinstance(reply, ApproveDesignTool):
        text = "The leader gave no verdict on the design, so it went unchecked."
        worker.emit_notice(ev.Noticed("warning", text, key="design"))
        reply = ApproveDesignTool()
    command = reply.test_command or test_command
    if command and not reply.problems and not worker.plan.verification_commands:
        await worker.blackboard.run.record_amendment(ev.Amended(verification_commands=(command,), by="leader"))
    design = DesignData(frontend_needs_backend=reply.frontend_needs_backend, assumptions=reply.assumptions)
    return design.to_result(Issue(severity="P1", desc=problem) for problem in reply.problems)


@register_step("endpoints", role="auditor")
async def check_endpoint_coverage(step: StepContext, *, spec: str, tests: str) -> StepResult:
    """Require that a file in the directory `tests` calls each endpoint that the file `spec` lists as `GET /path`."""
    repo = step.worker.node.repo
    head_commit = await step.worker.blackboard.query(queries.get_head_commit)
    test_paths = [path for path in await repo.list_files(head_commit) if is_path_in_scope([tests], path)]
    spec_text, *test_sources = [
        (await repo.read_file(head_commit, path) or b"").decode(errors="replace") for path in (spec, *test_paths)
    ]
    endpoints = find_untested_endpoints(spec_text, test_sources)
    return StepResult(issues=tuple(Issue(severity="P1", desc=f"No test calls {endpoint}.") for endpoint in endpoints))


def find_untested_endpoints(spec_text: str, test_sources: list[str]) -> list[str]:
    """Return the endpoints whose method and literal path segments appear together in none of `test_sources`."""
    endpoints = dict.fromkeys((method, path.rstrip(".:")) for method, path in _ENDPOINT_PATTERN.findall(spec_text))
    untested_endpoints = []
    for method, path in endpoints:
        literal_segments = [segment for segment in path.split("/") if segment and not re.search(r"[{<:]", segment)]
        method_pattern = re.compile(rf"\b{method}\b|_{method}\b", re.IGNORECASE)
        if not any(
            method_pattern.search(source) and all(f"/{segment}" in source for segment in literal_segments)
            for source in test_sources
        ):
            untested_endpoints.append(f"{method} {path}")
    return untested_endpoints
