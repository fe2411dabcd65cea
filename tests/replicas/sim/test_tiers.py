from random import Random

import pytest

from prefixgate.replicas.sim.engine import EngineConfig, SimEngine
from prefixgate.replicas.sim.tiers import Folder, LruStore, SimTiers
from tests.replicas.sim.test_engine import BLOCK, drain, request_of, serve


def tiered(host=100, disk=None, blocks=6, **speeds):
    config = EngineConfig(cache_tokens=blocks * BLOCK, block_size=BLOCK)
    return SimEngine(config, SimTiers(LruStore(host), disk, **speeds))


def sources(engine, keys):
    request = request_of(keys)
    serve(engine, request)
    loaded = request.host_tokens, request.disk_tokens
    return [tokens // BLOCK for tokens in (request.cached_tokens - sum(loaded), *loaded)]


def test_a_hit_comes_from_the_nearest_tier_that_has_each_block():
    engine = tiered(host=6, disk=LruStore(100))
    serve(engine, request_of([1, 2, 3, 4, 5]))
    serve(engine, request_of([11, 12, 13]))
    assert sources(engine, [1, 2, 3, 4, 5]) == [2, 1, 2]


def test_engines_share_a_folder_and_a_hit_ends_at_a_deleted_file(tmp_path):
    first, second = (tiered(disk=Folder(tmp_path, "org/model", 4096)) for _ in range(2))
    serve(first, request_of([1, 2, 3, 4]))
    (third,) = tmp_path.glob(f"org_model_*_r0/*/*_g0/*{3:016x}.bin")
    assert third.stat().st_size == 4096
    third.unlink()
    assert sources(second, [1, 2, 3, 4]) == [0, 0, 2]
    assert third.exists()


def test_loads_take_turns_while_others_compute():
    disk = LruStore(100)
    disk.keep([1, 2, 11, 12])
    engine = tiered(disk=disk, blocks=20, disk_token_s=1 / (2 * BLOCK))
    requests = request_of([1, 2]), request_of([11, 12]), request_of([21], output=30)
    serve(engine, *requests)
    assert [r.first_token_at for r in requests] == pytest.approx([1, 2, 0], abs=0.05)


def test_every_request_ends_and_leaves_its_blocks_whatever_is_cancelled():
    rng, engine, now, requests = Random(0), tiered(12, LruStore(40), 12, host_token_s=0.01), 0, []
    for _ in range(400):
        first = 10 * rng.randrange(8)
        keys = range(first, first + rng.randrange(1, 6))
        requests.append(request_of(keys, output=rng.randrange(1, 20)))
        engine.add(requests[-1], now)
        list(engine.advance(now := now + rng.expovariate(15)))
        if rng.random() < 0.2:
            engine.remove(rng.choice(requests[-5:]), now)
    drain(engine)
    assert all(request.finished_at is not None for request in requests)
    assert sum(request.host_tokens for request in requests) > 0 == engine.usage
