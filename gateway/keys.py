"""Who may call."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prefixgate.config.server import ApiKey
from prefixgate.gateway.errors import ApiError


class Client(NamedTuple):
    key: ApiKey
    account: str

    @property
    def limited(self) -> bool:
        return self.key.max_concurrent is not None or self.key.requests_per_minute is not None


class Keyring:
    def __init__(self, keys: Iterable[str | ApiKey]) -> None:
        clients = [Client(key, account_of(key.key)) for key in entries_of(keys)]
        self._clients = {client.account: client for client in clients}
        self.has_tenants = any(client.key.tenant for client in clients)

    def identify(self, headers: Mapping[str, str]) -> Client | None:
        """None if no key is asked for."""
        if not self._clients:
            return None
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = (headers.get("x-api-key"), bearer.strip() if scheme.lower() == "bearer" else "")
        # The time of a look-up can tell only of a digest, and nothing of the key behind it.
        for secret in filter(None, offered):
            if client := self._clients.get(account_of(secret)):
                return client
        problem = "The API key is not valid" if any(offered) else "An API key is needed"
        raise ApiError(401, f"{problem}. Send one as `Authorization: Bearer` or `x-api-key`.")


def entries_of(keys: Iterable[str | ApiKey]) -> list[ApiKey]:
    return [ApiKey(key=key) if isinstance(key, str) else key for key in keys]


def account_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()[:32]
