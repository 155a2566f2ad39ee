"""A worker's connection to the blackboard.

Requests collect in an outbox and are sent together, one `submit_requests` call at a time, so batches grow with the
load and need no timer. A concurrent `poll_responses` call fetches delayed responses and serves as the heartbeat.
"""

import asyncio
import inspect
import pickle
from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from types import SimpleNamespace
from typing import Any, Concatenate, NoReturn, cast

from swarm_ray.blackboard import handlers
from swarm_ray.blackboard.handlers.base import Handler, HandlerGroup
from swarm_ray.blackboard.messages import NOTIFICATION_ID, HandlerRequest, JoinResponse, ResponseBatch, Transport
from swarm_ray.blackboard.metrics import MetricsSnapshot
from swarm_ray.blackboard.query_registry import get_query
from swarm_ray.core.state import RunState


class _HandlerStub:
    """The client-side callable for one handler."""

    def __init__(
        self, handler: Handler, send_request: Callable[[HandlerRequest], Awaitable[Any]], request_ids: Iterator[int]
    ) -> None:
        self._handler = handler
        self._send_request = send_request
        self._request_ids = request_ids

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._send_request(self.build_request(next(self._request_ids), args, kwargs))

    def build_request(self, request_id: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> HandlerRequest:
        """Return the request for a call. Raises `TypeError` if `kwargs` do not match the handler's signature."""
        if kwargs:
            inspect.signature(self._handler.function).bind(None, *args, **kwargs)
        return HandlerRequest(request_id, self._handler.qualified_name, args, kwargs or None)


class BlackboardClient:
    """Calls the blackboard's handlers as `await client.<group>.<handler>(...)`.

    `run_send_loop` and `run_poll_loop` must both be running. They raise `DisconnectedError` when the session ends.
    """

    def __init__(self, transport: Transport, join_response: JoinResponse) -> None:
        self.run_config = join_response.run_config
        self.shutdown_event = asyncio.Event()
        self._transport = transport
        self._session_token = join_response.session_token
        self._outbox: list[HandlerRequest] = []
        self._outbox_event = asyncio.Event()
        self._response_futures: dict[int, asyncio.Future[Any]] = {}
        self._request_ids = count(NOTIFICATION_ID + 1)

        self.run = self._create_stubs(handlers.RunHandlers)
        self.model_calls = self._create_stubs(handlers.ModelCallHandlers)
        self.transcripts = self._create_stubs(handlers.TranscriptHandlers)
        self.mail = self._create_stubs(handlers.MailHandlers)
        self.phases = self._create_stubs(handlers.PhaseHandlers)
        self.planning = self._create_stubs(handlers.PlanningHandlers)
        self.merges = self._create_stubs(handlers.MergeHandlers)
        self.results = self._create_stubs(handlers.ResultHandlers)
        self.leases = self._create_stubs(handlers.LeaseHandlers)
        self.checks = self._create_stubs(handlers.CheckHandlers)
        self.activities = self._create_stubs(handlers.ActivityHandlers)

    async def query[**P, T](
        self, query: Callable[Concatenate[RunState, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return the result of `query(state, *args, **kwargs)`, evaluated on the blackboard.

        Raises `RefusedError` if `query` is not in `query_registry`, and `TypeError` if `kwargs` do not match it.
        """
        if kwargs:
            inspect.signature(get_query(query.__name__)).bind(None, *args, **kwargs)
        return cast(T, await self.run.run_query(query.__name__, *args, **kwargs))

    def call_nowait[**P](self, handler: Callable[P, Awaitable[None]], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call `handler`, such as `client.run.emit_notice`, without waiting for a response.

        Requests start in the order of the calls. If the blackboard refuses a notification, the run pauses.
        """
        if not isinstance(handler, _HandlerStub):
            raise TypeError(f"call_nowait() takes a handler of a BlackboardClient, not {handler!r}.")
        self._enqueue_request(handler.build_request(NOTIFICATION_ID, args, kwargs))

    async def get_metrics(self) -> MetricsSnapshot:
        snapshot: MetricsSnapshot = await self._transport("get_metrics", self._session_token)
        return snapshot

    async def run_send_loop(self) -> NoReturn:
        while True:
            await self._outbox_event.wait()
            await asyncio.sleep(0)  # The tasks that the caller has just created add their requests to the batch.
            self._outbox_event.clear()
            payload = pickle.dumps(self._outbox)
            self._outbox = []
            self._apply_responses(await self._transport("submit_requests", self._session_token, payload))

    async def run_poll_loop(self) -> NoReturn:
        while True:
            self._apply_responses(await self._transport("poll_responses", self._session_token))

    def _create_stubs[G: HandlerGroup](self, group: type[G]) -> G:
        """Return an object with a stub for each handler of `group`, typed as `group` so that calls are checked."""
        stubs = {
            handler.function.__name__: _HandlerStub(handler, self._send_request, self._request_ids)
            for handler in group.list_handlers()
        }
        return cast(G, SimpleNamespace(stubs))

    async def _send_request(self, request: HandlerRequest) -> Any:
        """Return the response to `request`. If the caller is cancelled, cancel the handler too."""
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._response_futures[request.request_id] = future
        self._enqueue_request(request)
        try:
            return await future
        finally:
            if self._response_futures.pop(request.request_id, None):
                self._outbox.append(HandlerRequest(request.request_id))
                if not self.shutdown_event.is_set():  # Otherwise it is sent with `close_session`, at the latest.
                    self._outbox_event.set()

    def _enqueue_request(self, request: HandlerRequest) -> None:
        self._outbox.append(request)
        self._outbox_event.set()

    def _apply_responses(self, payload: bytes) -> None:
        """Apply a pickled `ResponseBatch`: update the run's configuration and resolve the waiting calls."""
        batch: ResponseBatch = pickle.loads(payload)
        self.run_config = batch.run_config or self.run_config
        if batch.is_shutting_down:
            self.shutdown_event.set()
        for request_id, result in batch.results:
            future = self._response_futures.pop(request_id, None)
            if future is None or future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
