# A hosted model until 90% of its share is spent, or while it is down; then one on your own machine.
#   swarm-ray run task.json --config configs/team-thrifty.yaml
model: deepseek:deepseek-chat
budget: {tokens: 1000000}
tiers:
  "0": {model: "ollama:qwen2.5-coder"}
  "1": {model: "deepseek:deepseek-chat", share: 0.5}
fallback_tier: "0"
models:
  "ollama:qwen2.5-coder": {max_concurrency: 1, context_tokens: 32768}
