"""The key in whose name a batch's lines are sent, and how much of its limits they may use."""

from math import inf
from time import monotonic

from msgspec.structs import replace

from prefixgate.gateway.batch.store import Creator
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import Client, Keyring
from prefixgate.gateway.link.quota import Account


def client_for(creator: Creator, keyring: Keyring) -> Client | None:
    """Find a valid key of the creator's name and tenant, limited to the models that both allow.

    Return None if the gateway asks for no key. Raises ApiError if there is no such key.
    """
    if creator.account is None and not keyring.clients:
        return None
    allowed = None if creator.models is None else set(creator.models)
    for client in keyring.valid_clients_of(creator.account):
        key = client.key
        if key.tenant == creator.tenant:
            if allowed is None or (key.models is not None and allowed >= set(key.models)):
                return client
            models = allowed if key.models is None else allowed & set(key.models)
            return client._replace(key=replace(key, models=tuple(models)))
    raise ApiError(401, "The batch's key is no longer valid.", cause="unauthorized")


def has_half_left(account: Account) -> bool:
    """Batches leave half of each of a key's limits to its online requests."""
    key, debt = account.client.key, account.debt(monotonic())
    # One more line must leave no more than half open, but a limit of 1 still lets a line run.
    most_open = max(1, (key.max_concurrent or inf) / 2 - 0.5)
    return (
        account.open_requests < most_open
        and debt.requests < (key.requests_per_minute or inf) / 2
        and debt.tokens < (key.tokens_per_minute or inf) / 2
    )
