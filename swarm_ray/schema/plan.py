"""The plan: the work that the user or the leader requests. These classes also define its JSON Schema."""

from operator import not_
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)
from pydantic.json_schema import SkipJsonSchema

MAX_CANDIDATES = 16


def _coerce_to_sequence(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str | int) else value


def _validate_candidates(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate `value`, with one error in place of one for each member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"a count from 1 to {MAX_CANDIDATES}, or a list of up to that many models") from None


ModelName = Annotated[str, Field(pattern=r"^[^\x00-\x20\x7f]+$")]
Candidates = Annotated[
    Annotated[int, Field(ge=1, le=MAX_CANDIDATES)]
    | Annotated[tuple[ModelName, ...], Field(min_length=1, max_length=MAX_CANDIDATES)],
    WrapValidator(_validate_candidates),
]
StringList = Annotated[tuple[str, ...], BeforeValidator(_coerce_to_sequence, json_schema_input_type=str | list[str])]
Port = Annotated[int, Field(ge=1, le=65535)]
PortList = Annotated[tuple[Port, ...], BeforeValidator(_coerce_to_sequence, json_schema_input_type=Port | list[Port])]
Priority = Literal["P0", "P1", "P2"]


class StrictModel(BaseModel):
    """An immutable input model that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        use_attribute_docstrings=False,
    )


class Grants(StrictModel):
    """What commands may access outside their own checkout. Only the user can grant these."""

    network: bool = Field(default=False, description="Commands may use the network.")
    host_ports: PortList = Field(default=(), description="Ports on localhost that commands reach, one task at a time.")
    env: dict[str, str] = Field(default_factory=dict, description="Variables set for commands.")
    pass_env: StringList = Field(default=(), description="Names of your variables that commands are given.")
    expose: StringList = Field(default=(), description="Ignored files, such as .env, that commands may read.")

    def merge_grants(self, other: Grants) -> Grants:
        """Return the union of both grants. Where both set a variable, `other` takes precedence."""
        return Grants(
            network=self.network or other.network,
            host_ports=tuple(dict.fromkeys(self.host_ports + other.host_ports)),
            env=self.env | other.env,
            pass_env=tuple(dict.fromkeys(self.pass_env + other.pass_env)),
            expose=tuple(dict.fromkeys(self.expose + other.expose)),
        )


class Resources(StrictModel):
    """A quota. Any further key is a Ray custom resource."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    cpus: float | None = Field(default=None, gt=0)
    gpus: float | None = Field(default=None, gt=0)
    memory: ByteSize | None = Field(default=None, description='Bytes, or a size such as "512MiB".')
    processes: int | None = Field(default=None, gt=0)


class Budget(StrictModel):
    """Limits on model usage, in tokens and in US dollars."""

    tokens: int | None = Field(default=None, gt=0)
    usd: float | None = Field(default=None, gt=0)
    # True if the user has set no limit. `tokens` then counts a cache read as a fraction of a token.
    is_default: SkipJsonSchema[bool] = Field(default=False, exclude_if=not_)


