"""Builds pydantic-ai's model for a route, importing only the SDK that it needs."""

from pkgutil import resolve_name
from typing import Any

import httpx2
from pydantic_ai.models import Model
from pydantic_ai.providers import infer_provider_class

from swarm_ray.models.providers import MESSAGES_MODEL_CLASS
from swarm_ray.models.route import ProviderRoute
from swarm_ray.models.transport import SdkTransport

_PLACEHOLDER_API_KEY = "set-by-the-transport"


def build_model(route: ProviderRoute, url: str, transport: SdkTransport, *, adapts_schemas: bool = True) -> Model:
    """Return the pydantic-ai model for the route.

    Unless `adapts_schemas` is true, the model expects tool schemas that are already adapted to it.
    """
    # With its default timeout, the Anthropic SDK requires streaming. The transport enforces the timeout.
    options: dict[str, Any] = {"api_key": _PLACEHOLDER_API_KEY, "max_retries": 0, "timeout": None}
    options["http_client"] = httpx2.AsyncClient(transport=transport, trust_env=False)
    model_class = resolve_name(route.provider.model_class)
    profile: dict[str, Any] = {} if adapts_schemas else {"json_schema_transformer": None}
    if route.provider.model_class == MESSAGES_MODEL_CLASS:
        provider = _build_anthropic_provider(url, options)
    else:
        provider = _build_openai_provider(route, url, transport, options)
        profile |= {
            "openai_chat_supports_max_completion_tokens": route.provider.output_limit_parameter
            == "max_completion_tokens"
        }
    model: Model = model_class(route.model, provider=provider, profile=profile)
    return model


def _build_anthropic_provider(url: str, options: dict[str, Any]) -> Any:
    from anthropic import AsyncAnthropic
    from pydantic_ai.providers.anthropic import AnthropicProvider

    # The SDK adds "/v1" itself.
    return AnthropicProvider(anthropic_client=AsyncAnthropic(base_url=url.removesuffix("/v1"), **options))


def _build_openai_provider(route: ProviderRoute, url: str, transport: SdkTransport, options: dict[str, Any]) -> Any:
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    from swarm_ray.models.openai_client import DirectOpenAIClient

    client = DirectOpenAIClient(transport, base_url=url, **options)
    if route.provider.pydantic_ai_name is None:
        return OpenAICompatibleProvider("compatible", openai_client=client)
    provider_class: Any = infer_provider_class(route.provider.pydantic_ai_name)
    return provider_class(openai_client=client)
