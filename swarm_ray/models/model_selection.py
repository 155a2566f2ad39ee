"""Selects the models for a role or team member."""

from collections.abc import Iterable
from dataclasses import dataclass

from swarm_ray import models
from swarm_ray.core.candidates import select_model_name
from swarm_ray.core.ledger import CHEAP_TIER, BillingRoute
from swarm_ray.schema.plan import Task
from swarm_ray.schema.settings import AgentProfile, ModelSpec, Price, RoleName, Settings
from swarm_ray.utils.errors import RefusedError

type ModelCandidates = tuple[tuple[ModelSpec, str], ...]


@dataclass(frozen=True)
class RoutingInfo:
    """A model's billing route and context window, shared by the conversations of one worker.

    `cache_miss_penalty` is the extra cost of a cache write, as a multiple of the cost of a cache read.
    """

    route: BillingRoute
    context_window: int | None
    cache_miss_penalty: float


def select_model_candidates(
    settings: Settings, role: RoleName, member: str | None = None, model: str = ""
) -> ModelCandidates:
    """Return (model, tier) pairs: the primary model, then the cheap and fallback tiers if they are configured.

    `model` overrides that of `role` and `member`. The result is empty if no model is configured.
    """
    profiles = [*filter(None, [settings.members.get(member or "")]), settings.get_role(role)]
    thinking = next((profile.thinking for profile in profiles if profile.thinking), None)
    if model:
        profiles.insert(0, AgentProfile(model=model))
    model_profile = next((profile for profile in profiles if profile.model or profile.tier), profiles[-1])
    name = model_profile.model or (settings.tiers[model_profile.tier].model if model_profile.tier else settings.model)
    if name is None:
        return ()
    tier = model_profile.tier or next(
        (tier for tier, tier_config in settings.tiers.items() if tier_config.model == name), ""
    )
    alternative_tiers = (
        tier_name
        for tier_name in (CHEAP_TIER, settings.fallback_tier)
        if tier_name and tier_name in settings.tiers and tier_name != tier
    )
    alternatives = (
        (settings.build_model_spec(settings.tiers[tier_name].model), tier_name)
        for tier_name in dict.fromkeys(alternative_tiers)
    )
    return (settings.build_model_spec(name, thinking), tier), *alternatives


def select_task_model(settings: Settings, task: Task, candidate: int = 1) -> ModelSpec | None:
    """Return the model with which `candidate` starts `task`, or None if no model is configured."""
    role: RoleName = "advisor" if task.assignee == "advisor" else "executor"
    choices = select_model_candidates(settings, role, task.assignee, select_model_name(task, settings, candidate, 0))
    return choices[0][0] if choices else None


def require_configured_models(settings: Settings, tasks: Iterable[Task]) -> None:
    """Raise `RefusedError` if one of `tasks` names a model that is not among the `model_names` of `settings`.

    A model determines where source code and API keys are sent, so only the user's settings and plan can add one.
    """
    for task in tasks:
        for name in task.model_names:
            if name not in settings.model_names:
                raise RefusedError(
                    f'Task "{task.name}" names the model "{name}", which the user has not configured. '
                    f"Choose from: {', '.join(settings.model_names) or 'none'}."
                )


def get_executor_price(settings: Settings) -> Price | None:
    candidates = select_model_candidates(settings, "executor")
    return models.get_max_price(candidates[0][0]) if candidates else None
