"""The core's accounts of the keys' quotas, which it saves and announces to the relays."""

import logging
from collections.abc import Callable, Iterable
from time import time

from msgspec import Struct

from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Charge, Debt, Debts
from prefixgate.gateway.link.quota import Account, accounts_for
from prefixgate.replicas.state_store import StateError, StateStore

_log = logging.getLogger(__name__)

SAVE_EVERY_S = 1.0


class _SavedDebt(Struct):
    """A row of the state store, and so a stored format."""

    requests: float
    tokens: float
    at: float  # In Unix time, since the next core may not share our clock.


class Quotas:
    def __init__(self, store: StateStore, announce: Callable[[Debts], None]) -> None:
        self.accounts: dict[str, Account] = {}
        self._store, self._announce = store, announce
        self._changed: set[str] = set()
        self._relays = 1  # As it was last announced.
        self._cannot_save = False

    def configure(self, clients: Iterable[Client]) -> None:
        self.accounts = accounts_for(clients, self.accounts)

    def admit(self, account: Account, now: float) -> None:
        """Count one more request against the key's rate, or raise ApiError."""
        account.check_request(now)
        self._spend(account, 1, 0, now)

    def charge(self, charge: Charge, now: float) -> None:
        """Raises ApiError, and charges nothing, if it is refusable and the key has nothing left."""
        if account := self.accounts.get(charge.account):
            if charge.refusable:
                account.check_tokens(now)
            self._spend(account, 0, charge.tokens, now)

    def add(self, debts: dict[str, Debt], now: float) -> None:
        """Count what a relay let through while it had no core."""
        for name, debt in debts.items():
            if account := self.accounts.get(name):
                self._spend(account, debt.requests, debt.tokens, now)

    def all_debts(self, relays: int, now: float) -> Debts:
        debts = ((name, account.debt(now)) for name, account in self.accounts.items())
        return Debts({name: debt for name, debt in debts if debt.requests or debt.tokens}, relays)

    def restore(self, now: float) -> None:
        """Take on the debts that another core saved. Raises StateError."""
        for name, saved in self._store.read("quota", _SavedDebt).items():
            if account := self.accounts.get(name):
                debt = Debt(requests=saved.requests, tokens=saved.tokens)
                account.raise_debt(debt, now - max(time() - saved.at, 0), now)

    def set_relays(self, count: int) -> None:
        """Tell the relays how many of them would share each limit if the core were lost."""
        if count and count != self._relays:
            self._relays = count
            self._announce(Debts({}, count))

    def save(self, now: float) -> None:
        """Store and announce the debts that have changed."""
        changed, self._changed = self._changed & self.accounts.keys(), set()
        if not changed:
            return
        debts = {name: self.accounts[name].debt(now) for name in changed}
        self._announce(Debts(debts, self._relays))
        rows = {
            name: _SavedDebt(requests=debt.requests, tokens=debt.tokens, at=time())
            for name, debt in debts.items()
        }
        try:
            self._store.write("quota", rows, durable=False)
            self._cannot_save = False
        except StateError as error:
            if not self._cannot_save:
                _log.warning(
                    "What keys have spent of their quotas is kept in memory until it can be "
                    "saved: %s",
                    error,
                )
            self._cannot_save = True
            self._changed |= changed

    def _spend(self, account: Account, requests: float, tokens: float, now: float) -> None:
        was_blocked = account.wait_s(now) > SAVE_EVERY_S
        account.spend(requests, tokens, now)
        self._changed.add(account.client.account)
        # A key that has just run out must stay out, even if this core is lost before its next save.
        if not was_blocked and account.wait_s(now) > SAVE_EVERY_S and not self._cannot_save:
            self.save(now)
