import json
import re

import pytest

from swarm_ray.config import load_plan
from swarm_ray.utils.errors import SwarmError

KIRO_PLAN = """\
# Implementation Plan

Use only the standard library.

- [x] 1. Create the package
  - _Requirements: 1.1_

- [ ] 2. Store orders
  - [ ] 2.1 Write the model
    - Fields: id, total
    - _Requirements: 2.1_
  - [ ]* 2.2 Write property tests
  - [ ] 2.3 Write the repository
- [ ] 3. Add the route
  - Return 404 for an unknown id
"""
OPENSPEC_PLAN = """\
## 1. Storage

- [x] 1.1 Add the table
- [ ] 1.2 Write the migration

## 2. API

- [ ] 2.1 Add the route
- [ ] 2.2 Document it
"""
PLAIN_PLAN = """\
# To do

- [x] Create the package
- [ ] Write the parser
- [ ] Write the printer
"""
VARIANTS = {
    "CRLF and byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "asterisk bullets": lambda text: text.replace("- [", "* ["),
    "plus bullets and capital X": lambda text: text.replace("- [", "+ [").replace("[x]", "[X]"),
    "ordered list": lambda text: text.replace("- [", "1. ["),
    "empty box": lambda text: text.replace("[ ]", "[]"),
    "no-break spaces": lambda text: text.replace("- [ ] ", "-\xa0[\xa0]\xa0"),
    "in progress": lambda text: text.replace("[ ]", "[-]"),
    "tabs": lambda text: text.replace("  ", "\t"),
    "four spaces": lambda text: text.replace("  ", "    "),
    "trailing spaces, no final newline": lambda text: text.replace("\n", "  \n").rstrip(),
    "blank lines": lambda text: text.replace("\n- ", "\n\n- "),
    "bold number": lambda text: re.sub(r"\] ([\d.]+) ", r"] **\1** ", text),
    "bold line": lambda text: re.sub(r"\] ([\d.]+ .*)", r"] **\1**", text),
    "escaped by a formatter": lambda text: text.replace("]*", "]\\*"),
    "unindented subtasks": lambda text: re.sub(r"(?m)^  (- \[)", r"\1", text),
    "blockquote": lambda text: re.sub(r"(?m)^", "> ", text),
    "commented item": lambda text: text + "<!--\n- [ ] 9. Abandoned\n-->\n",
}


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, name="tasks.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return load_plan(tmp_path / name)

    return write_and_load


def get_dependencies(plan_file):
    return {task.name.split()[0]: [name.split()[0] for name in task.blocked_by] for task in plan_file.plan.tasks}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (KIRO_PLAN, {"2.1": [], "2.3": ["2.1"], "3": ["2.3"]}),
        (OPENSPEC_PLAN, {"1.2": [], "2.1": ["1.2"], "2.2": ["2.1"]}),
        (PLAIN_PLAN, {"2": [], "3": ["2"]}),
        ("## A\n- [ ] 1. Parse\n## B\n- [ ] 1. Print\n", {"1": [], "1-2": ["1"]}),
        ("- [ ] 1. Parse\n  - Accept tabs\n- [ ] 1.1 Test it\n", {"1": [], "1.1": ["1"]}),
        ("- [x] Parse\n  - [x] numbers\n  - [ ] strings\n- [a](b) is a link\n", {"1": []}),
        ("````md\n```\n- [ ] An example\n```\n````\n- [ ] Parse\n", {"1": []}),
    ],
    ids=["kiro", "openspec", "plain", "restarted numbers", "parent with details", "open step", "code block"],
)
def test_open_items_become_tasks_in_file_order(load_text, text, expected):
    assert get_dependencies(load_text(text)) == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants_give_the_same_tasks(load_text, variant):
    for text in (KIRO_PLAN, OPENSPEC_PLAN, PLAIN_PLAN):
        assert load_text(VARIANTS[variant](text)).plan == load_text(text).plan


