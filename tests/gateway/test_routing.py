"""Where requests land, over HTTP, in both hashing modes."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from msgspec.structs import replace

from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.gateway import gateway_before, gateway_on_sims, text_of, user
from tests.support.scripted import scripted, whole
from tests.support.sim import TOKENIZER
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("hashing", ["string", "token"])

ENCODER = Tokenizer.from_folder(TOKENIZER)


def replica(reply):
    return reply.headers["x-prefixgate-replica"]


def match(reply):
    return float(reply.headers["x-prefixgate-match"])


def system(text):
    return {"role": "system", "content": text}


def tokens(seed, count):
    return ENCODER.decode(ENCODER.encode(prose(seed, count), False)[:count])


@asynccontextmanager
async def on_bare_replicas(folder, hashing, count=3, **routing):
    """They report no usage, block size or metrics, so all that is known is the index."""
    async with AsyncExitStack() as stack:
        replicas = [await stack.enter_async_context(scripted()) for _ in range(count)]
        routing = {"hashing": hashing, **routing}
        yield await stack.enter_async_context(gateway_before(folder, *replicas, routing=routing))


async def converse(gateway, concurrency):
    turns = asyncio.Semaphore(concurrency)
    prompt = system(tokens("shared", 800))
    chats, replies = [[prompt] for _ in range(32)], []

    async def talk(number, messages):
        for turn in range(6):
            messages.append(user(tokens(f"{number}-{turn}", 280)))
            async with turns:
                replies.append(reply := await gateway.chat(messages, max_tokens=20, temperature=0))
            messages.append({"role": "assistant", "content": text_of(reply)})

    # The engines wait, or on a slow machine the first replies end before the last chats begin.
    for engine in gateway.engines:
        engine.fault(hang=True)
    talking = asyncio.gather(*(talk(number, messages) for number, messages in enumerate(chats)))
    await until(lambda: sum(engine.in_flight for engine in gateway.engines) == concurrency)
    for engine in gateway.engines:
        engine.fault()
    await talking
    usages = [reply.json()["usage"] for reply in replies]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    shares = Counter(map(replica, replies))
    return cached / sum(u["prompt_tokens"] for u in usages), max(shares.values()) / len(replies)


@pytest.mark.parametrize("concurrency", [1, 32])
async def test_conversations_hit_like_one_pooled_cache_and_spread(tmp_path, hashing, concurrency):
    options = {"flags": ("--sim-speed", 20), "routing": {"hashing": hashing}}
    async with gateway_on_sims(tmp_path, 1) as gateway:
        pooled, _ = await converse(gateway, concurrency)
    async with gateway_on_sims(tmp_path, 4, **options) as gateway:
        hit_rate, largest_share = await converse(gateway, concurrency)
    print(f"hit rate {hit_rate:.3f}, pooled {pooled:.3f}, largest share {largest_share:.3f}")
    assert hit_rate >= 0.95 * pooled
    assert largest_share <= 0.35


async def test_chats_that_share_a_short_start_return_to_their_own_replicas(tmp_path, hashing):
    async with on_bare_replicas(tmp_path, hashing) as gateway:
        chats = [[system("s" * 40), user(prose(seed, 600)[:3000])] for seed in (1, 2)]
        homes = [replica(await gateway.chat(messages)) for messages in chats]
        again = [await gateway.chat([*messages, user("And then?")]) for messages in chats]
    assert homes[0] != homes[1]
    assert list(map(replica, again)) == homes
    assert min(map(match, again)) > 0.9


async def test_content_parts_and_tool_calls_make_keys(tmp_path, hashing):
    def chat(seed):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        return [
            user([{"type": "text", "text": prose(seed, 500)}]),
            {"role": "assistant", "content": None, "tool_calls": [call]},
        ]

    async with on_bare_replicas(tmp_path, hashing) as gateway:
        first = [await gateway.chat(chat(seed)) for seed in (1, 2)]
        again = [await gateway.chat(chat(seed)) for seed in (1, 2)]
        unreadable = await gateway.chat([])
        assert "unreadable_prompt" in (await gateway.record_of(unreadable))["warnings"]
    assert list(map(match, first)) == [0, 0]
    assert list(map(replica, again)) == list(map(replica, first))
    assert min(map(match, again)) > 0.8
    assert (unreadable.status_code, match(unreadable)) == (200, 0)


async def test_a_prompt_of_ids_returns_to_its_replica(tmp_path, hashing):
    async with on_bare_replicas(tmp_path, hashing) as gateway:
        replies = [await gateway.complete(list(range(64))) for _ in range(4)]
    assert len(set(map(replica, replies))) == 1
    assert match(replies[-1]) >= 0.75


async def test_equal_content_after_another_prefix_does_not_match(tmp_path, hashing):
    x, y = ("x" * 512, "y" * 512) if hashing == "string" else ([5] * 32, [6] * 32)
    async with on_bare_replicas(tmp_path, hashing, 2) as gateway:
        a, b = [replica(await gateway.complete(prompt)) for prompt in (x, y)]
        decision = (await gateway.admin("POST", "/admin/route", json={"prompt": y + x})).json()
        assert sum(len(engine.bodies) for engine in gateway.engines) == 2
    cached = {c["replica"]: c["cached_tokens"] for c in decision["decision"]["candidates"]}
    assert (decision["replica"], decision["match"], cached[a]) == (b, 0.5, 0)


async def test_salts_and_adapters_have_prefixes_of_their_own(tmp_path, hashing):
    options = {"flags": ("--lora-modules", "poet=/poet"), "routing": {"hashing": hashing}}
    async with gateway_on_sims(tmp_path, 2, **options) as gateway:
        variants = [
            {"cache_salt": "red"},
            {"cache_salt": "blue"},
            {},
            {"cache_salt": "red", "model": "poet"},
            {"model": "poet"},
            {"cache_salt": "poet"},
            {"cache_salt": "red"},
        ]
        replies = [await gateway.complete(prose(1, 600), **fields) for fields in variants]
        assert (await gateway.record_of(replies[3]))["adapter"] == "poet"
    assert [reply.status_code for reply in replies] == [200] * 7
    assert [match(reply) > 0 for reply in replies] == [False] * 6 + [True]


async def test_a_match_reaches_past_a_long_shared_prefix(tmp_path, hashing):
    shared = prose("shared", 20_000)
    prompts = [f"{shared} {prose(seed, 10_000)}" for seed in (1, 2)]
    async with on_bare_replicas(tmp_path, hashing, 2, policy="round_robin") as gateway:
        homes = [replica(await gateway.complete(prompt)) for prompt in prompts]
        (model,) = gateway.gateway.core.models.values()
        model.scheduler.configure(replace(gateway.gateway.settings.routing, policy="cost"))
        again = [await gateway.complete(f"{prompt}\nOne more line.") for prompt in prompts]
    assert homes[0] != homes[1]
    assert list(map(replica, again)) == homes
    assert min(map(match, again)) > 0.98


async def test_a_hot_prefix_spreads_from_its_warm_replica(tmp_path, hashing):
    release, prompt = asyncio.Event(), system(tokens("hot", 2000))

    async def slow(request):
        await release.wait()
        return whole()

    async with on_bare_replicas(tmp_path, hashing) as gateway:
        await gateway.chat([prompt, user("warm")])
        for engine in gateway.engines:
            engine.script = slow
        burst = asyncio.gather(*(gateway.chat([prompt, user(f"Why {i}?")]) for i in range(90)))
        await until(lambda: sum(engine.in_flight for engine in gateway.engines) == 90)
        release.set()
        shares = Counter(map(replica, await burst))
    assert len(shares) == 3
    assert max(shares.values()) <= 45


async def test_unrelated_prompts_spread_over_an_idle_fleet_and_then_stay(tmp_path, hashing):
    async with on_bare_replicas(tmp_path, hashing) as gateway:
        first, again = [
            [replica(await gateway.chat(prose(seed, 200))) for seed in range(60)] for _ in range(2)
        ]
    assert sorted(Counter(first).values())[-3] >= 10
    assert again == first


async def test_a_small_index_stays_within_its_cap_and_keeps_a_favourite(tmp_path, hashing):
    def prompt(seed):
        return f"{seed:<5120}" if hashing == "string" else [seed] * 320

    async with on_bare_replicas(tmp_path, hashing, max_index_blocks=1000) as gateway:
        await gateway.complete(prompt(0))
        for seed in range(1, 151):
            await gateway.complete(prompt(seed))
            if seed % 10 == 0:
                assert match(await gateway.complete(prompt(0))) > 0.9
        assert 0 < await gateway.metric("prefixgate_index_blocks") <= 1000
        assert match(await gateway.complete(prompt(1))) == 0


async def test_another_image_matches_only_up_to_the_image(tmp_path, hashing):
    def chat(pixels):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{pixels}"}}
        before, after = ({"type": "text", "text": prose(seed, 600)} for seed in (1, 2))
        return [user([before]), user([image, after])]

    async with gateway_on_sims(tmp_path, routing={"hashing": hashing}) as gateway:
        first = await gateway.chat(chat("AAAA"), return_token_ids=True)
        other, same = await gateway.chat(chat("BBBB")), await gateway.chat(chat("AAAA"))
        records = [await gateway.record_of(reply) for reply in (first, other, same)]
    assert 0.35 < match(other) < 0.55 < 0.9 < match(same)
    assert records[2]["prompt_token_ids"] == first.json()["prompt_token_ids"]
    assert records[0]["media_digests"] == records[2]["media_digests"] != records[1]["media_digests"]
    assert not any(record["warnings"] for record in records)
