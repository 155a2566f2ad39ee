from unittest.mock import Mock

import pytest

from swarm_ray.blackboard.messages import PhaseRequest
from swarm_ray.pipeline.step_context import STEP_REGISTRY, StepContext, StepDefinition
from swarm_ray.schema.pipeline import Phase


@pytest.mark.parametrize("timeout_seconds", [None, 3600])
async def test_timeout_error_from_step_is_not_reported_as_phase_timeout(monkeypatch, timeout_seconds):
    async def raise_timeout_error(step):
        raise TimeoutError("lock timeout")

    definition = StepDefinition(raise_timeout_error, "leader", persists_on_resume=False, is_finalizer=False)
    monkeypatch.setitem(STEP_REGISTRY, "failing", definition)
    phase = Phase(name="a", step="failing", timeout_seconds=timeout_seconds)

    with pytest.raises(TimeoutError, match="lock timeout"):
        await StepContext(Mock(), PhaseRequest(key="a/0", phase=phase, round=0, outcomes={})).run_step()
