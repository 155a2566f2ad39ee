"""Token and cost accounting.

A model call reserves an upper bound before it is made and settles afterwards, so spent plus reserved usage never
exceeds a limit. Limits apply to the run and to each tier or role with a `share`. The runs of a group are also
charged to a joint ledger, whose limits apply to them together.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from math import ceil, inf
from operator import add
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import TokenUsage
from swarm_ray.schema.settings import Settings

WARNING_USAGE_FRACTION = 0.8
DOWNGRADE_USAGE_FRACTION = 0.9
CHEAP_TIER = "0"
MIN_OUTPUT_TOKENS = 512
# The fraction of a token that a cache read counts as, under the default token budget.
DEFAULT_CACHE_READ_WEIGHT = 0.1

AccountDimension = Literal["run", "tier", "role", "member", "task", "model", "candidate"]
type AccountKey = tuple[AccountDimension, str]
RUN_ACCOUNT_KEY: AccountKey = ("run", "")


class BillingRoute(Struct, frozen=True):
    """A model that a call can be routed to, with its provider's rate limits.

    `prompt_tokens` and `usd_per_token`, as (input, output) prices, are upper bounds. If `min_output_tokens` is set, a
    small budget lowers the output limit toward that minimum, so that more calls can run concurrently.
    """

    model: str
    provider: str
    max_output_tokens: int
    prompt_tokens: int = 0
    tier: str = ""
    usd_per_token: tuple[float, float] | None = None
    max_concurrency: int | None = None
    requests_per_minute: float | None = None
    min_output_tokens: int | None = None

    def compute_cost(self, tokens: TokenUsage) -> float | None:
        """Return the cost of `tokens` in USD, or None if the model has no price."""
        if self.usd_per_token is None:
            return None
        input_price, output_price = self.usd_per_token
        return tokens.input * input_price + tokens.output * output_price


class ModelCallRequest(Struct, frozen=True):
    """A request to call the model in `route`, charged to `role`, `member` and `task`.

    `cheap_route` is used when the budget is nearly exhausted, and `fallback_route` while the provider is down. If
    `is_optional`, the request is refused where a required request would pause the run. `mail_tokens` is the size of the
    mail that is appended to the prompt.
    """

    role: str
    member: str
    task: str
    route: BillingRoute
    cheap_route: BillingRoute | None = None
    fallback_route: BillingRoute | None = None
    is_optional: bool = False
    mail_tokens: int = 0
    candidate: int = 0  # The number of the task's candidate, or 0 if it has none.


class Account(Struct):
    """The usage charged to one account key.

    `input`, `output`, `cached` and `reasoning` are token counts, as in `TokenUsage`. `estimated` counts the tokens that
    no provider reported. `open_call_count` and `reserved_*` account for calls that have not settled.
    """

    calls: int = 0
    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    estimated: int = 0
    usd: float = 0
    unpriced_call_count: int = 0
    open_call_count: int = 0
    reserved_tokens: int = 0
    reserved_usd: float = 0

    @property
    def tokens(self) -> int:
        return self.input + self.output


class BudgetLimit(Struct, frozen=True):
    """A limit in tokens and in USD. Infinity means unlimited."""

    tokens: float
    usd: float


class BudgetExhaustion(Struct, frozen=True):
    """The call exceeds the limit of `account_key`, and no open call can free any budget.

    `required_budget` is the run budget at which the call would fit with its full output limit. If `is_joint`, the
    limit and the budget are those of the joint ledger.
    """

    account_key: AccountKey
    required_budget: BudgetLimit
    is_joint: bool = False


class Ledger:
    """The accounts, limits and open reservations of a run. `owner` names the run account in messages."""

    def __init__(self, emit: ev.EventEmitter = lambda _: None, owner: str = "run") -> None:
        self.joint_ledger: Ledger | None = None
        self._owner = owner
        self.accounts: dict[AccountKey, Account] = defaultdict(Account)
        self.limits: dict[AccountKey, BudgetLimit] = {}
        self.open_reservations: dict[int, ev.Reserved] = {}
        self._shares: dict[AccountKey, float] = {}
        self._cache_read_weight = 1.0
        self._slot_count = 1
        self._last_call_id = 0
        self._emit = emit

    @classmethod
    def create_joint(cls, settings: Settings) -> Ledger:
        """Return an empty ledger with the limits of `settings`, to serve as the `joint_ledger` of several runs."""
        ledger = cls(owner="group")
        ledger.set_limits(settings)
        return ledger

    def add_accounts(self, other: Ledger) -> None:
        """Add the usage in each account of `other` to the account with the same key."""
        for key, account in other.accounts.items():
            self.accounts[key] = Account(*map(add, astuple(self.accounts[key]), astuple(account), strict=True))

    @property
    def total(self) -> Account:
        return self.accounts[RUN_ACCOUNT_KEY]

    def get_accounts_by_dimension(self, dimension: AccountDimension) -> dict[str, Account]:
        """Return the accounts in `dimension` that have at least one settled call, by name."""
        return {
            name: account
            for (key_dimension, name), account in self.accounts.items()
            if key_dimension == dimension and account.calls
        }

    def set_limits(self, settings: Settings) -> None:
        """Derive the limits from `settings`. Shares are independent limits and need not sum to 1."""
        shares: dict[AccountKey, float | None] = {RUN_ACCOUNT_KEY: 1}
        shares |= {("tier", name): tier.share for name, tier in settings.tiers.items()}
        shares |= {("role", name): role.share for name, role in settings.roles.items()}
        tokens = settings.budget.tokens or inf
        usd = settings.budget.usd or inf
        self._cache_read_weight = DEFAULT_CACHE_READ_WEIGHT if settings.budget.is_default else 1
        self._slot_count = settings.slots
        self._shares = {key: share for key, share in shares.items() if share}
        self.limits = {key: BudgetLimit(tokens * share, usd * share) for key, share in self._shares.items()}

    def get_counted_tokens(self, account: Account) -> int:
        """Return the tokens of `account` that count toward a token limit."""
        return account.tokens - account.cached + ceil(account.cached * self._cache_read_weight)

    def get_usage_fraction(self, key: AccountKey) -> float:
        """Return the spent fraction of the limit of `key`, in tokens or in USD, whichever is greater."""
        account = self.accounts[key]
        limit = self.limits[key]
        return max(self.get_counted_tokens(account) / limit.tokens, account.usd / limit.usd)

    def describe_usage(self, key: AccountKey) -> str:
        account = self.accounts[key]
        limit = self.limits[key]
        token_count = self.get_counted_tokens(account)
        amounts = [f"{token_count:,} of {limit.tokens:,.0f} tokens"] if limit.tokens < inf else []
        amounts += [f"${account.usd:.4f} of ${limit.usd:.4f}"] if limit.usd < inf else []
        note = ", with cache reads counted as a tenth" if limit.tokens < inf and token_count < account.tokens else ""
        name = f"The {self._owner}" if key == RUN_ACCOUNT_KEY else f"{key[0].capitalize()} {key[1]}"
        return f"{name} has used {' and '.join(amounts)}{note}."

    def describe_exhaustion(self, exhaustion: BudgetExhaustion) -> str:
        ledger = self.joint_ledger if exhaustion.is_joint and self.joint_ledger else self
        return ledger.describe_usage(exhaustion.account_key)

    def select_route(self, request: ModelCallRequest) -> BillingRoute:
        """Return the request's own route, or its cheap route if that fits and a limit is nearly spent or exceeded."""
        if request.cheap_route is None or isinstance(
            self.compute_output_limit(request, request.cheap_route), BudgetExhaustion
        ):
            return request.route
        is_nearly_spent = any(
            ledger.get_usage_fraction(key) >= DOWNGRADE_USAGE_FRACTION
            for ledger in self._list_charged_ledgers()
            for key in ledger._get_limited_keys(request, request.route)
        )
        if is_nearly_spent or isinstance(self.compute_output_limit(request, request.route), BudgetExhaustion):
            return request.cheap_route
        return request.route

    def compute_output_limit(self, request: ModelCallRequest, route: BillingRoute) -> int | BudgetExhaustion | None:
        """Return how many output tokens `request` may reserve on `route` now.

        Returns None if it must wait for open calls to settle, and `BudgetExhaustion` if waiting cannot help.
        """
        own_limit = self._compute_own_output_limit(request, route)
        if self.joint_ledger is None:
            return own_limit
        joint_limit = self.joint_ledger.compute_output_limit(request, route)
        if isinstance(joint_limit, BudgetExhaustion):
            return replace(joint_limit, is_joint=True)
        if isinstance(own_limit, BudgetExhaustion):
            return own_limit
        return None if own_limit is None or joint_limit is None else min(own_limit, joint_limit)

    def _compute_own_output_limit(
        self, request: ModelCallRequest, route: BillingRoute
    ) -> int | BudgetExhaustion | None:
        output_limit = route.max_output_tokens
        min_output_limit = route.min_output_tokens or output_limit
        must_wait = False
        for key in self._get_limited_keys(request, route):
            account = self.accounts[key]
            available_tokens = self._compute_available_output_tokens(request, route, key)
            if available_tokens >= min_output_limit:
                output_limit = int(min(output_limit, max(min_output_limit, available_tokens / (2 * self._slot_count))))
            elif account.open_call_count:
                must_wait = True
            elif available_tokens < min(MIN_OUTPUT_TOKENS, route.max_output_tokens):
                return BudgetExhaustion(key, self._compute_required_budget(request, route))
            else:
                output_limit = min(output_limit, int(available_tokens))
        return None if must_wait else output_limit

    def reserve_call(self, request: ModelCallRequest, route: BillingRoute, max_output: int) -> int:
        """Reserve the prompt and `max_output` output tokens, and return the call's id."""
        call_id = self._last_call_id + 1
        tokens = TokenUsage(route.prompt_tokens + request.mail_tokens, max_output)
        cost = route.compute_cost(tokens)
        self._emit(
            ev.Reserved(
                call=call_id,
                role=request.role,
                model=route.model,
                tokens=tokens,
                usd=cost,
                tier=route.tier,
                task=request.task,
                candidate=request.candidate,
                by=request.member,
            )
        )
        if route is request.cheap_route:
            text = f"Calls of the {request.role} now go to tier {route.tier} ({route.model}), to save the budget."
            self._emit(ev.Noticed("budget", text, key=f"downgrade {request.role} {self.limits[RUN_ACCOUNT_KEY]}"))
        return call_id

    def settle_call(self, settlement: ev.Settled) -> None:
        """Replace a reservation with the actual usage, and warn of nearly exhausted limits.

        Settling the same call again has no effect.
        """
        if reservation := self.open_reservations.get(settlement.call):
            settlement.by = reservation.by
            settlement.task = reservation.task
            settlement.candidate = reservation.candidate
            self._emit(settlement)
            for ledger, key in product(reversed(self._list_charged_ledgers()), _get_account_keys(reservation)):
                if key in ledger.limits and ledger.get_usage_fraction(key) >= WARNING_USAGE_FRACTION:
                    self._emit(ev.Noticed("budget", ledger.describe_usage(key), key=f"warn {key} {ledger.limits[key]}"))

    def settle_lost_call(self, call_id: int) -> None:
        """Charge the full reservation of a call whose response never arrived."""
        if reservation := self.open_reservations.get(call_id):
            self.settle_call(ev.Settled(call_id, reservation.tokens, reservation.usd, "lost"))

    def apply_event(self, event: ev.LedgerEvent) -> None:
        if isinstance(event, ev.Reserved):
            self._last_call_id = event.call
            self.open_reservations[event.call] = event
            self._adjust_reserved_totals(event, 1)
        elif isinstance(event, ev.Settled):
            reservation = self.open_reservations.pop(event.call)
            self._adjust_reserved_totals(reservation, -1)
            if event.basis != "unbilled":
                for account in self._list_charged_accounts(reservation):
                    _charge_account(account, event)

    def _list_charged_ledgers(self) -> list[Ledger]:
        return [self, self.joint_ledger] if self.joint_ledger else [self]

    def _list_charged_accounts(self, reservation: ev.Reserved) -> list[Account]:
        keys = _get_account_keys(reservation)
        return [ledger.accounts[key] for ledger in self._list_charged_ledgers() for key in keys]

    def _get_limited_keys(self, request: ModelCallRequest, route: BillingRoute) -> Iterator[AccountKey]:
        keys: tuple[AccountKey, ...] = (RUN_ACCOUNT_KEY, ("tier", route.tier), ("role", request.role))
        return (key for key in keys if key in self.limits)

    def _compute_required_budget(self, request: ModelCallRequest, route: BillingRoute) -> BudgetLimit:
        """Return the minimum run budget that admits `request` on `route`.

        All tokens are counted, as they are for any user-defined limit.
        """
        max_usage = TokenUsage(route.prompt_tokens + request.mail_tokens, route.max_output_tokens)
        accounts_and_shares = [
            (self.accounts[key], self._shares[key]) for key in self._get_limited_keys(request, route)
        ]
        return BudgetLimit(
            max((account.tokens + max_usage.total) / share for account, share in accounts_and_shares),
            max((account.usd + (route.compute_cost(max_usage) or 0)) / share for account, share in accounts_and_shares),
        )

    def _compute_available_output_tokens(
        self, request: ModelCallRequest, route: BillingRoute, key: AccountKey
    ) -> float:
        account = self.accounts[key]
        limit = self.limits[key]
        prompt_tokens = route.prompt_tokens + request.mail_tokens
        available_tokens = limit.tokens - self.get_counted_tokens(account) - account.reserved_tokens - prompt_tokens
        if route.usd_per_token is None or limit.usd == inf:
            return available_tokens
        available_usd = limit.usd - account.usd - account.reserved_usd - prompt_tokens * route.usd_per_token[0]
        if available_usd < 0:
            return 0
        return (
            min(available_tokens, available_usd / route.usd_per_token[1])
            if route.usd_per_token[1]
            else available_tokens
        )

    def _adjust_reserved_totals(self, reservation: ev.Reserved, sign: int) -> None:
        """Add `reservation` to its accounts if `sign` is 1, or remove it if `sign` is -1."""
        for account in self._list_charged_accounts(reservation):
            account.open_call_count += sign
            account.reserved_tokens += sign * reservation.tokens.total
            account.reserved_usd = (
                account.reserved_usd + sign * (reservation.usd or 0) if account.open_call_count else 0
            )


def _get_account_keys(reservation: ev.Reserved) -> list[AccountKey]:
    optional_keys: list[AccountKey] = [
        ("tier", reservation.tier),
        ("role", reservation.role),
        ("member", reservation.by),
        ("task", reservation.task),
        ("candidate", f"{reservation.candidate}/{reservation.task}" if reservation.candidate else ""),
    ]
    return [RUN_ACCOUNT_KEY, ("model", reservation.model), *(key for key in optional_keys if key[1])]


def _charge_account(account: Account, settlement: ev.Settled) -> None:
    account.calls += 1
    account.input += settlement.tokens.input
    account.output += settlement.tokens.output
    account.cached += settlement.tokens.cached
    account.reasoning += settlement.tokens.reasoning
    if settlement.basis != "reported":
        account.estimated += settlement.tokens.total
    if settlement.usd is None:
        account.unpriced_call_count += 1
    else:
        account.usd += settlement.usd
