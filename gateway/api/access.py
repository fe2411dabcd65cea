"""Who may call, and how much."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from time import monotonic

from prefixgate.config.server import ApiKey
from prefixgate.gateway.errors import ApiError


class Client:
    """The holder of one key, and what it has used of that key's limits."""

    def __init__(self, key: ApiKey) -> None:
        self.key = key
        self.open_requests = 0
        self._spent = 0.0  # Requests, draining away at the key's rate.
        self._spent_at = monotonic()

    def admit(self) -> None:
        """Counts a request. The caller lowers `open_requests` when it ends."""
        most, rate = self.key.max_concurrent, self.key.requests_per_minute
        if most is not None and self.open_requests >= most:
            raise self._over(f"{most} at once", 1)
        if rate is not None:
            now = monotonic()
            self._spent = max(self._spent - (now - self._spent_at) * rate / 60, 0)
            self._spent_at = now
            if (excess := self._spent + 1 - max(rate, 1)) > 0:
                raise self._over(f"{rate:g} requests a minute", excess * 60 / rate)
            self._spent += 1
        self.open_requests += 1

    def _over(self, limit: str, wait_s: float) -> ApiError:
        key = f"The key {self.key.name}" if self.key.name else "This key"
        message = f"{key} is limited to {limit}. Try again after the time in Retry-After."
        return ApiError(429, message, retry_after_s=wait_s, cause="rate_limited")


class Keyring:
    def __init__(self, keys: Iterable[str | ApiKey]) -> None:
        self._clients: dict[bytes, Client] = {}
        self.replace(keys)

    def replace(self, keys: Iterable[str | ApiKey]) -> None:
        """A key that stays keeps what it has used of its limits."""
        entries = [ApiKey(key=key) if isinstance(key, str) else key for key in keys]
        old, self._clients = self._clients, {}
        for entry in entries:
            digest = _digest(entry.key)
            self._clients[digest] = old.get(digest) or Client(entry)
            self._clients[digest].key = entry
        self.has_tenants = any(entry.tenant for entry in entries)

    def identify(self, headers: Mapping[str, str]) -> Client | None:
        """None if no key is asked for."""
        if not self._clients:
            return None
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key"))
        found = None
        # Digests have one length, and every key is compared, so the time taken tells nothing.
        for digest in map(_digest, filter(None, offered)):
            for known, client in self._clients.items():
                if hmac.compare_digest(digest, known):
                    found = client
        if found is None:
            problem = "The API key is not valid" if any(offered) else "An API key is needed"
            raise ApiError(401, f"{problem}. Send one as `Authorization: Bearer` or `x-api-key`.")
        return found


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
