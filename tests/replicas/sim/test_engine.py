from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixgate.replicas.sim.engine import EngineConfig, SimEngine
from prefixgate.replicas.sim.work import RemovedKeys, SimRequest, StoredKeys
from prefixgate.routing.profile import Batch, LinearStepTime

BLOCK = 4


def engine_of(blocks=100, **options):
    return SimEngine(EngineConfig(cache_tokens=blocks * BLOCK, block_size=BLOCK, **options))


def request_of(keys, extra=1, output=1, **options):
    return SimRequest(list(keys), len(keys) * BLOCK + extra, output, None, **options)


def drain(engine):
    steps = []
    while (now := engine.wake_at) is not None:
        steps += engine.advance(now)
    return steps


def serve(engine, *requests):
    for request in requests:
        engine.add(request, 0)
    return drain(engine)


def cached(engine, keys):
    return len(engine.cache.match(keys))


def evicted(steps):
    return [key for s in steps for e in s.events if isinstance(e, RemovedKeys) for key in e.keys]


def test_a_hit_is_a_run_from_the_first_block():
    engine, again, other = engine_of(), request_of([1, 2, 9]), request_of([8, 2, 3])
    serve(engine, request_of([1, 2, 3]))
    serve(engine, again, other)
    assert (again.cached_tokens, other.cached_tokens) == (2 * BLOCK, 0)


def test_the_last_token_is_computed_and_its_block_is_stored_twice():
    engine, again = engine_of(4), request_of([1, 2], extra=0)
    serve(engine, request_of([1, 2], extra=0))
    [step] = serve(engine, again)
    assert again.cached_tokens == BLOCK
    assert step.events == [StoredKeys([2], 1, again, 1)]
    assert evicted(serve(engine, request_of([7, 8], extra=0))) == [2]
    assert cached(engine, [1, 2]) == 2


def test_blank_blocks_go_first_then_the_oldest_tail():
    engine = engine_of(7)
    serve(engine, request_of([1, 2, 3], extra=0))
    serve(engine, request_of([4, 5, 6], extra=0))
    assert evicted(serve(engine, request_of([7, 8, 9, 10, 11], extra=0))) == [3, 2, 1, 6]


def test_a_hit_makes_a_prefix_young_again():
    engine = engine_of(5)
    for keys in ([1, 2], [3, 4], [1, 2]):
        serve(engine, request_of(keys))
    assert evicted(serve(engine, request_of([5, 6]))) == [4, 3]


def test_a_burst_shares_blocks_that_are_not_computed_yet():
    burst = [request_of([1, 2, 3]) for _ in range(3)]
    [step] = serve(engine_of(), *burst)
    assert [request.cached_tokens for request in step.finished] == [0, 12, 12]


def test_generated_tokens_are_cached_but_for_the_last():
    engine = engine_of()
    serve(engine, SimRequest([1, 2, 3], BLOCK, 2 * BLOCK, None))
    assert cached(engine, [1, 2, 3]) == 2


def test_output_with_no_keys_still_pushes_others_out():
    engine = engine_of(4)
    serve(engine, request_of([1, 2, 3], extra=0))
    serve(engine, request_of([], output=3 * BLOCK))
    assert cached(engine, [1, 2, 3]) == 1


def test_a_hit_limit_caps_what_is_read():
    engine, limited = engine_of(), request_of([1, 2, 3], hit_limit=BLOCK + 1)
    serve(engine, request_of([1, 2, 3]), limited)
    assert limited.cached_tokens == BLOCK


def test_a_long_prompt_is_prefilled_in_chunks_beside_the_decodes():
    batches = []
    engine = engine_of(step_tokens=10, step_time=lambda b: batches.append(b) or 1, max_run_steps=1)
    short, long = request_of([], output=4), request_of(range(5))
    serve(engine, short, long)
    assert [batch.prefill_tokens for batch in batches] == [10, 9, 3, 0]
    assert (short.first_token_at, long.first_token_at, short.finished_at) == (1, 3, 4)


def test_requests_beyond_the_limit_on_sequences_wait_their_turn():
    requests = [request_of([], output=5) for _ in range(3)]
    serve(engine_of(max_sequences=2, step_time=lambda _: 1), *requests)
    assert [request.scheduled_at for request in requests] == [0, 0, 5]


def test_a_full_cache_preempts_the_newest_which_recomputes():
    engine = engine_of(6)
    old, new = request_of([1], output=14), request_of([2], output=14)
    serve(engine, old, new)
    assert (old.preemptions, new.preemptions, engine.preemptions) == (0, 1, 1)
    assert (new.generated, new.cached_tokens) == (14, 0)
    assert new.finished_at > old.finished_at


