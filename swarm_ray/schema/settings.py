"""Settings: the team, its models and its limits. They never contain an API key."""

from typing import Literal

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from swarm_ray.schema.external_agent import ExternalAgent
from swarm_ray.schema.mcp_server import McpServer
from swarm_ray.schema.plan import Budget, Candidates, Grants, ModelName, Resources, StrictModel, StringList

DEFAULT_MONEY_BUDGET = Budget(usd=20, is_default=True)
DEFAULT_TOKEN_BUDGET = Budget(tokens=10_000_000, is_default=True)
ALLOWABLE_PERMISSION_KINDS = (
    *Grants.model_fields,
    *("setup_commands", "rules", "protected_files", "uncommitted_files", "unpushed_commits"),
)

RoleName = Literal["leader", "pm", "executor", "auditor", "advisor", "monitor"]
ThinkingLevel = Literal["minimal", "low", "medium", "high"]
SandboxKind = Literal["auto", "bubblewrap", "landlock", "none"]
DeliveryMode = Literal["apply", "branch", "pr", "none"]


class Price(StrictModel):
    """US dollars per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(default=None, ge=0)


class ModelOptions(StrictModel):
    """One model's endpoint, limits and price."""

    base_url: str | None = None
    api_key_env: str | None = Field(default=None, description="The variable that holds its key.")
    max_output_tokens: int | None = Field(default=None, gt=0, description="Left out: adapted to the model.")
    context_tokens: int | None = Field(default=None, gt=0)
    tools: Literal["auto", "native", "text"] = "auto"
    images: bool = Field(default=True, description="False: it is sent no images, and works from the text alone.")
    price: Price | None = None
    max_concurrency: int | None = Field(default=None, gt=0, description="Calls at once, across the cluster.")
    requests_per_minute: float | None = Field(default=None, gt=0)
    timeout_seconds: float = Field(default=600, gt=0)


class ModelSpec(ModelOptions):
    """A model's name and options, resolved for one caller."""

    name: str
    thinking: ThinkingLevel | None = None

    @property
    def provider(self) -> str:
        """The key under which calls share rate limits: the base URL, or else the name's provider prefix."""
        return self.base_url or self.name.partition(":")[0]


class Tier(StrictModel):
    """A model with an optional share of the budget."""

    model: str
    share: float | None = Field(default=None, gt=0, le=1, description="Its cap, as a part of the budget.")


class AgentProfile(StrictModel):
    """The settings common to roles and named members. A member's values override its role's."""

    instructions: str = ""
    model: str | None = None
    tier: str | None = None
    thinking: ThinkingLevel | None = None
    tools: StringList | None = Field(default=None, description="Left out: the role's usual tools.")
    mcp_servers: dict[str, McpServer] = Field(default_factory=dict, description="Their tools are added to its own.")


class Role(AgentProfile):
    """Settings for every agent of one role."""

    prompt: str | None = Field(default=None, description="Replaces the role's built-in prompt.")
    dispatches: tuple[RoleName, ...] | None = Field(default=None, description="The roles that it may give work to.")
    share: float | None = Field(default=None, gt=0, le=1, description="Its cap, as a part of the budget.")
    resources: Resources | None = Field(default=None, description="Reserved for each of its actors.")


class Member(AgentProfile):
    """A named executor, which takes tasks by `assignee` and keeps its context across them."""

    agent: ExternalAgent | None = Field(default=None, description="Another program that does its tasks.")


