"""The step registry, and the context in which one role runs one phase."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Concatenate

from msgspec.structs import replace
from pydantic import BaseModel, create_model

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import PhaseRequest
from swarm_ray.pipeline.conversations import PromptSource, open_role_conversation, run_agent
from swarm_ray.pipeline.step_data import SharedData
from swarm_ray.schema.pipeline import Phase, StepResult
from swarm_ray.schema.plan import StrictModel
from swarm_ray.schema.settings import RoleName
from swarm_ray.utils.deadline import Deadline

type StepFunction = Callable[Concatenate[StepContext, ...], Awaitable[StepResult]]


@dataclass(frozen=True)
class StepDefinition:
    """A registered step, and the role that runs it."""

    function: StepFunction
    role: RoleName
    persists_on_resume: bool  # A result with no blocking issue is reused when a failed run is resumed.
    is_finalizer: bool  # The step runs last, whether the run succeeded or failed.

    @cached_property
    def options_model(self) -> type[BaseModel]:
        """The model that validates a phase's `options`, built from the function's keyword parameters."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        fields: dict[str, Any] = {
            parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for parameter in parameters
        }
        return create_model("Options", __base__=StrictModel, **fields)


STEP_REGISTRY: dict[str, StepDefinition] = {}


def register_step[F: StepFunction](
    name: str, *, role: RoleName, persists_on_resume: bool = False, is_finalizer: bool = False
) -> Callable[[F], F]:
    """Register the decorated function as a step. Pipeline files and stored runs refer to it by `name`."""

    def register_function(function: F) -> F:
        STEP_REGISTRY[name] = StepDefinition(
            function=function, role=role, persists_on_resume=persists_on_resume, is_finalizer=is_finalizer
        )
        return function

    return register_function


async def run_phase(worker: WorkerContext, request: PhaseRequest) -> StepResult:
    """Return the phase's recorded result, or delegate the phase to the role that owns its step."""
    role = STEP_REGISTRY[request.phase.step].role
    if role != worker.identity.role:
        return await worker.blackboard.phases.delegate_phase(role, request)
    if (record := await worker.blackboard.run.get_record(request.key)) is not None:
        return StepResult.model_validate(record)
    return await StepContext(worker, request).run_step()


class StepContext:
    """One execution of a step.

    A step restarts after a crash or a pause, so it caches expensive work with `get_or_compute_record`.
    """

    def __init__(self, worker: WorkerContext, phase_request: PhaseRequest) -> None:
        self.worker = worker
        self.phase_request = phase_request
        self.deadline = Deadline()
        self._definition = STEP_REGISTRY[phase_request.phase.step]

    @cached_property
    def shared_data(self) -> SharedData:
        """The latest values that earlier phases produced."""
        return SharedData.from_results(self.phase_request.outcomes.values())

    async def run_step(self) -> StepResult:
        """Run the step and record its result. Pause the run if the phase's `timeout_seconds` expires."""
        phase = self.phase_request.phase
        options = dict(self._definition.options_model.model_validate(phase.options)) if phase.options else {}
        try:
            async with asyncio.timeout(phase.timeout_seconds) as timeout:
                self.deadline = Deadline(timeout)
                result = await self._definition.function(self, **options)
        except TimeoutError:
            if not self.deadline.is_expired:  # The step itself raised it.
                raise
            reason = f'The phase "{phase.name}" took longer than its {phase.timeout_seconds:g} seconds.'
            await self.worker.stop_run("paused", reason, "timeout")
        result = result.model_copy(update={"step": phase.step, "phase": phase.name})
        is_persistent = self._definition.persists_on_resume and not result.blockers
        await self.worker.blackboard.run.save_record(
            self.phase_request.key, result.model_dump(mode="json"), is_persistent
        )
        return result

    async def get_or_compute_record[M: BaseModel](
        self, name: str, model: type[M], compute: Callable[[], Awaitable[M]]
    ) -> M:
        """Return the value that this phase recorded under `name`, or call `compute` and record its result."""
        key = f"{self.phase_request.key}/{name}"
        if (record := await self.worker.blackboard.run.get_record(key)) is not None:
            return model.model_validate(record)
        value = await compute()
        await self.worker.blackboard.run.save_record(key, value.model_dump(mode="json"), False)
        return value

    def build_stable_id(self, suffix: str = "") -> str:
        """Return a conversation or question ID that is stable across reruns of the step.

        The ID changes when a failed run is retried.
        """
        return f"{self.worker.identity.role}/{self.worker.run_config.generation}/{self.phase_request.key}/{suffix}"

    async def run_conversation(
        self,
        prompt: PromptSource,
        tools: Sequence[str],
        *,
        required_tool: str = "",
        is_optional: bool = False,
        step_state: object = None,
        revision: int | None = None,
    ) -> object:
        """Open this phase's conversation, run it, and return its result tool's value or the model's final text.

        With `revision`, the conversation continues the history of every lower revision.
        Raises `AgentAbortedError` if the agent is stopped or never calls `required_tool`.
        """
        conversation_id = self.build_stable_id("" if revision is None else str(revision))
        previous_ids = [self.build_stable_id(str(number)) for number in range(revision or 0)]
        async with open_role_conversation(
            self.worker, conversation_id, is_optional=is_optional, deadline=self.deadline
        ) as conversation:
            conversation.is_read_only = self._definition.is_finalizer
            conversation.step_state = step_state
            return await run_agent(
                conversation, prompt, tools, required_tool=required_tool, previous_conversation_ids=previous_ids
            )

    async def dispatch_tasks(self) -> StepResult:
        """Delegate dispatch of the pending tasks to the PM, and return the result of that `execute` step."""
        phase = Phase(name=self.phase_request.phase.name, step="execute")
        request = replace(self.phase_request, key=f"{self.phase_request.key}/execute", phase=phase)
        return await run_phase(self.worker, request)
