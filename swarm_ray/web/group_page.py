"""The overview page of a run group. It has no script: while served, it reloads itself."""

from collections.abc import Callable
from html import escape
from urllib.parse import urlencode

from msgspec.structs import replace

from swarm_ray.api import GroupResult, Run, RunGroup, Swarm
from swarm_ray.reporting.group_report import OVERVIEW_COLUMNS, build_overview_rows, format_group_headline
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import escape_control_characters
from swarm_ray.web.document import compute_csp_hash, read_static_file

RELOAD_INTERVAL_SECONDS = 3


class GroupRunSource:
    """Lists and opens the runs of `group`, as `Swarm` does those of one workspace."""

    def __init__(self, group: RunGroup, create_swarm: Callable[..., Swarm]) -> None:
        self._directory = group.directory
        self._create_swarm = create_swarm

    def runs(self) -> list[str]:
        return sorted(entry.run_id for entry in self._directory.read_manifest().entries if entry.run_id)

    def open(self, run_id: str) -> Run:
        for entry in self._directory.read_manifest().entries:
            if run_id and entry.run_id == run_id:
                return self._create_swarm(workspace=entry.workspace).open(run_id)
        raise SwarmError(f'{self._directory.id} has no run "{run_id}".')


def render_group_page(group: RunGroup, token: str = "") -> str:
    """Return the overview as HTML. With the server's `token`, it links to each run's page and reloads itself."""
    result = group.result()
    style = read_static_file("page.css") + read_static_file("group.css")
    policy = f"default-src 'none'; style-src '{compute_csp_hash(style)}'; base-uri 'none'; form-action 'none'"
    reload_tag = f'<meta http-equiv="refresh" content="{RELOAD_INTERVAL_SECONDS}">' if token else ""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">{reload_tag}
<title>swarm-ray</title>
<style>{style}</style>
<main id="group">
<h1>{escape(result.group_id)} <span class="{result.status}">{result.status}</span></h1>
<p>{escape(format_group_headline(result))}</p>
<table>
<tr>{"".join(f"<th>{column}</th>" for column in OVERVIEW_COLUMNS)}</tr>
{"\n".join(_render_rows(group, result, token))}
</table>
</main>
</html>
"""


def _render_rows(group: RunGroup, result: GroupResult, token: str) -> list[str]:
    runs = [
        Redactor(handle.state, workspace).redact_value(replace(run, events=[]))
        if (run.reason or run.question) and (handle := group.runs.get(workspace))
        else run
        for workspace, run in zip(result.workspaces, result.runs, strict=True)
    ]
    rows = []
    for run, cells in zip(runs, build_overview_rows(replace(result, runs=runs)), strict=True):
        name, status, *other_cells = (escape(escape_control_characters(cell)) for cell in cells)
        if token and run.run_id:
            name = f'<a href="/?{escape(urlencode({"run": run.run_id, "token": token}))}">{name}</a>'
        html_cells = [name, f'<span class="{status}">{status}</span>', *other_cells]
        rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in html_cells)}</tr>")
    return rows
