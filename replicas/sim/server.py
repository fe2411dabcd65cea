"""The simulated engine as a server: its routes, its faults, its start and its end."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qs

from msgspec.json import encode
from prometheus_client import generate_latest

from prefixgate.replicas.sim.control import Control
from prefixgate.replicas.sim.driver import Driver
from prefixgate.replicas.sim.errors import EngineError, StartError, engine_dead
from prefixgate.replicas.sim.flags import Faults, Flags
from prefixgate.replicas.sim.http import HttpExchange, ServerConnection
from prefixgate.replicas.sim.inference import Inference
from prefixgate.replicas.sim.metrics import Page
from prefixgate.replicas.sim.params import from_messages, from_responses, read_body, read_params
from prefixgate.replicas.sim.wire import VERSION, Json
from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.routing.prompt.options import TokenizerUnavailable
from prefixgate.routing.prompt.renderer import Renderer

_KEYED = ("/v1", "/v2", "/inference", "/cohere")  # vLLM itself asks for its key only under these.
_UNGUARDED = ("/health", "/sim/faults")  # The second stands for accidents, which need no key.
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PROBE_S = 20.0


class Server:
    def __init__(self, flags: Flags, crash: Callable[[int], None]) -> None:
        """`crash` must end it at once, with that exit code. Raises StartError."""
        try:
            renderer = Renderer.from_folder(tokenizer_folder(flags.tokenizer), flags.rendering)
        except TokenizerUnavailable as error:
            raise StartError(str(error)) from error
        self.flags = flags
        self.drivers = [Driver(flags, rank) for rank in range(flags.data_parallel_size)]
        self.driver = self.drivers[0]
        self.inference = inference = Inference(flags, renderer, self.drivers, crash)
        self._control = Control(flags, self.drivers, inference)
        self._crash = crash
        self._connections: set[ServerConnection] = set()
        self._listener: asyncio.Server | None = None
        self._routes: dict[str, tuple[str, Callable[[HttpExchange], None]]] = {
            "/v1/chat/completions": ("POST", inference.chat),
            "/v1/completions": ("POST", inference.completion),
            "/v1/chat/completions/render": ("POST", inference.render_chat),
            "/v1/completions/render": ("POST", inference.render_completion),
            "/v1/chat/completions/derender": ("POST", inference.derender),
            "/v1/messages": ("POST", inference.messages),
            "/v1/messages/count_tokens": ("POST", inference.count_tokens),
            "/v1/messages/render": ("POST", partial(inference.render_chat, as_chat=from_messages)),
            "/v1/responses": ("POST", inference.responses),
            "/v1/responses/render": (
                "POST",
                partial(inference.render_chat, as_chat=from_responses),
            ),
            "/inference/v1/generate": ("POST", inference.generate),
            "/inference/v1/abort_requests": ("POST", inference.abort_requests),
            "/tokenize": ("POST", inference.tokenize),
            "/detokenize": ("POST", inference.detokenize),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", self._health),
            "/health_generate": ("GET", self._health_generate),
            "/version": ("GET", self._version),
            "/metrics": ("GET", self._metrics),
            "/kv_event_sources": ("GET", self._event_sources),
            "/reset_prefix_cache": ("POST", self._reset_cache),
            "/sim/faults": ("POST", self._faults),
            **self._control.routes(),
        }
        if flags.enable_tokenizer_info_endpoint:
            info = {"tokenizer_class": "Simulated", **renderer.tokenizer.named_tokens}
            self._routes["/tokenizer_info"] = "GET", lambda asked: asked.respond(200, encode(info))

    async def start(self) -> int:
        """Listen, and return the port. Raises StartError."""
        flags = self.flags
        await asyncio.sleep(flags.sim_start_delay)
        self.set_faults(flags.sim_faults)
        events = flags.kv_events_config
        if events.enable_kv_cache_events and events.publisher == "zmq":
            from prefixgate.replicas.sim.events import Publisher  # Loads ZeroMQ.

            for rank, driver in enumerate(self.drivers):
                driver.events = Publisher(flags, rank)
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: ServerConnection(self.handle, flags.keep_alive_s, self._connections),
                flags.host,
                flags.port,
                backlog=2048,
            )
        except (OSError, OverflowError) as error:
            self.stop()
            raise StartError(f"cannot listen on {flags.host}:{flags.port}: {error}") from error
        port: int = self._listener.sockets[0].getsockname()[1]
        return port

    def abort_replies(self) -> None:
        for reply in list(self.inference.open_replies):
            reply.abort()

    def stop(self) -> None:
        """Close every socket, with no word to the clients."""
        if self._listener:
            self._listener.close()
        for connection in list(self._connections):
            connection.close()
        for driver in self.drivers:
            driver.pause(True)
            if driver.events:
                driver.events.close()

    def set_faults(self, faults: Faults) -> None:
        self.inference.faults = faults
        if faults.exit is not None:
            self._crash(faults.exit)
            return
        for driver in self.drivers:
            driver.pause(faults.hang)
        if faults.dead:
            for reply in list(self.inference.open_replies):
                reply.fail(engine_dead())

    def handle(self, exchange: HttpExchange) -> None:
        path = exchange.target.partition("?")[0]
        method, route = self._routes.get(path, (None, None))
        if self._needs_key(path) and not self._has_key(exchange):
            exchange.respond(401, b'{"error":"Unauthorized"}')
        elif route is None:
            exchange.respond(404, b'{"detail":"Not Found"}')
        elif exchange.method != method:
            exchange.respond(405, b'{"detail":"Method Not Allowed"}', extra=f"allow: {method}\r\n")
        else:
            try:
                self._control.strike(path)
                route(exchange)
            except EngineError as error:
                exchange.respond(error.status, error.body())
            except UnicodeEncodeError:
                exchange.respond(
                    400, EngineError("The body holds half of a surrogate pair.").body()
                )

    def _needs_key(self, path: str) -> bool:
        return path not in _UNGUARDED if self.flags.guarded else path.startswith(_KEYED)

    def _has_key(self, exchange: HttpExchange) -> bool:
        scheme, _, given = exchange.headers.get("authorization", "").partition(" ")
        keys = self.flags.api_key
        known = any(hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in keys)
        return not keys or (known and scheme.lower() == "bearer")

    def _models(self, exchange: HttpExchange) -> None:
        flags = self.flags
        names = flags.served_model_name
        cards = [_card(name, flags.source, None, flags.context_tokens) for name in names]
        cards += [_card(name, path, names[0], None) for name, path in flags.lora_modules]
        exchange.respond(200, encode({"object": "list", "data": cards}))

    def _health(self, exchange: HttpExchange) -> None:
        exchange.respond(503 if self.inference.faults.dead else 200)

    def _health_generate(self, exchange: HttpExchange) -> None:
        def answer() -> None:
            faults = self.inference.faults
            if faults.dead or faults.hang or self.driver.held:
                reason = "engine_dead" if faults.dead else "probe_timeout"
                exchange.respond(503, encode({"status": "not_ready", "reason": reason}))
            else:
                exchange.respond(200)

        if not self.inference.faults.hang:
            answer()
            return
        asked = parse_qs(exchange.target.partition("?")[2]).get("timeout_s", [str(_PROBE_S)])
        try:
            exchange.on_leave = (
                asyncio.get_running_loop().call_later(float(asked[0]), answer).cancel
            )
        except ValueError as error:
            raise EngineError("timeout_s must be a number of seconds.", "timeout_s") from error

    def _version(self, exchange: HttpExchange) -> None:
        exchange.respond(200, encode({"version": VERSION}))

    def _metrics(self, exchange: HttpExchange) -> None:
        page = Page([driver.metrics for driver in self.drivers])
        exchange.respond(200, generate_latest(page), _METRICS_TYPE)

    def _event_sources(self, exchange: HttpExchange) -> None:
        ranks = enumerate(driver.events for driver in self.drivers)
        exchange.respond(200, encode({str(rank): each.source for rank, each in ranks if each}))

    def _reset_cache(self, exchange: HttpExchange) -> None:
        host_too = parse_qs(exchange.target.partition("?")[2]).get("reset_external") == ["true"]
        cleared = [driver.reset_cache(host_too) for driver in self.drivers]
        exchange.respond(200, encode({"success": all(cleared)}))

    def _faults(self, exchange: HttpExchange) -> None:
        faults = read_params(read_body(exchange), Faults)
        exchange.respond(200, encode(faults))
        # A turn later, so that the answer is out before an `exit`.
        asyncio.get_running_loop().call_soon(self.set_faults, faults)


def _card(name: str, root: str, parent: str | None, context_tokens: int | None) -> Json:
    created = int(time.time())
    permission = {
        "id": f"modelperm-{secrets.token_hex(8)}",
        "object": "model_permission",
        "created": created,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",  # Other routers tell the kind of engine by it.
        "root": root,
        "parent": parent,
        "max_model_len": context_tokens,
        "permission": [permission],
    }
