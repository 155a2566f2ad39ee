# Settings for runs in this directory. Flags, SWARM_* variables and the task file override them.
# Keys never go here: they are read from the environment.

# A model that is named here needs your approval once: `swarm-ray trust`.
# model: deepseek:deepseek-flash

slots: 8 # Tasks at once.

# The run pauses before it would exceed its budget. Default: $20, or 10,000,000 tokens if a model has no price.
# budget:
#   usd: 5
#   tokens: 20000000
