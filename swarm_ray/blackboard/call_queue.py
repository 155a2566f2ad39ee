"""The queue of model calls that wait for budget or for their provider's rate limit."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic

from msgspec.structs import replace

from swarm_ray.blackboard.messages import CallAdmission
from swarm_ray.blackboard.rate_limiter import ProviderRateLimiter
from swarm_ray.blackboard.request_retries import RequestRetryTracker
from swarm_ray.blackboard.session import WorkerSession
from swarm_ray.core.ledger import BillingRoute, BudgetExhaustion, ModelCallRequest
from swarm_ray.core.mail import Subscriber
from swarm_ray.core.state import RunState
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message, Prompt, TokenUsage
from swarm_ray.utils.errors import RefusedError

MESSAGE_OVERHEAD_TOKENS = 32


@dataclass
class PendingCall:
    """A model call that has been requested. `admission_future` resolves when it is admitted."""

    session: WorkerSession
    request: ModelCallRequest
    subscriber: Subscriber
    conversation_id: str
    admission_future: asyncio.Future[CallAdmission]


@dataclass
class _InFlightCall:
    session: WorkerSession
    request: ModelCallRequest
    route: BillingRoute
    started_at: float
    conversation_id: str


class ModelCallQueue:
    """Admits model calls and settles them in the ledger.

    `next_admission_time` is the monotonic time at which a rate limit next allows a queued call. `rate_limiters` is
    a `defaultdict` by provider that other runs share.
    """

    def __init__(
        self,
        state: RunState,
        append_transcript_message: Callable[[str, Message], None],
        request_stop: Callable[[ev.Ended], None],
        rate_limiters: dict[str, ProviderRateLimiter] | None = None,
    ) -> None:
        self.next_admission_time = inf
        self._state = state
        self._append_transcript_message = append_transcript_message
        self._request_stop = request_stop
        self._pending_calls: list[PendingCall] = []
        self._in_flight_calls: dict[int, _InFlightCall] = {}
        self._rate_limiters = defaultdict(ProviderRateLimiter) if rate_limiters is None else rate_limiters
        self._retry_trackers: dict[str, RequestRetryTracker] = defaultdict(RequestRetryTracker)
        self._has_changed = False

    def enqueue_call(self, pending_call: PendingCall) -> None:
        self._pending_calls.append(pending_call)
        self._has_changed = True

    def request_admission(self) -> None:
        """Make the next `admit_pending_calls` check the queue, since another run has freed a shared limit."""
        self._has_changed = True

    def admit_pending_calls(self) -> None:
        """Admit every call that can start, oldest first.

        Pause the run if a call exceeds the budget, no other call is in flight, and its task needs that call.
        """
        now = monotonic()
        if not self._has_changed and now < self.next_admission_time:
            return
        self._has_changed = False
        self.next_admission_time = inf
        exhausted_calls = []
        for pending_call in self._pending_calls:
            if not pending_call.admission_future.done() and (exhaustion := self._try_admit_call(pending_call, now)):
                exhausted_calls.append((pending_call.request, exhaustion))
        self._pending_calls = [call for call in self._pending_calls if not call.admission_future.done()]
        if exhausted_calls and not self._in_flight_calls:
            requests = [request for request, _ in exhausted_calls]
            if self._has_active_candidate_in_each_task(requests):
                self._has_changed = True  # That candidate may pass its checks with no further call.
            else:
                self._pause_for_budget([exhaustion for _, exhaustion in exhausted_calls])

    def settle_call(self, settlement: ev.Settled) -> None:
        """Replace a call's reservation with its actual usage. Do nothing if it is already settled."""
        if call := self._remove_in_flight_call(settlement.call):
            self._rate_limiters[call.route.provider].record_success()
            self._retry_trackers[call.route.provider].record_success()
            for retry_tracker in self._retry_trackers.values():  # A fallback provider may have served the request.
                retry_tracker.clear_failures(call.conversation_id)
            self._state.ledger.settle_call(settlement)

    def charge_full_reservation(self, call_id: int) -> None:
        """Charge a call's full reservation. Do nothing if it is already settled."""
        if self._remove_in_flight_call(call_id):
            self._state.ledger.settle_lost_call(call_id)

    def handle_call_failure(
        self,
        call_id: int,
        failure_kind: str,
        retry_after: float | None,
        error_message: str,
        settlement: ev.Settled | None = None,
    ) -> bool:
        """Settle a failed call, and return whether its caller should retry.

        `settlement` is the usage that the provider reported for it, if any. A refused request, or one that keeps
        failing while the provider is available, is not retried. When an outage outlasts the retry timeout, an optional
        call is abandoned. A required call pauses the run, and its retry stays queued.
        """
        call = self._remove_in_flight_call(call_id)
        if call is None:
            return True
        if settlement:
            self._state.ledger.settle_call(settlement)
        elif failure_kind in ("lost", "empty", "refused"):
            self._state.ledger.settle_lost_call(call_id)
        else:
            self._state.ledger.settle_call(ev.Settled(call_id, TokenUsage(), basis="unbilled"))
        now = monotonic()
        rate_limiter = self._rate_limiters[call.route.provider]
        retry_tracker = self._retry_trackers[call.route.provider]
        if failure_kind in ("empty", "refused"):
            rate_limiter.record_success()  # The provider has replied, so other requests need no backoff.
        if failure_kind == "refused":
            return False
        if failure_kind in ("down", "lost", "empty") and not retry_tracker.record_failure(
            call.conversation_id, failure_kind, now, retry_after
        ):
            return False
        if failure_kind in ("busy", "down", "unreachable", "lost"):
            rate_limiter.record_failure(call.started_at, now, failure_kind, retry_after)
            if rate_limiter.is_down:
                text = f"Waiting for {call.route.model}: {error_message}"
                self._state.emit_event(ev.Noticed("provider", text, key=f"down {call.route.provider} {now // 60}"))
        fallback = self._get_affordable_fallback(call.request)
        can_use_fallback = fallback and not self._rate_limiters[fallback.provider].is_retry_timeout_expired(now)
        if failure_kind != "fatal" and (not rate_limiter.is_retry_timeout_expired(now) or can_use_fallback):
            return True
        if self._abandon_if_dispensable(call.request):
            return False
        self._request_stop(ev.Ended("paused", error_message, "provider"))
        return True

    def _has_active_candidate_in_each_task(self, exhausted_requests: list[ModelCallRequest]) -> bool:
        """Return whether the task of each request has a running candidate that is not waiting for budget."""
        waiting_candidates = {(request.task, request.candidate) for request in exhausted_requests}
        return all(
            number
            and any(
                claim.kind == "candidate" and (name, claim.candidate) not in waiting_candidates
                for claim in self._state.graph.tasks[name].open_claims
            )
            for name, number in waiting_candidates
        )

    def _abandon_if_dispensable(self, request: ModelCallRequest) -> bool:
        """Return whether the run can continue without `request`, and stop its candidate if another has passed."""
        return request.is_optional or self._state.graph.stop_dispensable_candidate(request.task, request.candidate)

    def _pause_for_budget(self, exhaustions: list[BudgetExhaustion]) -> None:
        reason = f"{self._state.ledger.describe_exhaustion(exhaustions[0])} The next model call does not fit."
        required_tokens = max(exhaustion.required_budget.tokens for exhaustion in exhaustions)
        required_usd = max(exhaustion.required_budget.usd for exhaustion in exhaustions)
        self._request_stop(ev.Ended("paused", reason, "budget", (required_tokens, required_usd)))

    def _remove_in_flight_call(self, call_id: int) -> _InFlightCall | None:
        if call := self._in_flight_calls.pop(call_id, None):
            call.session.open_call_ids.discard(call_id)
            self._rate_limiters[call.route.provider].record_call_end()
            self._has_changed = True
        return call

    def _try_admit_call(self, pending_call: PendingCall, now: float) -> BudgetExhaustion | None:
        """Admit the call if it can start.

        Return a `BudgetExhaustion` if it is required and can never fit within the budget.
        """
        ledger = self._state.ledger
        request = pending_call.request
        mail = self._state.mailboxes.get_unread_batch(pending_call.subscriber)
        if mail:
            request = replace(request, mail_tokens=len(mail.text.encode()) + MESSAGE_OVERHEAD_TOKENS)
        route = self._select_route(request, now, pending_call.conversation_id)
        output_limit = ledger.compute_output_limit(request, route)
        if isinstance(output_limit, BudgetExhaustion):
            if not self._abandon_if_dispensable(request):
                return output_limit
            pending_call.admission_future.set_exception(RefusedError(ledger.describe_exhaustion(output_limit)))
        elif output_limit is not None and self._check_rate_limit(route, now, pending_call.conversation_id):
            if mail:
                self._state.emit_event(mail.seen_event)
                self._append_transcript_message(pending_call.conversation_id, Prompt(mail.text))
            call_id = ledger.reserve_call(request, route, output_limit)
            self._rate_limiters[route.provider].record_call_start(route, now)
            self._in_flight_calls[call_id] = _InFlightCall(
                pending_call.session, pending_call.request, route, now, pending_call.conversation_id
            )
            pending_call.session.open_call_ids.add(call_id)
            pending_call.admission_future.set_result(
                CallAdmission(call_id, route.model, output_limit, mail.text if mail else "")
            )
        return None

    def _select_route(self, request: ModelCallRequest, now: float, conversation_id: str) -> BillingRoute:
        """Return the ledger's route, or the fallback route between the probe calls to a provider that is down."""
        route = self._state.ledger.select_route(request)
        rate_limiter = self._rate_limiters[route.provider]
        is_unhealthy = rate_limiter.is_down or rate_limiter.is_retry_timeout_expired(now)
        if is_unhealthy and not self._check_rate_limit(route, now, conversation_id):
            return self._get_affordable_fallback(request) or route
        return route

    def _get_affordable_fallback(self, request: ModelCallRequest) -> BillingRoute | None:
        route = request.fallback_route
        if route is None or isinstance(self._state.ledger.compute_output_limit(request, route), BudgetExhaustion):
            return None
        return route

    def _check_rate_limit(self, route: BillingRoute, now: float, conversation_id: str) -> bool:
        """Return whether a call on `route` may start at `now`. If not, update `next_admission_time`."""
        next_request_time = max(
            self._rate_limiters[route.provider].get_next_request_time(route),
            self._retry_trackers[route.provider].get_earliest_retry_time(conversation_id),
        )
        if next_request_time > now:
            self.next_admission_time = min(self.next_admission_time, next_request_time)
        return next_request_time <= now
