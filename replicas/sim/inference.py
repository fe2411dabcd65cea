"""The routes that take a prompt."""

import secrets
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.json import encode

from prefixgate.replicas.sim.as_chat import from_messages, from_responses
from prefixgate.replicas.sim.choice import Choice, output_limit
from prefixgate.replicas.sim.derender import DerenderParams, derendered
from prefixgate.replicas.sim.driver import Driver
from prefixgate.replicas.sim.errors import ApiError, engine_dead
from prefixgate.replicas.sim.faults import Faults
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.http import Exchange
from prefixgate.replicas.sim.model import Model
from prefixgate.replicas.sim.params import (
    Body,
    ChatParams,
    CompletionParams,
    DetokenizeParams,
    Params,
    TokenizeParams,
    read_body,
    read_params,
)
from prefixgate.replicas.sim.prompts import IMAGE_TOKENS, Prompt, Prompts
from prefixgate.replicas.sim.reply import Reply
from prefixgate.replicas.sim.script import NO_SCRIPT, Script, plan_of
from prefixgate.replicas.sim.transfer import take_over
from prefixgate.replicas.sim.wire import Json, Wire
from prefixgate.replicas.sim.wire_chat import ChatWire
from prefixgate.replicas.sim.wire_completion import CompletionWire
from prefixgate.replicas.sim.wire_messages import MessagesWire
from prefixgate.replicas.sim.wire_responses import ResponsesWire
from prefixgate.routing.tokens.renderer import Renderer

_P = TypeVar("_P", bound=Params)
_NOT_FOR_TOKENIZE = ("truncate_prompt_tokens", "kv_transfer_params", "tool_choice")