class Settings(StrictModel):
    """The settings of a run, after all sources are merged."""

    model: str | None = None
    base_url: str | None = None
    models: dict[str, ModelOptions] = Field(default_factory=dict)
    tiers: dict[str, Tier] = Field(default_factory=dict)
    fallback_tier: str | None = Field(default=None, description="Serves while another tier's provider is down.")
    candidates: Candidates = Field(default=1, description="For a task that states none: a count, or a list of models.")
    escalate_to: ModelName | None = Field(default=None, description="The model that takes over a task after failures.")
    escalate_after: int = Field(default=1, gt=0, description="The number of failed attempts before that.")
    # The models that the plan's tasks name. The preflight checks set it.
    task_models: SkipJsonSchema[StringList] = ()
    roles: dict[RoleName, Role] = Field(default_factory=dict)
    members: dict[str, Member] = Field(default_factory=dict)
    pipeline: str | None = None
    mail: Literal["direct", "through_pm"] = Field(default="direct", description="Between leader and executors.")
    slots: int = Field(default=8, gt=0, le=4096)
    merge_window: int = Field(default=64, gt=0, description="Changes that the merge queue tests at once. 1: in turn.")
    budget: Budget = Field(default_factory=lambda: DEFAULT_TOKEN_BUDGET)
    resources: Resources | None = Field(default=None, description="The quota of a task that states none.")
    max_turns: int = Field(default=200, gt=0, description="Model calls in one attempt.")
    pass_score: int = Field(default=80, ge=0, le=100)
    skills: StringList = Field(default=(), description="Further directories of skills.")
    sandbox: SandboxKind = "auto"
    network: bool = False
    test_command: str | None = Field(
        default=None, description='The test suite, compared with the snapshot. Left out: detected for a goal. "": none.'
    )
    mutation: bool | None = Field(
        default=None, description="Find the changed lines that no check notices. Left out: only for a goal."
    )
    mutation_seconds: float | None = Field(
        default=None, gt=0, description="For all mutants. Left out: a quarter of the tasks' time, and at least 60."
    )
    rerun_setup: bool = Field(default=False, description="Run setup again when a task changes a manifest.")
    copy_checkouts: bool = Field(default=False, description="Give each checkout its own files instead of an overlay.")
    deliver: DeliveryMode = "apply"
    branch: str | None = Field(default=None, description="The name of the branch. Left out: swarm/RUN.")
    address: str | None = None
    keep_cluster: bool = False
    max_executors: int = Field(default=32, gt=0, description="Executor actors of one run, on all nodes.")
    node_wait_seconds: float | None = Field(
        default=None, ge=0, description="For a node that fits a task. Left out: 600 if one can come, else 0."
    )
    yes: bool = False
    trust_plan: bool = Field(default=True, description="False if a model wrote the tasks: they then unprotect nothing.")
    allow: StringList = Field(default=(), description="The kinds of request that need no approval.")

    @field_validator("allow")
    @classmethod
    def _validate_permission_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        for kind in kinds:
            if kind not in ALLOWABLE_PERMISSION_KINDS:
                raise ValueError(f'"{kind}" is not one of {", ".join(ALLOWABLE_PERMISSION_KINDS)}')
        return kinds

    @field_validator("budget")
    @classmethod
    def _replace_empty_budget(cls, budget: Budget) -> Budget:
        return budget if budget.tokens or budget.usd else DEFAULT_TOKEN_BUDGET

    def get_role(self, name: RoleName) -> Role:
        return self.roles.get(name) or Role()

    def build_model_spec(self, name: str, thinking: ThinkingLevel | None = None) -> ModelSpec:
        """Return the spec of the model `name`.

        The top-level `base_url` applies to the default model, and to a task's model with no provider prefix or URL.
        """
        options = dict(self.models.get(name) or ModelOptions())
        if name == self.model and self.base_url:
            options["base_url"] = self.base_url
        elif self.base_url and not options["base_url"] and ":" not in name and name in self._list_task_model_names():
            default_options = self.models.get(self.model or "") or ModelOptions()
            options |= {"base_url": self.base_url, "api_key_env": options["api_key_env"] or default_options.api_key_env}
        return ModelSpec(name=name, thinking=thinking, **options)

    @property
    def remote_address(self) -> str | None:
        """The address of the cluster to join, or None if the run uses a local one."""
        return None if self.address == "local" else self.address or None

    @property
    def model_names(self) -> list[str]:
        """The distinct names of all models that the run could call."""
        profiles: list[Tier | AgentProfile] = [*self.tiers.values(), *self.roles.values(), *self.members.values()]
        names = [self.model, *(profile.model for profile in profiles), *self._list_task_model_names()]
        return [name for name in dict.fromkeys(names) if name]

    def _list_task_model_names(self) -> list[str | None]:
        return [*(self.candidates if isinstance(self.candidates, tuple) else ()), self.escalate_to, *self.task_models]
