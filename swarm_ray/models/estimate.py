"""Estimates a plan's tokens, cost and duration before it runs."""

from collections.abc import Sequence

from msgspec import Struct

from swarm_ray.core.candidates import count_candidates
from swarm_ray.core.ledger import DEFAULT_CACHE_READ_WEIGHT, WARNING_USAGE_FRACTION
from swarm_ray.core.scheduler import compute_critical_path_seconds
from swarm_ray.models.prices import calculate_cost
from swarm_ray.schema.chat import TokenUsage
from swarm_ray.schema.plan import Task
from swarm_ray.schema.settings import ModelSpec, Price, Settings

# Means of 200 real coding-agent conversations, with old tool output stubbed. Tokens include cache reads.
TOKENS_PER_TASK = 650_000
TURNS_PER_TASK = 30
SECONDS_PER_TASK = 290
OUTPUT_TOKEN_FRACTION = 0.02
CACHED_TOKEN_FRACTION = 0.88
CACHE_READ_PRICE_FRACTION = 0.1
# For a model without a price: cache reads at 0.1 of the input price, and cache writes at 1.25.
DEFAULT_CACHE_MISS_PENALTY = 1.25 / CACHE_READ_PRICE_FRACTION - 1


class PlanEstimate(Struct, frozen=True):
    tokens: int
    usd: float | None
    seconds: float

    def get_budget_warning(self, settings: Settings) -> str | None:
        """Return a warning if the estimate exceeds `WARNING_USAGE_FRACTION` of a budget limit."""
        budget = settings.budget
        threshold = f"{WARNING_USAGE_FRACTION:.0%}"
        discount = CACHED_TOKEN_FRACTION * (1 - DEFAULT_CACHE_READ_WEIGHT) if budget.is_default else 0
        tokens = round(self.tokens * (1 - discount))
        if budget.tokens and tokens > WARNING_USAGE_FRACTION * budget.tokens:
            return f"The estimate, {tokens:,} tokens, is over {threshold} of the budget ({budget.tokens:,})."
        if budget.usd and self.usd and self.usd > WARNING_USAGE_FRACTION * budget.usd:
            return f"The estimate, ${self.usd:.2f}, is over {threshold} of the budget (${budget.usd:.2f})."
        return None


def estimate_cost(tokens: int, price: Price | None) -> float | None:
    """Return the estimated cost of `tokens` in US dollars, or None if `price` is unknown."""
    if price is None:
        return None
    cached_price = price.input * CACHE_READ_PRICE_FRACTION if price.cached_input is None else price.cached_input
    mean_price = (
        price.output * OUTPUT_TOKEN_FRACTION
        + cached_price * CACHED_TOKEN_FRACTION
        + price.input * (1 - OUTPUT_TOKEN_FRACTION - CACHED_TOKEN_FRACTION)
    )
    return tokens * mean_price / 1e6


def compute_cache_miss_penalty(spec: ModelSpec) -> float:
    """Return the extra cost of writing a token to the model's cache, as a multiple of the cost of reading it."""
    token_count = 10_000
    read_cost = calculate_cost(spec, TokenUsage(token_count, cached=token_count))
    write_cost = calculate_cost(spec, TokenUsage(token_count, cache_written=token_count))
    return (write_cost - read_cost) / read_cost if read_cost and write_cost else DEFAULT_CACHE_MISS_PENALTY


def estimate_plan(
    tasks: Sequence[Task], slots: int, price: Price | None, settings: Settings | None = None
) -> PlanEstimate:
    """Return the estimate for `tasks`. `settings` supplies the default number of candidates."""
    settings = settings or Settings.model_construct()
    tokens = sum(_estimate_task_tokens(task) * count_candidates(task, settings) for task in tasks if task.needs_model)
    critical_path_seconds = max(
        compute_critical_path_seconds({task.name: task for task in tasks}, SECONDS_PER_TASK).values(), default=0
    )
    seconds_per_slot = sum(task.estimated_seconds or SECONDS_PER_TASK for task in tasks) / slots
    return PlanEstimate(tokens, estimate_cost(tokens, price), max(critical_path_seconds, seconds_per_slot))


def _estimate_task_tokens(task: Task) -> int:
    iteration_count = task.max_iterations if task.task_type == "loop" else 1
    return iteration_count * (TOKENS_PER_TASK + TURNS_PER_TASK * len(task.description) // 4)
