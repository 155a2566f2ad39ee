"""The client through which a run sends model requests."""

import asyncio
import threading
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from swarm_ray.models.errors import ModelError
from swarm_ray.models.prices import get_context_window
from swarm_ray.models.request import ModelRequest, ModelResult
from swarm_ray.models.route import resolve_route
from swarm_ray.schema.settings import ModelSpec
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.garbage_collection import freeze_imported_objects

if TYPE_CHECKING:
    from swarm_ray.models.connection import ModelConnection

_DEFAULT_PRELOADED_MODEL = "openai-chat:gpt-5.4"  # Its SDK serves every provider but Anthropic, whose SDK takes 60 MB.
_import_lock = threading.Lock()  # Concurrent imports of a module cycle can see partially initialized modules.


class ModelClient:
    """Caches one connection per model, for one run in one process. API keys are read only from `environ`."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._connections: dict[tuple[str | None, ...], ModelConnection] = {}
        self._connect_lock = asyncio.Lock()

    async def send_request(self, spec: ModelSpec, request: ModelRequest, max_output: int) -> ModelResult:
        """Send `request` in one billable call, without retries. Raises `ModelError`."""
        return await (await self.get_connection(spec)).send_request(spec, request, max_output)

    async def fetch_context_window(self, spec: ModelSpec) -> int | None:
        """Return the context window of `spec`, or None if it is unknown. Raises `ModelError` if `spec` is invalid.

        The result is the configured or listed window, or the one that the server reports if that is smaller.
        """
        server_window = await (await self.get_connection(spec)).fetch_server_window(spec)
        declared_window = await asyncio.to_thread(get_context_window, spec)
        return min(filter(None, [server_window, declared_window]), default=None)

    async def get_connection(self, spec: ModelSpec) -> ModelConnection:
        """Return the connection for `spec`, without sending a request.

        The first call takes seconds, because it imports the provider's SDK. Raises `ModelError`.
        """
        cache_key = (spec.name, spec.base_url, spec.api_key_env)
        if cache_key not in self._connections:
            async with self._connect_lock:
                if cache_key not in self._connections:
                    self._connections[cache_key] = await self._create_connection(spec)
        return self._connections[cache_key]

    async def aclose(self) -> None:
        """Close every connection, even if this call is cancelled."""
        async with AsyncExitStack() as exit_stack:
            while self._connections:
                exit_stack.push_async_callback(self._connections.popitem()[1].aclose)

    async def _create_connection(self, spec: ModelSpec) -> ModelConnection:
        try:
            await asyncio.to_thread(preload_sdks, [spec])
            from swarm_ray.models.connection import ModelConnection

            return ModelConnection(spec, self._environ)
        except SwarmError as error:
            model_error = ModelError("fatal", str(error))
        raise model_error


def preload_sdks(specs: Iterable[ModelSpec]) -> None:
    """Import the SDKs for `specs`, or OpenAI's SDK if it is empty. Blocks for seconds, so call it in a thread."""
    with _import_lock, freeze_imported_objects():
        import swarm_ray.models.connection  # noqa: F401
        from swarm_ray.models.sdks import build_model
        from swarm_ray.models.transport import SdkTransport

        for spec in list(specs) or [ModelSpec(name=_DEFAULT_PRELOADED_MODEL)]:
            _ = build_model(resolve_route(spec), "http://localhost", SdkTransport()).profile
