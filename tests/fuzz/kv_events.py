"""Any batch of KV events is decoded without raising, into events that the scheduler can take."""

import msgspec

from prefixgate.config.routing import RoutingSettings
from prefixgate.replicas.kv_events.decode import Decoder
from prefixgate.routing.messages import ReplicaInfo
from prefixgate.routing.scheduler import Scheduler
from tests.fuzz.mutation import mutated

_STORED = {
    "type": "BlockStored",
    "block_hashes": [1, 2],
    "parent_block_hash": None,
    "token_ids": [1, 2, 3, 4],
    "block_size": 2,
    "medium": "GPU",
    "lora_name": "l",
    "extra_keys": [["l", "salt"], None],
    "group_idx": 0,
    "kv_cache_spec_kind": "full_attention",
}
_BATCHES = [
    [
        1.0,
        [_STORED, {"type": "BlockRemoved", "block_hashes": [2]}, {"type": "AllBlocksCleared"}],
        0,
    ],
    [1.0, [_STORED, ["BlockStored", [b"abc"], 2, [5, 6], 2, None], ["BlockRemoved", [1], "CPU"]]],
]
SEEDS = [msgspec.msgpack.encode(batch) for batch in _BATCHES]


def mutate(data, rng):
    return msgspec.msgpack.encode(mutated(msgspec.msgpack.decode(data), rng.choice(_BATCHES), rng))


def check(data):
    events, _ = Decoder("model").decode(data)
    for hashing in ("string", "token") if events else ():
        scheduler = Scheduler(RoutingSettings(hashing=hashing, block_tokens=2))
        scheduler.replica_changed(ReplicaInfo("A", True, 0, 2, 64, True), 0)
        scheduler.cache_events("A", events, 1)
        scheduler.replica_removed("A", 2)
        assert scheduler.indexed_blocks() == 0
