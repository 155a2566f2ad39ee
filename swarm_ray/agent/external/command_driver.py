"""Drives a command-line agent, which receives a prompt, does the task, and exits."""

import asyncio
from asyncio.subprocess import Process

from swarm_ray.agent.external.process import ExternalAgentProcess
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.sandbox.output_buffer import OutputBuffer
from swarm_ray.schema.chat import Prompt, Reply


async def run_session(agent: ExternalAgentProcess, prompt: str) -> str:
    """Run `agent` on `prompt` and return its stdout. Raise AgentAbortedError if its exit code is not 0.

    The agent keeps no history, so if mail arrives while it is running, it is restarted on the same checkout.
    """
    agent.warn_about_omitted_images()
    summary = await _run_process(agent, prompt)
    while mail := await agent.consume_mail_if_direct():
        agent.record_message(Prompt(mail))
        prompt += f"\n\n# Mail that came while you worked (your changes so far are in the checkout)\n{mail}"
        summary = await _run_process(agent, prompt)
    return summary


async def capture_stream(
    agent: ExternalAgentProcess, stream: asyncio.StreamReader | None, output: OutputBuffer
) -> None:
    """Read `stream` into `output` until it ends. Stop `agent` if it exceeds the output limit."""
    assert stream
    if stop_reason := await output.read_stream(stream):
        agent.request_stop(stop_reason)


async def _run_process(agent: ExternalAgentProcess, prompt: str) -> str:
    stdout = OutputBuffer()
    stderr = OutputBuffer()
    try:
        async with agent.spawn_process(prompt) as process:
            _write_prompt_to_stdin(process, agent, prompt)
            await asyncio.gather(
                capture_stream(agent, process.stdout, stdout),
                capture_stream(agent, process.stderr, stderr),
                process.wait(),
            )
    finally:
        summary = stdout.render_text(agent.mask_secrets).strip()
        error_output = stderr.render_text(agent.mask_secrets).strip()
        combined_output = "\n".join(filter(None, (summary, error_output)))
        agent.record_message(Reply(combined_output))
    if process.returncode:
        raise AgentAbortedError(f"The agent exited with {process.returncode}:\n{combined_output}")
    return summary


def _write_prompt_to_stdin(process: Process, agent: ExternalAgentProcess, prompt: str) -> None:
    """Write `prompt` to stdin unless the command has a placeholder for it, and close stdin."""
    assert process.stdin
    if not any("{brief}" in argument or "{brief_file}" in argument for argument in agent.agent_config.command):
        process.stdin.write(prompt.encode(errors="replace"))
    process.stdin.close()
