import json
import re
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from swarm_ray.config import build_task_file_schema, load_plan, repair_plan
from swarm_ray.policy.base_tree import FileEdit
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.utils.errors import SwarmError

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture
def write_file(tmp_path):
    def write_text_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write_text_file


def load_dependencies(path):
    return {task.name.split()[0]: {name.split()[0] for name in task.blocked_by} for task in load_plan(path).plan.tasks}


def test_yaml_scalars_are_not_implicitly_typed(write_file):
    text = "\ufeff- &a {name: no, command: true, recheck: no}\r\n- {<<: *a, name: 1.10}\r\n- name: 2027-01-02\r\n"
    tasks = load_plan(write_file("t.yaml", text)).plan.tasks
    assert [task.name for task in tasks] == ["no", "1.10", "2027-01-02"]
    assert tasks[1].command == "true"
    assert tasks[1].recheck is False


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(40)
)
INVALID_FILES = [
    ("t.json", '{"goal": "a",\n "goal": "b"}', 'line 2, column 2: bad JSON: duplicate key "goal"'),
    ("t.yaml", "goal: a\ngoal: b", 'line 2, column 1: duplicate key "goal"'),
    ("t.json", '{"goal": "C:\\work"}', "backslash"),
    ("t.yaml", "- name: a\n  verification_commands: ! grep x y", "quotes"),
    ("t.json", "[" * 100_000, "nested"),
    ("t.yaml", "[" * 100_000, "nested"),
    ("t.yaml", ALIAS_BOMB, "aliases expand"),
    ("t.yaml", "a: &a [*a]", "alias"),
    ("t.yaml", "```yaml\ngoal: a\n```", "Markdown fence"),
    ("t.yaml", "tasks:\n\t- name: a", "not tabs"),
    ("t.yaml", "goal:\xa0a\nslots: 2", "no-break"),
    ("t.yaml", "", "neither"),
    ("t.yaml", "goal: a\nworkspace: nowhere", "not a directory"),
    ("t.yaml", "goal: a\nmodle: b", 'Did you mean "model"'),
]


@pytest.mark.parametrize(("name", "text", "expected_error"), INVALID_FILES, ids=range(len(INVALID_FILES)))
def test_invalid_file_error_states_cause(write_file, name, text, expected_error):
    with pytest.raises(SwarmError, match=expected_error):
        load_plan(write_file(name, text))


def test_paths_resolve_relative_to_task_file(write_file, tmp_path):
    plan_file = load_plan(write_file("t.yaml", "{goal: a, workspace: ., rules: r.md, pipeline: p.yaml, slots: 2}"))
    assert plan_file.workspace == tmp_path
    assert plan_file.plan.rules == (str(tmp_path / "r.md"),)
    assert plan_file.settings == {"slots": 2, "pipeline": str(tmp_path / "p.yaml")}


def test_repair_converts_pasted_windows_plan(write_file):
    path = write_file(
        "pasted.txt",
        r'''await dag_create(tasks=[{
            "name": "测试",  # a comment
            "description": """在 D:\\shop\\tests\\test_a.py 编写""",
            "writable_files": ["D:\\\\shop\\\\"],
            "expected_artifacts": ["D:\\\\shop\\\\tests\\\\test_a.py"],
            "verification_commands": ["set A=b c && pytest D:\\\\shop\\\\tests tests\\test_b.py -k 'x\\n'"],
        }])''',
    )
    with pytest.raises(SwarmError, match="validate --fix"):
        load_plan(path)
    (task,) = load_plan(write_file("t.json", repair_plan(path).text)).plan.tasks
    assert task.writable_files == (".",)
    assert task.expected_artifacts == ("tests/test_a.py",)
    assert task.description == "在 tests/test_a.py 编写"
    assert task.verification_commands == ("export A='b c' && pytest tests tests/test_b.py -k 'x\\n'",)


def test_repair_does_not_execute_python(write_file, tmp_path):
    with pytest.raises(SwarmError):
        repair_plan(write_file("p.py", f"[{{'name': open({str(tmp_path / 'executed')!r}, 'w').name}}]"))
    assert not (tmp_path / "executed").exists()


def test_taskmaster_import_preserves_open_task_dependencies(write_file):
    steps = [{"id": 1, "title": "old", "status": "done"}, {"id": 2, "title": "new", "dependencies": [1, "2.1"]}]
    tasks = [
        {"id": 1, "title": "a", "status": "done"},
        {"id": "2", "title": "b", "dependencies": [1], "subtasks": [{"id": 2.1, "title": "s", "details": None}]},
        {"id": 3, "title": "c", "subtasks": steps},
        {"id": 4, "title": "d", "status": "deferred"},
        {"id": 5, "title": "e", "dependencies": ["4"]},
    ]
    for data in ({"tasks": tasks}, {"master": {"tasks": tasks}}):
        assert load_dependencies(write_file("tasks.json", json.dumps(data))) == {"2": set(), "3": {"2"}}


