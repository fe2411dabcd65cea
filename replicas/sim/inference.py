"""The routes that take a prompt."""

import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.json import encode

from prefixgate.replicas.sim.choice import (
    NO_SCRIPT,
    Script,
    SimChoice,
    SimModel,
    output_limit,
    plan_of,
)
from prefixgate.replicas.sim.derender import DerenderParams, derendered
from prefixgate.replicas.sim.driver import Driver
from prefixgate.replicas.sim.errors import EngineError, engine_dead
from prefixgate.replicas.sim.flags import Cut, Faults, Flags
from prefixgate.replicas.sim.http import HttpExchange
from prefixgate.replicas.sim.params import (
    Body,
    ChatParams,
    CompletionParams,
    DetokenizeParams,
    Params,
    TokenizeParams,
    from_messages,
    from_responses,
    read_body,
    read_params,
)
from prefixgate.replicas.sim.prompts import IMAGE_TOKENS, Prompts, SimPrompt
from prefixgate.replicas.sim.wire import Json, Wire, take_over
from prefixgate.replicas.sim.wire_blocks import MessagesWire, ResponsesWire
from prefixgate.replicas.sim.wire_openai import ChatWire, CompletionWire
from prefixgate.replicas.sim.wire_tokens import TokensWire, as_completion
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.renderer import Renderer

_P = TypeVar("_P", bound=Params)
_OPENING_IDS = 3  # By this many of a rendered prompt's last ids, the start of an answer is found.
_NOT_FOR_TOKENIZE = ("truncate_prompt_tokens", "kv_transfer_params", "tool_choice")


class _Aborted(Struct):
    request_ids: list[str] = []


class Generation:
    """One generating request, from its admission to its end, however that comes."""

    def __init__(
        self,
        exchange: HttpExchange,
        wire: Wire[Any],
        driver: Driver,
        open_replies: set["Generation"],
    ) -> None:
        self._exchange = exchange
        self._wire = wire
        self._driver = driver
        self._open_replies = open_replies
        self._streams = bool(wire.params.stream)
        self._unfinished = len(wire.choices)
        self._tokens = 0
        self._cut: Cut | None = None
        self._cut_after = 0
        self._admitted = self._silent = False
        open_replies.add(self)
        exchange.on_leave = self._close
        if self._streams:
            exchange.start_stream()
            self._send(wire.first_chunks())
            exchange.flush()

    @property
    def engine_ids(self) -> set[str]:
        return self._wire.engine_ids

    def start(self, cut: Cut | None, after_chunks: int) -> None:
        self._cut, self._cut_after = cut, after_chunks
        if cut and not after_chunks:
            self._break(cut)
            return
        for choice in self._wire.choices:
            choice.on_token, choice.flush = self._on_token, self._exchange.flush
        self._driver.add(self._wire.choices)
        self._admitted = True

    def fail(self, error: EngineError) -> None:
        if self._streams:
            self._exchange.send_event(self._wire.failure(error))
            self._end_stream()
        else:
            self._exchange.respond(error.status, self._wire.refusal(error))
        self._close()

    def abort(self) -> None:
        """End as vLLM does when it shuts down."""
        self._stop_generating()
        for choice in self._wire.choices:
            if not choice.finish_reason:
                choice.abort()
                if self._streams and choice.output_tokens:
                    self._send(self._wire.chunks(choice, []))
        self._finish()

    def _on_token(self, choice: SimChoice) -> None:
        if self._silent:
            return
        if self._streams:
            self._send(self._wire.chunks(choice, choice.new_ids))
        self._tokens += 1
        if choice.finish_reason:
            self._unfinished -= 1
        if not self._unfinished:
            self._finish()
        elif self._cut and self._tokens == self._cut_after:
            self._break(self._cut)

    def _finish(self) -> None:
        if self._streams:
            self._send(self._wire.last_chunks())
            self._end_stream()
        else:
            self._exchange.respond(200, encode(self._wire.whole() | self._wire.handover()))
        self._close()

    def _break(self, cut: Cut) -> None:
        if cut == "stall":
            self._stop_generating()
        elif cut == "abort":
            self.abort()
        elif cut == "error":
            self.fail(EngineError("A simulated fault ended this request.", status=500))
        elif cut == "close" and self._streams:
            self._exchange.end_stream()
            self._close()
        else:
            self._exchange.drop(reset=cut == "reset")
            self._close()

    def _send(self, chunks: list[dict[str, Any]]) -> None:
        for chunk in chunks:
            self._exchange.send_event(self._wire.event(chunk))

    def _end_stream(self) -> None:
        self._exchange.send_event(self._wire.ENDING)
        self._exchange.end_stream()

    def _stop_generating(self) -> None:
        self._silent = True
        if self._admitted:
            self._driver.remove(self._wire.choices)

    def _close(self) -> None:
        self._stop_generating()
        self._open_replies.discard(self)


