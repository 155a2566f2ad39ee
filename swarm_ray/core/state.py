"""The state of a whole run, computed by applying its events in order."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import islice
from typing import Any, Literal, get_args

from msgspec.structs import replace

from swarm_ray.core.ledger import Ledger
from swarm_ray.core.mail import BROADCAST_ADDRESS, USER_ADDRESS, Mailboxes
from swarm_ray.core.task_graph import TaskGraph
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import Member, RoleName, Settings
from swarm_ray.utils.errors import RefusedError, suggest_closest_match
from swarm_ray.utils.text import to_single_line

ROLE_NAMES: tuple[RoleName, ...] = get_args(RoleName)
MAX_MEMBER_COUNT = 16
MAX_RECENT_CALLS = 6
RunStatus = ev.EndStatus | Literal["running"]


class RunState:
    """A run's task graph, ledger, mailboxes and lifecycle.

    Commands append their events to `unsaved_events`, which the caller must persist before sending any response.
    `generation` counts retries of the run, `records` holds step results by key, and `setup_commit` is the commit on
    which the setup commands run.
    """

    start_event: ev.Started
    plan: Plan
    settings: Settings

    def __init__(self, events: Iterable[ev.Event] = (), clock: Callable[[], float] = lambda: 0) -> None:
        self.graph = TaskGraph(self.emit_event)
        self.ledger = Ledger(self.emit_event)
        self.mailboxes = Mailboxes(self.emit_event)
        self.end_event: ev.Ended | None = None
        self.generation = 0
        self.setup_commit = ""
        self.plan_file = self.plan_digest = ""
        self.plan_settings: dict[str, Any] = {}
        self.amendments: list[ev.Amended] = []
        self.phase = ""
        self.records: dict[str, ev.Recorded] = {}
        self.held_out_commit = ""
        self.held_out_results: list[ev.HeldOutChecked] = []
        self.accepted_commit: str | None = None
        self.deliveries: list[ev.Delivered] = []
        self.questions: dict[str, ev.Asked] = {}
        self.answers: dict[str, str] = {}
        self.notices: list[ev.Noticed] = []
        self.tool_usage_counts: Counter[str] = Counter()
        self.skill_usage_counts: Counter[str] = Counter()
        self.recent_calls_by_task: dict[str, deque[ev.Settled]] = {}
        self.updated_at = 0.0
        self.unsaved_events: list[ev.Event] = []
        self.clock = clock
        self._notice_keys: set[str] = set()
        for event in events:
            self.apply_event(event)

    @property
    def status(self) -> RunStatus:
        return self.end_event.status if self.end_event else "running"

    @property
    def deliverable_commit(self) -> str:
        """The commit that a delivery would apply: the accepted one, or else the head."""
        return self.accepted_commit or self.graph.head_commit

    @property
    def workspace_commit(self) -> str:
        """The commit that held the workspace's files when the run started."""
        return self.start_event.base or self.start_event.snapshot

    @property
    def branch_name(self) -> str:
        """The branch that the run last delivered to, or else the one that it continues, or else an empty string."""
        names = (delivery.branch for delivery in reversed(self.deliveries) if delivery.branch)
        return next(names, self.start_event.continued_branch)

    @property
    def last_workspace_delivery(self) -> ev.Delivered | None:
        """The delivery that `undo` reverts: the latest one that was not to a branch."""
        return next((delivery for delivery in reversed(self.deliveries) if not delivery.branch), None)

    @property
    def current_delivery(self) -> ev.Delivered | None:
        """The last delivery, or None if the deliverable commit has changed since."""
        return self.deliveries[-1] if self.deliveries and self.deliveries[-1].head == self.deliverable_commit else None

    @property
    def open_questions(self) -> list[ev.Asked]:
        return [question for key, question in self.questions.items() if key not in self.answers]

    # Commands

    def emit_event(self, event: ev.Event) -> None:
        """Timestamp `event`, apply it and queue it for saving. A notice with a repeated key is dropped."""
        if isinstance(event, ev.Noticed) and event.key in self._notice_keys:
            return
        event.at = self.clock()
        self.apply_event(event)
        self.unsaved_events.append(event)
        if isinstance(event, ev.Completed):
            self._report_unread_mail(event.task)

    def send_message(self, sender: str, to: str, text: str, via: str = "", key: str = "") -> None:
        """Send `text` to the address `to`. Raises `RefusedError` if `to` is unknown or cannot read it."""
        non_task_addresses = [*self.settings.members, *ROLE_NAMES, USER_ADDRESS, BROADCAST_ADDRESS]
        if to not in non_task_addresses and to not in self.graph.tasks:
            valid_addresses = [*non_task_addresses, *islice(self.graph.tasks, 30)]
            raise RefusedError(
                f'There is no recipient "{to}".{suggest_closest_match(to, valid_addresses)} '
                f"You can write to: {', '.join(valid_addresses)}."
            )
        if to not in non_task_addresses and self.graph.tasks[to].status == "completed":
            raise RefusedError(
                f'The task "{to}" is complete, so nobody would read this. Its files are in the merged work.'
            )
        if to not in non_task_addresses and not self.graph.tasks[to].task.needs_model:
            raise RefusedError(f'The task "{to}" has no model, so nobody would read this. Write to the leader instead.')
        self.mailboxes.send_message(sender, to, text, via, key)

    def add_member(self, name: str, member: Member, by: str) -> None:
        """Add a member unless it exists. Raises `RefusedError` for a reserved name or at `MAX_MEMBER_COUNT`."""
        if name in (*ROLE_NAMES, USER_ADDRESS, BROADCAST_ADDRESS):
            raise RefusedError(f'"{name}" is reserved: give the member another name.')
        if name not in self.settings.members:
            if len(self.settings.members) >= MAX_MEMBER_COUNT:
                raise RefusedError(f"A team can have at most {MAX_MEMBER_COUNT} named members.")
            self.emit_event(ev.MemberAdded(name, member, by=by))

    def answer_question(self, text: str) -> None:
        """Answer the oldest open question. Raises `RefusedError` if there is none or `text` is blank."""
        if not self.open_questions:
            raise RefusedError("The run has no open question.")
        if not text.strip():
            raise RefusedError("The answer is empty.")
        self.emit_event(ev.Answered(self.open_questions[0].key, text, by=USER_ADDRESS))

    def release_orphaned_resources(self) -> None:
        """Release every lease and settle every open call as lost. Call it only when no worker is alive."""
        self.graph.release_leases("lost")
        for call_id in list(self.ledger.open_reservations):
            self.ledger.settle_lost_call(call_id)

    def _report_unread_mail(self, task_name: str) -> None:
        """Notify the senders of messages that arrived after the last model call of the completed task `task_name`."""
        if task_name in ROLE_NAMES or task_name in self.settings.members:
            return
        for message in self.mailboxes.list_unread_messages(task_name):
            text = (
                f'The task "{task_name}" completed without reading this message from {message.by}: '
                f"{to_single_line(message.text, 200)}"
            )
            self.emit_event(ev.Noticed("mail", text, task=task_name))
            if message.by != USER_ADDRESS:
                self.emit_event(ev.Sent(message.by, text, by=task_name))

    # Event application

    def apply_event(self, event: ev.Event) -> None:
        """Route `event` to the component that owns it."""
        self.updated_at = event.at
        if isinstance(event, ev.TaskGraphEvent):
            self.graph.apply_event(event)
            if isinstance(event, ev.Completed | ev.Returned):
                self._handle_attempt_end(event)
        elif isinstance(event, ev.LedgerEvent):
            self.ledger.apply_event(event)
            if isinstance(event, ev.Settled):
                self._handle_call_end(event)
        elif isinstance(event, ev.MailEvent):
            self.mailboxes.apply_event(event)
        else:
            self._apply_lifecycle_event(event)

    def _handle_attempt_end(self, event: ev.Completed | ev.Returned) -> None:
        self.recent_calls_by_task.pop(event.task, None)
        if isinstance(event, ev.Completed):
            self.mailboxes.reset_exchanges((event.task, self.graph.tasks[event.task].task.assignee))

    def _handle_call_end(self, event: ev.Settled) -> None:
        self.tool_usage_counts.update(action.partition(" ")[0] for action in event.actions)
        if task_state := self.graph.running_tasks.get(event.task):
            if event.basis in ("reported", "estimated"):
                task_state.filter_candidate(event.candidate or task_state.winner or 1).count_model_call()
            self.recent_calls_by_task.setdefault(event.task, deque(maxlen=MAX_RECENT_CALLS)).append(event)

    def _apply_lifecycle_event(self, event: ev.Event) -> None:
        match event:
            case ev.Started():
                self.start_event = event
                self.graph.head_commit = self.setup_commit = event.snapshot
                self._load_plan_and_settings(event)
            case ev.Resumed():
                self.end_event = None
                if event.replaces_checks:
                    self.amendments = [
                        replace(amendment, verification_commands=(), removed_checks=()) for amendment in self.amendments
                    ]
                self._load_plan_and_settings(event)
                if event.retry:
                    self.generation += 1
                    self._set_outdated_checks(is_outdated=False)
                    self.accepted_commit = None
                    self.records = {key: record for key, record in self.records.items() if record.lasting}
                    self.questions = {key: question for key, question in self.questions.items() if key in self.answers}
            case ev.Amended():
                self.amendments.append(event)
                self.setup_commit = event.commit or self.setup_commit
                self._set_plan_and_settings(_apply_amendment(self.plan, event), self.settings)
            case ev.MemberAdded():
                members = self.settings.members | {event.name: event.member}
                self.settings = self.settings.model_copy(update={"members": members})
            case ev.Ended():
                self.end_event = event
            case ev.PhaseStarted():
                self.phase = event.phase
            case ev.Recorded():
                self.records[event.key] = event
            case ev.HeldOutChecked():
                self.held_out_results.append(event)
                for task_state in self.graph.tasks.values():
                    task_state.has_held_out_evidence = task_state.name in event.tested_tasks
            case ev.Accepted():
                self.accepted_commit = event.commit
            case ev.Delivered():
                self.deliveries.append(event)
            case ev.Undone():
                self.deliveries = [item for item in self.deliveries if item is not self.last_workspace_delivery]
            case ev.Asked():
                self.questions[event.key] = event
            case ev.Answered():
                self.answers[event.key] = event.answer
            case ev.Noticed():
                self.notices.append(event)
                if event.topic == "unverified":
                    self._set_outdated_checks(is_outdated=True)
                if event.key:
                    self._notice_keys.add(event.key)
            case ev.Briefed():
                self.skill_usage_counts.update(event.skills)

    def _set_outdated_checks(self, *, is_outdated: bool) -> None:
        for task_state in self.graph.tasks.values():
            task_state.has_outdated_checks = is_outdated

    def _load_plan_and_settings(self, event: ev.Started | ev.Resumed) -> None:
        self.held_out_commit = event.held_out_commit
        self.plan_file = event.plan_file
        self.plan_digest = event.plan_digest
        self.plan_settings = event.plan_settings
        self._set_plan_and_settings(reduce(_apply_amendment, self.amendments, event.plan), event.settings)

    def _set_plan_and_settings(self, plan: Plan, settings: Settings) -> None:
        if any(amendment.rerun_setup for amendment in self.amendments):
            settings = settings.model_copy(update={"rerun_setup": True})
        for amendment in self.amendments:
            if amendment.test_command and settings.test_command is None:
                settings = settings.model_copy(update={"test_command": amendment.test_command})
        self.plan = plan
        self.settings = settings
        self.graph.set_shared_grants(plan)
        self.graph.settings = settings
        self.ledger.set_limits(settings)


def _apply_amendment(plan: Plan, event: ev.Amended) -> Plan:
    kept_checks = tuple(check for check in plan.verification_commands if check not in event.removed_checks)
    commands = {
        "setup_commands": plan.merge_setup_commands(event.setup_commands),
        "verification_commands": tuple(dict.fromkeys(kept_checks + event.verification_commands)),
    }
    return plan.model_copy(update=commands | (dict(plan.merge_grants(event.grants)) if event.grants else {}))
