import random

import pytest

from prefixgate.routing.prompt.hashing import Memo, Pages, string_prefix


@pytest.mark.parametrize("max_bytes", [1 << 20, 5000])
def test_keys_from_remembered_pages_are_the_same(max_bytes):
    rng, pages, texts = random.Random(1), Pages(8, max_bytes), [b""]
    for _ in range(500):
        start = rng.choice(texts)[: rng.randrange(9000)]
        texts.append(start + rng.choice([rng.randbytes(rng.randrange(1500)), bytes(512)]))
        root, options = rng.randrange(2), rng.choice([b"", b"chat"])
        ours = pages.string_prefix(texts[-1], root, options)
        whole = string_prefix(texts[-1], 8, root, options)
        assert ours == whole


def test_a_memo_keeps_what_is_used_and_stays_within_its_room():
    memo = Memo(100_000)
    for key in range(1000):
        memo.put(key, str(key), 1000)
        assert memo.get(0) == "0"
    memo.put(1000, "too large", 60_000)
    kept = [key for key in reversed(range(1001)) if memo.get(key)]
    assert kept[0] == 999
    assert 30 < len(kept) <= 100
