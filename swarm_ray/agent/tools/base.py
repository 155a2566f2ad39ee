"""The base class of built-in tools, their registry, and the context in which they run."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from swarm_ray.agent.metered_model import AgentIdentity
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.models.images import encode_image
from swarm_ray.schema.chat import Image
from swarm_ray.schema.settings import AgentProfile, RoleName, Settings
from swarm_ray.utils.deadline import Deadline
from swarm_ray.utils.errors import RefusedError, SwarmError, suggest_closest_match
from swarm_ray.verification.task_environment import TaskEnvironment

ROLE_RESTRICTION_MESSAGES: dict[RoleName, str] = {
    "executor": "Only executors change code, and only they, the leader and the auditor run commands.",
    "leader": "Only the leader plans and speaks to the user.",
    "auditor": "Only the auditor reviews.",
    "pm": "Only the PM writes the PRD.",
}
TOOL_REGISTRY: dict[str, type[Tool]] = {}
_OMITTED_SCHEMA_KEYS = ("$ref", "anyOf", "title", "default")


@dataclass
class ConversationContext:
    """The dependencies of the agent loop and its tools during one conversation."""

    worker: WorkerContext
    agent_identity: AgentIdentity
    environment: TaskEnvironment
    deadline: Deadline = field(default_factory=Deadline)
    # The names of the members or tasks whose mail or failure started this conversation.
    triggered_by: tuple[str, ...] = ()
    # Set after the last task ends: `read_file` then replaces the role's own tools.
    is_read_only: bool = False
    # The built-in tools that this conversation lacks, whatever the settings list.
    withheld_tools: tuple[str, ...] = ()
    # Identifies the running tool call, and stays the same when a resumed run repeats the call.
    tool_call_key: str = ""
    # An object that the code which starts the conversation shares with its tools. Tools read it by type.
    step_state: object = None

    def find_step_state[State](self, state_type: type[State]) -> State | None:
        """Return `step_state` if it is an instance of `state_type`, or None."""
        return self.step_state if isinstance(self.step_state, state_type) else None


@dataclass(frozen=True)
class FinalResult:
    """A tool result that ends the agent loop. The model receives `text`, and `Agent.run` returns `value`."""

    text: str
    value: Any


class Tool(BaseModel):
    """A built-in tool, declared as `class ReadFileTool(Tool, name="read_file")`.

    The model receives the class docstring as the description and the fields as the arguments. Settings and stored
    transcripts refer to `name`, so it must not change.
    """

    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True)

    # The roles that have this tool unless the settings list their tools.
    default_roles: ClassVar[tuple[RoleName, ...]] = ()
    # If set, only this role and `default_roles` may call this tool, whatever the settings say.
    required_role: ClassVar[RoleName | None] = None
    # Whether an interrupted call can safely be repeated.
    is_idempotent: ClassVar[bool] = True
    # Whether a model may call this tool many times with the same result, while it waits for something.
    is_polling: ClassVar[bool] = False
    # Whether this tool is offered only under the network grant, whatever the settings list.
    requires_network: ClassVar[bool] = False

    def __init_subclass__(cls, *, name: str) -> None:
        TOOL_REGISTRY[name] = cls

    async def execute_call(self, conversation: ConversationContext, /) -> str | Image | FinalResult:
        """Execute the call and return its output. Raise RefusedError to give the model an error result."""
        raise NotImplementedError


async def encode_tool_image(name: str, data: bytes) -> Image:
    """Return `data` as a tool's output. Raise RefusedError if it is not a supported image."""
    try:
        return await asyncio.to_thread(encode_image, name, data)
    except ValueError as error:
        raise RefusedError(str(error)) from None


def validate_tool_settings(settings: Settings) -> None:
    """Raise SwarmError if a role or member lists a tool that does not exist or that requires another role."""
    profiles: list[tuple[str, RoleName, AgentProfile]] = [
        (f"roles.{role}", role, profile) for role, profile in settings.roles.items()
    ]
    profiles += [(f"members.{name}", "executor", member) for name, member in settings.members.items()]
    for settings_key, role, profile in profiles:
        for tool_name in profile.tools or ():
            if tool_name not in TOOL_REGISTRY:
                suggestion = suggest_closest_match(tool_name, TOOL_REGISTRY)
                raise SwarmError(f'{settings_key}.tools: there is no tool "{tool_name}".{suggestion}')
            required_role = TOOL_REGISTRY[tool_name].required_role
            if required_role and role not in (required_role, *TOOL_REGISTRY[tool_name].default_roles):
                restriction = ROLE_RESTRICTION_MESSAGES[required_role]
                raise SwarmError(f"{settings_key}.tools: {tool_name} is not allowed here. {restriction}")


def compact_schema(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` with its references to `definitions` inlined, and its token count reduced.

    Titles and defaults are removed, and a union is reduced to its last variant that is not null.
    """
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    if variants := [variant for variant in schema.get("anyOf", ()) if variant.get("type") != "null"]:
        schema = compact_schema(variants[-1], definitions) | schema
    compacted = {key: value for key, value in schema.items() if key not in _OMITTED_SCHEMA_KEYS}
    if "properties" in compacted:
        compacted["properties"] = {
            name: compact_schema(subschema, definitions) for name, subschema in compacted["properties"].items()
        }
    if "items" in compacted:
        compacted["items"] = compact_schema(compacted["items"], definitions)
    return compacted
