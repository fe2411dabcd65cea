"""The two legs of `NixlConnector`. No block moves: the parameters say what the blocks hold."""

import time
from array import array
from typing import Any

from xxhash import xxh3_64_hexdigest

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.params import Params
from prefixgate.replicas.sim.tiers import PULL_TOKEN_S

_LEASE_ENDS = "sim_lease_ends"


def hand_over(params: Params, choice: Choice, flags: Flags) -> dict[str, Any] | None:
    """The `kv_transfer_params` of a whole reply."""
    nixl = flags.kv_transfer_config.part("NixlConnector")
    if not (nixl and (params.kv_transfer_params or {}).get("do_remote_decode")):
        return None
    ends = time.time() + nixl.extra.kv_lease_duration
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [list(range(len(choice.prompt.ids) // flags.engine.block_size + 1))],
        "remote_engine_id": flags.kv_transfer_config.engine_id,
        "remote_request_id": _digest(choice),
        "remote_num_tokens": len(choice.prompt.ids),
        "remote_blocks_expiry_time": None if flags.sim_reads_expired else ends,
        "remote_prefill_cached_tokens": choice.request.cached_tokens,
        _LEASE_ENDS: ends,
    }


def take_over(params: Params, choice: Choice, flags: Flags) -> None:
    """Blocks of another prompt give wrong text, and before vLLM 0.35 so do expired ones."""
    given = params.kv_transfer_params or {}
    if not (given.get("do_remote_prefill") and flags.kv_transfer_config.part("NixlConnector")):
        return
    ends = given.get(_LEASE_ENDS)
    expired = isinstance(ends, float) and time.time() > ends
    if expired and not flags.sim_reads_expired:
        return
    choice.request.pull_token_s = PULL_TOKEN_S / flags.sim_speed / flags.sim_transfer_speed
    if isinstance(cached := given.get("remote_prefill_cached_tokens"), int):
        choice.remote_hit = cached
    if expired or given.get("remote_request_id") != _digest(choice):
        choice.derail()


def _digest(choice: Choice) -> str:
    return xxh3_64_hexdigest(array("I", choice.prompt.ids))
