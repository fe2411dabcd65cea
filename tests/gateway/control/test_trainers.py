"""Trainers that treat the admin port as one vLLM server, or that control the engines directly."""

import asyncio

import pytest

from tests.gateway.control.support import (
    LONG,
    WEIGHTS,
    checkpoint,
    controlled,
    order,
    under_way,
    until_states,
)
from tests.support.gateway import CHAT, COMPLETIONS, events_of, gateway_before, gateway_with, user
from tests.support.sim import MODEL, sim_engine
from tests.support.trainers import PrimeRl, SkyRl, Trl, extend_as_trainers_do
from tests.support.waiting import until

CONTROL = ("--sim-control", "--sim-speed", 1)
UNWATCHED = {"interval_s": 7}  # No health check comes in time to show what a trainer has done.


async def trainer_at_admin_port(kind, gateway, prefix=""):
    url, key = gateway.admin_url + prefix, {"x-api-key": await gateway.admin_key()}
    return kind(gateway.http, MODEL, url, [url], key)


def bodies(sim, path):
    return [request.json for request in sim.received if request.path == path]


def generated(gateway):
    return sum(sim.driver.metrics._generated for sim in gateway.engines)


async def across_an_update(gateway, trainer):
    before = generated(gateway)
    rollout = asyncio.create_task(trainer.generate(150))
    await until(lambda: generated(gateway) > before + 2)
    await trainer.update()
    assert len((await rollout)["token_ids"]) == 150
    return await gateway.record_of(trainer.last_reply)


@pytest.mark.parametrize("kind", [Trl, SkyRl, PrimeRl])
async def test_a_trainer_needs_only_the_admin_port(tmp_path, kind):
    async with controlled(tmp_path, server={"api_keys": ["for-the-main-port"]}) as gateway:
        for sim in gateway.engines:
            extend_as_trainers_do(sim)
        trainer = await trainer_at_admin_port(kind, gateway)
        await trainer.connect()
        first = await trainer.generate()
        record = await across_an_update(gateway, trainer)
        assert record["weights"] == "default,1"
        assert 0 < record["details"]["mixed_weights"]["changed_after_tokens"][0] < 150
        await trainer.update()
        assert (await trainer.generate())["token_ids"] != first["token_ids"]
        assert trainer.last_reply.headers[WEIGHTS] == "2"
        assert len({sim.inference.model.weights for sim in gateway.engines}) == 1
        route = "/init_broadcaster" if kind is PrimeRl else "/init_weight_transfer_engine"
        sent = [
            body.get("init_info", body) for sim in gateway.engines for body in bodies(sim, route)
        ]
        assert [each["rank_offset"] for each in sent] == ([0, 1] if kind is PrimeRl else [1, 2])


@pytest.mark.parametrize(("kind", "name"), [(Trl, "{}"), (SkyRl, "{}"), (PrimeRl, "step_{}")])
async def test_an_update_at_the_engines_is_marked_at_once(tmp_path, kind, name):
    async with controlled(tmp_path, 1 if kind is Trl else 2, health=UNWATCHED) as gateway:
        for sim in gateway.engines:
            extend_as_trainers_do(sim)
        trainer = kind(gateway.http, MODEL, gateway.url, [sim.url for sim in gateway.engines])
        record = await across_an_update(gateway, trainer)
        assert record["weights"] == f"default,{name.format(1)}"
        await trainer.update()
        await trainer.generate()
        assert trainer.last_reply.headers[WEIGHTS] == name.format(2)
        streamed = await gateway.chat("Hi", stream=True)
        assert (await gateway.record_of(streamed))["weights"] == name.format(2)
        assert all(
            it["choices"][0].get("weight_versions") is None for it in events_of(streamed.text)
        )


