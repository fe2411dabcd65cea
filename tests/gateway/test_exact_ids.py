"""One BOS, and logged ids that are the engine's own."""

import json
import shutil

import pytest

from prefixgate.config.errors import SettingsError
from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    gateway_before,
    gateway_on_sims,
    read_log,
    text_of,
    user,
)
from tests.support.scripted import DONE, delta, open_stream, scripted
from tests.support.sim import BOS, BOS_ID, EOS_ID, TOKENIZER
from tests.support.texts import prose
from tests.support.waiting import until

MODES = pytest.mark.parametrize("hashing", ["string", "token"])


def leading_bos(record):
    ids = record["prompt_token_ids"]
    return next(position for position, id_ in enumerate(ids) if id_ != BOS_ID)


def changed_tokenizer(folder, file, change):
    shutil.copytree(TOKENIZER, folder)
    content = json.loads((folder / file).read_text())
    change(content)
    (folder / file).write_text(json.dumps(content))
    return folder


async def logged(gateway, path, **body):
    """The record, once it is seen to hold the ids that the engine returned."""
    reply = await gateway.post(path, {"max_tokens": 1, "return_token_ids": True, **body})
    holder = reply.json() if path == CHAT else reply.json()["choices"][0]
    record = await gateway.record_of(reply)
    assert (record["prompt_token_ids"], record["ids_from"]) == (
        holder["prompt_token_ids"],
        "engine",
    )
    return record


@MODES
async def test_a_prompt_has_one_bos_unless_the_client_decides_otherwise(tmp_path, hashing):
    templated = f"{BOS}hello"
    expectations = [
        (CHAT, {"messages": [user("hello")]}, 1, []),
        (COMPLETIONS, {"prompt": "hello"}, 1, []),
        (COMPLETIONS, {"prompt": templated}, 1, ["double_bos_fixed"]),
        (COMPLETIONS, {"prompt": [templated] * 2}, 1, ["double_bos_fixed"]),
        (COMPLETIONS, {"prompt": templated, "add_special_tokens": False}, 1, []),
        (COMPLETIONS, {"prompt": "hello", "add_special_tokens": False}, 0, ["missing_bos"]),
        (COMPLETIONS, {"prompt": templated, "add_special_tokens": True}, 2, ["double_bos"]),
        (COMPLETIONS, {"prompt": [templated, "needs one"]}, 2, ["double_bos"]),
        (COMPLETIONS, {"prompt": [BOS_ID, BOS_ID, 9]}, 2, ["double_bos"]),
        (CHAT, {"messages": [user("hello")], "add_special_tokens": True}, 2, ["double_bos"]),
    ]
    async with gateway_on_sims(tmp_path, routing={"hashing": hashing}) as gateway:
        for path, body, count, warnings in expectations:
            record = await logged(gateway, path, **body)
            assert (leading_bos(record), record["warnings"]) == (count, warnings), body
        asked = [r for r in gateway.engines[0].received if r.path == "/tokenize"]
    assert sum(request.json.get("prompt") == "" for request in asked) == 1


async def test_warn_only_records_a_doubled_bos(tmp_path):
    async with gateway_on_sims(tmp_path, tokens={"double_bos": "warn"}) as gateway:
        record = await logged(gateway, COMPLETIONS, prompt=f"{BOS}hello")
    assert (leading_bos(record), record["warnings"]) == (2, ["double_bos"])


async def test_reject_answers_400_before_the_engine_works(tmp_path):
    async with gateway_on_sims(tmp_path, tokens={"double_bos": "reject"}) as gateway:
        doubled = [
            await gateway.complete(f"{BOS}a"),
            await gateway.chat("a", add_special_tokens=True),
        ]
        doubled.append(await gateway.complete(f"{BOS}{BOS}a", add_special_tokens=False))
        for reply in doubled:
            assert (reply.status_code, "two BOS" in reply.text) == (400, True)
            assert "double_bos" in (await gateway.record_of(reply))["warnings"]
        assert not gateway.engines[0].requests
        assert (await gateway.complete(f"{BOS}a", add_special_tokens=False)).status_code == 200


@pytest.mark.parametrize(("keeps_bos", "warnings"), [(True, ["double_bos"]), (False, [])])
async def test_a_tokenizer_that_adds_an_eos_is_not_told_to_add_nothing(
    tmp_path, keeps_bos, warnings
):
    def add_eos(definition):
        processor = definition["post_processor"]
        processor["special_tokens"]["eos"] = {"id": "eos", "ids": [EOS_ID], "tokens": ["<|eos|>"]}
        processor["single"].append({"SpecialToken": {"id": "eos", "type_id": 0}})
        del processor["single"][: not keeps_bos]

    folder = changed_tokenizer(tmp_path / "tokenizer", "tokenizer.json", add_eos)
    async with gateway_on_sims(tmp_path, flags=("--tokenizer", folder)) as gateway:
        record = await logged(gateway, COMPLETIONS, prompt=f"{BOS}hello")
    assert (record["prompt_token_ids"][-1], record["warnings"]) == (EOS_ID, warnings)


