from tests.support.sim_client import user


def ids_of(count, start=100):
    return list(range(start, start + count))


def test_whole_blocks_hit_but_never_the_last_token(engine, block, salt):
    ids = ids_of(2 * block + 1)
    assert engine.cached(ids, cache_salt=salt) == 0
    assert engine.cached(ids, cache_salt=salt) == 2 * block
    assert engine.cached(ids[:-1], cache_salt=salt) == block
    assert engine.cached(ids[:block], cache_salt=salt) == 0


def test_a_hit_ends_at_the_first_block_that_differs(engine, block, salt):
    ids = ids_of(3 * block + 1)
    engine.cached(ids, cache_salt=salt)
    ids[block] += 1
    assert engine.cached(ids, cache_salt=salt) == block


def test_a_salt_separates_prefixes(engine, block, salt):
    engine.cached(ids_of(block + 1), cache_salt=salt)
    assert engine.cached(ids_of(block + 1), cache_salt=salt + "2") == 0


def test_generated_tokens_are_cached_but_for_the_last(engine, block, salt):
    def hit_after(tokens, salt):
        ids = ids_of(block - 2)
        output = engine.choice(ids, max_tokens=tokens, ignore_eos=True, cache_salt=salt)[
            "token_ids"
        ]
        return engine.cached([*ids, *output, 50], cache_salt=salt)

    assert (hit_after(2, salt), hit_after(3, salt + "2")) == (0, block)


def test_prompt_logprobs_do_not_read_the_cache(engine, block, salt):
    engine.cached(ids_of(block + 1), cache_salt=salt)
    assert engine.cached(ids_of(block + 1), cache_salt=salt, echo=True, logprobs=0) == 0
    assert engine.cached(ids_of(block + 1), cache_salt=salt, echo=True) == block


def test_a_second_turn_hits_the_first(engine, block, salt):
    def turn(messages):
        usage = engine.chat(messages, max_tokens=1, cache_salt=salt)["usage"]
        details = usage["prompt_tokens_details"]
        whole = usage["prompt_tokens"] // block * block
        assert details["cached_tokens"] + details["created_cache_tokens"] == whole
        return whole, details["cached_tokens"]

    messages = [user("word " * block)]
    stored, first = turn(messages)
    _, second = turn([*messages, {"role": "assistant", "content": "Yes"}, user("more " * block)])
    assert (first, second) == (0, stored)
    assert stored > 0
