"""The local side of a remote run.

It acts as the driver's host, and accepts user commands on a socket, as a host does.
"""

import asyncio
import os
import secrets
import shutil
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct

from swarm_ray import __version__
from swarm_ray.actors import protocol
from swarm_ray.actors.host_client import HostExitedError, create_host_listener
from swarm_ray.actors.protocol import SOCKET_FILENAME, Cluster
from swarm_ray.api.remote import messages, replication
from swarm_ray.api.remote.jobs import ClusterUnreachableError, RayJobClient
from swarm_ray.api.remote.messages import (
    Acknowledgement,
    ControlRequest,
    ControlResponse,
    GuidanceUpdate,
    Handshake,
    JobFinished,
    LogOffset,
    LogSegment,
    RecoverLogRequest,
    RemoteMessage,
    StartRunRequest,
)
from swarm_ray.api.run import Run
from swarm_ray.blackboard.messages import LaunchSpec
from swarm_ray.blackboard.remote_nodes import filter_remote_environ
from swarm_ray.schema import events as ev
from swarm_ray.store import EventLog, StateDirectory
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.workspace import Repo

RECONNECT_TIMEOUT_SECONDS = 120
RETRY_INTERVAL_SECONDS = 1
RESPONSE_TIMEOUT_SECONDS = 30
GUIDANCE_POLL_INTERVAL_SECONDS = 1


class JobLostError(HostExitedError):
    """The job ended without sending `JobFinished`."""


class JobHandle(Struct, frozen=True):
    """The dashboard address, id and private key for reattaching to a job, stored as JSON in the run directory.

    While a run has one, only that job's events may be appended to its log.
    """

    address: str
    job: str
    key: bytes

    @classmethod
    def from_run(cls, run: Run) -> JobHandle:
        return msgspec.json.decode(run.job_handle_path.read_bytes(), type=cls)


def discard_remote_job(run: Run, log: EventLog, reason: object) -> None:
    """Delete the run's job handle, and log a warning that the job's remaining events are lost."""
    run.job_handle_path.unlink(missing_ok=True)
    text = f"{reason} What the run did and spent there since the last contact is not counted."
    log.append_events([ev.Noticed("warning", text, at=time.time())])


class JobChannel:
    """The message channel to one job. It reconnects after a dropped connection, and yields no message twice."""

    def __init__(self, job_client: RayJobClient, job_handle: JobHandle) -> None:
        self.job_handle = job_handle
        self._job_client = job_client
        self._relay_public_key = b""
        self.incoming_messages = self._receive_messages()

    async def receive_handshake(self) -> Handshake:
        handshake = await anext(self.incoming_messages)
        assert isinstance(handshake, Handshake)
        self._relay_public_key = handshake.public_key
        return handshake

    async def send_message(self, message: RemoteMessage) -> None:
        ciphertext = messages.encrypt_message(message, self._relay_public_key)
        for name, data in messages.split_into_packages(ciphertext, f"{self.job_handle.job}_{time.time_ns()}"):
            await self._job_client.upload_package(name, data)

    async def _receive_messages(self) -> AsyncGenerator[RemoteMessage]:
        """Yield the job's messages.

        Raise `JobLostError` once it has exited, or `ClusterUnreachableError` after `RECONNECT_TIMEOUT_SECONDS`
        without a message.
        """
        job_id = self.job_handle.job
        received_count = 0
        last_received_at = time.monotonic()
        while True:
            exit_reason = None
            connection_error = (
                f"The job {job_id} at {self.job_handle.address} sent nothing for {RECONNECT_TIMEOUT_SECONDS} s."
            )
            try:
                exit_reason = await self._job_client.get_exit_reason(job_id)
                async with aclosing(self._read_job_output(received_count)) as new_messages:
                    async for message in new_messages:
                        yield message
                        received_count += 1
                        last_received_at = time.monotonic()
            except ClusterUnreachableError as error:
                connection_error = str(error)
                await asyncio.sleep(0 if exit_reason else RETRY_INTERVAL_SECONDS)
            if exit_reason:
                raise JobLostError(f"The run's job on the cluster ended. {exit_reason}")
            if time.monotonic() - last_received_at > RECONNECT_TIMEOUT_SECONDS:
                raise ClusterUnreachableError(
                    f"{connection_error} The run may still be executing there: `swarm-ray resume` attaches to it."
                )

    async def _read_job_output(self, skip_count: int) -> AsyncGenerator[RemoteMessage]:
        assembler = messages.LineAssembler()
        indexes = count()
        async with aclosing(self._job_client.stream_logs(self.job_handle.job)) as output:
            async for text in output:
                for ciphertext in assembler.feed_text(text):
                    if next(indexes) >= skip_count:
                        yield messages.decrypt_message(ciphertext, self.job_handle.key)


