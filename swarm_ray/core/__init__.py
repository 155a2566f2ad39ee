"""The state machine of a run. Nothing here uses a disk, a clock, a network or a process.

A command validates its input and emits events. Only `apply_event` methods change run state, so replaying the stored
events reconstructs it. Read the modules in this order:

1. `task_state`: a task's statuses, its legal transitions and its claims.
2. `task_graph`: claim, submit, merge, retry, fail and skip, with the limit on each.
   `continuation`: the conversation and files from which a claim starts.
3. `scheduler`: which task is claimed next, and which tasks never run concurrently. `merge_queue`: what is merged.
4. `ledger`: budget reservation, limits and downgrades.
5. `mail`, `permissions`: messages and notes, and who may dispatch or write to whom.
6. `state`: `RunState`, which combines these and routes each event.
7. `replan`: how a resume applies an edited plan.
8. `exit_conditions`, `metrics`: when a loop task is complete.
9. `candidates`, `objective`: concurrent claims on one task, and which of their results can be merged.
10. `cpu_admission`: when a check may start on a node.
"""
