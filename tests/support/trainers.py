"""The HTTP calls of three trainers, in the order in which their own clients make them.

They follow TRL 1.21 (async GRPO), and SkyRL and prime-rl as of August 2026. Each has one URL for
generation, and a list of URLs to control.
"""

import asyncio
from functools import partial

from msgspec.json import encode

from prefixgate.replicas.launch.plugins.prefixgate_versions import version_after
from prefixgate.replicas.sim.params import read_body

PROMPT = [1, 50, 60, 70]
KEEP = {"mode": "keep", "clear_cache": "false"}


class Trainer:
    def __init__(self, http, model, url, control_urls, headers=None):
        self.http, self.model, self.url, self.control_urls = http, model, url, control_urls
        self.headers, self.step, self.last_reply = headers or {}, 0, None

    async def call(self, method, url, headers=None, **options):
        reply = await self.http.request(
            method, url, headers=self.headers | (headers or {}), **options
        )
        assert reply.status_code == 200, f"{url}: {reply.text}"
        return reply

    async def on_each(self, method, path, **options):
        calls = (self.call(method, url + path, **options) for url in self.control_urls)
        return [reply.json() if reply.content else None for reply in await asyncio.gather(*calls)]

    async def from_ids(self, sampling, session):
        body = {"model": self.model, "token_ids": PROMPT, "sampling_params": sampling}
        self.last_reply = await self.call(
            "POST",
            self.url + "/inference/v1/generate",
            {"X-Session-ID": session},
            json=body | {"cache_salt": str(self.step)},
        )
        choice = self.last_reply.json()["choices"][0]
        assert len(choice["logprobs"]["content"]) == len(choice["token_ids"])
        return choice


class Trl(Trainer):
    async def look(self):
        """Return the world size, which is the last thing that it asks before it connects."""
        await self.on_each("GET", "/health")
        [models] = await self.on_each("GET", "/v1/models")
        assert models["data"][0]["max_model_len"]
        [info] = await self.on_each("GET", "/server_info", params={"config_format": "json"})
        config = info["vllm_config"]
        assert config["model_config"]["dtype"]
        assert config["model_config"]["quantization"] is None
        assert config["parallel_config"]["data_parallel_size"]
        [size] = await self.on_each("GET", "/get_world_size")
        return size["world_size"]

    async def connect(self):
        info = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "packed": True}
        info["world_size"] = await self.look() + 1
        await self.on_each("POST", "/init_weight_transfer_engine", json={"init_info": info})

    async def generate(self, tokens=4, session=""):
        body = {"model": self.model, "prompt": PROMPT, "max_tokens": tokens, "n": 1, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "seed": 7}
        body |= {"cache_salt": f"v{self.step}", "repetition_penalty": 1.0, "ignore_eos": True}
        self.last_reply = await self.call("POST", self.url + "/v1/completions", json=body)
        choice = self.last_reply.json()["choices"][0]
        assert len(choice["logprobs"]["token_logprobs"]) == len(choice["token_ids"])
        return choice

    async def update(self):
        self.step += 1
        await self.on_each("POST", "/pause", params=KEEP)
        await self.on_each("POST", "/start_weight_update", json={"is_checkpoint_format": True})
        info = {"names": ["w"], "dtype_names": ["float32"], "shapes": [[self.step]]}
        await self.on_each("POST", "/update_weights", json={"update_info": info})
        await self.on_each("POST", "/finish_weight_update")
        await self.on_each("POST", "/resume")


class SkyRl(Trainer):
    async def connect(self):
        [size] = {each["world_size"] for each in await self.on_each("GET", "/get_world_size")}
        for number, url in enumerate(self.control_urls):
            info = {
                "rank_offset": 1 + number * size,
                "world_size": 1 + size * len(self.control_urls),
            }
            await self.call("POST", url + "/init_weight_transfer_engine", json={"init_info": info})

    async def generate(self, tokens=4, session="trajectory_0"):
        chat = {"model": self.model, "messages": [{"role": "user", "content": "Hi"}]}
        rendered = await self.call("POST", self.url + "/v1/chat/completions/render", json=chat)
        assert rendered.json()["token_ids"]
        sampling = {"max_tokens": tokens, "logprobs": 0, "ignore_eos": True}
        choice = await self.from_ids(sampling, session)
        ids = {"model": self.model, "tokens": choice["token_ids"]}
        await self.call("POST", self.url + "/detokenize", json=ids)
        await self.call("POST", self.url + "/finish_session", params={"session_id": session})
        return choice

    async def update(self):
        self.step += 1
        await self.on_each("POST", "/pause", params=KEEP)
        await self.on_each("POST", "/reset_prefix_cache", json={"reset_running_requests": True})
        for method, kwargs in (
            ("skyrl_start_weight_update", {"is_checkpoint_format": True}),
            ("update_weights_nccl", {"update_info": {"shapes": [[self.step]]}}),
            ("skyrl_finish_weight_update", {}),
        ):
            await self.on_each("POST", "/collective_rpc", json={"method": method, "kwargs": kwargs})
        await self.on_each("POST", "/resume")


class PrimeRl(Trainer):
    async def connect(self):
        await self.on_each("GET", "/health")
        for models in await self.on_each("GET", "/v1/models"):
            assert self.model in [entry["id"] for entry in models["data"]]
        for number, url in enumerate(self.control_urls):
            body = {"host": "127.0.0.1", "port": 1, "timeout": 1, "inference_world_size": 2}
            await self.call("POST", url + "/init_broadcaster", json=body | {"rank_offset": number})

    async def generate(self, tokens=4, session="rollout"):
        return await self.from_ids(
            {"max_tokens": tokens, "logprobs": 1, "ignore_eos": True}, session
        )

    async def update(self):
        self.step += 1
        await self.on_each("POST", "/pause", params=KEEP)
        await self.on_each("POST", "/update_weights", json={"weight_dir": f"/run/step_{self.step}"})
        await self.on_each("POST", "/resume")


def extend_as_trainers_do(sim):
    """Give a simulated engine the routes of SkyRL and prime-rl, and `prefixgate_versions`."""
    control, model = sim._control, sim.inference.model
    skyrl = {
        "skyrl_start_weight_update": control._start_update,
        "update_weights_nccl": lambda it: added(it, read_body(it)["kwargs"]),
        "skyrl_finish_weight_update": control._finish_update,
    }

    def added(exchange, part):
        control._open_parts().append(part)
        exchange.respond(200, encode({"results": [None]}))

    def update_weights(exchange):
        if (folder := read_body(exchange).get("weight_dir")) is None:
            return control._update(exchange)
        control._set_weights(folder)
        return exchange.respond(200, b"{}")

    def naming(path, route, exchange):
        body = read_body(exchange) if exchange.body else {}
        route(exchange)
        model.version = version_after(path, body, model.version) or model.version

    routes = {
        "/init_broadcaster": lambda exchange: exchange.respond(200, b"{}"),
        "/update_weights": update_weights,
        "/finish_weight_update": control._finish_update,
        "/collective_rpc": lambda it: skyrl.get(read_body(it)["method"], control._call)(it),
    }
    for path, route in routes.items():
        names = path != "/init_broadcaster"
        sim._routes[path] = "POST", partial(naming, path, route) if names else route
