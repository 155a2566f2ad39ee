"""The sandboxed processes of an external agent during one attempt, with their home directories and transcript."""

import asyncio
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from swarm_ray.agent.external.catalog import find_executable, resolve_path
from swarm_ray.agent.metered_model import AgentAbortedError, AgentIdentity
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.policy import secret_detection as secrets
from swarm_ray.sandbox import ExternalProgram
from swarm_ray.sandbox.granted_values import iter_values_to_mask
from swarm_ray.sandbox.trees import remove_path
from swarm_ray.schema.chat import Image, Message
from swarm_ray.schema.external_agent import ExternalAgent, substitute_placeholders
from swarm_ray.schema.plan import Grants, Task
from swarm_ray.verification.task_environment import TaskEnvironment

MAX_ARGUMENT_BYTES = 128 * 1024 - 1
# Most agents read their API endpoint from these variables, and need no other configuration.
PROXY_ENV_TEMPLATES = {
    "OPENAI_BASE_URL": "{url}",
    "OPENAI_API_BASE": "{url}",
    "OPENAI_API_KEY": "{token}",
    "OPENAI_MODEL": "{model}",
    "ANTHROPIC_BASE_URL": "{origin}",
    "ANTHROPIC_API_KEY": "{token}",
}


class ExternalAgentProcess:
    """Starts an agent process on each driver request.

    `stop_reason_future` resolves when the agent must be stopped.
    """

    def __init__(
        self,
        worker: WorkerContext,
        agent_identity: AgentIdentity,
        task: Task,
        environment: TaskEnvironment,
        agent_config: ExternalAgent,
    ) -> None:
        self.agent_config = agent_config
        self.stop_reason_future: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._worker = worker
        self._agent_identity = agent_identity
        self._task = task
        self._environment = environment
        self._grants = worker.node.get_grants(task).merge_grants(
            Grants(network=agent_config.network, pass_env=agent_config.pass_env)
        )
        self._placeholder_values: dict[str, str] = {}
        self._proxy_ports: tuple[int, ...] = ()
        self._secrets: list[str] = []

    @asynccontextmanager
    async def prepare_directories(self) -> AsyncIterator[None]:
        """Collect the secrets to mask, and create the checkout and home root. On exit, remove the agent's state."""
        # Reading the exposed files blocks, and `mask_secrets` runs on the event loop.
        granted_secrets = iter_values_to_mask(
            self._grants, self._worker.node.workspace, self._worker.launch_spec.environ
        )
        self._secrets += await asyncio.to_thread(list, granted_secrets)
        checkout_path = (await self._environment.prepare_checkout()).path
        self.working_directory = self._worker.node.sandbox.get_sandbox_path(checkout_path)
        with (
            tempfile.TemporaryDirectory(prefix="swarm-agent-", ignore_cleanup_errors=True) as home_root,
            self._remove_agent_state_on_exit(checkout_path),
        ):
            self._home_root = Path(home_root).resolve()
            yield

    def configure_proxy(self, port: int, token: str, model: str, format_name: str) -> None:
        """Direct the processes that start from now on to the model proxy on `port`."""
        origin = f"http://127.0.0.1:{port}"
        self._placeholder_values |= {
            "origin": origin,
            "url": f"{origin}/v1",
            "token": token,
            "model": model,
            "format": format_name,
        }
        self._proxy_ports = (port,)
        self._secrets.append(token)

    def request_stop(self, reason: str) -> None:
        """Ask the runner to stop the agent. Only the first `reason` is kept."""
        if not self.stop_reason_future.done():
            self.stop_reason_future.set_result(reason)

    def mask_secrets(self, text: str) -> str:
        """Return `text` with granted secrets, the proxy token and the secrets of copied `home` files masked."""
        return secrets.mask_possible_secrets(self._environment.secret_masker.mask_secrets(text), self._secrets)

    def record_message(self, message: Message) -> None:
        self._worker.blackboard.call_nowait(
            self._worker.blackboard.transcripts.append_transcript_message, self._agent_identity.conversation_id, message
        )

    async def load_plan_images(self) -> tuple[Image, ...]:
        return await self._worker.load_plan_images()

    def warn_about_omitted_images(self) -> None:
        """Warn that this agent does not receive the run's images, if there are any."""
        if self._worker.run_config.start_event.plan.images:
            warning = f"{self._agent_identity.member} accepts no images, so it works from the text alone."
            self._worker.emit_warning(warning)

    async def consume_mail_if_direct(self) -> str:
        """Consume and return the member's unread mail, if any of it is direct. Group mail alone starts no new turn."""
        mail = self._worker.blackboard.mail
        subscriber = self._agent_identity.subscriber
        return await mail.consume_unread_mail(subscriber) if await mail.has_direct_mail(subscriber) else ""

    @asynccontextmanager
    async def spawn_process(self, prompt: str = "") -> AsyncIterator[Process]:
        """Run the agent in the sandbox during the block. `prompt` fills `{brief}` and `{brief_file}`.

        Raises AgentAbortedError if an argument exceeds `MAX_ARGUMENT_BYTES`.
        """
        worker = self._worker
        agent_config = self.agent_config
        environ = worker.launch_spec.environ
        # Use a new home for each process: the previous one may hold symlinks that would redirect these writes.
        home = Path(tempfile.mkdtemp(dir=self._home_root))
        placeholder_values = self._placeholder_values | {"home": str(home), "brief_file": str(home / "brief.md")}
        self._populate_home(home, placeholder_values, prompt)
        executable = find_executable(self._agent_identity.subscriber.name, agent_config, worker.node.workspace, environ)
        sandbox_executable = (
            self.working_directory / executable.relative_to(worker.node.workspace)
            if executable.is_relative_to(worker.node.workspace)
            else executable
        )
        argv = [
            str(sandbox_executable),
            *(
                substitute_placeholders(argument, placeholder_values | {"brief": prompt.replace("\0", "")})
                for argument in agent_config.command[1:]
            ),
        ]
        if any(len(argument.encode(errors="replace")) > MAX_ARGUMENT_BYTES for argument in argv):
            raise AgentAbortedError(
                f"The prompt exceeds the limit of {MAX_ARGUMENT_BYTES} bytes for an argument. "
                "Use {brief_file} in the agent's `command`."
            )
        env = {
            name: substitute_placeholders(value, placeholder_values)
            for name, value in (self._build_proxy_env() | agent_config.env).items()
        }
        async with worker.node.sandbox.spawn_process(
            argv,
            (await self._environment.prepare_checkout()).path,
            grants=self._grants.merge_grants(Grants(env=env, host_ports=self._proxy_ports)),
            layer=await worker.node.setup.ensure_setup_layer(self._environment.commit),
            quota=self._task.resources or worker.settings.resources,
            external_program=ExternalProgram(
                executable=executable,
                home_directory=home,
                extra_readable_paths=[
                    resolve_path(path, worker.node.workspace, environ) for path in agent_config.reads
                ],
                on_quota_exceeded=self.request_stop,
            ),
        ) as process:
            yield process

    def _build_proxy_env(self) -> dict[str, str]:
        if not self._proxy_ports:
            return {}
        environ = self._worker.launch_spec.environ
        no_proxy = ",".join(filter(None, ["127.0.0.1", environ.get("no_proxy") or environ.get("NO_PROXY")]))
        return PROXY_ENV_TEMPLATES | {"no_proxy": no_proxy, "NO_PROXY": no_proxy}

    def _populate_home(self, home: Path, placeholder_values: dict[str, str], prompt: str) -> None:
        """Write the configured `files`, copies of the `home` files, and `brief.md` into `home`."""
        files = {
            path: substitute_placeholders(text, placeholder_values).encode()
            for path, text in self.agent_config.files.items()
        }
        for path in self.agent_config.home:
            files[path] = resolve_path(f"~/{path}", home, self._worker.launch_spec.environ).read_bytes()
            self._secrets += secrets.find_possible_secrets_in_file(files[path].decode(errors="replace"))
        for path, content in (files | {"brief.md": prompt.encode(errors="replace")}).items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_bytes(content)

    @contextmanager
    def _remove_agent_state_on_exit(self, checkout_path: Path) -> Iterator[None]:
        """On exit, remove new top-level paths in `checkout_path` that match the agent's `leaves` patterns.

        Names that occur in the task's declared writable paths or expected artifacts are preserved.
        """
        task_paths = self._task.declared_writable_paths + self._task.expected_artifacts
        preserved_names = {child.name for child in checkout_path.iterdir()} | {
            part for path in task_paths for part in Path(path).parts
        }
        try:
            yield
        finally:
            for child in list(checkout_path.iterdir()):
                if child.name not in preserved_names and any(
                    fnmatchcase(child.name, name) for name in self.agent_config.leaves
                ):
                    remove_path(child)
