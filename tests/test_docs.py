"""Checks the documentation's examples, links and sample files against the product."""

import json
import pkgutil
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import typer
import yaml

import swarm_ray.cli
from swarm_ray.config import build_task_file_schema, load_plan, load_settings
from swarm_ray.pipeline.definitions import load_pipeline
from swarm_ray.pipeline.engine import validate_pipeline
from swarm_ray.schema.pipeline import Pipeline
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import Settings

ROOT = Path(__file__).parents[1]
MANUAL_PATHS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL_PATHS)}


def load_cli_commands():
    for module in pkgutil.iter_modules(swarm_ray.cli.commands.__path__):
        import_module(f"swarm_ray.cli.commands.{module.name}")
    return typer.main.get_command(swarm_ray.cli.app).commands


def find_code_blocks(languages):
    pattern = re.compile(rf"^```(?:{languages})\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [(page, block) for page, text in PAGES.items() for block in pattern.findall(text)]


def make_cases(pairs):
    return [pytest.param(text, id=str(page.relative_to(ROOT))) for page, text in pairs]


SAMPLES = [(path, path.read_text("utf-8")) for path in sorted((ROOT / "configs").glob("[tp]*.yaml"))]
COMMANDS = [
    (page, line)
    for page, block in find_code_blocks("sh")
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith("swarm-ray ")
]


@pytest.mark.parametrize("text", make_cases(find_code_blocks("json|yaml") + SAMPLES))
def test_example_file_loads(text, workspace, cold_environ):
    data = yaml.safe_load(text)
    example_path = workspace / "example.yaml"
    example_path.write_text(text, "utf-8")
    if "mcpServers" in data:
        assert data["mcpServers"]["swarm-ray"]["args"][0] == "mcp"
    elif "phases" in data:
        validate_pipeline("example", pipeline := load_pipeline(str(example_path)))
        assert isinstance(pipeline, Pipeline)
    elif data.keys() & {"name", "tasks", "goal", "setup_commands"}:
        example_path.write_text(json.dumps([data] if "name" in data else {"goal": "A part of a plan"} | data))
        assert isinstance(load_plan(example_path, workspace).plan, Plan)
    else:
        assert load_settings({}, workspace, cold_environ, config_path=example_path).model_fields_set - {"budget"}


@pytest.mark.parametrize("line", make_cases(COMMANDS))
def test_example_command_parses(line):
    _, name, *arguments = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
    assert load_cli_commands()[name].make_context(name, arguments).args == []


def test_inline_commands_use_existing_options():
    options_by_command = {
        name: {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
        for name, command in load_cli_commands().items()
    }

    invalid_commands = [
        f"{page.name}: {name}{arguments}"
        for page, text in PAGES.items()
        for name, arguments in re.findall(r"`swarm-ray ([a-z]+)([^`]*)`", text)
        if name not in options_by_command or set(re.findall(r" (--?[a-z-]+)", arguments)) - options_by_command[name]
    ]

    assert invalid_commands == []


def test_readme_links_to_every_page():
    readme = PAGES[ROOT / "README.md"]

    assert [path.name for path in MANUAL_PATHS if f"({path.relative_to(ROOT)})" not in readme] == []


def test_settings_page_lists_every_key():
    page = PAGES[ROOT / "docs" / "settings.md"]

    assert [key for key in Settings.model_json_schema()["properties"] if f"`{key}`" not in page] == []


def test_manual_names_every_command_option_and_key():
    schema = build_task_file_schema()
    commands = load_cli_commands()
    names = {*commands, *(key for model in schema["$defs"].values() for key in model.get("properties", ()))}
    for command in commands.values():
        spellings = (parameter.secondary_opts or parameter.opts for parameter in command.params)
        names |= {option for options in spellings for option in options if option.startswith("--")}
    code_spans = re.findall(r"(?s)```.*?```|`[^`]+`", "\n".join(PAGES[path] for path in MANUAL_PATHS))

    assert names - set(re.findall(r"[\w$-]+", " ".join(code_spans))) == set()


def test_architecture_page_names_existing_paths():
    paths = re.findall(r"`([a-z_]+/[a-z_/]*(?:\.py)?)`", PAGES[ROOT / "docs" / "architecture.md"])

    assert paths
    assert [path for path in paths if not ((ROOT / "swarm_ray" / path).exists() or (ROOT / path).exists())] == []


def test_relative_links_resolve():
    def list_anchors(page):
        return {
            re.sub(r"[^\w -]", "", title).replace(" ", "-").lower()
            for title in re.findall(r"(?m)^#+ (.*)", PAGES[page])
        }

    broken_links = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
