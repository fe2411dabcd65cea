"""Who may call."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prefixgate.config.server import ApiKey
from prefixgate.gateway.errors import ApiError

_NEEDED = "An API key is needed"


class Client(NamedTuple):
    key: ApiKey
    account: str  # What its limits are counted under. It outlasts a change of the key in a file.
    name: str  # For usage and fair shares, which keys of one name have in common.

    @property
    def limited(self) -> bool:
        key = self.key
        return bool(key.max_concurrent or key.requests_per_minute or key.tokens_per_minute)


class Keyring:
    def __init__(self, keys: Iterable[str | ApiKey]) -> None:
        self._clients = {_digest(client.key.key): client for client in clients_of(keys)}
        self.has_tenants = any(client.key.tenant for client in self._clients.values())

    def identify(self, headers: Mapping[str, str]) -> Client | None:
        """None if no key is asked for."""
        if not self._clients:
            return None
        digests = _offered(headers)
        for digest in digests:
            if client := self._clients.get(digest):
                return client
        problem = f"The API key is not valid ({_alias(digests[0])})" if digests else _NEEDED
        message = f"{problem}. Send one as `Authorization: Bearer` or `x-api-key`."
        raise ApiError(401, message, cause="unauthorized")


def offers(headers: Mapping[str, str], secret: str) -> bool:
    return _digest(secret) in _offered(headers)


def _offered(headers: Mapping[str, str]) -> list[str]:
    """The digests of a request's keys. Timing a comparison of digests tells nothing of a key."""
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    secrets = (headers.get("x-api-key"), bearer.strip() if scheme.lower() == "bearer" else "")
    return [_digest(secret) for secret in secrets if secret]


def clients_of(keys: Iterable[str | ApiKey]) -> list[Client]:
    entries = [ApiKey(key=key) if isinstance(key, str) else key for key in keys]
    accounts = (_digest(f"file {key.key_file}" if key.key_file else key.key) for key in entries)
    return [
        Client(key, account, key.name or _alias(account))
        for key, account in zip(entries, accounts, strict=True)
    ]


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()[:32]


def _alias(digest: str) -> str:
    return f"key-{digest[:10]}"