@dataclass(slots=True)
class Quirks:
    """Ways in which some real engines differ, which a test can switch on."""

    doubles_bos_on_responses: bool = False  # vLLM does, with a tokenizer that adds a BOS.
    ignores_prompt_ids: bool = False  # vLLM 0.36 does, without --enable-prompt-token-ids.
    ignores_return_weight_versions: bool = False  # vLLM 0.32 does.
    default_sampling: Json = field(default_factory=dict)  # It stands for a generation config.


class Inference:
    def __init__(
        self, flags: Flags, renderer: Renderer, drivers: list[Driver], crash: Callable[[int], None]
    ) -> None:
        self.faults = Faults()
        self.quirks = Quirks()
        self.refusing = False  # It is paused in a mode that takes no new requests.
        self._resident: OrderedDict[str, None] = OrderedDict()  # Adapters in memory.
        self.open_replies: set[Generation] = set()
        self._flags = flags
        self._drivers = drivers
        self._crash = crash
        self._prompts = Prompts(renderer, flags)
        self.model = SimModel(renderer.tokenizer, flags.sim_reply_tokens)
        self._system_first = _refuses_late_system(renderer)

    def chat(self, exchange: HttpExchange) -> None:
        self._converse(exchange, read_body(exchange), ChatWire)

    def messages(self, exchange: HttpExchange) -> None:
        body = self._as_chat(read_body(exchange), from_messages)
        try:
            self._converse(exchange, body, MessagesWire)
        except EngineError as error:
            exchange.respond(error.status, encode(error.anthropic()))

    def responses(self, exchange: HttpExchange) -> None:
        self._converse(exchange, self._as_chat(read_body(exchange), from_responses), ResponsesWire)

    def count_tokens(self, exchange: HttpExchange) -> None:
        body = self._as_chat({**read_body(exchange), "max_tokens": 1}, from_messages)
        [prompt] = self._read(exchange, body, ChatParams)[1]
        exchange.respond(200, encode({"input_tokens": len(prompt.ids)}))

    def completion(self, exchange: HttpExchange) -> None:
        params, prompts = self._read(exchange, read_body(exchange), CompletionParams)
        spells_tokens = params.logprobs is not None and not params.return_tokens_as_token_ids
        if self._flags.skip_tokenizer_init and spells_tokens:
            raise EngineError("With no tokenizer, `logprobs` needs `return_tokens_as_token_ids`.")
        reply_id, choices = _reply_id(exchange, params), self._choices(params, prompts, NO_SCRIPT)
        wire = CompletionWire(reply_id, params, choices, self.model, self._flags)
        self._generate(exchange, wire, prompts)

    def generate(self, exchange: HttpExchange) -> None:
        self._require_scale_out()
        body = as_completion(read_body(exchange), self._flags.context_tokens)
        params, prompts = self._read(exchange, body, CompletionParams)
        reply_id = _reply_id(exchange, params).replace("cmpl", "generate-tokens", 1)
        choices = self._choices(params, prompts, NO_SCRIPT)
        wire = TokensWire(reply_id, params, choices, self.model, self._flags)
        self._generate(exchange, wire, prompts)

    def abort_requests(self, exchange: HttpExchange, *, all_if_none: bool = False) -> None:
        ids = read_params(read_body(exchange), _Aborted).request_ids
        for reply in list(self.open_replies):
            if not reply.engine_ids.isdisjoint(ids) or (all_if_none and not ids):
                reply.abort()
        exchange.respond(200)

    def render_chat(self, exchange: HttpExchange, as_chat: Callable[[Body], Body] = dict) -> None:
        body = self._as_chat(read_body(exchange), as_chat)
        exchange.respond(200, encode(self._render(exchange, body, ChatParams)[0]))

    def render_completion(self, exchange: HttpExchange) -> None:
        exchange.respond(200, encode(self._render(exchange, read_body(exchange), CompletionParams)))

    def derender(self, exchange: HttpExchange) -> None:
        self._require_scale_out()
        asked = read_params(read_body(exchange), DerenderParams)
        self._adapter(asked.model)
        exchange.respond(200, encode(derendered(asked, self._flags, self._prompts.tokenizer)))

    def tokenize(self, exchange: HttpExchange) -> None:
        body, tokenizer = read_body(exchange), self._prompts.tokenizer
        params = read_params(body, TokenizeParams)
        self._adapter(params.model)
        body = {key: value for key, value in body.items() if key not in _NOT_FOR_TOKENIZE}
        if "messages" in body:
            ids = self._prompts.chat(body).ids
        elif isinstance(body.get("prompt"), str):
            ids = self._prompts.completion(body)[0].ids
        else:
            raise EngineError(
                "Give `prompt` as a string, or `messages`.", "body", kind="Bad Request"
            )
        reply = {
            "count": len(ids),
            "max_model_len": self._flags.context_tokens,
            "tokens": ids,
            "token_strs": list(map(tokenizer.token, ids)) if params.return_token_strs else None,
        }
        exchange.respond(200, encode(reply))

    def detokenize(self, exchange: HttpExchange) -> None:
        params = read_params(read_body(exchange), DetokenizeParams)
        self._adapter(params.model)
        exchange.respond(200, encode({"prompt": self._prompts.tokenizer.decode(params.tokens)}))

    def use_adapter(self, name: str) -> None:
        """As in vLLM, one that has been pushed out of memory is read again with no word."""
        self._drivers[0].metrics.adapter_loads += name not in self._resident
        self._resident[name] = None
        self._resident.move_to_end(name)
        if len(self._resident) > (self._flags.max_cpu_loras or self._flags.max_loras):
            self._resident.popitem(last=False)

    def _as_chat(self, body: Body, convert: Callable[[Body], Body]) -> Body:
        if convert is from_messages:
            return from_messages(body, system_first=self._system_first)
        doubles = convert is from_responses and self.quirks.doubles_bos_on_responses
        return convert(body) | ({"add_special_tokens": True} if doubles else {})

    def _converse(self, exchange: HttpExchange, body: Body, kind: type[ChatWire]) -> None:
        params, prompts = self._read(exchange, body, ChatParams)
        choices = self._choices(params, prompts, self._script(params, body, prompts[0]))
        reply_id = _reply_id(exchange, params)
        if kind is ResponsesWire:
            reply_id = params.request_id or f"resp_{secrets.token_hex(8)}"
        self._generate(exchange, kind(reply_id, params, choices, self.model, self._flags), prompts)

    def _script(self, params: ChatParams, body: Body, prompt: SimPrompt) -> Script:
        """The prompt may hold the start of the answer, as ids or as a message to be continued."""
        plan = plan_of(
            params, self._flags.sim_script, reasons=self._flags.reasoning_parser is not None
        )
        if plan is None:
            return NO_SCRIPT
        asked = prompt.ids
        if params.continue_final_message and len(params.messages) > 1:
            opened = {"messages": params.messages[:-1], "add_generation_prompt": True}
            asked = self._prompts.chat({**body, **opened, "continue_final_message": False}).ids
        elif not prompt.text:
            asked = self._prompts.chat({**body, "kv_transfer_params": None}).ids
        if (start := _start_of_answer(prompt.ids, asked)) is None:
            return NO_SCRIPT
        return plan.after(prompt.ids[start:], self.model.tokenizer)

    def _read(
        self, exchange: HttpExchange, body: Body, kind: type[_P]
    ) -> tuple[_P, list[SimPrompt]]:
        if self.quirks.ignores_prompt_ids:
            (body.get("kv_transfer_params") or {}).pop("prompt_token_ids", None)
        if self.quirks.ignores_return_weight_versions:
            body.pop("return_weight_versions", None)
        params = read_params(body, kind)
        adapter = self._adapter(params.model)
        params.check(self._flags.context_tokens)
        chat = kind is ChatParams
        # As in vLLM, /v1/responses does not check this, and gives its calls as text.
        if isinstance(params, ChatParams) and not exchange.target.startswith("/v1/responses"):
            self._require_tool_parser(params)
        prompts = [self._prompts.chat(body)] if chat else self._prompts.completion(body)
        for prompt in prompts:
            self._prompts.check_length(prompt)
            prompt.adapter, prompt.salt = adapter, params.cache_salt
            prompt.session = body.get("session_id") or exchange.headers.get("x-session-id")
        return params, prompts

    def _adapter(self, model: str | None) -> str | None:
        """Return the adapter that `model` names, or None for the base model."""
        names = self._flags.served_model_name
        if not model or model in names:
            return None
        if model in dict(self._flags.lora_modules):
            return model
        raise EngineError(f"The model `{model}` does not exist. Try {names[0]}.", "model", 404)

    def _choices(self, params: Params, prompts: list[SimPrompt], script: Script) -> list[SimChoice]:
        each = (prompt for prompt in prompts for _ in range(params.choices))
        return [
            SimChoice(index, prompt, params, self.model, self._flags, script)
            for index, prompt in enumerate(each)
        ]

    def _generate(self, exchange: HttpExchange, wire: Wire[Any], prompts: list[SimPrompt]) -> None:
        faults = self.faults
        if faults.dead:
            raise engine_dead()
        if self.refusing:
            raise EngineError("The engine is paused.", status=503)
        if adapter := prompts[0].adapter:
            self.use_adapter(adapter)
        if faults.exit_on and any(faults.exit_on in self._text(prompt) for prompt in prompts):
            self._crash(1)
            return
        struck = faults.strike()
        if struck and faults.status:
            error = EngineError("A simulated fault refused this request.", status=faults.status)
            wait = "" if faults.retry_after is None else f"retry-after: {faults.retry_after}\r\n"
            exchange.respond(faults.status, wire.refusal(error), extra=wait)
            return
        for choice in wire.choices:
            take_over(wire.params, choice, self._flags)
        reply = Generation(exchange, wire, self._rank_for(exchange), self.open_replies)
        try:  # As in vLLM, these errors come inside a stream.
            wire.params.check_late()
            for prompt in prompts:
                self._prompts.check_ids(prompt)
        except EngineError as late_error:
            reply.fail(late_error)
        else:
            reply.start(faults.cut if struck else None, faults.after_chunks)

    def _rank_for(self, exchange: HttpExchange) -> Driver:
        drivers, asked = self._drivers, exchange.headers.get("x-data-parallel-rank", "")
        if not asked.isdecimal():
            return min(drivers, key=lambda each: len(each.engine.running) + each.engine.held_back)
        if int(asked) >= len(drivers):
            raise EngineError(f"data_parallel_rank {asked} is out of range [0, {len(drivers)}).")
        return drivers[int(asked)]

    def _text(self, prompt: SimPrompt) -> str:
        return prompt.text or self.model.tokenizer.decode(prompt.ids)

    def _render(self, exchange: HttpExchange, body: Body, kind: type[Params]) -> list[Json]:
        self._require_scale_out()
        params, prompts = self._read(exchange, body, kind)
        reply_id = _reply_id(exchange, params)
        rendered = [_rendered(reply_id, params, prompt, self._flags) for prompt in prompts]
        for each in rendered:
            each["sampling_params"] |= self.quirks.default_sampling
        return rendered

    def _require_tool_parser(self, params: ChatParams) -> None:
        parses = self._flags.enable_auto_tool_choice and self._flags.tool_call_parser
        if params.tools and params.tool_choice != "none" and not parses:
            raise EngineError(
                "A request with tools needs --enable-auto-tool-choice and --tool-call-parser."
            )

    def _require_scale_out(self) -> None:
        if not self._flags.enable_scale_out:
            raise EngineError(
                "Start the engine with --enable-scale-out for this route.", status=403
            )


