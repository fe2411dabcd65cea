"""What ordering by prefix gains, on simulated engines."""

from collections import Counter

import httpx
import pytest

from tests.gateway.batch.files import questions, request
from tests.support.gateway import CHAT, user
from tests.support.sim import BOS, BOS_ID

BLOCK = 16
MODES = pytest.mark.parametrize("hashing", ["string", "token"])


def best_possible(prompts):
    """The tokens that one cache without a limit would serve. A prompt's last is never cached."""
    seen, cached = set(), 0
    for ids in prompts:
        blocks = {hash(tuple(ids[:end])) for end in range(BLOCK, len(ids), BLOCK)}
        cached += BLOCK * len(blocks & seen)
        seen |= blocks
    return cached


@MODES
@pytest.mark.slow
def test_shuffled_batch_nears_the_best_hit_rate_with_small_caches(batch, hashing):
    batch.write(questions(prefixes=50, each=40))
    cache = 2048
    batch.launch(3, f"--sim-cache-tokens={cache}", "--sim-speed=20", routing={"hashing": hashing})

    assert batch.run().returncode == 0

    records = batch.records()
    prompts = [record["prompt_token_ids"] for record in records]
    assert len(records) == len(batch.results()) == 2000
    assert 50 * min(map(len, prompts)) > 2 * 3 * cache
    assert sum(record["cached_tokens"] for record in records) >= 0.95 * best_possible(prompts)
    served = Counter(record["replica"] for record in records)
    assert len(served) == 3


@pytest.mark.slow
def test_each_rank_has_a_lane_of_its_own(batch):
    batch.write(questions(prefixes=8, each=6))
    batch.launch(1, "--data-parallel-size=4")

    assert batch.run().returncode == 0

    records = batch.records()
    prompts = [record["prompt_token_ids"] for record in records]
    assert {record["rank"] for record in records} == {0, 1, 2, 3}
    assert sum(record["cached_tokens"] for record in records) >= 0.8 * best_possible(prompts)


@MODES
def test_both_routes_give_the_model_one_bos_and_the_same_ids(batch, engine, hashing):
    messages = [user("Hello there")]
    ask = {"model": engine.model, "messages": messages}
    ids = httpx.post(f"{engine.url}/tokenize", json=ask, trust_env=False).json()["tokens"]
    ask = {"model": engine.model, "tokens": ids}
    text = httpx.post(f"{engine.url}/detokenize", json=ask, trust_env=False).json()["prompt"]
    ask = {"model": engine.model, "prompt": text}
    direct = httpx.post(f"{engine.url}/tokenize", json=ask, trust_env=False).json()["tokens"]
    assert text.startswith(BOS)
    assert direct[:2] == [BOS_ID, BOS_ID]
    batch.configure({"urls": [engine.url]}, routing={"hashing": hashing})
    batch.write([request("chat", CHAT, messages=messages), request("text", prompt=text)])

    assert batch.run().returncode == 0

    records = {record["request_id"]: record for record in batch.records()}
    chat, completion = (
        records[batch.results()[name]["response"]["request_id"]] for name in ("chat", "text")
    )
    assert chat["prompt_token_ids"] == completion["prompt_token_ids"] == ids
    assert ids.count(BOS_ID) == 1
    assert completion["warnings"] == ["double_bos_fixed"]
