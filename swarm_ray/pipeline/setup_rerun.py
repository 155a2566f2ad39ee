"""Ensuring that the final gate checks a commit with setup output that is current for that commit."""

from swarm_ray.agent import consent
from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.pipeline.step_context import StepContext
from swarm_ray.schema import events as ev

MAX_LISTED_PATHS = 5


async def require_current_setup(step: StepContext, commit: str) -> bool:
    """Return whether setup may run again with the network for `commit`, which invalidates earlier check results.

    If that is necessary and the user does not allow it, pause the run.
    """
    worker = step.worker
    setup = worker.node.setup
    paths = await setup.list_paths_requiring_rerun(commit, ActivityReporter(worker, worker.identity.name))
    if not paths or setup.can_rerun_setup:
        return bool(paths)
    cause = f"{', '.join(paths[:MAX_LISTED_PATHS])} changed after setup ran"
    if worker.launch_spec.attended:
        key = f"set-up/{worker.run_config.generation}/{commit}"
        question = f"{cause}. The final gate asks to {consent.RERUN_SETUP_REQUEST_TEXT}.\nAllow it? (yes/no)"
        with step.deadline.pause_clock():
            answer = await worker.blackboard.run.ask_user(key, question)
        if consent.is_affirmative_answer(answer):
            await consent.apply_amendment(worker, ev.Amended(rerun_setup=True))
            return True
    reason = (
        f"The work is not verified: {cause}, and running setup again needs the network. "
        "Allow that with `swarm-ray resume --rerun-setup`."
    )
    return await worker.stop_run("paused", reason, "dependencies")


async def report_uninstalled_dependencies(worker: WorkerContext, commit: str) -> None:
    """Mark the run's tasks as unverified if `commit` changes dependencies that no setup command installs."""
    if manifests := await worker.node.setup.list_uninstalled_manifests(commit):
        text = (
            f"The work is not verified: dependencies changed in {', '.join(manifests[:MAX_LISTED_PATHS])}, and with no "
            "setup_commands the checks ran on the old ones. Install them, and run the checks again."
        )
        worker.emit_notice(ev.Noticed("unverified", text))