def _refuses_late_system(renderer: Renderer) -> bool:
    try:
        renderer.chat({"messages": [{"role": it, "content": "a"} for it in ("system", "user") * 2]})
    except RenderError:
        return True
    return False


def _start_of_answer(ids: list[int], rendered: list[int]) -> int | None:
    """Ids that were sent may spell the earlier turns otherwise than the template does."""
    if ids[: len(rendered)] == rendered:
        return len(rendered)
    opening = rendered[-_OPENING_IDS:]
    ends = range(len(ids), len(opening) - 1, -1)
    return next((end for end in ends if ids[end - len(opening) : end] == opening), None)


def _reply_id(exchange: HttpExchange, params: Params) -> str:
    own = exchange.headers.get("x-request-id") or params.request_id or secrets.token_hex(8)
    own = own.encode(errors="replace").decode()
    return f"chatcmpl-{own}" if isinstance(params, ChatParams) else f"cmpl-{own}"


def _rendered(reply_id: str, params: Params, prompt: SimPrompt, flags: Flags) -> Json:
    runs = [{"offset": at, "length": IMAGE_TOKENS} for _, at in prompt.images]
    features = {
        "mm_hashes": {"image": [digest for digest, _ in prompt.images]},
        "mm_placeholders": {"image": runs},
        "kwargs_data": None,
        "mm_metadata": None,
    }
    return {
        "request_id": reply_id,
        "token_ids": prompt.ids,
        "token_offsets": None,
        "features": features if prompt.images else None,
        "content_parts": None,
        "sampling_params": {
            "temperature": 1.0 if params.temperature is None else params.temperature,
            "stop": params.stops,
            "stop_token_ids": params.stop_token_ids or [],
            "max_tokens": output_limit(params, flags, len(prompt.ids)),
        },
        "model": params.model,
        "reasoning_ended": None,
        "reasoning_parser_kwargs": None,
        "return_token_ids": None,
        "output_mode": "tokens",
        "stream": bool(params.stream),
        "stream_options": params.stream_options,
        "cache_salt": params.cache_salt,
        "priority": params.priority,
        "kv_transfer_params": None,
        "ec_transfer_params": None,
    }