def test_beads_import_preserves_open_issue_dependencies(write_file):
    dependencies_by_id = {
        "base": {"gone": "blocks", "epic": "related"},
        "epic": {"base": "blocks", "one": "blocks"},
        "one": {"epic": "parent-child"},
        "two": {"epic": "parent-child"},
        "rescue": {"base": "conditional-blocks"},
    }
    issues = [{"id": "gone", "status": "tombstone"}] + [
        {
            "id": item_id,
            "dependencies": [
                {"depends_on_id": dependency_id, "type": dependency_type}
                for dependency_id, dependency_type in dependencies.items()
            ],
        }
        for item_id, dependencies in dependencies_by_id.items()
    ]
    path = write_file("issues.jsonl", "\n".join(map(json.dumps, issues)))
    assert load_dependencies(path) == {"base": set(), "epic": {"base", "one", "two"}, "one": {"base"}, "two": {"base"}}


def test_speckit_import_preserves_open_task_order(write_file):
    text = """## Phase 1
- [ ] T001 Start
- [X] T002 Done
- [ ] T003 [P] Write src/a.py
- [ ] **T004** [P] [US1] Write src/b.py
- [ ] T005 [P] Extend src/a.py
## Phase 2
- [ ] T006 [P] Polish
```
- [ ] T007 An example
```"""
    assert load_dependencies(write_file("tasks.md", text)) == {
        "T001": set(),
        "T003": {"T001"},
        "T004": {"T001"},
        "T005": {"T001", "T003"},
        "T006": {"T003", "T004", "T005"},
    }


def make_taskmaster_task(item_id, *dependencies, **fields):
    return {"id": item_id, "title": f"Title {item_id}", "dependencies": dependencies} | fields


def test_taskmaster_import_rejects_empty_current_tag(write_file):
    tags = {"master": {"tasks": [make_taskmaster_task(1)]}, "feature": {"tasks": []}}
    path = write_file(".taskmaster/tasks/tasks.json", json.dumps(tags))
    assert load_dependencies(path) == {"1": set()}
    write_file(".taskmaster/state.json", '{"currentTag": "feature"}')
    with pytest.raises(SwarmError, match='no tasks in the current tag, "feature"'):
        load_plan(path)


def test_taskmaster_import_omits_dependents_of_deferred_subtask(write_file):
    tasks = [
        make_taskmaster_task(
            1,
            subtasks=[
                make_taskmaster_task(1, status="deferred"),
                make_taskmaster_task(2, 1, details="Waits."),
                make_taskmaster_task(3),
            ],
        ),
        make_taskmaster_task(2, "1.2"),
        make_taskmaster_task(3, subtasks=[make_taskmaster_task(1, "1.1")]),
        make_taskmaster_task(4, "1.3"),
    ]
    path = write_file("tasks.json", json.dumps({"tasks": tasks}))
    assert load_dependencies(path) == {"1": set(), "4": {"1"}}
    assert "Waits." not in load_plan(path).plan.tasks[0].description


def test_taskmaster_import_splits_only_interdependent_tasks(write_file):
    tasks = [
        make_taskmaster_task(0, subtasks=[make_taskmaster_task(1)]),
        make_taskmaster_task(1, 0, subtasks=[make_taskmaster_task(1), make_taskmaster_task(2, "2.1")]),
        make_taskmaster_task(2, subtasks=[make_taskmaster_task(1, "1.1")]),
        make_taskmaster_task(3, 1, subtasks=[make_taskmaster_task(1)]),
        make_taskmaster_task(4, subtasks=[make_taskmaster_task(1)]),
    ]
    assert load_dependencies(write_file("tasks.json", json.dumps({"tasks": tasks}))) == {
        "0": set(),
        "1.1": {"0"},
        "2.1": {"1.1"},
        "1.2": {"0", "2.1"},
        "1": {"0", "1.1", "1.2", "2.1"},
        "2": {"1.1", "2.1"},
        "3": {"1"},
        "4": set(),
    }


