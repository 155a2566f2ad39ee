"""The task DAG. Commands validate and emit events; only `apply_event` changes task state.

A claim is a lease with an epoch. A command whose epoch is no longer current does nothing, so a late or repeated call is
harmless.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from swarm_ray.core import candidates
from swarm_ray.core.continuation import select_conversation_id
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.scheduler import QueueName, Scheduler, TaskPredicate
from swarm_ray.core.task_state import (
    ALLOWED_TRANSITIONS,
    MAX_EXECUTOR_LOSSES,
    Checkpoint,
    Claim,
    ClaimOutcome,
    TaskState,
    TaskStatus,
)
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Grants, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.utils.errors import RefusedError, suggest_closest_match
from swarm_ray.utils.text import to_single_line

MAX_MERGE_CONFLICTS = 5
MAX_ADDED_TASKS = 50
MAX_ADDED_TASK_DEPTH = 3
MAX_SHARED_CHECKS = 2_000
_MEASUREMENT_FIELDS = ("command", "verification_commands", "objective", "expected_artifacts", "read_only_files")


class TaskGraph:
    """The tasks of a run, by name, and the head commit into which their results are merged.

    `running_tasks`, `merging_tasks`, `undiagnosed_tasks` (failed, and awaiting triage) and `status_counts` are indexes
    over `tasks`. In commands, `by` names the caller.

    `lease_count` is the number of open claims, which exceeds that of running tasks if they have candidates.
    `revoked_leases` lists the (task name, epoch) pairs whose workers must stop.
    """

    def __init__(self, emit: ev.EventEmitter) -> None:
        self.tasks: dict[str, TaskState] = {}
        self.head_commit = ""
        self.merges: list[ev.Merged] = []
        self.submissions: list[ev.Submitted] = []
        self.testing_batches: dict[str, ev.BatchUpdated] = {}  # By commit.
        self.status_counts: Counter[TaskStatus] = Counter()
        self.running_tasks: dict[str, TaskState] = {}
        self.merging_tasks: dict[str, TaskState] = {}
        self.undiagnosed_tasks: dict[str, TaskState] = {}
        self.cancelled_names: list[str] = []
        self.lease_count = 0
        self.revoked_leases: list[tuple[str, int]] = []
        self.settings = Settings.model_construct()
        self._running_candidate_tasks: dict[str, TaskState] = {}
        self._emit = emit
        self._shared_grants = Grants()
        self._scheduler: Scheduler | None = None

    # Queries

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler's ready queues, rebuilt on first use after the plan changes."""
        if self._scheduler is None:
            self._scheduler = Scheduler(self.tasks, self._shared_grants)
        return self._scheduler

    @cached_property
    def env_and_file_grants(self) -> Grants:
        """The union of all tasks' `pass_env` and `expose` grants."""
        tasks = [task_state.task for task_state in self.tasks.values()]
        return Grants(
            pass_env=tuple(dict.fromkeys(name for task in tasks for name in task.pass_env)),
            expose=tuple(dict.fromkeys(path for task in tasks for path in task.expose)),
        )

    @cached_property
    def verification_commands(self) -> tuple[str, ...]:
        """The distinct checks of all tasks.

        Each check applies to every task, since the gate runs the check on the merged work.
        """
        commands = (command for task_state in self.tasks.values() for command in task_state.task.verification_commands)
        return tuple(dict.fromkeys(commands))[:MAX_SHARED_CHECKS]

    @property
    def is_idle(self) -> bool:
        """Whether no task can make progress unless the plan changes."""
        return not (self.status_counts["pending"] or self.running_tasks or self.merging_tasks or self.undiagnosed_tasks)

    def get_task_state(self, name: str) -> TaskState:
        """Return the state of the task `name`. Raises `RefusedError` if there is none."""
        if name not in self.tasks:
            raise RefusedError(f'There is no task "{name}".{suggest_closest_match(name, self.tasks)}')
        return self.tasks[name]

    def get_leased_task_state(self, name: str, epoch: int, status: TaskStatus = "running") -> TaskState | None:
        """Return the task `name` if `epoch` is one of its current leases and it has `status`, or else None."""
        task_state = self.tasks.get(name)
        if not task_state or task_state.status != status or not 0 < epoch <= task_state.epoch:
            return None
        is_current = task_state.claims[epoch - 1].outcome is None if status == "running" else epoch == task_state.epoch
        return task_state if is_current else None

    def count_startable_claims(self, name: str) -> int:
        """Return how many claims the unblocked task `name` could start now. Candidates take turns to hold a lock."""
        task_state = self.tasks[name]
        count = len(candidates.list_startable_claims(task_state, self.settings))
        if task_state.task.locks or task_state.task.host_ports or self._shared_grants.host_ports:
            return 0 if task_state.status == "running" else min(count, 1)
        return count

    def count_waiting_candidates(self) -> int:
        """Return how many candidates of running tasks wait for a slot."""
        return sum(map(self.count_startable_claims, self._running_candidate_tasks))

    # Commands that change the plan

    def add_tasks(self, tasks: Sequence[Task], by: str, origin: ev.TaskOrigin = "plan", depth: int = 0) -> None:
        """Add `tasks`, which are already validated against the graph. Existing names are ignored.

        Raises `RefusedError` if "added" tasks would exceed `MAX_ADDED_TASK_DEPTH` or `MAX_ADDED_TASKS`.
        """
        new_tasks = tuple(task for task in tasks if task.name not in self.tasks)
        if origin == "added":
            if depth > MAX_ADDED_TASK_DEPTH:
                raise RefusedError(f"Added tasks may lead to further ones only {MAX_ADDED_TASK_DEPTH} levels deep.")
            added_count = sum(1 for task_state in self.tasks.values() if task_state.origin == "added")
            if len(new_tasks) + added_count > MAX_ADDED_TASKS:
                raise RefusedError(f"A run takes at most {MAX_ADDED_TASKS} added tasks.")
        if new_tasks:
            self._emit(ev.TasksAdded(new_tasks, origin, depth, by=by))
            self._skip_dependents(self._list_unsuccessful_tasks())

    def update_task(self, task: Task, by: str) -> None:
        """Replace the definition of the task that has the same name as `task`."""
        if task != self.get_task_state(task.name).task:
            self._emit(ev.TaskChanged(task.name, task, by=by))

    def edit_pending_task(self, task: Task, by: str) -> None:
        """Replace a pending task with `task`, which is already validated.

        Raises `RefusedError` if no pending task has that name.
        """
        task_state = self.get_task_state(task.name)
        if task == task_state.task:
            return
        if task_state.status != "pending":
            raise RefusedError(f'Task "{task.name}" is {task_state.status}, and only a pending task can be edited.')
        self.update_task(task, by)
        self._skip_dependents(self._list_unsuccessful_tasks())

    def cancel_task(self, name: str, reason: str, by: str) -> None:
        """Skip a pending or running task permanently, and end its lease. A repeated call does nothing.

        Raises `RefusedError` if it has another status, or if a task that is not cancelled depends on it.
        """
        task_state = self.get_task_state(name)
        if task_state.is_cancelled:
            return
        if task_state.status not in ("pending", "running"):
            raise RefusedError(
                f'Task "{name}" is {task_state.status}, and only a pending or running task can be cancelled.'
            )
        for dependent in self.scheduler.dependents.get(name, ()):
            if not self.tasks[dependent].is_cancelled:
                raise RefusedError(f'"{dependent}" waits for "{name}". Cancel it, or edit its blocked_by, first.')
        for claim in task_state.open_claims:
            self.release_claim(name, claim.epoch, "paused")
        self._emit(ev.Cancelled(name, reason, by=by))

    def remove_task(self, name: str, by: str) -> None:
        self._emit(ev.TaskRemoved(name, by=by))

    def record_diagnosis(self, diagnosis: ev.Diagnosed, retry: Task | None = None) -> None:
        """Record the triage of a failed task. If `retry` is set, it replaces the task and gets one more attempt."""
        if diagnosis.task in self.undiagnosed_tasks:
            self._emit(diagnosis)
            if retry:
                self.update_task(retry, diagnosis.by)
                self.reopen_tasks({retry.name: 1}, diagnosis.by)

    def reopen_tasks(self, attempts: dict[str, int], by: str) -> None:
        """Reopen the failed tasks in `attempts`, which maps task names to additional attempt counts.

        Also reopen the skipped tasks that no failed or cancelled task blocks any longer.
        """
        for name, count in attempts.items():
            self._emit(ev.Reopened(name, count, by=by))
        roots = [
            task_state for task_state in self.tasks.values() if task_state.status == "failed" or task_state.is_cancelled
        ]
        still_blocked = {name for name, _ in self._find_unfinished_dependents(roots)} | {*self.cancelled_names}
        for task_state in self.tasks.values():
            if task_state.status == "skipped" and task_state.name not in still_blocked:
                self._emit(ev.Reopened(task_state.name, by=by))
        self._skip_dependents(roots)

    # Commands from executors and the PM

    def claim_task(
        self, worker_name: str, node: str, queue: QueueName = "executor", predicate: TaskPredicate | None = None
    ) -> TaskState | None:
        """Lease to `worker_name` the next ready task in `queue` that satisfies `predicate`, and return it, if any."""
        while task_state := self._find_waiting_candidate_task(queue, predicate) or self.scheduler.pop_next_task(
            queue, predicate
        ):
            if specs := candidates.list_startable_claims(task_state, self.settings):
                self._emit_claim(task_state, specs[0], worker_name, node)
                return task_state
            self.fail_task(task_state.name, candidates.describe_no_winner(task_state))  # An edit lowered a limit.
        return None

    def _find_waiting_candidate_task(self, queue: QueueName, predicate: TaskPredicate | None) -> TaskState | None:
        for name, task_state in self._running_candidate_tasks.items() if queue == "executor" else ():
            if self.count_startable_claims(name) and (predicate is None or predicate(task_state.task)):
                return task_state
        return None

    def _emit_claim(self, task_state: TaskState, spec: candidates.ClaimSpec, worker_name: str, node: str) -> None:
        own_state = task_state.filter_candidate(spec.candidate)
        model = candidates.select_model_name(task_state.task, self.settings, spec.candidate, own_state.failure_count)
        self._emit(
            ev.Claimed(
                task=task_state.name,
                epoch=task_state.epoch + 1,
                node=node,
                conversation=select_conversation_id(own_state, model),
                model=model,
                claim_kind=spec.kind,
                candidate=spec.candidate,
                by=worker_name,
            )
        )

    def record_checkpoint(self, checkpoint: ev.Checkpointed) -> bool:
        """Record `checkpoint` if its lease is current, and return whether the checkpoint was recorded."""
        if task_state := self.get_leased_task_state(checkpoint.task, checkpoint.epoch):
            checkpoint.by = task_state.claims[checkpoint.epoch - 1].worker_name
            self._emit(checkpoint)
        return task_state is not None

    def submit_attempt(self, name: str, epoch: int, result: ev.AttemptResult | None) -> None:
        """Accept an attempt that passed its checks: queue it for merging, or complete it if nothing changed."""
        if task_state := self.get_leased_task_state(name, epoch):
            claim = task_state.claims[epoch - 1]
            by = claim.worker_name
            if claim.kind in ("candidate", "baseline"):
                self._end_candidate_claim(task_state, claim, "passed", result)
            elif result and result.commit != result.base:
                self._emit(ev.Submitted(name, epoch, result, by=by))
            else:
                self._emit(ev.Completed(name, epoch, result, by=by))

    def release_claim(
        self, name: str, epoch: int, reason: ev.ReturnReason, result: ev.AttemptResult | None = None
    ) -> None:
        """End the lease `epoch` for `reason`. The task becomes pending, or fails if it has reached a limit."""
        if task_state := self.get_leased_task_state(name, epoch):
            claim = task_state.claims[epoch - 1]
            if claim.kind == "attempt":
                self._release_claim_or_fail_task(task_state, reason, result, claim.worker_name)
            elif (claim.kind, reason) == ("selection", "lost") and (
                finalist := candidates.select_default_finalist(task_state)
            ):
                cause = to_single_line(result.error, 300) if result else "Its executor was lost."
                text = f'The candidates of "{name}" could not be compared, so one that passed is kept. {cause}'
                self._emit(ev.Noticed("verification", text, name))
                self.select_winner(name, epoch, (ev.CandidateScore(finalist.epoch),))
            else:
                self._end_candidate_claim(task_state, claim, reason, result)

    def select_winner(self, name: str, epoch: int, scores: tuple[ev.CandidateScore, ...]) -> None:
        """End the selection `epoch`, and submit the result that is first in `scores`."""
        if task_state := self.get_leased_task_state(name, epoch):
            winner = task_state.claims[scores[0].epoch - 1]
            self._emit(ev.Selected(name, epoch, winner.candidate, scores, by=task_state.claims[-1].worker_name))
            self.submit_attempt(name, epoch, candidates.build_winning_result(task_state, winner))

    def stop_overdue_candidates(self, now: float) -> None:
        """Stop the candidates that are still running after their grace period."""
        for task_state in list(self._running_candidate_tasks.values()):
            for claim in candidates.list_overdue_claims(task_state, self.settings, now):
                self.release_claim(task_state.name, claim.epoch, "stopped")

    def stop_dispensable_candidate(self, name: str, number: int) -> bool:
        """Stop the candidate `number` of the task `name` if another can be merged. Return whether it has stopped."""
        if not (number and (task_state := self.tasks.get(name))):
            return False
        if candidates.has_mergeable_candidate(task_state):
            for claim in task_state.filter_candidate(number).open_claims:
                self.release_claim(name, claim.epoch, "stopped")
        return not task_state.filter_candidate(number).open_claims

    def _end_candidate_claim(
        self, task_state: TaskState, claim: Claim, outcome: ClaimOutcome, result: ev.AttemptResult | None
    ) -> None:
        """End `claim`, and fail the task if no candidate has passed or can continue."""
        name = task_state.name
        task = task_state.task
        if outcome != "passed":
            self._emit(ev.Returned(name, claim.epoch, outcome, result, by=claim.worker_name))
        elif task.objective:
            self._emit(ev.Returned(name, claim.epoch, "iterated", result, by=claim.worker_name))
        else:
            assert result
            self._emit(ev.Proposed(name, claim.epoch, result, by=claim.worker_name))
        if task_state.status != "pending" or outcome == "paused":
            return
        can_continue = bool(candidates.list_startable_claims(task_state, self.settings))
        loss_count = task_state.filter_candidate(claim.candidate).count_losses_without_progress()
        if loss_count >= MAX_EXECUTOR_LOSSES and (claim.kind == "baseline" or not can_continue):
            error = result.error if result else ""
            self.fail_task(name, f"Its executor was lost {MAX_EXECUTOR_LOSSES} times. {error}".strip())
        elif not can_continue:
            self.fail_task(name, candidates.describe_no_winner(task_state))

    def release_leases(self, reason: ev.ReturnReason, worker_name: str | None = None) -> None:
        """End the leases of `worker_name`, or all leases if it is None."""
        for task_state in list(self.running_tasks.values()):
            for claim in task_state.open_claims:
                if worker_name in (None, claim.worker_name):
                    self.release_claim(task_state.name, claim.epoch, reason)

    def record_merges(self, merges: Sequence[ev.Merged]) -> None:
        """Move the head through `merges` and complete their tasks, unless a lease or the first parent is stale.

        Only the last commit has passed the queue's checks, so no task completes before the head has reached it.
        """
        if merges[0].parent == self.head_commit and all(
            self.get_leased_task_state(merge.task, merge.epoch, "merging") for merge in merges
        ):
            for merge in merges:
                self._emit(merge)
            for merge in merges:
                self._emit(ev.Completed(merge.task, merge.epoch, by="pm"))

    def record_queue_failure(self, name: str, epoch: int, error: str) -> None:
        """End the attempt of a merging task with `error`, because its change fails a check on the merged tree."""
        if (task_state := self.get_leased_task_state(name, epoch, "merging")) and task_state.latest_result:
            self._release_claim_or_fail_task(task_state, "failed", replace(task_state.latest_result, error=error), "pm")

    def record_conflict(self, name: str, epoch: int, paths: tuple[str, ...]) -> None:
        """Return a merging task to pending, because its change conflicts with the head in `paths`."""
        if (task_state := self.get_leased_task_state(name, epoch, "merging")) and task_state.latest_result:
            error = f"Its change conflicts with work that was merged meanwhile: {', '.join(paths)}"
            self._release_claim_or_fail_task(
                task_state, "conflict", replace(task_state.latest_result, error=error, changed=paths), "pm"
            )

    def publish_report(self, path: str, parent: str, commit: str) -> bool:
        """Set the head to the report's `commit` if `parent` is still the head. Return whether it was updated."""
        if is_current := parent == self.head_commit:
            self._emit(ev.Published(path, parent, commit, by="pm"))
        return is_current

    def fail_task(self, name: str, error: str) -> None:
        """Fail the task `name` if it is pending, and skip its dependents."""
        task_state = self.tasks[name]
        if task_state.status == "pending":
            self._emit(ev.Failed(name, error))
            self._skip_dependents([task_state])

    def _release_claim_or_fail_task(
        self, task_state: TaskState, reason: ev.ReturnReason, result: ev.AttemptResult | None, by: str
    ) -> None:
        """End the current lease, and fail the task if it is blocked or has reached the limit for `reason`."""
        self._emit(ev.Returned(task_state.name, task_state.epoch, reason, result, by=by))
        error = result.error if result else ""
        is_blocked = reason == "blocked" and candidates.is_blocked(task_state, self.settings)
        if is_blocked or (reason == "failed" and task_state.failure_count >= task_state.attempt_limit):
            self.fail_task(task_state.name, error)
        elif reason == "iterated" and task_state.count_outcomes(reason) >= task_state.task.max_iterations:
            self.fail_task(task_state.name, f"{task_state.task.max_iterations} iterations were not enough. {error}")
        elif reason == "conflict" and task_state.count_outcomes(reason) >= MAX_MERGE_CONFLICTS:
            self.fail_task(task_state.name, f"{MAX_MERGE_CONFLICTS} merges failed. {error}")
        elif reason == "lost" and task_state.count_losses_without_progress() >= MAX_EXECUTOR_LOSSES:
            self.fail_task(task_state.name, f"Its executor was lost {MAX_EXECUTOR_LOSSES} times.")

    def _list_unsuccessful_tasks(self) -> list[TaskState]:
        return [task_state for task_state in self.tasks.values() if task_state.status in ("failed", "skipped")]

    def _skip_dependents(self, roots: Iterable[TaskState]) -> None:
        for name, blocker in self._find_unfinished_dependents(roots):
            if self.tasks[name].status == "pending":
                self._emit(ev.Skipped(name, blocker))

    def _find_unfinished_dependents(self, roots: Iterable[TaskState]) -> list[tuple[str, str]]:
        """Return (task, direct blocker) name pairs for each unfinished task that transitively depends on `roots`."""
        names = [root.name for root in roots]
        blocker_by_task: dict[str, str] = {}
        for name in names:
            for dependent in self.scheduler.dependents.get(name, ()):
                if dependent not in blocker_by_task and self.tasks[dependent].status != "completed":
                    blocker_by_task[dependent] = name
                    names.append(dependent)
        return list(blocker_by_task.items())

    # Event application

    def set_shared_grants(self, grants: Grants) -> None:
        """Set the grants that every task has. Their host ports act as locks."""
        self._shared_grants = grants
        self._scheduler = None

    def apply_event(self, event: ev.TaskGraphEvent) -> None:
        match event:
            case ev.Claimed():
                self._apply_claim(event)
            case ev.Checkpointed():
                self._apply_checkpoint(event)
            case ev.Completed():
                self._end_claim(event, "passed", "completed").finished_at = event.at
            case ev.Submitted():
                self._end_claim(event, "passed", "merging")
                self.submissions.append(event)
            case ev.BatchUpdated(status="testing"):
                self.testing_batches[event.commit] = event
            case ev.BatchUpdated():
                self.testing_batches.pop(event.commit, None)
            case ev.Returned():
                self._end_claim(event, event.setback, "pending")
                if event.setback == "stopped":
                    self.revoked_leases.append((event.task, event.epoch))
            case ev.Proposed():
                self._end_claim(event, "passed", "pending")
            case ev.Selected():
                self._apply_selection(event)
            case ev.Merged():
                self.head_commit = event.commit
                self.merges.append(event)
            case ev.Published():
                self.head_commit = event.commit
            case ev.Failed():
                task_state = self.undiagnosed_tasks[event.task] = self.tasks[event.task]
                task_state.error = event.error
                task_state.finished_at = event.at
                self._set_status(task_state, "failed")
            case ev.Skipped():
                task_state = self.tasks[event.task]
                task_state.error = f'"{event.blocker}" did not complete.'
                self._set_status(task_state, "skipped")
            case ev.Cancelled():
                task_state = self.tasks[event.task]
                task_state.error = f"Cancelled by the {event.by}. {event.reason}".strip()
                task_state.is_cancelled = True
                self.cancelled_names.append(event.task)
                self.revoked_leases += [(event.task, claim.epoch) for claim in task_state.claims]
                self._set_status(task_state, "skipped")
            case ev.Diagnosed():
                task_state = self.undiagnosed_tasks.pop(event.task)
                task_state.diagnoses += (event,)
                task_state.fix_round_count += 1
            case ev.Reopened():
                task_state = self.tasks[event.task]
                if event.attempts:
                    task_state.attempt_limit = task_state.failure_count + event.attempts
                task_state.error = None
                task_state.finished_at = None
                task_state.reopened_at_epoch = task_state.epoch
                if event.by == USER_ADDRESS:
                    task_state.fix_round_count = 0
                self.undiagnosed_tasks.pop(event.task, None)
                self._set_status(task_state, "pending")
            case _:
                self._apply_plan_change(event)

    def _apply_claim(self, event: ev.Claimed) -> None:
        task_state = self.tasks[event.task]
        conversation_id = event.conversation
        own_state = task_state.filter_candidate(event.candidate)
        if not own_state.checkpoint and (paused_claim := own_state.get_paused_claim()):
            conversation_id = paused_claim.conversation_id
        claim = Claim(
            epoch=event.epoch,
            attempt=own_state.failure_count + 1,
            worker_name=event.by,
            node=event.node,
            started_at=event.at,
            conversation_id=conversation_id or f"task/{event.epoch}/{event.task}",
            kind=event.claim_kind,
            candidate=event.candidate,
            model=event.model,
        )
        task_state.claims += (claim,)
        self.lease_count += 1
        if task_state.status != "running":
            self._set_status(task_state, "running")
        if claim.kind != "attempt":
            task_state.has_candidates = True
            self._running_candidate_tasks[event.task] = task_state

    def _apply_selection(self, event: ev.Selected) -> None:
        """Assign the selection's claim to the winner, so that a rejected merge continues the winner's conversation."""
        task_state = self.tasks[event.task]
        winner = task_state.claims[event.scores[0].epoch - 1]
        last_claim = task_state.filter_candidate(winner.candidate).claims[-1] if winner.candidate else winner
        claim = task_state.claims[event.epoch - 1]
        claim.candidate = winner.candidate
        claim.attempt = winner.attempt
        claim.conversation_id = last_claim.conversation_id
        claim.model = last_claim.model
        task_state.winner = winner.candidate
        task_state.scores = event.scores
        if task_state.task.objective:  # Dropped iterations leave the attempts for the merge.
            task_state.attempt_limit = task_state.failure_count + task_state.task.max_attempts
        task_state.checkpoint = task_state.candidate_checkpoints.get(winner.candidate)
        if task_state.checkpoint and (result := winner.result):
            task_state.checkpoint = task_state.candidate_checkpoints[winner.candidate] = replace(
                task_state.checkpoint, epoch=event.epoch, base=result.base, commit=result.commit, has_stash=False
            )

    def _apply_checkpoint(self, event: ev.Checkpointed) -> None:
        task_state = self.tasks[event.task]
        candidate = task_state.claims[event.epoch - 1].candidate
        previous = task_state.candidate_checkpoints.get(candidate)
        conflict_marker_paths = previous.conflict_marker_paths if previous else ()
        task_state.checkpoint = task_state.candidate_checkpoints[candidate] = Checkpoint(
            epoch=event.epoch,
            base=event.base,
            commit=event.commit,
            task=task_state.task,
            diagnosis_count=len(task_state.diagnoses),
            has_stash=event.has_stash,
            conflict_marker_paths=tuple(dict.fromkeys(conflict_marker_paths + event.conflicts)),
        )

    def _apply_plan_change(self, event: ev.TaskGraphEvent) -> None:
        """Apply an event that adds, edits or removes tasks, and invalidate the caches derived from them."""
        self._scheduler = None
        vars(self).pop("verification_commands", None)
        vars(self).pop("env_and_file_grants", None)
        match event:
            case ev.TasksAdded():
                for task in event.tasks:
                    self.tasks[task.name] = TaskState(
                        task=task,
                        origin=event.origin,
                        depth=event.depth,
                        attempt_limit=task.max_attempts,
                        added_by=event.by,
                    )
                self.status_counts["pending"] += len(event.tasks)
            case ev.TaskChanged():
                task_state = self.tasks[event.task]
                task_state.attempt_limit += event.to.max_attempts - task_state.task.max_attempts
                if any(getattr(event.to, key) != getattr(task_state.task, key) for key in _MEASUREMENT_FIELDS):
                    task_state.checks_changed_at_epoch = task_state.epoch
                task_state.task = event.to
                task_state.changed_at_epoch = task_state.epoch
            case ev.TaskRemoved():
                self.status_counts[self.tasks.pop(event.task).status] -= 1
                self.undiagnosed_tasks.pop(event.task, None)
                self.cancelled_names = [name for name in self.cancelled_names if name != event.task]

    def _end_claim(
        self, event: ev.Completed | ev.Submitted | ev.Returned | ev.Proposed, outcome: ClaimOutcome, status: TaskStatus
    ) -> TaskState:
        """End the claim of `event`, and move its task to `status` unless another claim is open."""
        task_state = self.tasks[event.task]
        claim = task_state.claims[event.epoch - 1]
        if claim.outcome is None:
            self.lease_count -= 1
        claim.outcome = outcome
        claim.result = event.work or claim.result
        claim.ended_at = event.at
        if not (task_state.has_candidates and task_state.open_claims):
            self._running_candidate_tasks.pop(event.task, None)
            self._set_status(task_state, status)
        return task_state

    def _set_status(self, task_state: TaskState, status: TaskStatus) -> None:
        """Move a task to `status`, which must be a legal transition, and update the indexes."""
        assert status in ALLOWED_TRANSITIONS[task_state.status], (
            f'"{task_state.name}" cannot go from {task_state.status} to {status}'
        )
        name = task_state.name
        self.status_counts[task_state.status] -= 1
        self.status_counts[status] += 1
        self.running_tasks.pop(name, None)
        self.merging_tasks.pop(name, None)
        if status == "running":
            self.running_tasks[name] = task_state
        elif status == "merging":
            self.merging_tasks[name] = task_state
        task_state.status = status
        if self._scheduler:
            self._scheduler.handle_status_change(task_state)
