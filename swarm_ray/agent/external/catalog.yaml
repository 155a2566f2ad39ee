# The agents that `name:` can choose. To add one, add an entry.
#
# always:   settings of the agent, as a user would write them, with telemetry and updates off.
# metered:  added to those when its model calls go through the proxy. If absent, it cannot be metered.
# formats:  the API formats that it supports, each with the agent's name for it, which fills {format}.

opencode:
  install: npm install -g opencode-ai
  always:
    protocol: acp
    command: [opencode, acp]
    leaves: [.opencode]
    env:
      OPENCODE_DISABLE_AUTOUPDATE: "true"
      OPENCODE_DISABLE_MODELS_FETCH: "true"
      OPENCODE_DISABLE_LSP_DOWNLOAD: "true"
      OPENCODE_DISABLE_SHARE: "true"
  formats: {chat: "@ai-sdk/openai-compatible", responses: "@ai-sdk/openai", messages: "@ai-sdk/anthropic"}
  metered:
    env:
      OPENCODE_DISABLE_DEFAULT_PLUGINS: "true"
      XDG_DATA_HOME: "{home}/data"
      XDG_STATE_HOME: "{home}/state"
      OPENCODE_CONFIG_CONTENT: >-
        {"model": "swarm/{model}", "small_model": "swarm/{model}", "enabled_providers": ["swarm"],
        "snapshot": false, "permission": "allow", "agent": {"title": {"disable": true}},
        "provider": {"swarm": {"npm": "{format}", "models": {"{model}": {}},
        "options": {"baseURL": "{url}", "apiKey": "{token}", "timeout": false}}}}

qwen-code:
  install: npm install -g @qwen-code/qwen-code
  always:
    protocol: acp
    command: [qwen, --acp, --approval-mode, yolo]
    leaves: [.qwen]
    files:
      .qwen/settings.json: >-
        {"general": {"enableAutoUpdate": false}, "privacy": {"usageStatisticsEnabled": false},
        "telemetry": {"enabled": false}, "model": {"skipNextSpeakerCheck": true},
        "memory": {"enableManagedAutoMemory": false}}
  formats: {chat: openai, messages: anthropic}
  metered:
    command: [--auth-type, "{format}", --model, "{model}"]

gemini-cli:
  install: npm install -g @google/gemini-cli
  always:
    protocol: acp
    command: [gemini, --acp]
    leaves: [.gemini]
    files:
      .gemini/settings.json: >-
        {"general": {"enableAutoUpdate": false}, "privacy": {"usageStatisticsEnabled": false},
        "telemetry": {"enabled": false}}

codex:
  install: npm install -g @agentclientprotocol/codex-acp
  always:
    protocol: acp
    command: [codex-acp]
    leaves: [.codex]
    env:
      INITIAL_AGENT_MODE: agent-full-access  # Its own sandbox cannot start inside another.
      NO_BROWSER: "1"
    files:
      .codex/config.toml: |
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
  formats: {responses: responses}
  metered:
    files:
      .codex/config.toml: |
        model = "{model}"
        model_provider = "swarm"
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        [features]
        plugins = false
        [model_providers.swarm]
        name = "swarm"
        base_url = "{url}"
        env_key = "OPENAI_API_KEY"
        wire_api = "responses"
        stream_idle_timeout_ms = 86400000

claude-code:
  install: npm install -g @agentclientprotocol/claude-agent-acp
  always:
    protocol: acp
    command: [claude-agent-acp]
    leaves: [.claude]
    env: {CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1", DISABLE_AUTOUPDATER: "1", DISABLE_TELEMETRY: "1"}
  formats: {messages: messages}
  metered:
    env: {ANTHROPIC_MODEL: "{model}", API_TIMEOUT_MS: "86400000", CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS: "1"}

mini-swe-agent:
  install: uv tool install mini-swe-agent
  always:
    command: [mini, --yolo, --exit-immediately, --cost-limit, "0", --task, "{brief}"]
    env:
      MSWEA_CONFIGURED: "true"
      MSWEA_SILENT_STARTUP: "1"
      MSWEA_GLOBAL_CONFIG_DIR: "{home}/mini"
      LITELLM_LOCAL_MODEL_COST_MAP: "True"
  formats: {chat: openai, messages: anthropic}
  metered:
    command: [--model, "{format}/{model}"]
    env: {MSWEA_COST_TRACKING: ignore_errors, MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT: "2"}

aider:
  install: uv tool install aider-chat
  always:
    command: [aider, --yes-always, --no-git, --no-pretty, --no-analytics, --no-check-update, --no-show-release-notes,
              --no-show-model-warnings, --no-detect-urls, --message-file, "{brief_file}"]
    leaves: [.aider*]
    files:
      .aider/caches/model_prices_and_context_window.json: '{"none": {}}'  # Or it downloads a price list.
    env: {LITELLM_LOCAL_MODEL_COST_MAP: "True"}
  formats: {chat: openai, messages: anthropic}
  metered:
    command: [--model, "{format}/{model}"]
