"""Tests of the limits that a group's runs share, without Ray."""

import asyncio
from pathlib import Path

import pytest

from swarm_ray.api.run_setup import SwarmOptions
from swarm_ray.blackboard.group_limits import GroupLimits
from swarm_ray.blackboard.messages import GroupSpec, LaunchSpec
from swarm_ray.blackboard.service import BlackboardService
from swarm_ray.blackboard.usage_records import read_usage_record
from swarm_ray.core.ledger import BillingRoute, ModelCallRequest
from swarm_ray.core.state import ROLE_NAMES
from swarm_ray.schema.settings import Settings
from swarm_ray.store import RunDirectory
from swarm_ray.store.groups import GroupDirectory, GroupEntry, GroupManifest
from tests.in_process import NODE_ID, InProcessRun, store_run

TASKS = [{"name": name, "description": "Reply."} for name in ("a", "b")]


@pytest.fixture
async def open_group(tmp_path, cold_environ):
    """Provide a function that opens two runs of `TASKS` in one group, and returns its spec and the runs."""
    runs = []

    async def open_runs(group_settings, flags):
        entries = []
        for name in ("first", "second"):
            (workspace := tmp_path / name).mkdir()
            options = SwarmOptions(
                flags=flags, workspace=workspace, config_path=None, environ=cold_environ, approve=None
            )
            entries.append(GroupEntry(str(workspace), run_id=(await store_run(TASKS, None, options)).id))
        GroupDirectory(tmp_path).write_manifest(GroupManifest("", [], entries, "", None, {}, None, {}, {}, {}))
        spec = GroupSpec.create(tmp_path, Settings(**group_settings))
        limits = GroupLimits(spec)
        for name, entry in zip(("first", "second"), entries, strict=True):
            service = BlackboardService(NODE_ID)
            await service.open_run(LaunchSpec(tmp_path / name, entry.run_directory.path, cold_environ), limits)
            runs.append(InProcessRun(service))
        return spec, runs

    yield open_runs
    for run in runs:
        await run.close()


def get_max_overlap(events, start_tag, end_tag):
    count = max_count = 0
    for event in sorted(events, key=lambda event: event.at):
        count += {start_tag: 1, end_tag: -1}.get(event.__struct_config__.tag, 0)
        max_count = max(max_count, count)
    return max_count


@pytest.mark.parametrize(
    ("group_settings", "model_options"),
    [({"slots": 1}, {}), ({}, {"max_concurrency": 1}), ({"budget": {"tokens": 30_000}}, {"max_output_tokens": 16_000})],
    ids=["slots", "rate limit", "budget"],
)
async def test_shared_limit_serializes_calls_of_all_runs(open_group, start_model_server, group_settings, model_options):
    server = start_model_server(lambda _: "Done.")
    flags = {"model": "scripted", "models": {"scripted": {"base_url": server.url, **model_options}}}
    _, runs = await open_group(group_settings, flags)
    for run in runs:
        for role in ROLE_NAMES:
            run.start_worker(role)

    states = await asyncio.gather(*(run.wait_for_end() for run in runs))

    assert [state.status for state in states] == ["succeeded", "succeeded"]
    assert get_max_overlap([event for run in runs for event in run.events], "reserved", "settled") == 1
    assert states[0].ledger.joint_ledger.total.tokens == server.billed_tokens


async def test_reloaded_ledger_charges_open_calls_in_full(open_group, start_model_server):
    spec, runs = await open_group({}, {"model": "scripted", "base_url": start_model_server(lambda _: "Done.").url})
    route = BillingRoute("scripted", "provider", max_output_tokens=100, prompt_tokens=10)
    for run in runs:
        run.state.ledger.reserve_call(ModelCallRequest("executor", "", "", route), route, 100)
        run.live_run.flush_event_log()
    restarted_limits = GroupLimits(spec)

    await restarted_limits.load_ledger()

    assert restarted_limits.ledger.total.tokens == 220
    assert restarted_limits.ledger.total.open_call_count == 0
    for run in runs:
        run.state.release_orphaned_resources()


@pytest.mark.parametrize("lose_log", [Path.unlink, lambda path: path.write_text("corrupt")], ids=["deleted", "corrupt"])
async def test_reloaded_ledger_includes_run_whose_log_is_lost(open_group, start_model_server, lose_log):
    server = start_model_server(lambda _: "Done.")
    spec, runs = await open_group({}, {"model": "scripted", "base_url": server.url})
    for run in runs:
        for role in ROLE_NAMES:
            run.start_worker(role)
        await run.wait_for_end()
    lose_log(RunDirectory(runs[0].live_run.launch_spec.run_directory).database_path)
    restarted_limits = GroupLimits(spec)

    await restarted_limits.load_ledger()

    assert restarted_limits.ledger.total.tokens == server.billed_tokens


async def test_usage_record_charges_open_call_in_full(open_group, start_model_server):
    spec, [run, _] = await open_group({}, {"model": "scripted", "base_url": start_model_server(lambda _: "Done.").url})
    route = BillingRoute("scripted", "provider", max_output_tokens=100, prompt_tokens=10, usd_per_token=(1, 2))
    run.state.ledger.reserve_call(ModelCallRequest("executor", "", "", route), route, 100)
    run.live_run.process_updates()

    total = read_usage_record(spec.directory, run.state.start_event.run_id).build_ledger().total

    assert (total.tokens, total.usd, total.open_call_count) == (110, 210, 0)
    run.state.release_orphaned_resources()
