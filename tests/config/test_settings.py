import pytest

from swarm_ray.config import has_consent, load_plan, load_settings, record_consent, trust_workspace
from swarm_ray.utils.errors import SwarmError


@pytest.fixture
def environ(tmp_path):
    (tmp_path / "home/.config/swarm-ray").mkdir(parents=True)
    return {"HOME": str(tmp_path / "home")}


@pytest.fixture
def load_from_files(tmp_path, environ):
    def write_and_load_settings(workspace_yaml="", user_yaml="", flags=(), **options):
        (tmp_path / "swarm.yaml").write_text(workspace_yaml)
        (tmp_path / "home/.config/swarm-ray/config.yaml").write_text(user_yaml)
        return load_settings(dict(flags), tmp_path, environ, **options)

    return write_and_load_settings


def test_settings_sources_apply_in_precedence_order(load_from_files, tmp_path, environ):
    (tmp_path / "t.yaml").write_text("{goal: g, slots: 3, max_turns: 3, pass_score: 3, budget: {usd: 3}}")
    environ |= {"SWARM_SLOTS": "2", "SWARM_MAX_TURNS": "2"}
    flags = {"slots": 1, "max_turns": None}
    settings = load_from_files(
        "{pass_score: 4, deliver: none}", "deliver: branch", flags, plan_file=load_plan(tmp_path / "t.yaml")
    )
    assert settings.slots == 1
    assert settings.max_turns == 2
    assert settings.pass_score == 3
    assert settings.deliver == "none"
    assert settings.budget.tokens is None
    assert settings.budget.usd == 3


def test_base_url_applies_only_to_its_own_model(load_from_files):
    user_yaml = "{model: a, base_url: 'http://127.0.0.1:1', roles: {pm: {model: a}}}"
    settings = load_from_files(user_yaml=user_yaml, flags={"model": "b"})
    assert settings.build_model_spec("b").base_url is None
    assert settings.build_model_spec("a").base_url == "http://127.0.0.1:1"


def test_model_and_url_flags_override_every_role(load_from_files):
    settings = load_from_files(flags={"preset": "six-agent", "model": "m", "base_url": "http://127.0.0.1:1"})
    assert settings.model_names == ["m"]
    assert settings.pipeline == "six-phase"
    assert settings.tiers["3"].share == 0.001


def test_only_flags_override_stored_settings(load_from_files, environ):
    stored = load_from_files(user_yaml="{preset: six-agent, resources: {memory: 1MiB, tpu: 1}}")
    environ["SWARM_SLOTS"] = "2"
    assert load_from_files("sandbox: none", stored_settings=stored) == stored
    assert load_from_files(flags={"budget_tokens": 5}, stored_settings=stored).budget.tokens == 5


SENSITIVE_SETTINGS = [
    "base_url: http://127.0.0.1:1",
    "model: openai:x",
    "models: {m: {api_key_env: SECRET}}",
    "roles: {pm: {model: x}}",
    "tiers: {0: {model: x}}",
    "members: {a: {model: x}}",
    "preset: six-agent",
    "address: auto",
    "network: on",
    "rerun_setup: true",
    "yes: true",
    "allow: [protected_files]",
    "skills: ..",
    "sandbox: none",
]


@pytest.mark.parametrize("text", SENSITIVE_SETTINGS)
def test_sensitive_workspace_setting_requires_trust(load_from_files, tmp_path, environ, text):
    with pytest.raises(SwarmError, match="swarm-ray trust"):
        load_from_files(text)
    assert len(trust_workspace(tmp_path, environ)) == 1
    assert load_from_files(text) != load_from_files()


def test_approved_values_are_listed_with_schema_types(tmp_path, environ):
    agent = "{name: codex, metered: no, env: {DEBUG: true}}"
    (tmp_path / "swarm.yaml").write_text(
        f"{{network: true, yes: on, preset: six-agent, members: {{a: {{agent: {agent}}}}}}}"
    )
    assert trust_workspace(tmp_path, environ) == [
        'members.a.agent: {"name": "codex", "env": {"DEBUG": "true"}, "metered": false}',
        "network: true",
        'preset: "six-agent"',
        "yes: true",
    ]


def test_approval_covers_only_approved_values(load_from_files):
    declined = load_from_files("{sandbox: none, slots: 2}", approve=lambda question: False)
    assert declined.sandbox == "auto"
    assert declined.slots == 2
    load_from_files("sandbox: none", approve=lambda question: 'sandbox: "none"' in question)
    assert load_from_files("{sandbox: none, slots: 3}").sandbox == "none"
    with pytest.raises(SwarmError, match="trust"):
        load_from_files("{sandbox: none, network: true}", flags={"yes": True})


def test_overridden_values_and_explicit_config_need_no_approval(load_from_files, tmp_path):
    assert (
        load_from_files("{model: a, base_url: 'http://127.0.0.1:1', network: no}", flags={"model": "b"}).base_url
        is None
    )
    assert load_from_files("sandbox: none", config_path=tmp_path / "swarm.yaml").sandbox == "none"


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("slot: 1", 'Did you mean "slots"'),
        ("roles: {auditer: {}}", 'Did you mean "auditor"'),
        ("roles: {pm: {tier: fast}}", "no such tier"),
        ("tiers: {a: {share: 0.5}}", 'no "tiers.a.model"'),
        ("members: {leader: }", "reserved"),
        ("preset: six", "six-agent"),
        ("base_url: localhost:1", "needs a URL"),
    ],
)
def test_settings_error_names_file_and_key(load_from_files, text, expected_error):
    with pytest.raises(SwarmError, match=f"config.yaml: .*{expected_error}"):
        load_from_files(user_yaml=text)


def test_consent_is_recorded_by_name(environ):
    record_consent("unconfined", environ)
    assert has_consent("unconfined", environ)
    assert not has_consent("other", environ)
