"""API keys: which client a request comes from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf
from time import time
from typing import NamedTuple

from msgspec.structs import replace

from prefixgate.config.server import ApiKey, sha256_of
from prefixgate.gateway.errors import ApiError

_DIGITS = 32  # Stored accounts are named by this much of a digest.
_NEEDED = "An API key is needed"
_LIMITS = ("requests_per_minute", "tokens_per_minute", "max_concurrent")


class Client(NamedTuple):
    key: ApiKey
    account: str  # Its quota's id, which outlasts a change of the secret.
    name: str  # Keys of one name have their usage, fair share and quota in common.
    expires_at: float = inf  # In Unix time.

    @property
    def limited(self) -> bool:
        key = self.key
        return bool(key.max_concurrent or key.requests_per_minute or key.tokens_per_minute)


class Keyring:
    def __init__(self, keys: Iterable[str | ApiKey]) -> None:
        self.clients = clients_of(keys)
        self.has_tenants = any(client.key.tenant for client in self.clients)
        # A key whose file was emptied has no secret. It matches nothing, but keys are still needed.
        self._by_digest = {each.key.digest: each for each in self.clients if each.key.digest}
        self._by_account = defaultdict[str | None, list[Client]](list)
        for client in self.clients:
            self._by_account[client.account].append(client)

    def valid_clients_of(self, account: str | None) -> list[Client]:
        """The keys of an account that would be admitted now."""
        clients = self._by_account.get(account, ())
        return [each for each in clients if each.key.digest and time() < each.expires_at]

    def identify(self, headers: Mapping[str, str]) -> Client | None:
        """Return None if no key is asked for. Raises ApiError."""
        if not self.clients:
            return None
        digests = _offered(headers)
        expired = None
        for digest in digests:
            if client := self._by_digest.get(digest):
                if time() < client.expires_at:
                    return client
                expired = client
        if expired:
            message = f"The API key has expired ({expired.name}). Ask the operator for a new one."
            raise ApiError(401, message, cause="unauthorized")
        problem = f"The API key is not valid ({_alias(digests[0])})" if digests else _NEEDED
        message = f"{problem}. Send one as `Authorization: Bearer` or `x-api-key`."
        raise ApiError(401, message, cause="unauthorized")


def offers(headers: Mapping[str, str], secret: str) -> bool:
    return sha256_of(secret) in _offered(headers)


def _offered(headers: Mapping[str, str]) -> list[str]:
    """The digests of a request's keys. Timing a comparison of digests tells nothing of a key."""
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    secrets = (headers.get("x-api-key"), bearer.strip() if scheme.lower() == "bearer" else "")
    return [sha256_of(secret) for secret in secrets if secret]


def clients_of(keys: Iterable[str | ApiKey]) -> list[Client]:
    """The keys of one name all get the lowest of each limit that any of them sets."""
    entries = [ApiKey(key=key) if isinstance(key, str) else key for key in keys]
    accounts = [_account_of(key) for key in entries]
    limits = defaultdict[str, dict[str, float]](dict)
    for key, account in zip(entries, accounts, strict=True):
        for name in _LIMITS:
            if (limit := getattr(key, name)) is not None:
                limits[account][name] = min(limit, limits[account].get(name, limit))
    return [
        Client(
            key=replace(key, **limits[account]),
            account=account,
            name=key.name or _alias(account),
            expires_at=key.expires_at,
        )
        for key, account in zip(entries, accounts, strict=True)
    ]


def _account_of(key: ApiKey) -> str:
    if key.name:
        return f"name {key.name}"
    digest = key.key_sha256 or sha256_of(f"file {key.key_file}" if key.key_file else key.key)
    return digest[:_DIGITS]


def _alias(digest: str) -> str:
    return f"key-{digest[:10]}"
