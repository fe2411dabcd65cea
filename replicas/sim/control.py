"""vLLM's routes for pausing, sleeping, new weights and adapters."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct
from msgspec.json import encode
from xxhash import xxh3_64_intdigest

from prefixgate.replicas.sim.driver import Driver
from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.http import HttpExchange
from prefixgate.replicas.sim.inference import Inference
from prefixgate.replicas.sim.params import read_body, read_params

Routes = dict[str, tuple[str, Callable[[HttpExchange], None]]]


class _Query(Struct):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True
    level: Literal[0, 1, 2] = 1
    tags: str | None = None


class _Adapter(Struct):
    lora_name: str
    lora_path: str = ""


class Control:
    """Its weights are a number, made from their path or from the parts that were sent."""

    def __init__(self, flags: Flags, drivers: list[Driver], inference: Inference) -> None:
        self._flags, self._drivers, self._inference = flags, drivers, inference
        self._model = inference.model
        self._parts: list[object] | None = None  # Of the transfer that is open.

    def routes(self) -> Routes:
        routes: Routes = {}
        if self._flags.dev_mode:
            routes |= {
                "/pause": ("POST", self._pause),
                "/resume": ("POST", self._resume),
                "/sleep": ("POST", self._sleep),
                "/wake_up": ("POST", self._wake_up),
                "/is_paused": ("GET", self._showing("is_paused", self._is_held)),
                "/is_sleeping": ("GET", self._showing("is_sleeping", self._is_held)),
                "/weight_info": ("GET", self._showing("weight_version", self._version)),
                "/get_world_size": ("GET", self._showing("world_size", lambda: len(self._drivers))),
                "/server_info": ("GET", self._showing("vllm_config", self._config)),
                "/abort_requests": (
                    "POST",
                    partial(self._inference.abort_requests, all_if_none=True),
                ),
                "/reset_mm_cache": ("POST", _done),
                "/reset_encoder_cache": ("POST", _done),
                "/update_weight_version": ("POST", self._set_version),
                "/collective_rpc": ("POST", self._call),
                "/init_weight_transfer_engine": ("POST", _done),
                "/shutdown_weight_transfer_engine": ("POST", _done),
                "/start_weight_update": ("POST", self._start_update),
                "/update_weights": ("POST", self._update),
                "/finish_weight_update": ("POST", self._finish_update),
            }
        if self._flags.loads_adapters:
            routes["/v1/load_lora_adapter"] = "POST", self._load_adapter
            routes["/v1/unload_lora_adapter"] = "POST", self._unload_adapter
        return routes

    def _showing(self, name: str, value: Callable[[], object]) -> Callable[[HttpExchange], None]:
        return lambda exchange: exchange.respond(200, encode({name: value()}))

    def _version(self) -> str:
        return self._model.version

    def _config(self) -> dict[str, Any]:
        """Return the few parts of vLLM's configuration that trainers look at."""
        flags = self._flags
        lora = {"max_loras": flags.max_loras, "max_lora_rank": 16} if flags.enable_lora else None
        return {
            "model_config": {"dtype": "torch.bfloat16", "quantization": None},
            "parallel_config": {"data_parallel_size": len(self._drivers)},
            "lora_config": lora,
            "weight_transfer_config": {"backend": "simulated"},
        }

    def _is_held(self) -> bool:
        return self._drivers[0].held

    def _pause(self, exchange: HttpExchange) -> None:
        query = _query(exchange)
        self._inference.refusing = query.mode != "keep"
        self._halt(query.mode, query.clear_cache, lambda: _done(exchange))

    def _sleep(self, exchange: HttpExchange) -> None:
        query = _query(exchange)

        def asleep() -> None:
            for driver in self._drivers:
                driver.metrics.sleep_level = query.level
            if query.level == 2:
                self._set_weights("dropped")
            _done(exchange)

        self._halt(query.mode, query.level > 0, asleep)

    def _halt(self, mode: str, clear: bool, then: Callable[[], None]) -> None:
        def halted() -> None:
            for driver in self._drivers:
                driver.hold(True)
                if clear:
                    driver.reset_cache(host_too=True, running_too=True)
            then()

        for reply in list(self._inference.open_replies) if mode == "abort" else ():
            reply.abort()
        in_turn: Callable[[], None] = halted
        for driver in self._drivers if mode == "wait" else ():
            in_turn = partial(driver.when_idle, in_turn)
        in_turn()

    def _resume(self, exchange: HttpExchange) -> None:
        self._inference.refusing = False
        for driver in self._drivers:
            driver.hold(False)
        _done(exchange)

    def _wake_up(self, exchange: HttpExchange) -> None:
        if _query(exchange).tags == "weights":
            _done(exchange)
            return
        for driver in self._drivers:
            driver.metrics.sleep_level = None
        self._resume(exchange)

    def _set_version(self, exchange: HttpExchange) -> None:
        self._model.version = str(read_body(exchange).get("new_version"))
        _done(exchange)

    def _call(self, exchange: HttpExchange) -> None:
        match read_body(exchange):
            case {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}:
                if path != self._flags.source and not Path(path).exists():
                    raise EngineError(f"Cannot find any model weights with `{path}`", status=500)
                self._set_weights(None if path == self._flags.source else path)
                _done(exchange)
            case _:
                raise EngineError(
                    "Only reload_weights with a weights_path is simulated.", status=500
                )

    def _start_update(self, exchange: HttpExchange) -> None:
        if self._parts is not None:
            raise EngineError("A weight update is already active.", status=500)
        self._parts = []
        _done(exchange)

    def _update(self, exchange: HttpExchange) -> None:
        self._open_parts().append(read_body(exchange).get("update_info"))
        _done(exchange)

    def _finish_update(self, exchange: HttpExchange) -> None:
        self._set_weights(sorted(set(map(encode, self._open_parts()))))
        self._parts = None
        if exchange.body and (version := read_body(exchange).get("weight_version")):
            self._model.version = str(version)
        _done(exchange)

    def strike(self, path: str) -> None:
        """Fails a call to a route that the faults name, as the engine would."""
        if path in self._inference.faults.routes:
            self._parts = None if path == "/update_weights" else self._parts
            raise EngineError("A simulated fault refused this call.", status=500)

    def _open_parts(self) -> list[object]:
        if self._parts is None:
            raise EngineError("start_weight_update must be called first.", status=500)
        return self._parts

    def _set_weights(self, source: Any) -> None:
        self._model.weights = xxh3_64_intdigest(encode(source)) if source else 0

    def _load_adapter(self, exchange: HttpExchange) -> None:
        asked, adapters = read_params(read_body(exchange), _Adapter), self._flags.lora_modules
        if asked.lora_name in dict(adapters):
            raise EngineError(f"The lora adapter '{asked.lora_name}' has already been loaded.")
        if not Path(asked.lora_path).expanduser().exists():
            raise EngineError(f"No adapter found for {asked.lora_path}", status=404)
        self._flags.lora_modules = [*adapters, (asked.lora_name, asked.lora_path)]
        self._inference.use_adapter(asked.lora_name)
        exchange.respond(200, b"Success")

    def _unload_adapter(self, exchange: HttpExchange) -> None:
        name, adapters = (
            read_params(read_body(exchange), _Adapter).lora_name,
            self._flags.lora_modules,
        )
        if name not in dict(adapters):
            raise EngineError(f"The lora adapter '{name}' cannot be found.", status=404)
        self._flags.lora_modules = [each for each in adapters if each[0] != name]
        exchange.respond(200, b"Success")


def _query(exchange: HttpExchange) -> _Query:
    try:
        return msgspec.convert(
            dict(parse_qsl(exchange.target.partition("?")[2])), _Query, strict=False
        )
    except msgspec.ValidationError as error:
        raise EngineError(str(error)) from None


def _done(exchange: HttpExchange) -> None:
    exchange.respond(200, b"{}")
