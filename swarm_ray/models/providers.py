"""The table of providers and their API deviations. A new provider needs only an entry in `PROVIDERS`."""

from typing import Any, Literal

from msgspec import Struct

# The pydantic-ai model class of each wire format, as a name for `pkgutil.resolve_name`.
CHAT_MODEL_CLASS = "swarm_ray.models.chat_model:MemoizingChatModel"
RESPONSES_MODEL_CLASS = "pydantic_ai.models.openai:OpenAIResponsesModel"
MESSAGES_MODEL_CLASS = "pydantic_ai.models.anthropic:AnthropicModel"


class Provider(Struct, frozen=True):
    """A provider's endpoint and quirks.

    url, url_variable: the base URL. The variable takes precedence, because an API key is set together with its URL.
    api_key_variables: the environment variables that may hold the API key, in order of precedence.
    pydantic_ai_name: the provider's name in pydantic-ai, which supplies its model profiles.
    output_limit_parameter: the limit's name in Chat Completions. Most servers ignore an unknown name.
    thinking_mode: "profile" defers to pydantic-ai, which omits the setting for models not known to reason; "effort"
    always sends `reasoning_effort`; "budget" limits reasoning separately, as the output limit excludes it.
    pricing_id: the provider's ID in genai-prices.
    bills_cache_writes: prompt cache writes can cost more than uncached input.
    reports_cost: `usage.cost` is the amount charged, in US dollars.
    forwards_cache_markers: the gateway passes a message's `cache_control` to Claude, which needs it to cache.
    extra_body: fields that are added to every request.
    requires_short_call_ids: tool call IDs must be nine alphanumeric characters.
    unsigned_call_extra_content: the `extra_content` that skips signature validation for another model's tool call.
    default_model: the model suggested when the API key is set.
    """

    url: str | None
    api_key_variables: tuple[str, ...]
    pydantic_ai_name: str | None = None
    model_class: str = CHAT_MODEL_CLASS
    url_variable: str | None = None
    requires_api_key: bool = True
    output_limit_parameter: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    thinking_mode: Literal["profile", "effort", "budget"] = "profile"
    pricing_id: str | None = None
    bills_cache_writes: bool = False
    reports_cost: bool = False
    forwards_cache_markers: bool = False
    extra_body: dict[str, Any] | None = None
    requires_short_call_ids: bool = False
    unsigned_call_extra_content: dict[str, Any] | None = None
    default_model: str | None = None


def _make_openai_provider(model_class: str, model: str | None = None) -> Provider:
    return Provider(
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        "openai",
        model_class,
        url_variable="OPENAI_BASE_URL",
        output_limit_parameter="max_completion_tokens",
        pricing_id="openai",
        bills_cache_writes=True,
        default_model=model,
    )


def _make_azure_provider(model_class: str) -> Provider:
    return Provider(
        None,
        ("AZURE_OPENAI_API_KEY",),
        "openai",
        model_class,
        output_limit_parameter="max_completion_tokens",
        pricing_id="azure",
    )


def _make_alibaba_provider(host: str) -> Provider:
    keys = ("ALIBABA_API_KEY", "DASHSCOPE_API_KEY")
    return Provider(f"https://{host}.aliyuncs.com/compatible-mode/v1", keys, "alibaba", thinking_mode="budget")


def _make_minimax_provider(host: str) -> Provider:
    # Its Chat Completions endpoint mixes reasoning into the text; this one keeps it apart.
    url = f"https://{host}/anthropic"
    return Provider(
        url, ("MINIMAX_API_KEY",), "anthropic", MESSAGES_MODEL_CLASS, pricing_id="minimax", bills_cache_writes=True
    )


GENERIC_PROVIDER = Provider(None, ("OPENAI_API_KEY",), requires_api_key=False)
LOCAL_PROVIDER = Provider(None, ("SWARM_LOCAL_KEY",), requires_api_key=False)

