"""Event tags and field names are the storage format and appear in JSON output, so they must not change."""

from swarm_ray.schema import events as ev

FIELD_NAMES_BY_TAG = {
    "started": (
        "run_id plan settings snapshot ignore_rules sandbox guarantees pipeline "
        "plan_file plan_digest plan_settings background users_head continued_branch base base_branch "
        "held_out_commit withheld_patterns is_history_safe"
    ),
    "resumed": "plan settings retry replaces_checks plan_file plan_digest plan_settings held_out_commit",
    "ended": "status reason cause needs",
    "phase_started": "phase",
    "recorded": "key value lasting",
    "held_out_checked": "commit passed tested_tasks",
    "accepted": "commit",
    "delivered": "head old new paths branch modes deleted branch_commit pull_request",
    "undone": "",
    "asked": "key question",
    "answered": "key answer",
    "amended": (
        "grants setup_commands verification_commands commit rerun_setup removed_checks approved_paths test_command"
    ),
    "member_added": "name member",
    "noticed": "topic text task key",
    "briefed": "task skills",
    "tasks_added": "tasks origin depth",
    "task_changed": "task to",
    "task_removed": "task",
    "claimed": "task epoch node conversation model claim_kind candidate",
    "proposed": "task epoch work",
    "selected": "task epoch candidate scores",
    "checkpointed": "task epoch base commit message_count conflicts has_stash",
    "cancelled": "task reason",
    "returned": "task epoch setback work",
    "submitted": "task epoch work",
    "batch_updated": "commit tasks status",
    "merged": "task epoch parent commit",
    "published": "path parent commit",
    "completed": "task epoch work",
    "failed": "task error",
    "skipped": "task blocker",
    "diagnosed": "task failure hypothesis new_conversation",
    "reopened": "task attempts",
    "reserved": "call role model tokens usd tier task candidate",
    "settled": "call tokens usd basis task actions candidate",
    "sent": "to text via key",
    "seen": "reader counts",
    "noted": "text",
}


def test_event_tags_and_field_names_match_stored_format():
    actual = {
        event_type.__struct_config__.tag: set(event_type.__struct_encode_fields__)
        for event_type in ev.list_event_types(ev.Event)
    }

    assert actual == {tag: {"at", "by", *names.split()} for tag, names in FIELD_NAMES_BY_TAG.items()}


def test_attempt_result_field_names_match_stored_format():
    expected = (
        "base commit summary error checks changed dropped metrics extended_tests approved_paths is_history_rejected"
        " base_checks old_code_checks"
    )

    assert set(ev.AttemptResult.__struct_encode_fields__) == set(expected.split())
