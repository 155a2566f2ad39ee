"""Confirming a blueprint, reviewing a run's work, and delivering it from the page."""

import asyncio
import shutil
import subprocess
import threading

import msgspec
import pytest
from playwright.sync_api import expect
from yarl import URL

from swarm_ray import Swarm
from swarm_ray.schema import events as ev
from swarm_ray.schema.mutation import MUTATION_RECORD_PREFIX, MutationRecord, MutationReport, SurvivingMutant
from swarm_ray.schema.plan import Task
from swarm_ray.web import standalone
from tests.scripted import make_tool_call
from tests.web.stored import StoredRunBuilder
from tests.web.test_page import get_button, open_task

DESCRIPTION = "Write the part {} of the shop, and keep its public functions as the README describes them."
BLOCKERS = {"model": [], "cart": ["model"], "prices": ["model"], "checkout": ["cart", "prices"], "docs": ["checkout"]}


@pytest.fixture
def environ(request, cold_environ):
    """Use the warm cluster only in a test that requests `warm_host`."""
    return request.getfixturevalue("warm_host")[2] if "warm_host" in request.fixturenames else cold_environ


def run_git(workspace, *arguments):
    return subprocess.run(["git", *arguments], cwd=workspace, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def repository(workspace):
    (workspace / "notes.txt").write_text("1\n2\n3\n4\n5\n6\n")
    run_git(workspace, "init", "--initial-branch=main")
    run_git(workspace, "config", "user.name", "Ada")
    run_git(workspace, "config", "user.email", "ada@example.test")
    run_git(workspace, "add", ".")
    run_git(workspace, "commit", "--message=Start")
    return workspace


def make_plan_call(*task_names):
    tasks = [
        {
            "name": name,
            "description": DESCRIPTION.format(name),
            "blocked_by": [blocker for blocker in BLOCKERS[name] if blocker in task_names],
            "writable_files": [f"{name}.txt"],
            "verification_commands": [f"test -f {name}.txt"],
        }
        for name in task_names
    ]
    return make_tool_call("dag_create", tasks=tasks, acceptance=["It sells"], assumptions=["Prices are in euros"])


@pytest.mark.timeout(300)
def test_blueprint_is_amended_confirmed_reviewed_applied_and_undone(
    page, start_ui, warm_host, make_swarm, run_in_background, start_model_server, repository
):
    message_sent = threading.Event()

    async def respond_to_request(request):
        if "dag_create" in request.tools:
            if "Add the docs" in request.text:
                return make_plan_call("docs")
            return make_plan_call("model") if request.turn else make_plan_call(*BLOCKERS)
        if request.role == "auditor":
            criteria = [{"criterion": "It sells", "met": True}]
            return make_tool_call("submit_review", passed=True, score=90, criteria=criteria)
        if request.role != "executor" or request.turn:
            return "Done."
        await asyncio.to_thread(message_sent.wait, 120)
        return make_tool_call("write_file", path=f"{request.task}.txt", content=f"{request.task}\n")

    page.set_viewport_size({"width": 1280, "height": 800})
    server = start_model_server(respond_to_request)
    future = run_in_background(make_swarm(server, deliver="none").run, goal="Build a shop")
    page.goto(start_ui().url)
    assert future.result().cause == "question"

    cards = page.locator("#proposed article")
    expect(cards.locator("p.prose")).to_have_text([DESCRIPTION.format(name) for name in BLOCKERS])
    for element in (*cards.all(), get_button(page, "Confirm and start"), page.locator("#graph")):
        expect(element).to_be_in_viewport(ratio=0.99)
    page.get_by_label("Your answer").fill("Only the model.")
    get_button(page, "Amend").click()
    expect(cards).to_have_count(1)
    get_button(page, "Confirm and start").click()

    expect(page.locator("#filters button")).to_have_text(["running1"])
    task_panel = open_task(page, "model")
    task_panel.get_by_label("Write to this task").fill("Keep it short.")
    task_panel.get_by_role("button", name="Send").click()
    expect(task_panel).to_contain_text("user to model Keep it short.")
    message_sent.set()
    expect(page.locator("#delivery h2")).to_have_text("Not delivered")
    assert any("Keep it short." in request.text for request in server.requests)

    get_button(page, "Review").click()
    expect(page.locator("#sheet [data-key='model.txt'] .label")).to_have_text("tested")
    get_button(page, "Ask for a change here").click()
    page.keyboard.type("Add the docs")
    get_button(page, "Submit the request").click()
    expect(page.locator("#goal")).to_have_text("In model.txt: Add the docs")
    get_button(page, "Confirm and start").click()
    expect(page.locator("#delivery h2")).to_have_text("Not delivered")
    expect(page.locator("#sheet details[data-key] > summary code")).to_have_text(["docs.txt", "model.txt"])
    assert run_git(repository, "status", "--short") == ""

    get_button(page, "Apply").click()
    expect(page.locator("#delivery h2")).to_have_text("Applied")
    assert (repository / "model.txt").read_text() == "model\n"
    assert (repository / "docs.txt").read_text() == "docs\n"

    get_button(page, "Undo").click()
    expect(page.locator("#delivery h2")).to_have_text("Not delivered")
    assert run_git(repository, "status", "--short") == ""


def test_refused_apply_offers_merge_and_branch_leaves_workspace_unchanged(page, start_ui, repository):
    builder = StoredRunBuilder(repository, [Task(name="edit")])
    builder.merge_files({"notes.txt": "1\n2\n3\n4\n5\nrun\n"})
    builder.accept_work()
    (notes := repository / "notes.txt").write_text("user\n2\n3\n4\n5\n6\n")
    page.goto(start_ui().url)

    get_button(page, "Make a branch").click()
    page.get_by_label("Branch name").fill("feature/notes")
    get_button(page, "Create the branch").click()
    expect(page.locator("#delivery")).to_contain_text("It is on the branch feature/notes.")
    assert run_git(repository, "show", "feature/notes:notes.txt") == "1\n2\n3\n4\n5\nrun\n"

    get_button(page, "Apply").click()
    expect(page.locator("#refusal")).to_contain_text("notes.txt")
    assert notes.read_text() == "user\n2\n3\n4\n5\n6\n"
    page.get_by_label("Merge with my edits").check()
    get_button(page, "Try again").click()
    expect(page.locator("#delivery h2")).to_have_text("Applied")
    assert notes.read_text() == "user\n2\n3\n4\n5\nrun\n"


def test_large_unverified_diff_lists_every_file_and_reload_keeps_view(page, start_ui, workspace):
    builder = StoredRunBuilder(workspace, [Task(name="generate")])
    line_counts = {"a.txt": 1000, "b.txt": 1100, "c.txt": 1050, "d.txt": 2}
    builder.merge_files({path: f"{path * 40}\n" * count for path, count in line_counts.items()})
    builder.accept_work()
    page.goto(start_ui().url)
    get_button(page, "Review").click()

    files = page.locator("#sheet details[data-key]")
    expect(files.locator("summary")).to_have_text(
        [f"{path}new file+{count:,}−0" for path, count in line_counts.items()]
    )
    expect(files.locator(".label")).to_have_text(["unverified"] * 4)
    files.nth(1).locator("summary").click()
    files.nth(1).locator(".omitted button").click()
    expect(files.nth(1).locator(".added")).to_have_count(1100)
    files.last.locator("[data-task]").click()
    page.locator("#sheet").evaluate("sheet => sheet.scrollTo(0, 500)")

    page.reload()

    expect(page.locator("#task h2")).to_have_text("generate")
    expect(page.locator("#sheet")).to_have_js_property("scrollTop", 500)
    expect(files.nth(1)).to_have_js_property("open", True)


def test_removed_run_and_restarted_server_are_explained(page, start_ui, workspace):
    removed = StoredRunBuilder(workspace, goal="First")
    StoredRunBuilder(workspace, goal="Second")
    server = start_ui(removed.run.id)
    page.goto(server.url)
    expect(page.locator("#goal")).to_have_text("First")

    shutil.rmtree(removed.run.path)
    expect(page.locator("#nothing")).to_contain_text(removed.run.id)
    get_button(page, "Show the latest run").click()
    expect(page.locator("#goal")).to_have_text("Second")

    server.terminate()
    expect(page.locator("#offline")).to_contain_text("has stopped")
    server.wait()
    start_ui("--port", str(URL(server.url).port))
    expect(page.locator("#offline")).to_contain_text("has restarted with a new token")


def test_page_shows_candidates_objective_queue_and_unnoticed_lines(page, workspace, tmp_path):
    loop_fields = {"task_type": "loop", "objective": "minimize loss", "verification_commands": ["make bench"]}
    loop = Task(name="tune", description="Tune it.", candidates=2, **loop_fields)
    builder = StoredRunBuilder(workspace, [Task(name="edit", priority="P0"), Task(name="queued", priority="P0"), loop])
    graph = builder.state.graph
    builder.merge_files({"a.py": "x = 1\ny = 2\n"})
    head = graph.head_commit
    queued = graph.claim_task("executor-0", "node")
    graph.submit_attempt("queued", queued.epoch, ev.AttemptResult(head, builder.state.start_event.snapshot))
    for loss in (50, 40, 20):
        epoch = graph.claim_task("executor-0", "node").epoch
        graph.submit_attempt("tune", epoch, ev.AttemptResult(head, head, metrics={"loss": loss}))
    report = MutationReport(head, 2, 1, {"a.py": [2]}, {}, [SurvivingMutant("a.py:2: y = 3")], mutant_count=2)
    record = msgspec.to_builtins(MutationRecord(report, []))
    builder.state.emit_event(ev.Recorded(MUTATION_RECORD_PREFIX + head, record))
    builder.save_events()
    (file := tmp_path / "run.html").write_text(standalone(Swarm(workspace=workspace).open()))
    page.set_viewport_size({"width": 1280, "height": 800})

    page.goto(file.as_uri())

    expect(page.locator("#queue li")).to_have_text("queuedwaiting")
    get_button(page, "Result").click()
    expect(page.locator(".unnoticed")).to_have_text("+y = 2")
    expect(page.locator("#sheet")).to_contain_text("1 mutant that no check notices")
    expect(get_button(page, "Apply")).to_be_hidden()
    task_panel = open_task(page, "tune")
    expect(task_panel.locator(".chart")).to_contain_text("Baseline50")
    expect(task_panel.locator(".chart")).to_contain_text("20 · best")
    expect(task_panel.locator("tbody tr")).to_have_count(2)
