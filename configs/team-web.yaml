# A strong leader and auditor, and cheaper named members.
#   swarm-ray run --goal "..." --config configs/team-web.yaml
model: deepseek:deepseek-chat
roles:
  leader: {model: "anthropic:claude-sonnet-4-6", thinking: high}
  auditor: {model: "anthropic:claude-sonnet-4-6"}
members:
  api-dev:
    instructions: You own the API and its data model. Post each endpoint as a note before you build it.
  frontend:
    instructions: You own the pages. Ask api-dev when the API lacks something; do not work around it.
  tester:
    instructions: You write tests from the acceptance criteria, not from the code.
