# Other makers' coding agents as members. Give a task `assignee: opencode` or `assignee: mini`:
#   swarm-ray run task.json --config configs/team-external.yaml --model deepseek:deepseek-flash
# Only the members that a plan assigns work to need to be installed. See docs/team.md.

members:
  opencode:
    agent: opencode # Over the Agent Client Protocol.
    instructions: Follow the conventions of the code around your change.

  mini:
    agent: mini-swe-agent # By command line. Its prompts are small, which suits small tasks.

  # A member may have a model of its own, whose key must then be set:
  # claude: {agent: claude-code, model: "anthropic:claude-sonnet-4-6"}

  # On a subscription login, an agent spends outside the budget, so you must say so:
  # codex:
  #   agent: {name: codex, metered: false, network: true, home: [.codex/auth.json]}
