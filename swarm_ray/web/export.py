"""Exporting the page as one read-only HTML file."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from swarm_ray.api import Run
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.web import details
from swarm_ray.web.document import encode_embedded_json, render_document
from swarm_ray.web.json_types import JsonObject
from swarm_ray.web.updates import UpdateBuilder

MAX_DETAIL_BYTES = 4_000_000
MAX_EXPORTED_ATTEMPTS = 300


def standalone(run: Run) -> str:
    """Return a self-contained page that shows every task of `run`.

    Task details are included up to `MAX_DETAIL_BYTES`, starting with the tasks that had failures.
    """
    with ThreadPoolExecutor(1) as pool:  # The caller's thread may have an event loop of its own.
        return render_document(pool.submit(asyncio.run, _build_embedded_run(run)).result())


async def _build_embedded_run(run: Run) -> JsonObject:
    update = UpdateBuilder(run).build_next_update()
    assert update
    redactor = Redactor(run.state, run.workspace)
    remaining_bytes = MAX_DETAIL_BYTES

    def append_item_within_limit(item: JsonObject, target: list[JsonObject]) -> bool:
        nonlocal remaining_bytes
        if fits := (size := len(encode_embedded_json(item))) <= remaining_bytes:
            remaining_bytes -= size
            target.append(item)
        return fits

    embedded_run: JsonObject = {"update": update | {"runs": [run.id]}, "details": [], "attempts": []}
    attempts_left = MAX_EXPORTED_ATTEMPTS
    for task_state in sorted(
        run.state.graph.tasks.values(),
        key=lambda candidate: (candidate.status != "failed", not candidate.failure_count),
    ):
        if append_item_within_limit(
            details.build_task_details(run.state, task_state, redactor), embedded_run["details"]
        ):
            for claim in task_state.claims[::-1][:attempts_left]:
                attempts_left -= 1
                append_item_within_limit(
                    await details.build_attempt_details(run, task_state, claim, redactor), embedded_run["attempts"]
                )
    return embedded_run | {"result": await details.build_result_details(run, redactor)}
