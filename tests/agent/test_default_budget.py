"""Tests of the default budget and of the limits that override it."""

import pytest

from swarm_ray import SwarmError
from swarm_ray.config import load_settings
from swarm_ray.config.settings import apply_settings_edits
from swarm_ray.mcp.assistant import keep_default_limit
from swarm_ray.models.default_budget import apply_default_budget
from swarm_ray.schema.plan import Budget
from swarm_ray.schema.settings import DEFAULT_MONEY_BUDGET, DEFAULT_TOKEN_BUDGET, Settings

MODELS = {"priced": {"price": {"input": 3, "output": 15}}, "free": {"price": {"input": 0, "output": 0}}}


@pytest.fixture
def load_budget(tmp_path):
    def load_test_settings(stored_settings=None, **flags):
        model_options = {
            name: {"base_url": "http://localhost/v1"} | MODELS.get(name, {}) for name in (*MODELS, "other")
        }
        environ = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
        settings = load_settings({"models": model_options} | flags, tmp_path, environ, stored_settings=stored_settings)
        return apply_default_budget(settings).budget

    return load_test_settings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"model": "priced"}, Budget(usd=20, is_default=True)),
        ({"model": "other"}, Budget(tokens=10_000_000, is_default=True)),
        ({"model": "priced", "budget": {}}, DEFAULT_MONEY_BUDGET),
        ({"model": "priced", "roles": {"auditor": {"model": "free"}}}, DEFAULT_MONEY_BUDGET),
        ({"model": "priced", "roles": {"auditor": {"model": "other"}}}, DEFAULT_TOKEN_BUDGET),
        ({"model": "free"}, DEFAULT_TOKEN_BUDGET),
        ({"model": "priced", "budget_usd": 2}, Budget(usd=2)),
        ({"model": "priced", "budget_tokens": 5}, Budget(tokens=5)),
    ],
)
def test_default_budget_depends_on_prices_unless_limit_is_set(load_budget, flags, expected):
    assert load_budget(**flags) == expected


@pytest.mark.parametrize(
    ("stored_budget", "flags", "expected"),
    [
        (DEFAULT_MONEY_BUDGET, {}, DEFAULT_MONEY_BUDGET),
        (DEFAULT_MONEY_BUDGET, {"model": "other"}, DEFAULT_TOKEN_BUDGET),
        (DEFAULT_MONEY_BUDGET, {"budget_usd": 40}, Budget(usd=40)),
        (DEFAULT_TOKEN_BUDGET, {"budget_tokens": 10**8}, Budget(tokens=10**8)),
        (Budget(tokens=2_000_000), {}, Budget(tokens=2_000_000)),
        (Budget(tokens=2_000_000), {"budget_usd": 5}, Budget(tokens=2_000_000, usd=5)),
    ],
)
def test_resume_keeps_user_limits_and_replaces_default(load_budget, stored_budget, flags, expected):
    stored_settings = Settings.model_validate_json(Settings(model="priced", budget=stored_budget).model_dump_json())

    assert load_budget(stored_settings, **flags) == expected


def test_task_file_edit_replaces_and_restores_default():
    file_values = {"budget": {"usd": 3}}

    limited_settings = apply_settings_edits(Settings(), {}, file_values, Settings(**file_values))
    restored_settings = apply_settings_edits(limited_settings, file_values, {}, Settings())

    assert limited_settings.budget == Budget(usd=3)
    assert restored_settings.budget == DEFAULT_TOKEN_BUDGET


def test_user_cannot_set_is_default(load_budget):
    with pytest.raises(SwarmError, match="is_default"):
        load_budget(budget={"tokens": 5, "is_default": True})


def test_token_limit_from_mcp_client_keeps_default_usd_limit():
    assert keep_default_limit(Budget(tokens=10**9), DEFAULT_MONEY_BUDGET) == Budget(tokens=10**9, usd=20)
