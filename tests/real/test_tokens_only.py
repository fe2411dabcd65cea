"""Text or ids in, ids asked for or not, on a real replica with a tokenizer and on one without."""

from itertools import product

import pytest

from tests.support import vllm
from tests.support.gateway import COMPLETIONS, events_of, gateway_with, text_of
from tests.support.waiting import until

pytestmark = pytest.mark.real

TEXT = "The café 🦊 opened at"
BOTH = (False, True)


async def test_greedy_text_and_ids_are_the_same_on_every_path(real_vllm, tmp_path):
    bare = {
        "name": "bare",
        "source": vllm.MODEL,
        "tokenizer": str(real_vllm.tokenizer),
        "tokens_only": True,
        "replicas": 1,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": vllm.ARGS,
        "env": vllm.ENV,
    }
    models = [{"name": vllm.MODEL, "urls": [real_vllm.url]}, bare]
    async with gateway_with(tmp_path, models, wait=False) as gateway:
        await until(lambda: gateway.gateway.ready, vllm.START_S)
        greedy = {"temperature": 0, "max_tokens": 8}
        body = {"prompt": TEXT, **greedy, "return_token_ids": True}
        direct = (await gateway.post(real_vllm.url + COMPLETIONS, body)).json()["choices"][0]
        ids, output = direct["prompt_token_ids"], direct["token_ids"]

        for model, prompt, asked, stream in product([vllm.MODEL, "bare"], [TEXT, ids], *[BOTH] * 2):
            common = {"model": model, "return_token_ids": asked, "stream": stream}
            reply = await gateway.post(COMPLETIONS, {"prompt": prompt, **greedy, **common})
            choices = [
                c["choices"][0] for c in (events_of(reply.text) if stream else [reply.json()])
            ]
            assert text_of(reply) == direct["text"]
            assert choices[0]["prompt_token_ids"] == (ids if asked else None)
            assert [id_ for c in choices for id_ in c["token_ids"] or ()] == (
                output if asked else []
            )
            assert (await gateway.record_of(reply))["prompt_token_ids"] == ids

            given = {"text": prompt} if prompt == TEXT else {"input_ids": prompt}
            params = {"temperature": 0, "max_new_tokens": 8}
            reply = await gateway.post("/generate", {**given, "sampling_params": params, **common})
            result = events_of(reply.text)[-1] if stream else reply.json()
            assert (result["text"], result["output_ids"]) == (direct["text"], output)
            assert result.get("input_ids") == (ids if asked else None)

        await both_end_alike(gateway, direct["text"], ids)


async def both_end_alike(gateway, text, ids):
    async def on_both(path, body):
        replies = [await gateway.post(path, {**body, "model": m}) for m in (vllm.MODEL, "bare")]
        return [reply.json() for reply in replies]

    question = "<|im_start|>user\nSay only yes.<|im_end|>\n<|im_start|>assistant\nYes"
    for fields in ({"stop": text[3:-3]}, {"prompt": question, "logit_bias": {"2": 20}}):
        body = {"prompt": TEXT, "temperature": 0, "max_tokens": 8, **fields}
        theirs, ours = await on_both(COMPLETIONS, body)
        assert theirs["choices"][0]["finish_reason"] == "stop"
        for name in ("text", "finish_reason", "stop_reason"):
            assert ours["choices"][0][name] == theirs["choices"][0][name]
        assert ours["usage"]["completion_tokens"] == theirs["usage"]["completion_tokens"]

    body = {"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": 2}}
    wanted = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    for result in await on_both("/generate", body | wanted):
        meta = result["meta_info"]
        assert [id_ for _, id_, _ in meta["input_token_logprobs"]] == ids
        assert all(value < 0 for value, _, _ in meta["input_token_logprobs"][1:])
        assert [step[0] for step in meta["output_top_logprobs"]] == meta["output_token_logprobs"]

    for stream in BOTH:
        for result in await on_both("/generate", {"input_ids": [1, 999_999], "stream": stream}):
            assert (result["error"]["code"], "input_ids" in result["error"]["message"]) == (
                400,
                True,
            )
