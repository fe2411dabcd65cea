"""A tool loop with reminders on real vLLM, whose template wants the system message first."""

import json
import re

import pytest
from anthropic import AsyncAnthropic

from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support import vllm
from tests.support.gateway import gateway_with
from tests.support.sim import TOOLS
from tests.support.tool_loop import (
    FORMS,
    SYSTEM_FIRST,
    claude_code,
    run_loop,
    share_of_possible_hits,
    worst_forecast,
)

pytestmark = pytest.mark.real

TURNS = 7


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    quick = ("--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}')
    with vllm.serving(folder, "--chat-template", str(SYSTEM_FIRST), *TOOLS, *quick) as url:
        yield url


def gateway_for(folder, url, hashing="string", policy="fix"):
    models = [{"name": vllm.MODEL, "urls": [url]}]
    return gateway_with(
        folder, models, routing={"hashing": hashing}, tokens={"late_system": policy}
    )


@pytest.mark.parametrize("path", FORMS)
@pytest.mark.parametrize("hashing", ["string", "token"])
@pytest.mark.parametrize(("policy", "least", "most"), [("fix", 0.95, 1.01), ("warn", 0, 0.3)])
async def test_hits_and_their_forecast(tmp_path, url, path, hashing, policy, least, most):
    async with gateway_for(tmp_path, url, hashing, policy) as gateway:
        records = await run_loop(gateway, path, f"{hashing} {policy} {path}", TURNS)
    share, error = share_of_possible_hits(records, vllm.BLOCK_SIZE), worst_forecast(records[3:])
    print(
        f"{path}, {hashing}, {policy}: {share:.1%} of the possible hits; forecast {error:.1%} off"
    )
    assert least <= share <= most
    assert error < 0.1
    text = Tokenizer.from_folder(vllm.download(vllm.MODEL)).decode(records[-1]["prompt_token_ids"])
    assert re.findall(r"Reminder (\d)", text) == [str(turn) for turn in range(TURNS - 1)]


async def test_anthropics_client_counts_the_prompt_that_is_sent(tmp_path, url):
    body = claude_code("the client", 3) | {"model": vllm.MODEL}
    async with (
        gateway_for(tmp_path, url) as gateway,
        AsyncAnthropic(base_url=gateway.url, api_key="none", max_retries=0) as client,
    ):
        session = {"x-claude-code-session-id": "one"}
        async with client.messages.stream(**body, extra_headers=session) as stream:
            await stream.get_final_message()
        del body["max_tokens"]
        counted = await client.messages.count_tokens(**body)
        [record] = await gateway.records(1)
    assert (record["session"], record["prompt_tokens"]) == ("one", counted.input_tokens)
    assert "late_system_fixed" in record["warnings"]


@pytest.mark.long
async def test_a_small_model_still_calls_tools_with_the_repair(tmp_path):
    """With its real weights, it is to read the file that the last reminder names."""
    calls = {"fix": [], "warn": []}
    with vllm.serving(tmp_path, "--chat-template", str(SYSTEM_FIRST), *TOOLS) as url:
        for policy, made in calls.items():
            (tmp_path / policy).mkdir()
            async with gateway_for(tmp_path / policy, url, policy=policy) as gateway:
                for task in range(12):
                    body = claude_code(f"task {task}", 1 + task % 3, lines=2)
                    body["messages"][-1]["content"] = f"Next, read the file notes{task}."
                    choice = {"type": "tool", "name": "read"}
                    body |= {"max_tokens": 40, "temperature": 0, "tool_choice": choice}
                    blocks = (await gateway.post("/v1/messages", body)).json()["content"]
                    made += [(task, json.dumps(it["input"])) for it in blocks if "input" in it]
    right = {it: sum(f"notes{task}" in text for task, text in calls[it]) for it in calls}
    print(f"Calls of 12: { ({it: len(made) for it, made in calls.items()}) }; right: {right}")
    assert len(calls["fix"]) >= len(calls["warn"]) > 0
    assert right["fix"] >= right["warn"]