def test_removal_frees_blocks_and_keeps_them_cached():
    engine, running, waiting = engine_of(max_sequences=1), request_of([1], 1, 99), request_of([2])
    engine.add(running, 0)
    engine.add(waiting, 0)
    list(engine.advance(0.1))
    assert not engine.cache.clear()
    engine.remove(waiting, 0.1)
    engine.remove(running, 0.1)
    assert [step.emitted for step in drain(engine)] == [[]]
    assert (engine.usage, cached(engine, [1]), cached(engine, [2])) == (0, 1, 0)
    assert engine.cache.clear()
    assert cached(engine, [1]) == 0


@pytest.mark.parametrize(("prompt", "output"), [(0, 1), (1, 0), (8, 2)])
def test_a_request_that_could_never_run_is_refused(prompt, output):
    with pytest.raises(ValueError, match="request"):
        engine_of(2).add(SimRequest([], prompt, output, None), 0)


def test_default_step_times():
    request = SimRequest([], 8000, 2, None)
    serve(SimEngine(EngineConfig()), request)
    assert request.first_token_at == pytest.approx(7e-3 + 20e-6 + 8000 * (32e-6 + 1.2e-9 * 4000))
    assert request.finished_at - request.first_token_at == pytest.approx(7.02e-3 + 47e-9 * 8001)


def test_prefill_and_decode_speeds_are_separate():
    model, prefill = LinearStepTime(), Batch(0, 0, 1000, 0)
    assert model.faster(prefill=2)(prefill) == pytest.approx(7e-3 + 16e-3)
    assert model.faster(decode=float("inf"))(prefill) == pytest.approx(32e-3)


def test_a_long_decode_takes_few_calls():
    steps = serve(SimEngine(EngineConfig()), SimRequest([], 10, 513, None))
    assert [step.tokens for step in steps] == [1, 256, 256]


configs = st.builds(
    EngineConfig,
    cache_tokens=st.integers(80, 200),
    block_size=st.sampled_from([1, 3, 8]),
    step_tokens=st.sampled_from([2, 7, 64]),
    max_sequences=st.integers(1, 6),
    step_time=st.just(LinearStepTime(1.013, 0.0171, 0.1, 0.0537, 0.001)),
)
# A pause, a family of prompts, the two lengths, and whether an earlier request is cancelled.
arrivals = st.lists(
    st.tuples(
        st.sampled_from([0, 0.377, 9.1313, 41.7171]),
        st.integers(0, 2),
        st.integers(1, 40),
        st.integers(1, 38),
        st.sampled_from([False, False, False, True]),
    ),
    min_size=2,
    max_size=14,
)


def play(config, script):
    engine, now, requests, steps = SimEngine(config), 0, [], []
    for pause, family, prompt, output, cancel in script:
        now += pause
        steps += engine.advance(now)
        if cancel and requests:
            engine.remove(requests[-1], now)
        keys = [family * 1000 + block for block in range(prompt // config.block_size)]
        requests.append(SimRequest(keys, prompt, output, None))
        engine.add(requests[-1], now)
    return engine, requests, steps + drain(engine)


@settings(max_examples=150)
@given(configs, arrivals)
def test_all_work_ends_and_the_events_describe_the_cache(config, script):
    engine, requests, steps = play(config, script)
    copies = Counter()
    for event in (event for step in steps for event in step.events):
        if isinstance(event, StoredKeys):
            copies.update(event.keys)
        else:
            copies.subtract(event.keys)
            assert min(copies.values()) >= 0
        assert copies.total() <= engine.cache.capacity
    assert all(cached(engine, [key]) == (count > 0) for key, count in copies.items())
    assert engine.usage == 0
    cancelled = [cancel for *_, cancel in script[1:]] + [False]
    for request, was_cancelled in zip(requests, cancelled, strict=True):
        assert request.generated == sum(s.tokens for s in steps if request in s.emitted)
        assert was_cancelled or request.generated == request.output_tokens
        assert request.cached_tokens < request.prompt_tokens


@settings(max_examples=150)
@given(configs, arrivals)
def test_runs_of_steps_give_what_single_steps_give(config, script):
    def outcome(config):
        _, requests, _ = play(config, script)
        fields = ("cached_tokens", "generated", "preemptions", "first_token_at", "finished_at")
        return [getattr(request, name) for request in requests for name in fields]

    assert outcome(config) == pytest.approx(outcome(replace(config, max_run_steps=1)))
