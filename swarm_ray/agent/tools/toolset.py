"""The tools that are available in one conversation, and the dispatch of calls to them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pydantic import ValidationError

from swarm_ray.agent.tools.base import (
    ROLE_RESTRICTION_MESSAGES,
    TOOL_REGISTRY,
    ConversationContext,
    FinalResult,
    Tool,
    compact_schema,
)
from swarm_ray.agent.tools.user_tool import UserTool
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Image, ToolCall, ToolSpec
from swarm_ray.schema.settings import RoleName
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import to_single_line, truncate_middle

MAX_RESULT_CHARACTERS = 24_000
MAX_REPORTED_VALIDATION_ERRORS = 10


@dataclass(frozen=True)
class ToolOutput:
    """The outcome of one tool call. The model receives `text` and `images`; `final_result` ends the loop."""

    text: str
    is_error: bool = False
    final_result: FinalResult | None = None
    images: tuple[Image, ...] = ()


class Toolset:
    """The tools of an agent's role or member, plus `extra_tools`. A call to any other tool is refused."""

    def __init__(self, conversation: ConversationContext, extra_tools: Sequence[str]) -> None:
        self._conversation = conversation
        names = dict.fromkeys([*_list_profile_tools(conversation), *extra_tools])
        has_network = conversation.environment.grants.network
        self._names = [
            name
            for name in names
            if name not in conversation.withheld_tools and (has_network or not TOOL_REGISTRY[name].requires_network)
        ]
        if "run_command" in self._names and "read_output" not in self._names:
            self._names.append("read_output")
        self._user_tools: dict[str, UserTool] = {}
        self.specs = [_build_tool_spec(name) for name in self._names]

    def add_user_tools(self, tools: Sequence[UserTool]) -> None:
        """Add the `tools` that are new. `specs` is extended in place, because the model holds a reference to it."""
        for tool in tools:
            if tool.spec.name not in self._user_tools:
                self._user_tools[tool.spec.name] = tool
                self._names.append(tool.spec.name)
                self.specs.append(tool.spec)

    def is_idempotent(self, call: ToolCall) -> bool:
        """Return whether `call` has the same effect when it is repeated. A user's tool may have any side effect."""
        return call.name not in self._user_tools and TOOL_REGISTRY.get(call.name, Tool).is_idempotent

    def can_change_files(self, call: ToolCall) -> bool:
        """Return whether `call` can change the checkout, which only the tools that require an executor do."""
        return call.name not in self._user_tools and TOOL_REGISTRY.get(call.name, Tool).required_role == "executor"

    def is_polling(self, call: ToolCall) -> bool:
        return call.name not in self._user_tools and TOOL_REGISTRY.get(call.name, Tool).is_polling

    def can_rerun_from_checkpoint(self, call: ToolCall) -> bool:
        """Return whether an interrupted `call` can run again, once the checkout is reset to its last checkpoint."""
        return self.is_idempotent(call) or (
            self.can_change_files(call) and not self._conversation.environment.has_external_effects
        )

    async def call_tool(self, call: ToolCall) -> ToolOutput:
        """Run `call`. Invalid arguments and refusals become error outputs, which the model can correct."""
        try:
            result = await self._dispatch_call(call)
        except ValidationError as error:
            return ToolOutput(f"Error: bad arguments. {_format_validation_error(error)}", is_error=True)
        except RefusedError as error:
            return ToolOutput(self._mask_and_truncate_result(f"Error: {error}"), is_error=True)
        if isinstance(result, FinalResult):
            return ToolOutput(result.text, final_result=result)
        if isinstance(result, Image):
            text = f"{result.name} is an image of {result.width}x{result.height} pixels."
            return ToolOutput(self._mask_and_truncate_result(text), images=(result,))
        return ToolOutput(self._mask_and_truncate_result(result))

    async def _dispatch_call(self, call: ToolCall) -> str | Image | FinalResult:
        if call.fault:
            raise RefusedError(call.fault)
        if call.name not in self._names:
            tool = TOOL_REGISTRY.get(call.name, Tool)
            role = self._conversation.agent_identity.role
            if tool.required_role and role not in (tool.required_role, *tool.default_roles):
                raise RefusedError(await self._report_role_violation(call, tool.required_role))
            raise RefusedError(f"You have no tool {call.name} here. You have: {', '.join(self._names)}.")
        if user_tool := self._user_tools.get(call.name):
            return await user_tool.run(call.arguments)
        return await TOOL_REGISTRY[call.name].model_validate(call.arguments).execute_call(self._conversation)

    def _mask_and_truncate_result(self, text: str) -> str:
        return truncate_middle(self._conversation.environment.secret_masker.mask_secrets(text), MAX_RESULT_CHARACTERS)

    async def _report_role_violation(self, call: ToolCall, required_role: RoleName) -> str:
        """Log a `call` that only `required_role` may make, forward it by mail, and return the model's error text."""
        agent_identity = self._conversation.agent_identity
        blackboard = self._conversation.worker.blackboard
        caller = agent_identity.subscriber.name
        restriction = ROLE_RESTRICTION_MESSAGES[required_role]
        notice = f"{caller} was stopped from calling {call.name}, which is routed to the {required_role}. {restriction}"
        blackboard.call_nowait(
            blackboard.run.emit_notice, ev.Noticed("breach", notice, agent_identity.task_name, by=caller)
        )
        # An executor receives work only as a task, and only the leader creates tasks.
        recipient = "leader" if required_role == "executor" else required_role
        if recipient == agent_identity.role:
            return f"{restriction} Make it a task, and an executor will do it."
        request = f"{call.name} {to_single_line(str(call.arguments), 600)}"
        with suppress(RefusedError):
            await blackboard.mail.send_mail(
                caller, recipient, f"I may not do this myself; see to it if it is needed: {request}"
            )
        return f"{restriction} Your request was passed to the {recipient}."


def _list_profile_tools(conversation: ConversationContext) -> Sequence[str]:
    """Return the tool names in the member's settings, else those in the role's, else the role's defaults."""
    if conversation.is_read_only:
        return ["read_file"]
    settings = conversation.worker.settings
    agent_identity = conversation.agent_identity
    for profile in (settings.members.get(agent_identity.member or ""), settings.get_role(agent_identity.role)):
        if profile and profile.tools is not None:
            return profile.tools
    return [name for name, tool in TOOL_REGISTRY.items() if agent_identity.role in tool.default_roles]


@cache
def _build_tool_spec(name: str) -> ToolSpec:
    schema = TOOL_REGISTRY[name].model_json_schema()
    description = " ".join(schema.pop("description").split())
    return ToolSpec(name, description, compact_schema(schema, schema.pop("$defs", {})))


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()[:MAX_REPORTED_VALIDATION_ERRORS]
    return "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in details)
