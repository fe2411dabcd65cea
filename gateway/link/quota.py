"""Quotas: what each key has spent of its limits.

The core has the accounts that count. Each relay keeps a copy, from which it writes the rate-limit
headers, and by which it enforces its share of every limit while there is no core.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from math import ceil

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Debt

_LONGEST_RESET_S = 10**9  # A later time might not fit in a date.


class _Bucket:
    """What has been spent drains away at the limit's rate, so a minute's worth may come at once."""

    def __init__(self) -> None:
        self.per_minute: float | None = None  # None means that there is no limit.
        self._spent = self._spent_at = 0.0

    def spent(self, now: float) -> float:
        if self.per_minute is None:
            return 0.0
        return max(self._spent - (now - self._spent_at) * self.per_minute / 60, 0.0)

    def set(self, spent: float, now: float) -> None:
        self._spent, self._spent_at = max(spent, 0.0), now

    def wait_s(self, now: float) -> float:
        """The time until there is room for one more. It is not above 0 if there is room now."""
        if self.per_minute is None:
            return 0.0
        return (self.spent(now) + 1 - max(self.per_minute, 1)) * 60 / self.per_minute


class Account:
    """The quota of one key, or of all the keys that have one name."""

    def __init__(self, client: Client) -> None:
        self.open_requests = 0
        self._requests, self._tokens = _Bucket(), _Bucket()
        self.set_limits(client)

    def set_limits(self, client: Client) -> None:
        self.client = client
        self._requests.per_minute = client.key.requests_per_minute
        self._tokens.per_minute = client.key.tokens_per_minute

    def check_request(self, now: float, shared_by: int = 1) -> None:
        """Raises ApiError if another request must wait. `shared_by` divides `max_concurrent`."""
        most = self.client.key.max_concurrent
        if most is not None and self.open_requests * shared_by >= most:
            raise self._over(f"{most} at once", 1)
        self.check_tokens(now)
        if (wait_s := self._requests.wait_s(now)) > 0:
            raise self._over(f"{self._requests.per_minute:g} requests a minute", wait_s)

    def check_tokens(self, now: float) -> None:
        """A request of any size may go while some are left. The next then waits out the debt."""
        if (wait_s := self._tokens.wait_s(now)) > 0:
            raise self._over(f"{self._tokens.per_minute:,} tokens a minute", wait_s)

    def spend(self, requests: float, tokens: float, now: float) -> None:
        """`tokens` is below 0 where an estimate was too high."""
        if requests:
            self._requests.set(self._requests.spent(now) + requests, now)
        if tokens:
            self._tokens.set(self._tokens.spent(now) + tokens, now)

    def debt(self, now: float) -> Debt:
        return Debt(requests=self._requests.spent(now), tokens=self._tokens.spent(now))

    def set_debt(self, debt: Debt, now: float) -> None:
        self._requests.set(debt.requests, now)
        self._tokens.set(debt.tokens, now)

    def raise_debt(self, debt: Debt, as_of: float, now: float) -> None:
        """Owe at least what is left of a debt that was recorded at an earlier time."""
        for bucket, amount in ((self._requests, debt.requests), (self._tokens, debt.tokens)):
            known = bucket.spent(now)
            bucket.set(amount, as_of)
            bucket.set(max(known, bucket.spent(now)), now)

    def wait_s(self, now: float) -> float:
        return max(self._requests.wait_s(now), self._tokens.wait_s(now))

    def headers(self, now: float, *, anthropic: bool) -> list[tuple[str, str]]:
        """What is left of each limit, in OpenAI's headers and, if asked, in Anthropic's too."""
        headers = []
        for unit, bucket in (("requests", self._requests), ("tokens", self._tokens)):
            if (rate := bucket.per_minute) is None:
                continue
            spent = bucket.spent(now)
            limit, remaining = f"{max(rate, 1):.0f}", f"{max(rate - spent, 0) // 1:.0f}"
            reset_s = spent * 60 / rate
            headers += [
                (f"x-ratelimit-limit-{unit}", limit),
                (f"x-ratelimit-remaining-{unit}", remaining),
                (f"x-ratelimit-reset-{unit}", f"{round(reset_s, 3):.10g}s"),
            ]
            if anthropic:
                reset = datetime.now(UTC) + timedelta(seconds=ceil(min(reset_s, _LONGEST_RESET_S)))
                headers += [
                    (f"anthropic-ratelimit-{unit}-limit", limit),
                    (f"anthropic-ratelimit-{unit}-remaining", remaining),
                    (f"anthropic-ratelimit-{unit}-reset", f"{reset:%Y-%m-%dT%H:%M:%SZ}"),
                ]
        return headers

    def _over(self, limit: str, wait_s: float) -> ApiError:
        key = f"The key {self.client.key.name}" if self.client.key.name else "This key"
        message = f"{key} is limited to {limit}. Try again after the time in Retry-After."
        return ApiError(429, message, retry_after_s=wait_s, cause="rate_limited")


def accounts_for(clients: Iterable[Client], old: dict[str, Account]) -> dict[str, Account]:
    """The accounts of the clients that have limits. One that stays keeps what it has spent."""
    accounts = {}
    for client in clients:
        if client.limited:
            account = accounts[client.account] = old.get(client.account) or Account(client)
            account.set_limits(client)
    return accounts


class RelayQuotas:
    """A relay's copy of the accounts.

    Without a core, it assumes that every other relay spends as much as it does. So each relay lets
    through its share of what was left, and of what drains away meanwhile.
    """

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.relays = 1
        self._unreported: dict[str, tuple[float, float]] = {}  # Requests and tokens, by account.

    def configure(self, clients: Iterable[Client]) -> None:
        self.accounts = accounts_for(clients, self.accounts)

    def update(self, account: str, debt: Debt, now: float) -> None:
        if known := self.accounts.get(account):
            known.set_debt(debt, now)

    def admit(self, account: str, now: float) -> None:
        """Count a request with no core. Raises ApiError."""
        if known := self.accounts.get(account):
            known.check_request(now, shared_by=self.relays)
            self.spend(account, now, requests=1)

    def check_tokens(self, account: str, now: float) -> None:
        if known := self.accounts.get(account):
            known.check_tokens(now)

    def spend(self, account: str, now: float, *, requests: float = 0, tokens: float = 0) -> None:
        if known := self.accounts.get(account):
            known.spend(requests * self.relays, tokens * self.relays, now)
            earlier_requests, earlier_tokens = self._unreported.get(account, (0, 0))
            self._unreported[account] = earlier_requests + requests, earlier_tokens + tokens

    def take_unreported(self, now: float) -> dict[str, Debt]:
        """What was spent with no core, less what has drained away since."""
        unreported, self._unreported = self._unreported, {}
        debts = {}
        for account, (requests, tokens) in unreported.items():
            if known := self.accounts.get(account):
                owed = known.debt(now)
                debts[account] = Debt(
                    requests=min(requests, owed.requests / self.relays),
                    tokens=min(tokens, owed.tokens / self.relays),
                )
        return debts