async def test_template_options_reach_the_routing_ids(tmp_path):
    options = [{}, {"chat_template_kwargs": {"tone": "dry"}}, {"add_generation_prompt": False}]
    async with gateway_on_sims(tmp_path, routing={"hashing": "token"}) as gateway:
        routed = []
        gateway.gateway.recorder.listeners.append(
            lambda progress, record: routed.append(progress.keys.ids[0])
        )
        records = [await logged(gateway, CHAT, messages=[user("hi")], **more) for more in options]
    assert routed == [record["prompt_token_ids"] for record in records]
    assert len({tuple(ids) for ids in routed}) == 3


def with_another_template(tmp_path):
    def change(config):
        config["chat_template"] = config["chat_template"].replace("assistant", "oracle")

    return ("--tokenizer", changed_tokenizer(tmp_path / "other", "tokenizer_config.json", change))


async def test_drift_logs_the_engines_ids_and_where_ours_first_differ(tmp_path):
    routing = {"hashing": "token", "tokenize": "local"}
    async with gateway_on_sims(tmp_path, 1, with_another_template(tmp_path), routing=routing) as gw:
        ours = []
        gw.gateway.recorder.listeners.append(
            lambda progress, record: ours.extend(progress.keys.ids[0])
        )
        record = await logged(gw, CHAT, messages=[user("hi")])
        assert await gw.metric("prefixgate_tokenizer_drift_total") == 1
    position, theirs = record["details"]["tokenizer_drift"]["position"], record["prompt_token_ids"]
    assert record["warnings"] == ["tokenizer_drift"]
    assert ours[:position] == theirs[:position]
    assert ours[position] != theirs[position]


@pytest.mark.parametrize("render", ["--enable-scale-out", "--no-enable-scale-out"])
async def test_auto_asks_the_engine_once_a_probe_differs(tmp_path, render, caplog):
    flags = (*with_another_template(tmp_path), render)
    async with gateway_on_sims(tmp_path, 1, flags, routing={"hashing": "token"}) as gateway:
        await until(lambda: "does not tokenise as replica" in caplog.text)
        records = [await logged(gateway, CHAT, messages=[user(prose(1, 200))]) for _ in range(2)]
    assert records[1]["warnings"] == []
    assert records[1]["expected_cached_tokens"] == records[1]["cached_tokens"] > 0


async def test_a_missing_tokenizer_stops_local_but_not_auto(tmp_path):
    model = {"tokenizer": str(tmp_path / "nowhere")}
    with pytest.raises(SettingsError, match="nowhere"):
        async with gateway_on_sims(
            tmp_path, model=model, routing={"hashing": "token", "tokenize": "local"}
        ):
            pass
    async with gateway_on_sims(tmp_path, model=model, routing={"hashing": "token"}) as gateway:
        replies = [await gateway.chat(prose(1, 200)) for _ in range(2)]
    assert float(replies[1].headers["x-prefixgate-match"]) > 0.9


@pytest.mark.parametrize(
    ("hashing", "prompt", "source"),
    [("string", "hi", None), ("token", "hi", "gateway"), ("string", [1, 5], "client")],
)
async def test_a_guess_is_never_passed_off_as_the_engines_word(
    tmp_path, caplog, hashing, prompt, source
):
    flags, routing = ("--no-enable-scale-out",), {"hashing": hashing}
    async with gateway_on_sims(tmp_path, 1, flags, routing=routing) as gateway:
        for _ in range(2):
            record = await gateway.record_of(await gateway.complete(prompt, echo=True))
            assert (record["ids_from"], record["prompt_token_ids"] is None) == (source, not source)
            assert record["warnings"] == ([] if source else ["ids_unavailable"])
    assert caplog.text.count("--enable-scale-out") == (source != "client")


async def test_whitespace_in_a_stream_is_untouched(tmp_path):
    pieces = ["Red", " kite", " ", "\n", "  flies"]

    async def script(request):
        response = await open_stream(request)
        for piece in pieces:
            await response.write(delta(piece, [1]))
        await response.write(delta("", [2], "stop") + DONE)
        return response

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        assert text_of(await gateway.chat("hi", stream=True)) == "Red kite \n  flies"


async def test_a_full_disk_costs_records_and_no_request(tmp_path):
    async with gateway_on_sims(tmp_path, token_log={"path": "/dev/full"}) as gateway:
        assert {(await gateway.chat("hi")).status_code for _ in range(5)} == {200}

        async def all_dropped():
            return await gateway.metric("prefixgate_token_log_dropped_records_total") == 5

        await until(all_dropped)


async def test_the_log_can_be_turned_off(tmp_path):
    async with gateway_on_sims(tmp_path, token_log={"enabled": False}) as gateway:
        assert (await gateway.complete("hi", echo=True)).status_code == 200
    assert read_log(gateway.log) == []
    assert not [r for r in gateway.engines[0].received if r.path.endswith("/render")]
