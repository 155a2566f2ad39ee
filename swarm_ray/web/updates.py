"""Updates for one connected page: the full run state first, then incremental changes."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from swarm_ray.api import Activity, Result, Run, TaskResult
from swarm_ray.blackboard import queries
from swarm_ray.core.ledger import RUN_ACCOUNT_KEY, WARNING_USAGE_FRACTION, Account, AccountKey, Ledger
from swarm_ray.core.mail import BROADCAST_ADDRESS
from swarm_ray.core.state import ROLE_NAMES, RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.reporting.activity import describe_activity
from swarm_ray.reporting.event_text import describe_event
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.reporting.run_clock import RunClock
from swarm_ray.schema import events as ev
from swarm_ray.web.blueprint import build_blueprint, find_open_proposal
from swarm_ray.web.delivery import build_delivery_status
from swarm_ray.web.json_types import JsonObject

MAX_FEED_ITEMS_PER_TOPIC = 300
MAX_ACTIVITIES = 100
_TOPICS: dict[type[ev.Event], str] = {ev.Sent: "mail", ev.Noted: "notes", ev.Noticed: "notices"}


class UpdateBuilder:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._sent_event_count = 0
        self._is_live = False
        self._proposal: JsonObject | None = None
        self._activities: list[Activity] = []
        self._phases: dict[str, None] = {}
        self._topic_counts: Counter[str] = Counter()
        self._clock = RunClock(run.state.start_event.at)

    def build_next_update(self, *, force: bool = False) -> JsonObject | None:
        """Return the changes since the previous update, or None if there are none and `force` is false."""
        live = self.run.is_live
        self.run.refresh()
        state, new_events = self.run.state, self.run.events[self._sent_event_count :]
        proposal = find_open_proposal(state)
        reset = not self._sent_event_count or live != self._is_live or proposal is not self._proposal
        activities = self.run.get_activities()[:MAX_ACTIVITIES]
        if not (new_events or reset or force or activities != self._activities):
            return None
        self._activities, self._proposal = activities, proposal
        self._sent_event_count, self._is_live = len(self.run.events), live
        self._record_events(new_events)
        result = Result.from_state(state, [], is_live=live, is_remote=self.run.job_handle_path.exists())
        redactor = Redactor(state, self.run.workspace)
        affected_names = _get_affected_task_names(new_events)
        return {
            "reset": reset,
            "blueprint": build_blueprint(proposal, state, redactor) if reset and proposal else None,
            "run": self._build_overview(result, redactor),
            "tasks": [
                _build_task_row(task, state, self._clock, live)
                for task in result.tasks
                if reset or task.name in affected_names
            ],
            "removed": [event.task for event in new_events if isinstance(event, ev.TaskRemoved)],
            "feed": _build_feed(self.run.events if reset else new_events, self._clock, redactor),
        }

    def _record_events(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            if topic := _TOPICS.get(type(event)):
                self._topic_counts[topic] += 1
            elif isinstance(event, ev.PhaseStarted):
                self._phases[event.phase] = None
            self._clock.record_event(event)

    def _build_overview(self, result: Result, redactor: Redactor) -> JsonObject:
        state = self.run.state
        question = next(iter(state.open_questions), None)
        path, seconds = compute_critical_path(state, self._clock)
        return {
            "id": self.run.id,
            "workspace": self.run.workspace.name,
            "goal": redactor(state.plan.goal, 2000),
            "status": result.status,
            "live": self._is_live,
            "reason": redactor(result.reason),
            "cause": result.cause,
            "suggested_limits": queries.suggest_budget_limits(state),
            "question": question
            and {"key": question.key, "by": question.by, "text": redactor(question.question, 1_000_000)},
            "phase": state.phase if result.status != "succeeded" else "",
            "phases": list(self._phases),
            "seconds": self._clock(),
            "updated": self._clock.last_active_at,
            "head": state.graph.head_commit,
            "delivery": None if self._is_live else build_delivery_status(state, redactor),
            "merge_queue": {"tasks": result.merge_queue.tasks, "batches": result.merge_queue.batches},
            "critical": path,
            "critical_seconds": seconds,
            "tokens": result.usage.total_tokens,
            "cached": result.usage.cached_tokens,
            "usd": result.usage.usd,
            "activities": [
                {
                    "name": activity.name,
                    "task": activity.task,
                    "text": describe_activity(redactor.redact_value(activity)),
                    "start": self._clock(activity.started_at),
                    "output": activity.output,
                }
                for activity in self._activities
            ],
            "bars": _build_budget_bars(state.ledger),
            "counts": self._topic_counts,
            "addresses": [
                *ROLE_NAMES,
                *state.settings.members,
                BROADCAST_ADDRESS,
                *list(state.graph.running_tasks)[:50],
            ],
        }


def compute_critical_path(state: RunState, clock: RunClock) -> tuple[list[str], float]:
    """Return the chain of dependent tasks with the longest duration so far, and that duration in seconds."""
    chains: dict[str, tuple[float, str | None]] = {}
    started_tasks = (task_state for task_state in state.graph.tasks.values() if task_state.claims)
    for task_state in sorted(started_tasks, key=lambda task_state: task_state.claims[-1].started_at):
        task_seconds = sum(clock(claim.ended_at) - clock(claim.started_at) for claim in task_state.claims)
        blockers = [(chains[name][0], name) for name in task_state.task.blocked_by if name in chains]
        blocker_seconds, blocker = max(blockers, default=(0.0, None))
        chains[task_state.name] = (blocker_seconds + task_seconds, blocker)
    name = max(chains, key=lambda name: chains[name][0], default=None)
    path, seconds = [], chains[name][0] if name else 0.0
    while name:
        path.append(name)
        name = chains[name][1]
    return path[::-1], seconds


def _get_affected_task_names(events: Sequence[ev.Event]) -> set[str]:
    added = {task.name for event in events if isinstance(event, ev.TasksAdded) for task in event.tasks}
    return added | {getattr(event, "task", "") for event in events}


def _build_task_row(task: TaskResult, state: RunState, clock: RunClock, live: bool) -> JsonObject:
    task_state = state.graph.tasks[task.name]
    return {
        "name": task.name,
        "status": task.status,
        "verified": task.verified,
        **({"evidence": task.evidence} if task.verified else {}),
        **({"is_merging": True} if live and task_state.status == "merging" else {}),
        "attempts": task.attempts,
        "after": task_state.task.blocked_by,
        "who": task_state.task.assignee or (task_state.claims[-1].worker_name if task_state.claims else ""),
        "tokens": task.total_tokens,
        **({"cached": task.cached_tokens, "usd": task.usd} if task.total_tokens else {}),
        "claims": _serialize_claims(task_state, clock, live),
    }


def _serialize_claims(task_state: TaskState, clock: RunClock, live: bool) -> list[JsonObject]:
    return [
        {
            "lane": task_state.task.assignee or claim.worker_name,
            "start": clock(claim.started_at),
            "end": claim.ended_at and clock(claim.ended_at),
            "outcome": claim.outcome or (None if live else "lost"),
        }
        for claim in task_state.claims
    ]


def _build_budget_bars(ledger: Ledger) -> list[JsonObject]:
    """Return a bar for the run, then one for each tier and role that has a limit or any usage."""
    keys: list[AccountKey] = [RUN_ACCOUNT_KEY]
    for kind in ("tier", "role"):
        names = {name for dimension, name in ledger.limits if dimension == kind} | ledger.get_accounts_by_dimension(
            kind
        ).keys()
        keys += [(kind, name) for name in sorted(names)]
    return [_build_budget_bar(ledger, key) for key in keys]


def _build_budget_bar(ledger: Ledger, key: AccountKey) -> JsonObject:
    account, limit = ledger.accounts.get(key) or Account(), ledger.limits.get(key)
    used = ledger.get_usage_fraction(key) if limit else None
    return {
        "kind": key[0],
        "name": key[1],
        "tokens": account.tokens,
        "counted": ledger.get_counted_tokens(account),
        "usd": account.usd,
        "cap_tokens": round(limit.tokens) if limit and limit.tokens < inf else None,
        "cap_usd": limit.usd if limit and limit.usd < inf else None,
        "used": used,
        "held": max(account.reserved_tokens / limit.tokens, account.reserved_usd / limit.usd) if limit else 0,
        "warn": used is not None and used >= WARNING_USAGE_FRACTION,
    }


def _build_feed(events: Sequence[ev.Event], clock: RunClock, redactor: Redactor) -> dict[str, list[JsonObject]]:
    """Return the last `MAX_FEED_ITEMS_PER_TOPIC` items of each topic, oldest first."""
    feed: dict[str, list[JsonObject]] = {topic: [] for topic in (*_TOPICS.values(), "activity")}
    for event in reversed(events):
        items = feed[_TOPICS.get(type(event), "activity")]
        if len(items) == MAX_FEED_ITEMS_PER_TOPIC:
            continue
        at = clock(min(event.at, clock.last_active_at))
        if isinstance(event, ev.Sent | ev.Noted):
            items.append({"at": at, "by": event.by, "to": getattr(event, "to", ""), "text": redactor(event.text)})
        elif text := describe_event(redactor.redact_value(event)):
            items.append({"at": at, "text": redactor(text)})
    return {topic: items[::-1] for topic, items in feed.items()}