async def _forward_guidance(channel: JobChannel, run: Run) -> None:
    """Send the rules and skills whenever they change. A failed read or upload is retried at the next poll."""
    sent_files = None
    while True:
        with suppress(SwarmError, OSError):
            files = await asyncio.to_thread(
                lambda: replication.read_files(replication.list_guidance_files(run.state, run.workspace))
            )
            if files != sent_files:
                await channel.send_message(GuidanceUpdate(files))
                sent_files = files
        await asyncio.sleep(GUIDANCE_POLL_INTERVAL_SECONDS)


class RemoteHostClient:
    """The counterpart of `HostClient` for a cluster that is reached through its dashboard."""

    def __init__(self, address: str, environ: Mapping[str, str]) -> None:
        self._address = address
        self._environ = environ
        self._socket_directory, self._listener = create_host_listener()
        self.socket_path = self._socket_directory / SOCKET_FILENAME
        self._pending_replies: dict[str, asyncio.Future[str]] = {}

    def close(self) -> None:
        self._listener.close()
        shutil.rmtree(self._socket_directory, ignore_errors=True)

    async def execute_run(self, run: Run, launch: LaunchSpec, on_start: Callable[[Cluster], None]) -> str:
        """Submit the run's job, or attach to its existing one, and replicate it until it ends. Return its error, or
        "".
        """
        async with self._open_job_client() as job_client:
            with run.directory.open_log_for_writing() as log:
                job_handle = JobHandle.from_run(run) if run.job_handle_path.exists() else None
                channel = (
                    JobChannel(job_client, job_handle) if job_handle else await self._submit_relay_job(job_client, run)
                )
                async with aclosing(channel.incoming_messages):
                    handshake = await (
                        channel.receive_handshake()
                        if job_handle
                        else self._send_run(job_client, channel, run, launch, log)
                    )
                    cluster = Cluster(
                        dashboard_url=self._address,
                        token_file=protocol.get_token_path(self._environ),
                        version=__version__,
                        pid=0,
                        metrics_url=handshake.metrics_url,
                    )
                    on_start(cluster)
                    handle_connection = partial(
                        protocol.handle_connection, partial(self._handle_request, channel, cluster)
                    )
                    server = await asyncio.start_unix_server(handle_connection, sock=self._listener)
                    guidance_task = asyncio.create_task(_forward_guidance(channel, run))
                    try:
                        return await self._replicate_log_until_finished(channel, run, log)
                    except JobLostError:
                        await self._recover_log(job_client, channel.job_handle, run, log)
                        raise
                    finally:
                        guidance_task.cancel()
                        server.close()
                        for reply in self._pending_replies.values():
                            reply.set_result(f"Run {run.id} is not live.")

    async def is_job_running(self, job_handle: JobHandle) -> bool:
        async with self._open_job_client() as job_client:
            return await job_client.get_exit_reason(job_handle.job) is None

    async def pause_job_and_sync_log(self, job_handle: JobHandle, run: Run) -> None:
        """Pause the run's job if it is still running, and copy all its recorded events into the local log."""
        async with self._open_job_client() as job_client:
            with run.directory.open_log_for_writing() as log:
                channel = JobChannel(job_client, job_handle)
                async with aclosing(channel.incoming_messages):
                    try:
                        await channel.receive_handshake()
                        if await job_client.get_exit_reason(job_handle.job) is None:
                            await channel.send_message(ControlRequest("", ("pause", "Paused to take new options.")))
                        await self._replicate_log_until_finished(channel, run, log)
                    except JobLostError:
                        await self._recover_log(job_client, job_handle, run, log)

    @asynccontextmanager
    async def _open_job_client(self) -> AsyncIterator[RayJobClient]:
        job_client = RayJobClient(self._address, self._environ)
        try:
            yield job_client
        finally:
            await job_client.close()

    async def _submit_relay_job(self, job_client: RayJobClient, run: Run) -> JobChannel:
        job_handle = JobHandle(
            self._address, f"swarm-ray-{run.id}-{secrets.token_hex(2)}", messages.generate_private_key()
        )
        home_name = compute_digest(socket.gethostname(), str(os.getuid()), str(run.workspace))
        public_key = messages.derive_public_key(job_handle.key).hex()
        command = f"python -m swarm_ray.api.remote {__version__} {job_handle.job} {home_name} {public_key}"
        await job_client.submit_job(job_handle.job, command, {"run": run.id})
        return JobChannel(job_client, job_handle)

    async def _send_run(
        self, job_client: RayJobClient, channel: JobChannel, run: Run, launch: LaunchSpec, log: EventLog
    ) -> Handshake:
        try:
            handshake = await channel.receive_handshake()
            segment_reader = replication.LogSegmentReader(
                log,
                Repo.from_workspace(run.workspace),
                LogOffset(),
                handshake.known_commits,
            )
            segment = await segment_reader.read_next_segment(replication.read_input_files(run.state, run.workspace))
            assert segment
            environ = filter_remote_environ(launch.environ, run.state)
            write_file_atomically(run.job_handle_path, msgspec.json.encode(channel.job_handle))
            await channel.send_message(
                StartRunRequest(
                    workspace=os.fsencode(run.workspace),
                    run_id=run.id,
                    log_segment=segment,
                    environ=environ,
                    attended=launch.attended,
                    tools=launch.serialized_tools,
                )
            )
        except BaseException:
            with suppress(SwarmError):
                await job_client.stop_job(channel.job_handle.job)
            raise
        return handshake

    async def _replicate_log_until_finished(self, channel: JobChannel, run: Run, log: EventLog) -> str:
        """Apply the job's messages locally until `JobFinished`, and return its error."""
        state_directory = StateDirectory.from_workspace(run.workspace)
        offset = LogOffset(*log.count_rows())
        repo = Repo(state_directory.git_directory)
        while not isinstance(message := await anext(channel.incoming_messages), JobFinished):
            if isinstance(message, LogSegment):
                offset = await replication.apply_segment(message, log, repo, offset)
                files = dict(message.files)
                if activities := files.pop(os.fsencode(run.directory.activity_path.name), None):
                    write_file_atomically(run.directory.activity_path, activities)
                shared_names = (
                    os.fsencode(file.name) for file in (state_directory.lessons_path, state_directory.backlog_path)
                )
                replication.write_files(
                    state_directory.path, {name: files.pop(name) for name in shared_names if name in files}
                )
                replication.write_files(
                    run.directory.artifacts_directory,
                    {name.removeprefix(b"artifacts/"): content for name, content in files.items()},
                )
            elif isinstance(message, ControlResponse) and message.request_id in self._pending_replies:
                self._pending_replies.pop(message.request_id).set_result(message.error)
        run.job_handle_path.unlink(missing_ok=True)
        with suppress(SwarmError):
            await channel.send_message(Acknowledgement())
        return message.error

    async def _recover_log(self, job_client: RayJobClient, lost_job: JobHandle, run: Run, log: EventLog) -> None:
        """Fetch the rest of the log of `lost_job` from the head node: it may hold completed tasks and spent tokens."""
        channel = await self._submit_relay_job(job_client, run)
        async with aclosing(channel.incoming_messages):
            await channel.receive_handshake()
            run.refresh()
            await channel.send_message(
                RecoverLogRequest(
                    workspace=os.fsencode(run.workspace),
                    run_id=run.id,
                    job_id=lost_job.job,
                    start_offset=LogOffset(*log.count_rows()),
                    known_commits=[run.state.graph.head_commit],
                )
            )
            if error := await self._replicate_log_until_finished(channel, run, log):
                discard_remote_job(run, log, error)

    async def _handle_request(self, channel: JobChannel, cluster: Cluster, request: Any, _: object) -> object:
        """Serve a host protocol request: "describe", or a user command, which is forwarded to the relay."""
        if request == ("describe",):
            return cluster
        control_request = ControlRequest(secrets.token_hex(8), request[2:])
        reply = self._pending_replies[control_request.request_id] = asyncio.get_running_loop().create_future()
        await channel.send_message(control_request)
        if not (await asyncio.wait([reply], timeout=RESPONSE_TIMEOUT_SECONDS))[0]:
            raise SwarmError(f"The cluster at {self._address} has the command, but has not confirmed it.")
        if reply.result():
            raise SwarmError(reply.result())
        return None