def test_beads_import_omits_issues_with_non_task_blockers(write_file):
    def make_issue(item_id, dependency_type=None, dependency_id=None, **fields):
        return {
            "id": item_id,
            "dependencies": [{"depends_on_id": dependency_id, "type": dependency_type}] if dependency_type else [],
        } | fields

    issues = [
        make_issue("later", defer_until="2999-01-01T00:00:00.123456789-08:00"),
        make_issue("child", "parent-child", "later"),
        make_issue("due", defer_until="2001-01-01T00:00:00Z"),
        make_issue("gate", issue_type="gate"),
        make_issue("gated", "blocks", "gate"),
        make_issue("external", "blocks", "external:other:login"),
        make_issue("stuck", status="blocked"),
        make_issue("good", status="closed", close_reason="Completed"),
        make_issue("bad", status="closed", close_reason="The build failed"),
        make_issue("needless", "conditional-blocks", "good"),
        make_issue("rescue", "conditional-blocks", "bad"),
    ]
    assert load_dependencies(write_file("issues.jsonl", "\n".join(map(json.dumps, issues)))) == {
        "due": set(),
        "rescue": set(),
    }


def test_speckit_import_parses_tags_ranges_and_detail_lines(write_file):
    text = """- [ ] [P] T001 One
- [ ] **[P]** [US1] T002 Two
- [ ] [US1] **T003** [P] Three
- [ ] T004 [P] Four (depends on T001-T003)
- [ ] T005 [P] Five
  - **Depends on**: T004

```python
X = 1

# Not a heading
```
- [ ] Write docs"""
    path = write_file("specs/002-billing/tasks.md", text)
    independent_tasks = {item_id: set() for item_id in ("T001", "T002", "T003")}
    assert load_dependencies(path) == independent_tasks | {"T004": set(independent_tasks), "T005": {"T004"}}
    plan_file = load_plan(path)
    assert plan_file.plan.tasks[1].name == "T002 Two"
    assert "in specs/002-billing/" in plan_file.plan.tasks[0].description
    assert plan_file.plan.tasks[-1].description.endswith("```python\nX = 1\n\n# Not a heading\n```")
    assert plan_file.notes == ('Left out, because they have no id of the form T001: "Write docs".',)


def test_imported_task_may_write_only_tests_that_it_names(write_file):
    text = """# Tasks
**Independent Test**: Run c_test.go
- [ ] T001 [P] Extend `./pkg/a_test.go`, like ../other/b_test.go and /srv/b_test.go
- [ ] T002 [P] Extend b_test.go
- [ ] T003 [P] Write c.go"""
    first, second, third = load_plan(write_file("tasks.md", text)).plan.tasks
    files = ["pkg/a_test.go", "b_test.go", "c_test.go", "c.go"]
    base = SimpleNamespace(files=files, links={}, read_file=lambda path: b"old" if path in files else None)
    policy = WritePolicy(first, ())
    writable_paths = [path for path in files if not policy.get_refusal_reason(FileEdit(path, lambda: b"x"), base)]
    assert writable_paths == ["pkg/a_test.go", "c.go"]
    assert [task.also_writable for task in (first, second, third)] == [("pkg/a_test.go",), ("b_test.go",), ()]
    assert {(task.writable_files, task.expected_artifacts) for task in (first, second, third)} == {(None, ())}


def test_published_schema_is_current():
    schema = json.loads((DOCS_DIRECTORY / "task.schema.json").read_text())
    assert schema == build_task_file_schema(), (
        "Write swarm_ray.config.build_task_file_schema() to docs/task.schema.json."
    )
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid([{"name": "a", "blocked_by": "b"}])
    assert validator.is_valid({"$schema": "x", "goal": "g", "slots": 2})
    assert not validator.is_valid([{"name": "a", "blockedby": "b"}])


def test_documented_example_loads(write_file):
    example = re.search(r"```yaml\n(.*?)```", (DOCS_DIRECTORY / "plans.md").read_text("utf-8"), re.DOTALL)[1]
    assert load_plan(write_file("t.yaml", example)).plan.tasks[1].blocked_by == ("api",)


def test_notes_list_omitted_deferred_items(write_file):
    tasks = [
        {"id": 1, "title": "a", "subtasks": [{"id": 1, "title": "s", "status": "deferred"}, {"id": 2, "title": "t"}]},
        {"id": 2, "title": "b", "status": "deferred"},
        {"id": 3, "title": "c", "dependencies": [2]},
    ]
    path = write_file("tasks.json", json.dumps({"tasks": tasks}))
    for notes in (load_plan(path).notes, repair_plan(path).notes):
        assert [note.split(": ")[1] for note in notes] == ['"1.1".', '"2", "3".']


def test_repair_adds_metric_script_to_loop_without_check(write_file):
    text = "dag_create(tasks=[{'name': 'fit', 'description': 'Fit.', 'task_type': 'loop', 'exit_condition': 'e < 5'}])"
    repair_result = repair_plan(write_file("p.txt", text))
    (task,) = load_plan(write_file("t.json", repair_result.text)).plan.tasks
    (script,) = task.expected_artifacts
    assert task.verification_commands == (f"sh {script}",)
    assert script in task.description
    assert script in repair_result.notes[-1]
