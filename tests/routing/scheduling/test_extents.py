from random import Random

import pytest

from prefixgate.replicas.sim.engine import EngineConfig, SimEngine
from prefixgate.replicas.sim.tiers import LruStore, Moved, SimTiers
from prefixgate.replicas.sim.work import SimRequest, StoredKeys
from prefixgate.routing.index.extents import Extents, TierBlocks, reach
from prefixgate.routing.prompt.hashing import block_keys


@pytest.mark.parametrize("seed", range(20))
def test_extents_agree_with_an_engines_caches_whatever_the_order_of_its_removals(seed):
    rng, extents, gpu, host = Random(seed), Extents(), TierBlocks("gpu"), TierBlocks("host")
    engine, ends = SimEngine(EngineConfig(60, 2), SimTiers(LruStore(50))), {}
    for now in range(0, 600, 10):
        for _ in range(rng.randrange(1, 3)):
            keys = block_keys(rng.choices([0, 1], [4, 1], k=rng.randrange(1, 14)), 1, 7)
            engine.add(SimRequest(keys, 2 * len(keys) + 1, 1, None), now)
        for event in [each for step in engine.advance(now + 9) for each in step.events]:
            if isinstance(event, StoredKeys):
                extent, end, _ = extents.store(gpu, event.keys, event.parent, None)
                extents.await_copies(event.keys, extent, [host])
                ends[tuple(event.request.keys[:end])] = extent
                continue
            holder, gone = (host, event.removed) if isinstance(event, Moved) else (gpu, event.keys)
            gone = rng.sample(gone, len(gone)) if seed % 2 else gone
            for part in (gone[:2], gone[2:]):
                extents.remove(holder, part)
            if isinstance(event, Moved):
                extents.copy(host, set(event.stored))
        ends = {keys: extent for keys, extent in ends.items() if extent.held}
        for keys, extent in ends.items():
            truth = len(engine.cache.match(keys)), engine.tiers.host.count(keys)
            assert tuple(reach(extent, len(keys), name) for name in ("gpu", "host")) == truth
    for holder in (gpu, host):
        extents.clear(holder)
    assert (extents.blocks, extents.heads) == (0, {})