class Inference:
    def __init__(
        self, flags: Flags, renderer: Renderer, drivers: list[Driver], crash: Callable[[int], None]
    ) -> None:
        self.faults = Faults()
        self.refusing = False  # It is paused in a mode that takes no new requests.
        self._resident: OrderedDict[str, None] = OrderedDict()  # Adapters in memory.
        self.open_replies: set[Reply] = set()
        self._flags = flags
        self._drivers = drivers
        self._crash = crash
        self._prompts = Prompts(renderer, flags)
        self.model = Model(renderer.tokenizer, flags.sim_reply_tokens)

    def chat(self, exchange: Exchange) -> None:
        self._converse(exchange, read_body(exchange), ChatWire)

    def messages(self, exchange: Exchange) -> None:
        body = from_messages(read_body(exchange))
        try:
            self._converse(exchange, body, MessagesWire)
        except ApiError as error:
            exchange.respond(error.status, encode(error.anthropic()))

    def responses(self, exchange: Exchange) -> None:
        self._converse(exchange, from_responses(read_body(exchange)), ResponsesWire)

    def count_tokens(self, exchange: Exchange) -> None:
        body = from_messages({**read_body(exchange), "max_tokens": 1})
        [prompt] = self._read(exchange, body, ChatParams)[1]
        exchange.respond(200, encode({"input_tokens": len(prompt.ids)}))

    def completion(self, exchange: Exchange) -> None:
        params, prompts = self._read(exchange, read_body(exchange), CompletionParams)
        spells_tokens = params.logprobs is not None and not params.return_tokens_as_token_ids
        if self._flags.skip_tokenizer_init and spells_tokens:
            raise ApiError("With no tokenizer, `logprobs` needs `return_tokens_as_token_ids`.")
        reply_id, choices = _reply_id(exchange, params), self._choices(params, prompts, NO_SCRIPT)
        wire = CompletionWire(reply_id, params, choices, self.model, self._flags)
        self._generate(exchange, wire, prompts)

    def render_chat(self, exchange: Exchange, as_chat: Callable[[Body], Body] = dict) -> None:
        body = as_chat(read_body(exchange))
        exchange.respond(200, encode(self._render(exchange, body, ChatParams)[0]))

    def render_completion(self, exchange: Exchange) -> None:
        exchange.respond(200, encode(self._render(exchange, read_body(exchange), CompletionParams)))

    def derender(self, exchange: Exchange) -> None:
        self._require_scale_out()
        asked = read_params(read_body(exchange), DerenderParams)
        self._adapter(asked.model)
        exchange.respond(200, encode(derendered(asked, self._flags, self._prompts.tokenizer)))

    def tokenize(self, exchange: Exchange) -> None:
        body, tokenizer = read_body(exchange), self._prompts.tokenizer
        params = read_params(body, TokenizeParams)
        self._adapter(params.model)
        body = {key: value for key, value in body.items() if key not in _NOT_FOR_TOKENIZE}
        if "messages" in body:
            ids = self._prompts.chat(body).ids
        elif isinstance(body.get("prompt"), str):
            ids = self._prompts.completion(body)[0].ids
        else:
            raise ApiError("Give `prompt` as a string, or `messages`.", "body", kind="Bad Request")
        reply = {
            "count": len(ids),
            "max_model_len": self._flags.context_tokens,
            "tokens": ids,
            "token_strs": list(map(tokenizer.token, ids)) if params.return_token_strs else None,
        }
        exchange.respond(200, encode(reply))

    def detokenize(self, exchange: Exchange) -> None:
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

    def _converse(self, exchange: Exchange, body: Body, kind: type[ChatWire]) -> None:
        params, prompts = self._read(exchange, body, ChatParams)
        choices = self._choices(params, prompts, self._script(params, body, prompts[0]))
        reply_id = _reply_id(exchange, params)
        if kind is ResponsesWire:
            reply_id = params.request_id or f"resp_{secrets.token_hex(8)}"
        self._generate(exchange, kind(reply_id, params, choices, self.model, self._flags), prompts)

    def _script(self, params: ChatParams, body: Body, prompt: Prompt) -> Script:
        """The prompt may hold the start of the answer, as ids or as a message to be continued."""
        plan = plan_of(params, reasons=self._flags.reasoning_parser is not None)
        if plan is None:
            return NO_SCRIPT
        asked = prompt.ids
        if params.continue_final_message and len(params.messages) > 1:
            opened = {"messages": params.messages[:-1], "add_generation_prompt": True}
            asked = self._prompts.chat({**body, **opened, "continue_final_message": False}).ids
        elif not prompt.text:
            asked = self._prompts.chat({**body, "kv_transfer_params": None}).ids
        if prompt.ids[: len(asked)] != asked:
            return NO_SCRIPT
        return plan.after(prompt.ids[len(asked) :], self.model.tokenizer)

    def _read(self, exchange: Exchange, body: Body, kind: type[_P]) -> tuple[_P, list[Prompt]]:
        params = read_params(body, kind)
        adapter = self._adapter(params.model)
        params.check(self._flags.context_tokens)
        chat = kind is ChatParams
        prompts = [self._prompts.chat(body)] if chat else self._prompts.completion(body)
        for prompt in prompts:
            self._prompts.check_length(prompt)
            prompt.adapter, prompt.salt = adapter, params.cache_salt
            prompt.session = body.get("session_id") or exchange.headers.get("x-session-id")
        return params, prompts

    def _adapter(self, model: str | None) -> str | None:
        """None for the base model."""
        names = self._flags.served_model_name
        if not model or model in names:
            return None
        if model in dict(self._flags.lora_modules):
            return model
        raise ApiError(f"The model `{model}` does not exist. Try {names[0]}.", "model", 404)

    def _choices(self, params: Params, prompts: list[Prompt], script: Script) -> list[Choice]:
        each = (prompt for prompt in prompts for _ in range(params.choices))
        return [
            Choice(index, prompt, params, self.model, self._flags, script)
            for index, prompt in enumerate(each)
        ]

    def _generate(self, exchange: Exchange, wire: Wire[Any], prompts: list[Prompt]) -> None:
        faults = self.faults
        if faults.dead:
            raise engine_dead()
        if self.refusing:
            raise ApiError("The engine is paused.", status=503)
        if adapter := prompts[0].adapter:
            self.use_adapter(adapter)
        if faults.exit_on and any(faults.exit_on in self._text(prompt) for prompt in prompts):
            self._crash(1)
            return
        struck = faults.strike()
        if struck and faults.status:
            error = ApiError("A simulated fault refused this request.", status=faults.status)
            wait = "" if faults.retry_after is None else f"retry-after: {faults.retry_after}\r\n"
            exchange.respond(faults.status, wire.refusal(error), extra=wait)
            return
        for choice in wire.choices:
            take_over(wire.params, choice, self._flags)
        reply = Reply(exchange, wire, self._rank_for(exchange), self.open_replies)
        try:  # As in vLLM, these errors come inside a stream.
            wire.params.check_late()
            for prompt in prompts:
                self._prompts.check_ids(prompt)
        except ApiError as late_error:
            reply.fail(late_error)
        else:
            reply.start(faults.cut if struck else None, faults.after_chunks)

    def _rank_for(self, exchange: Exchange) -> Driver:
        drivers, asked = self._drivers, exchange.headers.get("x-data-parallel-rank", "")
        if not asked.isdecimal():
            return min(drivers, key=lambda each: len(each.engine.running) + each.engine.held_back)
        if int(asked) >= len(drivers):
            raise ApiError(f"data_parallel_rank {asked} is out of range [0, {len(drivers)}).")
        return drivers[int(asked)]

    def _text(self, prompt: Prompt) -> str:
        return prompt.text or self.model.tokenizer.decode(prompt.ids)

    def _render(self, exchange: Exchange, body: Body, kind: type[Params]) -> list[Json]:
        self._require_scale_out()
        params, prompts = self._read(exchange, body, kind)
        reply_id = _reply_id(exchange, params)
        return [_rendered(reply_id, params, prompt, self._flags) for prompt in prompts]

    def _require_scale_out(self) -> None:
        if not self._flags.enable_scale_out:
            raise ApiError("Start the engine with --enable-scale-out for this route.", status=403)


def _reply_id(exchange: Exchange, params: Params) -> str:
    own = exchange.headers.get("x-request-id") or params.request_id or secrets.token_hex(8)
    own = own.encode(errors="replace").decode()
    return f"chatcmpl-{own}" if isinstance(params, ChatParams) else f"cmpl-{own}"


def _rendered(reply_id: str, params: Params, prompt: Prompt, flags: Flags) -> Json:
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
