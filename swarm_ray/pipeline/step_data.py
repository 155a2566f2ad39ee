"""Typed access to `StepResult.data`.

Each step declares a `StepData` subclass for what it writes. `ControlData` and `SharedData` are read-only views of the
fields that the engine and later steps read from any step. Field names are the stored keys: stored runs, artifacts,
reports and users' templates depend on them.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import Issue, StepResult
from swarm_ray.verification.test_reports import list_failing_tests

MAX_RECORDED_TESTS = 50

Complexity = Literal["simple", "medium", "complex"]
# A task as `model_dump(exclude_defaults=True)` stores it.
type SerializedTask = dict[str, Any]


class StepData(BaseModel):
    """Base class of stored step data. Only fields that were set are stored, and unknown keys are ignored on load."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def from_result(cls, result: StepResult) -> Self:
        return cls.model_validate(result.data)

    def to_result(self, issues: Iterable[Issue] = ()) -> StepResult:
        return StepResult(issues=tuple(issues), data=self.model_dump(mode="json"))

    @model_serializer(mode="wrap")
    def _omit_unset_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit defaults, which would override an earlier phase's value of the same key in `SharedData`."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


class CheckRecord(StepData):
    """A stored `CheckResult`. `task` owns it, and `counts` and `failing_tests` summarize its test report."""

    command: str
    exit_code: int
    output: str = ""
    seconds: float = 0
    missing_tool: str = ""
    task: str = ""
    counts: dict[str, int] | None = None
    failing_tests: tuple[str, ...] = ()

    @classmethod
    def from_check(cls, check: ev.CheckResult, task_name: str = "") -> Self:
        tests = check.tests
        return cls(
            command=check.command,
            exit_code=check.exit_code,
            output=check.output,
            seconds=check.seconds,
            missing_tool=check.missing_tool,
            task=task_name,
            counts={"passed": tests.passed, "failed": tests.failed, "skipped": tests.skipped} if tests else None,
            failing_tests=tuple(list_failing_tests(check))[:MAX_RECORDED_TESTS],
        )


class CheckFailure(StepData):
    """A check that blocks the gate. `culprit` names the task whose merge broke it, and `diff` is that merge."""

    desc: str
    task: SerializedTask
    culprit: str | None = None
    diff: str = ""
    was_failing: bool = False


class ControlData(StepData):
    """The fields of one phase's result that the engine reads."""

    answer: str = ""  # The goal was only a question, so the remaining phases are skipped.
    pipeline: str = ""  # The pipeline that the leader selected.
    complexity: Complexity | None = None
    gated: str | None = None  # The commit that the gate checked.
    unmendable: bool = False  # A fix round cannot resolve the blocking issues.
    changed: bool = True  # A fix round changed the head commit or the amendments.
    given_up: bool = False  # No further fix round should start.
    lessons: tuple[str, ...] = ()
    text: str = ""  # The content of a non-JSON artifact.


class SharedData(StepData):
    """The fields that steps read from earlier phases."""

    answer: str = ""
    restatement: str = ""
    assumptions: tuple[str, ...] = ()
    acceptance: tuple[str, ...] = ()
    baseline: tuple[CheckRecord, ...] = ()
    checks: tuple[CheckRecord, ...] = ()
    score: float | None = None
    lessons: tuple[str, ...] = ()

    @classmethod
    def from_results(cls, results: Iterable[StepResult]) -> Self:
        """Merge `results`, oldest first, so that each field has its latest value."""
        return cls.model_validate({key: value for result in results for key, value in result.data.items()})