def test_task_is_told_its_specification_parent_and_notes(load_text, tmp_path):
    (directory := tmp_path / ".kiro/specs/orders").mkdir(parents=True)
    (directory / "design.md").touch()

    plan_file = load_text(KIRO_PLAN, ".kiro/specs/orders/tasks.md")

    task = plan_file.plan.tasks[0]
    assert task.name == "2.1 Write the model"
    for text in (".kiro/specs/orders/design.md", "- Fields: id, total", "Store orders", "only the standard library"):
        assert text in task.description
    assert plan_file.notes == ('Left out, because they are marked optional with *: "2.2".',)


def test_kiro_waves_run_together(load_text):
    graph = json.dumps({"waves": [{"id": 0, "tasks": ["1", "2.1", "3"]}, {"tasks": ["2.2"]}, {"tasks": ["2.3"]}]})
    text = f"{KIRO_PLAN}- [ ] 4. Checkpoint\n\n## Task Dependency Graph\n\n```\n1 -> 2\n```\n```json\n{graph}\n```\n"

    assert get_dependencies(load_text(text)) == {"2.1": [], "2.3": ["2.1", "3"], "3": [], "4": ["2.1", "2.3", "3"]}


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("# Plan\n\nFirst: do this: then that\n", "has no checklist items"),
        ("# Plan\n\n- Parse\n- Print\n", "has no checklist items"),
        ("- [x] Parse\n", "has no open tasks"),
        ("- [ ] Parse\n- [ ]Print\n", "line 2: has a box that is not a list item"),
        ("- [ ] Parse\n-[ ] Print\n", "line 2: has a box that is not a list item"),
        ("- [ ] Parse\n```\ncode\n- [ ] Print\n", "line 2: has a code block that is never closed"),
        ('- [ ] 1. Parse\n# Graph\n```json\n{"waves": [\n}\n```\n', "line 5, column 1: bad JSON"),
    ],
)
def test_invalid_checklist_error_states_cause(load_text, text, expected_error):
    with pytest.raises(SwarmError, match=expected_error):
        load_text(text)


def test_indented_box_below_plain_bullet_is_not_step_of_earlier_task(load_text):
    plan_file = load_text("- [x] Parse\n\n## Output\n- Phase 2\n  - [ ] Print\n  - [ ] Document\n")

    assert get_dependencies(plan_file) == {"2": [], "3": ["2"]}


def test_first_wave_waits_for_unlisted_task_above_it(load_text):
    graph = '# Graph\n```json\n{"waves": [{"tasks": ["2", "3"]}]}\n```\n'

    plan_file = load_text(f"- [ ] 1. Set up\n- [ ] 2. Parse\n- [ ] 3. Print\n{graph}")

    assert get_dependencies(plan_file) == {"1": [], "2": ["1"], "3": ["1"]}


def test_beads_import_omits_issues_that_are_not_ready_work(load_text):
    issues = [
        {"id": "container", "issue_type": "molecule"},
        {"id": "child", "dependencies": [{"depends_on_id": "container", "type": "parent-child"}]},
        {"id": "release", "issue_type": "milestone", "dependencies": [{"depends_on_id": "container"}]},
        {"id": "later", "dependencies": [{"depends_on_id": "release"}]},
        {"id": "request", "issue_type": "merge-request"},
        {"id": "note", "pinned": True},
        {"id": "claimed", "status": "hooked"},
    ]

    plan_file = load_text("\n".join(map(json.dumps, issues)), "issues.jsonl")

    assert get_dependencies(plan_file) == {"child": [], "later": ["child"]}


def test_task_master_import_omits_blocked_tasks_and_tasks_in_review(load_text):
    statuses = ["pending", "review", "blocked"]
    tasks = [{"id": index, "title": status, "status": status} for index, status in enumerate(statuses, 1)]

    assert get_dependencies(load_text(json.dumps({"tasks": tasks}), "tasks.json")) == {"1": []}


def test_box_in_quoted_code_block_is_not_a_task(load_text):
    plan_file = load_text("> - [ ] 1. Parse\n\nExample:\n> ```\n> - [ ] 9. Sample\n> ```\n- [ ] 2. Print\n")

    assert get_dependencies(plan_file) == {"1": [], "2": ["1"]}
