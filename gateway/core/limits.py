"""What each key has used of its limits, over all relays."""

from collections.abc import Iterable

from prefixgate.config.server import ApiKey
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import Client, clients_of


class _Allowance:
    """What has been spent drains away at the limit's rate, so a minute's worth may come at once."""

    def __init__(self) -> None:
        self._spent = self._spent_at = 0.0

    def spent(self, a_minute: float, now: float) -> float:
        self._spent = max(self._spent - (now - self._spent_at) * a_minute / 60, 0)
        self._spent_at = now
        return self._spent

    def spend(self, amount: float, a_minute: float, now: float) -> None:
        self._spent = max(self.spent(a_minute, now) + amount, 0)

    def wait_s(self, a_minute: float, now: float) -> float:
        """Until there is room for one more. Not above 0 if there is."""
        return (self.spent(a_minute, now) + 1 - max(a_minute, 1)) * 60 / a_minute


class Account:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.open_requests = 0
        self._requests, self._tokens = _Allowance(), _Allowance()

    def admit(self, now: float) -> None:
        """Counts one more request against the rate, or raises ApiError."""
        most, rate = self.client.key.max_concurrent, self.client.key.requests_per_minute
        if most is not None and self.open_requests >= most:
            raise self._over(f"{most} at once", 1)
        self.check_tokens(now)
        if rate is not None:
            if (wait_s := self._requests.wait_s(rate, now)) > 0:
                raise self._over(f"{rate:g} requests a minute", wait_s)
            self._requests.spend(1, rate, now)

    def check_tokens(self, now: float) -> None:
        """A request of any size may go while some are left. The next then waits out the debt."""
        rate = self.client.key.tokens_per_minute
        if rate is not None and (wait_s := self._tokens.wait_s(rate, now)) > 0:
            raise self._over(f"{rate:,} tokens a minute", wait_s)

    def charge(self, tokens: int, now: float) -> None:
        """Below 0 where an estimate was too high."""
        if (rate := self.client.key.tokens_per_minute) is not None:
            self._tokens.spend(tokens, rate, now)

    def headers(self, now: float) -> list[tuple[str, str]]:
        key, headers = self.client.key, []
        for unit, allowance, rate in (
            ("requests", self._requests, key.requests_per_minute),
            ("tokens", self._tokens, key.tokens_per_minute),
        ):
            if rate is not None:
                spent = allowance.spent(rate, now)
                headers += [
                    (f"x-ratelimit-limit-{unit}", f"{max(rate, 1):.0f}"),
                    (f"x-ratelimit-remaining-{unit}", f"{max(rate - spent, 0) // 1:.0f}"),
                    (f"x-ratelimit-reset-{unit}", f"{round(spent * 60 / rate, 3):.10g}s"),
                ]
        return headers

    def _over(self, limit: str, wait_s: float) -> ApiError:
        key = f"The key {self.client.key.name}" if self.client.key.name else "This key"
        message = f"{key} is limited to {limit}. Try again after the time in Retry-After."
        return ApiError(429, message, retry_after_s=wait_s, cause="rate_limited")


def accounts_for(keys: Iterable[str | ApiKey], old: dict[str, Account]) -> dict[str, Account]:
    """A key that stays keeps what it has used."""
    accounts = {}
    for client in clients_of(keys):
        accounts[client.account] = old.get(client.account) or Account(client)
        accounts[client.account].client = client
    return accounts