async def test_each_replica_gets_the_ranks_and_the_entries_of_its_own_workers(tmp_path):
    async with (
        sim_engine(*CONTROL, "--data-parallel-size", 2) as large,
        sim_engine(*CONTROL) as small,
        gateway_before(tmp_path, large, small, model={"control": True}) as gateway,
    ):

        async def post(path, status=200, **body):
            reply = await gateway.admin("POST", path, json=body)
            assert reply.status_code == status, reply.text

        assert (await gateway.admin("GET", "/get_world_size")).json() == {"world_size": 3}
        init = "/init_weight_transfer_engine"
        await post(init, 409, init_info={"rank_offset": 1, "world_size": 3})
        await post(init, init_info={"rank_offset": 1, "world_size": 4})
        await post(init, init_info={"rank_offset": 2, "world_size": 5, "dst_mesh_dims": [3]})
        assert [body["init_info"] for body in bodies(small, init)] == [
            {"rank_offset": 3, "world_size": 4},
            {"rank_offset": 2, "world_size": 5, "dst_mesh_dims": [3], "worker_rank_offset": 4},
        ]
        await post("/start_weight_update")
        await post("/update_weights", 400, update_info=[{"gpu": 0}])
        await post("/update_weights", update_info=[{"gpu": number} for number in range(3)])
        await post("/finish_weight_update", 400, weight_version="two words")
        await post("/finish_weight_update", weight_version="step-5")
        assert bodies(large, "/update_weights") == [{"update_info": [{"gpu": 0}, {"gpu": 1}]}]
        assert bodies(small, "/update_weights") == [{"update_info": [{"gpu": 2}]}]
        assert (await gateway.admin("GET", "/weight_info")).json() == {"weight_version": "step-5"}
        await post("/update_weight_version", new_version="best")
        assert (await gateway.complete("Hi")).headers[WEIGHTS] == "best"
        path = checkpoint(tmp_path, "next")
        await post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
        assert (await gateway.complete("Hi")).headers[WEIGHTS] == "1"
        await post("/collective_rpc", 500, method="unknown")
        await post("/pause?mode=never", 400)


async def test_a_trainer_that_shares_the_gpus_sleeps_and_wakes_in_two_steps(tmp_path):
    async with controlled(tmp_path) as gateway:
        trainer = await trainer_at_admin_port(Trl, gateway)
        await trainer.on_each("POST", "/sleep", params={"level": 2})
        assert await trainer.on_each("GET", "/is_sleeping") == [{"is_sleeping": True}]
        await trainer.on_each("POST", "/wake_up", params={"tags": "weights"})
        await trainer.on_each("POST", "/start_weight_update")
        await trainer.on_each("POST", "/update_weights", json={"update_info": {"names": ["w"]}})
        await trainer.on_each("POST", "/finish_weight_update")
        await until_states(gateway, "asleep", "asleep")
        await trainer.on_each("POST", "/wake_up", params={"tags": "kv_cache"})
        assert await trainer.on_each("GET", "/is_paused") == [{"is_paused": False}]
        assert (await gateway.complete("Hi")).headers[WEIGHTS] == "1"


async def test_an_adapter_that_a_trainer_loads_is_served_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    async with controlled(tmp_path, flags=["--enable-lora"]) as gateway:
        adapter = {"lora_name": "policy-v1", "lora_path": checkpoint(tmp_path, "adapter")}
        for status in (200, 400):  # The engines' own refusal of a second load is passed on.
            reply = await gateway.admin("POST", "/v1/load_lora_adapter", json=adapter)
            assert reply.status_code == status
        reply = await gateway.admin("POST", COMPLETIONS, json={"model": "policy-v1", "prompt": "a"})
        assert (await gateway.record_of(reply))["adapter"] == "policy-v1"


async def test_the_admin_port_serves_only_its_key_and_only_models_with_control(tmp_path):
    async with (
        sim_engine(*CONTROL, model="org/a") as one,
        sim_engine(*CONTROL, model="org/b") as other,
        sim_engine(model="plain") as plain,
    ):
        models = [
            {"name": sim.model, "urls": [sim.url], "control": sim is not plain}
            for sim in (plain, one, other)
        ]
        async with gateway_with(tmp_path, models) as gateway:
            for path in ("/pause", COMPLETIONS, "/models/org/a/pause"):
                assert (await gateway.http.post(gateway.admin_url + path)).status_code == 401
            assert (await gateway.http.post("/pause")).status_code == 404
            refused = await gateway.admin(
                "POST", COMPLETIONS, json={"model": "plain", "prompt": "a"}
            )
            assert refused.status_code == 404
            assert (await gateway.admin("POST", "/pause")).status_code == 400
            assert (await gateway.admin("POST", "/pause?model=plain")).status_code == 409
            assert (await gateway.admin("POST", "/models/org/a/pause")).status_code == 200
            await until_states(gateway, "ready", "paused", "ready")
            listed = (await gateway.admin("GET", "/models/org/b/v1/models")).json()["data"]
            assert [entry["id"] for entry in listed] == ["org/b"]
            chat = {"messages": [user("Hi")]}
            reply = await gateway.admin("POST", f"/models/org/b/sessions/7{CHAT}", json=chat)
            assert (reply.json()["model"], reply.headers["x-prefixgate-session"]) == ("org/b", "7")


QUEUED = {
    CHAT: {"messages": [user("Hi")], "n": 2},
    COMPLETIONS: {"prompt": ["a", "b"], "logprobs": 0, "return_token_ids": True},
    "/inference/v1/generate": {"token_ids": [1, 50], "sampling_params": {"logprobs": 0}},
    "/generate": {"text": ["a", "b", "c"], "return_logprob": True},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 9},
}


