"""What each key has used of its limits, over all relays."""

from collections.abc import Iterable

from prefixgate.config.server import ApiKey
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import account_of, entries_of


class Account:
    def __init__(self, key: ApiKey) -> None:
        self.key = key
        self.open_requests = 0
        self._spent = 0.0  # Requests, draining away at the key's rate.
        self._spent_at = 0.0

    def check(self, now: float) -> None:
        """Counts one more request against the rate, or raises ApiError."""
        most, rate = self.key.max_concurrent, self.key.requests_per_minute
        if most is not None and self.open_requests >= most:
            raise self._over(f"{most} at once", 1)
        if rate is not None:
            self._spent = max(self._spent - (now - self._spent_at) * rate / 60, 0)
            self._spent_at = now
            if (excess := self._spent + 1 - max(rate, 1)) > 0:
                raise self._over(f"{rate:g} requests a minute", excess * 60 / rate)
            self._spent += 1

    def _over(self, limit: str, wait_s: float) -> ApiError:
        key = f"The key {self.key.name}" if self.key.name else "This key"
        message = f"{key} is limited to {limit}. Try again after the time in Retry-After."
        return ApiError(429, message, retry_after_s=wait_s, cause="rate_limited")


def accounts_for(keys: Iterable[str | ApiKey], old: dict[str, Account]) -> dict[str, Account]:
    """A key that stays keeps what it has used."""
    accounts = {}
    for key in entries_of(keys):
        name = account_of(key.key)
        accounts[name] = old.get(name) or Account(key)
        accounts[name].key = key
    return accounts
