"""What real vLLM does without showing it in a reply: adapters, aborts, stores and defaults."""

import asyncio
import json
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.control.support import order
from tests.support import vllm
from tests.support.breaker import breaker_before
from tests.support.checkpoints import write_adapter
from tests.support.gateway import COMPLETIONS, events_of, gateway_before, text_of
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = pytest.mark.real

RESPONSES = "/v1/responses"
STORY = "Write a very long story about a fox."


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hidden")
    tokenizer = vllm.write_bos_tokenizer(folder / "tokenizer")
    (folder / "adapters").mkdir()
    config = write_adapter(folder / "adapters" / "found") / "adapter_config.json"
    base = {"base_model_name_or_path": vllm.MODEL}
    config.write_text(json.dumps(json.loads(config.read_text()) | base))
    env = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder / "adapters"),
    }
    args = ["--tokenizer", str(tokenizer), "--enable-lora", "--max-model-len", "1024"]
    args += ["--override-generation-config", '{"presence_penalty": 1.5}']
    with vllm.serving(folder, *args, env=env) as url:
        yield vllm.RunningVllm(url, tokenizer)


def before(folder, engine, *replicas, **model):
    model |= {"name": engine.model, "tokenizer": str(engine.tokenizer)}
    return gateway_before(folder, *(replicas or [engine]), model=model)


async def aborted(gateway, engine, path, body):
    """The reply to a request that a pause aborts once it has some output."""

    async def generated():
        page = await gateway.http.get(f"{engine.url}/metrics")
        samples = (s for each in text_string_to_metric_families(page.text) for s in each.samples)
        return sum(s.value for s in samples if s.name == "vllm:generation_tokens_total")

    async def under_way():
        return await generated() >= start + 4

    start = await generated()
    asking = asyncio.create_task(gateway.post(path, body))
    await until(under_way, 120)
    await order(gateway, "pause", mode="abort")
    reply = await asking
    await order(gateway, "resume")
    return reply


async def test_new_adapter_files_give_new_output_and_a_resolver_finds_others(engine, tmp_path):
    async def ask(name):
        reply = await gateway.complete(prose("adapter", 70), model=name, temperature=0)
        assert reply.json()["model"] == name
        return text_of(reply), (await gateway.record_of(reply))["cached_tokens"]

    path = write_adapter(tmp_path / "poet")
    async with before(tmp_path, engine, adapters={"poet": str(path)}) as gateway:
        old, _ = await ask("poet")
        assert (await ask("poet"))[1] > 0
        shutil.rmtree(path)
        write_adapter(path, rank=16)
        await gateway.use(engine)
        new, cached = await ask("poet")
        assert (new != old, cached) == (True, 0)
        assert (await ask("found"))[0] == old
        assert (await gateway.complete("a", model="typo")).status_code == 404


async def test_what_a_pause_aborts_says_so(engine, tmp_path):
    async with before(tmp_path, engine, control=True) as gateway:
        params = {"max_new_tokens": 500, "ignore_eos": True}
        reply = await aborted(
            gateway, engine, "/generate", {"text": "a", "sampling_params": params}
        )
        assert reply.json()["meta_info"]["finish_reason"] == {"type": "abort"}
        for fields in ({}, {"stop": ["never written"]}, {"stop": ["never"], "stream": True}):
            body = {"input": STORY, "max_output_tokens": 500, "temperature": 0, **fields}
            reply = await aborted(gateway, engine, RESPONSES, body)
            streamed = fields.get("stream")
            response = events_of(reply.text)[-1]["response"] if streamed else reply.json()
            assert response["status"] == "incomplete", fields
        stopped = await gateway.post(RESPONSES, {"input": STORY, "stop": [" "], "temperature": 0})
        assert stopped.json()["status"] == "completed"


async def test_a_background_response_has_one_bos_and_is_counted(engine, tmp_path):
    async with before(tmp_path, engine) as gateway:
        body = {"input": STORY, "max_output_tokens": 8}
        whole = await gateway.record_of(await gateway.post(RESPONSES, body))
        queued = await gateway.post(RESPONSES, {**body, "background": True})
        assert queued.json()["status"] == "queued"
        record = await gateway.record_of(queued)
    assert (record["output_tokens"], record["prompt_tokens"]) == (8, whole["prompt_tokens"])
    assert record["warnings"] == whole["warnings"] == ["double_bos_fixed"]


async def test_a_default_penalty_and_a_stored_response_survive_a_break(engine, tmp_path):
    async with (
        breaker_before(engine.url) as breaker,
        before(tmp_path, engine, *breaker.replicas) as gateway,
    ):
        body = {"prompt": "a b a b a b a b", "max_tokens": 24, "temperature": 0, "stream": True}
        broken = await breaker.broken(gateway, COMPLETIONS, body, 12)
        assert breaker.sent[-1]["prompt"] == body["prompt"]
        assert text_of(broken) == text_of(await gateway.post(COMPLETIONS, body))

        body = {"input": "My name is Ada. " + STORY, "max_output_tokens": 12, "temperature": 0}
        body |= {"presence_penalty": 0, "stream": True}
        broken = await breaker.broken(gateway, RESPONSES, body, 8, count=lambda event: 1)
        first = events_of(broken.text)[-1]["response"]
        turn = {"input": "Go on.", "max_output_tokens": 1, "previous_response_id": first["id"]}
        second = await gateway.post(RESPONSES, turn)
        assert second.status_code == 200, second.text
        record = await gateway.record_of(second)
    earlier = (await gateway.record_of(broken))["prompt_tokens"]
    assert record["prompt_tokens"] > earlier + 12