@pytest.mark.parametrize("how", ["/pause", "/sleep", "/admin/pause", "/abort_requests"])
async def test_an_abort_returns_the_queued_requests_empty_and_marked(tmp_path, how):
    async with controlled(tmp_path, 1) as gateway:
        running = await under_way(gateway, max_tokens=5000)
        await order(gateway, "pause")
        queued = {
            (path, stream): asyncio.create_task(gateway.post(path, body | {"stream": stream}))
            for path, body in QUEUED.items()
            for stream in (False, True)
        }
        await until(lambda: gateway.gateway.handler.open_calls == 1 + len(queued) + 4)
        body = {"mode": "abort", "abort_queued": True} if how == "/admin/pause" else {}
        assert (await gateway.admin("POST", how, json=body)).status_code == 200
        [partial] = (await running).json()["choices"]
        assert (partial["finish_reason"], bool(partial["text"])) == ("abort", True)
        replies = {name: await task for name, task in queued.items()}
        for reply in replies.values():
            assert (reply.status_code, reply.headers["x-prefixgate-aborted"]) == (200, "true")
            assert "aborted" in (await gateway.record_of(reply))["warnings"]
        for choice in replies[COMPLETIONS, False].json()["choices"]:
            assert (choice["token_ids"], choice["logprobs"]["token_logprobs"]) == ([], [])
        assert [
            it["choices"][0]["finish_reason"] for it in events_of(replies[CHAT, True].text)
        ] == ["abort"] * 2
        reasons = [it["meta_info"]["finish_reason"] for it in replies["/generate", False].json()]
        assert reasons == [{"type": "abort"}] * 3
        assert replies["/v1/responses", False].json()["status"] == "incomplete"
        assert len(gateway.engines[0].requests) == 1


async def test_an_abort_of_a_long_list_of_prompts_covers_those_not_sent_yet(tmp_path):
    async with controlled(tmp_path, 1, routing={"max_queue": 4}) as gateway:
        await order(gateway, "pause")
        task = asyncio.create_task(gateway.post("/generate", {"text": list("abcdefgh")}))
        await until(lambda: gateway.gateway.handler.open_calls == 2)
        await order(gateway, "pause", 400, abort_queued=True)
        await order(gateway, "pause", mode="abort", abort_queued=True)
        assert [it["meta_info"]["finish_reason"]["type"] for it in (await task).json()] == [
            "abort"
        ] * 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", ["/pause?mode=abort", "/abort_requests"])
async def test_an_abort_at_a_listed_engine_is_passed_on(tmp_path, how, stream):
    async with controlled(tmp_path, health=UNWATCHED) as gateway:
        task = await under_way(gateway, stream=stream, max_tokens=5000, return_token_ids=True)
        [sim] = [sim for sim in gateway.engines if sim.in_flight]
        await gateway.http.post(sim.url + how, json={})
        reply = await task
        choices = [it["choices"][0] for it in (events_of(reply.text) if stream else [reply.json()])]
        assert choices[-1]["finish_reason"] == "abort"
        assert sum(len(choice.get("token_ids") or ()) for choice in choices) >= 3
        record = await gateway.record_of(reply)
        assert (record["attempts"], record["warnings"]) == (1, ["aborted"])


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_aborts_as_it_shuts_down_has_its_requests_moved(tmp_path, stream):
    async with controlled(tmp_path, health=UNWATCHED) as gateway:
        task = await under_way(gateway, stream=stream)
        [sim] = [sim for sim in gateway.engines if sim.in_flight]
        sim.abort_replies()
        await until(lambda: any(it.path == "/is_paused" for it in list(sim.received)[-1:]))
        sim.stop()
        record = await gateway.record_of(await task)
        assert (record["output_tokens"], record["finish_reason"]) == (LONG["max_tokens"], "length")


async def test_a_mistyped_path_that_looks_like_a_hub_id_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    async with controlled(tmp_path) as gateway:
        result = await order(gateway, "weights/reload", 409, path="checkpionts/step-10")
        assert "finds nothing" in result["error"]["message"]
        assert not any(bodies(sim, "/collective_rpc") for sim in gateway.engines)
        assert (await gateway.complete("Hi")).headers[WEIGHTS] == "default"


async def test_a_wrong_model_in_the_url_is_named_as_the_fault(tmp_path):
    async with controlled(tmp_path) as gateway:
        reply = await gateway.admin("GET", "/models/other/is_paused")
    assert (reply.status_code, "the name of a model" in reply.text) == (404, True)
