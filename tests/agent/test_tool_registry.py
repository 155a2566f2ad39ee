"""Tool names appear in users' settings and in stored transcripts, so they must not change."""

from dataclasses import dataclass
from importlib import import_module
from unittest.mock import Mock

from swarm_ray.agent.tools.base import TOOL_REGISTRY, ConversationContext


def test_built_in_tool_names_are_stable():
    import_module("swarm_ray.pipeline.engine")

    assert sorted(TOOL_REGISTRY) == [
        "approve_design",
        "ask_user",
        "dag_create",
        "diagnose",
        "edit_file",
        "fetch_url",
        "keep_as_it_is",
        "list_files",
        "post_note",
        "read_file",
        "read_output",
        "report_blocked",
        "request_access",
        "run_command",
        "search",
        "send_message",
        "submit_analysis",
        "submit_answer",
        "submit_lessons",
        "submit_prd",
        "submit_review",
        "submit_summary",
        "task_cancel",
        "task_create",
        "task_edit",
        "task_list",
        "task_status",
        "write_file",
    ]


def test_step_state_is_returned_only_for_its_own_type():
    @dataclass
    class ReviewState:
        pass

    state = ReviewState()
    conversation = ConversationContext(Mock(), Mock(), Mock(), step_state=state)

    assert conversation.find_step_state(ReviewState) is state
    assert conversation.find_step_state(int) is None