class Task(Grants):
    """A unit of work for a model or a shell, with its dependencies, write scope and checks."""

    name: str = Field(min_length=1, description="Unique in the plan.")
    description: str = Field(default="", description="Work for a model.")
    command: str = Field(default="", description="Work for a shell, with no model.")
    blocked_by: StringList = Field(default=(), description="Names of the tasks that must complete first.")
    expected_artifacts: StringList = Field(default=(), description="Paths that must exist afterwards.")
    writable_files: StringList | None = Field(
        default=None, description="Files, directories or globs that it may change. Left out: anything not protected."
    )
    also_writable: StringList = Field(
        default=(), description="Protected files, such as tests, that it may change too. They do not narrow its scope."
    )
    read_only_files: StringList = Field(default=(), description="Given to the executor to read first; never changed.")
    verification_commands: StringList = Field(default=(), description="Checks: all must exit with 0.")
    recheck: bool | None = Field(default=None, description="The final gate runs the checks again. Left out: true.")
    locks: StringList = Field(default=(), description="Names of resources that one task or check uses at a time.")
    task_type: Literal["regular", "gate", "loop"] = "regular"
    max_iterations: int = Field(default=5, gt=0, description="For a loop.")
    exit_condition: str = Field(default="", description='For a loop, such as "rmse < 5000".')
    objective: str = Field(default="", description='For a loop: "minimize NAME" or "maximize NAME". The best is kept.')
    priority: Priority = "P1"
    estimated_seconds: float | None = Field(default=None, ge=0)
    assignee: str | None = Field(default=None, description='A named member, or "advisor". Left out: any executor.')
    max_attempts: int = Field(default=3, gt=0)
    model: ModelName | None = Field(default=None, description="Left out: that of its member or role.")
    escalate_to: ModelName | None = Field(default=None, description="The model that takes over after failures.")
    escalate_after: int | None = Field(default=None, gt=0, description="The number of failed attempts before that.")
    candidates: Candidates | None = Field(
        default=None, description="Conversations at once, of which one is merged: a count, or a list of models."
    )
    timeout_seconds: float = Field(
        default=3600, gt=0, description="For the model's work in one attempt, for the command, and for each check."
    )
    resources: Resources | None = None

    @property
    def needs_model(self) -> bool:
        return bool(self.description) and not self.command and self.task_type != "gate"

    @property
    def model_names(self) -> tuple[str, ...]:
        """The models that this task's own fields name."""
        candidate_names = self.candidates if isinstance(self.candidates, tuple) else ()
        return tuple(filter(None, (self.model, *candidate_names, self.escalate_to)))

    @property
    def declared_writable_paths(self) -> tuple[str, ...]:
        """The path patterns that can override write protection."""
        return (self.writable_files or ()) + self.also_writable

    @property
    def is_rechecked(self) -> bool:
        """Whether the final gate runs this task's checks again."""
        return self.recheck is not False


class HeldOut(StrictModel):
    """Checks at the final gate, with files that no model can read. A model learns only that they failed."""

    files: StringList = Field(default=(), description="Files, directories or globs, in the workspace or outside it.")
    commands: StringList = Field(description="All must exit with 0.")
    fix_rounds: int = Field(default=2, ge=0, description="How many failures are reported to a model, to be fixed.")
    timeout_seconds: float = Field(default=3600, gt=0, description="For each command.")
    allow_copies: bool = Field(default=False, description="Start even if a readable file has a held-out file's text.")

    @field_validator("files", "commands")
    @classmethod
    def _reject_blank_values(cls, values: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if (info.field_name == "commands" and not values) or any("\0" in text or not text.strip() for text in values):
            raise ValueError("one or more strings that are not blank and have no NUL")
        return values


class Plan(Grants):
    """A goal, a list of tasks or both, with the commands and grants that all tasks share."""

    goal: str = Field(default="", description="What the work is for. With no tasks, the leader plans it.")
    images: StringList = Field(default=(), description="Image files, relative to this file, that every model is shown.")
    tasks: tuple[Task, ...] = ()
    workspace: str | None = Field(default=None, description="Relative to this file. Left out: the current directory.")
    setup_commands: StringList = Field(default=(), description="Run once per machine, with the network.")
    verification_commands: StringList = Field(default=(), description="The final gate.")
    held_out: HeldOut | None = None
    acceptance: StringList = Field(default=(), description="Criteria by which the auditor reviews the result.")
    assumptions: StringList = Field(default=(), description="Choices that the auditor and the report are told of.")
    budget: Budget | None = None
    pipeline: str | None = Field(default=None, description="A pipeline's name, or the path of its file.")
    rules: StringList = Field(default=(), description="Files or URLs that are read before each task and outrank it.")

    def merge_setup_commands(self, commands: tuple[str, ...]) -> tuple[str, ...]:
        """Return the plan's setup commands, followed by those in `commands` that it lacks."""
        return (*self.setup_commands, *(command for command in commands if command not in self.setup_commands))