PROVIDERS: dict[str, Provider] = {
    "anthropic": Provider(
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        "anthropic",
        MESSAGES_MODEL_CLASS,
        url_variable="ANTHROPIC_BASE_URL",
        pricing_id="anthropic",
        bills_cache_writes=True,
        default_model="claude-sonnet-4-6",
    ),
    "openai": _make_openai_provider(RESPONSES_MODEL_CLASS, model="gpt-5.4"),
    "openai-responses": _make_openai_provider(RESPONSES_MODEL_CLASS),
    "openai-chat": _make_openai_provider(CHAT_MODEL_CLASS),
    "deepseek": Provider(
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        "deepseek",
        pricing_id="deepseek",
        default_model="deepseek-flash",
    ),
    "google": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        thinking_mode="effort",
        pricing_id="google",
        unsigned_call_extra_content={"google": {"thought_signature": "skip_thought_signature_validator"}},
        default_model="gemini-3.5-flash",
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        "openrouter",
        "pydantic_ai.models.openrouter:OpenRouterModel",
        pricing_id="openrouter",
        bills_cache_writes=True,
        reports_cost=True,
        default_model="anthropic/claude-sonnet-4.6",
    ),
    "zai": Provider(
        "https://api.z.ai/api/paas/v4",
        ("ZAI_API_KEY",),
        "zai",
        "pydantic_ai.models.zai:ZaiModel",
        pricing_id="zai",
        default_model="glm-5.2",
    ),
    "zhipuai": Provider(
        "https://open.bigmodel.cn/api/paas/v4",
        ("ZHIPUAI_API_KEY",),
        "zai",
        "pydantic_ai.models.zai:ZaiModel",
        pricing_id="zhipuai",
    ),
    "minimax": _make_minimax_provider("api.minimax.io"),
    "minimax-cn": _make_minimax_provider("api.minimaxi.com"),
    "alibaba": _make_alibaba_provider("dashscope-intl"),
    "alibaba-cn": _make_alibaba_provider("dashscope"),
    # Here `max_tokens` leaves reasoning out, and may not be sent along with the other name.
    "volcengine": Provider(
        "https://ark.cn-beijing.volces.com/api/v3",
        ("ARK_API_KEY",),
        output_limit_parameter="max_completion_tokens",
        thinking_mode="effort",
    ),
    "moonshotai": Provider(
        "https://api.moonshot.ai/v1",
        ("MOONSHOTAI_API_KEY",),
        "moonshotai",
        url_variable="MOONSHOTAI_BASE_URL",
        pricing_id="moonshotai",
    ),
    "azure": _make_azure_provider(CHAT_MODEL_CLASS),
    "azure-responses": _make_azure_provider(RESPONSES_MODEL_CLASS),
    "cerebras": Provider(
        "https://api.cerebras.ai/v1",
        ("CEREBRAS_API_KEY",),
        "cerebras",
        "pydantic_ai.models.cerebras:CerebrasModel",
        output_limit_parameter="max_completion_tokens",
        pricing_id="cerebras",
    ),
    "cohere": Provider("https://api.cohere.ai/compatibility/v1", ("CO_API_KEY",), pricing_id="cohere"),
    "crusoe": Provider(
        "https://api.inference.crusoecloud.com/v1",
        ("CRUSOE_API_KEY",),
        "crusoe",
        "pydantic_ai.models.crusoe:CrusoeModel",
    ),
    "fireworks": Provider(
        "https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",), "fireworks", pricing_id="fireworks"
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        output_limit_parameter="max_completion_tokens",
        pricing_id="groq",
    ),
    "heroku": Provider("https://us.inference.heroku.com/v1", ("HEROKU_INFERENCE_KEY",), "heroku"),
    "huggingface": Provider("https://router.huggingface.co/v1", ("HF_TOKEN",)),
    "meta": Provider("https://api.meta.ai/v1", ("META_API_KEY",), "meta", RESPONSES_MODEL_CLASS, pricing_id="meta"),
    "mistral": Provider(
        "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), pricing_id="mistral", requires_short_call_ids=True
    ),
    "nebius": Provider("https://api.studio.nebius.com/v1", ("NEBIUS_API_KEY",), "nebius"),
    "otari": Provider("https://api.otari.ai/api/v1", ("OTARI_API_KEY",), "otari", url_variable="OTARI_BASE_URL"),
    "ovhcloud": Provider(
        "https://oai.endpoints.kepler.ai.cloud.ovh.net/v1", ("OVHCLOUD_API_KEY",), "ovhcloud", pricing_id="ovhcloud"
    ),
    "sambanova": Provider(
        "https://api.sambanova.ai/v1", ("SAMBANOVA_API_KEY",), "sambanova", url_variable="SAMBANOVA_BASE_URL"
    ),
    "stav": Provider("https://api.stav.ai/v1", ("STAV_API_KEY",), "stav", url_variable="STAV_BASE_URL"),
    "together": Provider("https://api.together.xyz/v1", ("TOGETHER_API_KEY",), "together", pricing_id="together"),
    "vercel": Provider(
        "https://ai-gateway.vercel.sh/v1",
        ("VERCEL_AI_GATEWAY_API_KEY",),
        "vercel",
        bills_cache_writes=True,
        forwards_cache_markers=True,
        extra_body={"providerOptions": {"gateway": {"caching": "auto"}}},
    ),
    "xai": Provider("https://api.x.ai/v1", ("XAI_API_KEY",), model_class=RESPONSES_MODEL_CLASS, pricing_id="x-ai"),
    "litellm": Provider(
        None,
        ("LITELLM_API_KEY",),
        "litellm",
        requires_api_key=False,
        bills_cache_writes=True,
        forwards_cache_markers=True,
    ),
    "vllm": Provider(None, ("VLLM_API_KEY",), "vllm", url_variable="VLLM_BASE_URL", requires_api_key=False),
    "ollama": Provider(
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        "ollama",
        url_variable="OLLAMA_BASE_URL",
        requires_api_key=False,
    ),
    "local": LOCAL_PROVIDER,
}
