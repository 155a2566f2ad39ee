"""Tests that the benchmark of agent turns replays the sizes of its traces."""

import pytest

from scripts.bench.rows import turns
from scripts.bench.trace_model import CHARACTERS_PER_TOKEN, Trace
from swarm_ray.schema.chat import ToolResult
from swarm_ray.store import RunDirectory
from tests.in_process import start_run  # noqa: F401
from tests.scripted import ScriptedModel


@pytest.mark.parametrize("writes_files", [False, True])
async def test_replayed_conversation_has_sizes_of_trace(start_run, workspace, writes_files):  # noqa: F811
    trace = Trace("trace-1", [(0, 50), (250, 900), (7_000, 100)])
    script = turns.ReplyScript([trace], writes_files=writes_files)
    turns.copy_source_files(workspace)

    with ScriptedModel(script) as server:
        run = await start_run([{"name": trace.name, "description": f"Replay {trace.name}."}], server)
        state = await run.deliver_work()

    conversation_id = state.graph.tasks[trace.name].claims[0].conversation_id
    with RunDirectory(run.live_run.launch_spec.run_directory).open_log_for_writing() as event_log:
        transcript = event_log.read_transcript(conversation_id)
    output_size = sum(len(message.text) for message in transcript if isinstance(message, ToolResult))
    assert script.call_count == 4
    assert output_size == pytest.approx(7_250 * CHARACTERS_PER_TOKEN, rel=0.02)
    assert (workspace / trace.name / "module_1.py").exists() == writes_files
