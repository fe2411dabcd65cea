"""Locust users for any OpenAI-compatible server: chat, RAG, agents and unique prompts.

    prefixgate loadtest --headless -H http://127.0.0.1:8000 -u 8 -t 20s [Chat ...]

Beside each user's requests, the statistics have rows for its time to first token (TTFT, ms), time
per token (TPOT, ms) and hit rate (HIT, % of the prompt). They stay out of the aggregate.
"""

import logging
import secrets
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import cached_property
from itertools import count
from random import Random
from typing import Any

from locust import User, events, task
from locust.env import Environment
from locust.exception import StopUser
from locust.runners import WorkerRunner
from requests import RequestException, Session

from prefixgate.loadtest.client.reply import (
    CHAT,
    MeasuredReply,
    Message,
    ReplyError,
    chat_body,
    check_status,
    first_model,
    headers_for,
    words,
)

_TIMEOUT_S = (10, 600)  # To connect, and between two reads.
_RUN = secrets.token_hex(8)
_numbers = count()


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


@events.init_command_line_parser.add_listener  # type: ignore[untyped-decorator]
def _add_options(parser: ArgumentParser) -> None:
    add: Any = parser.add_argument
    add("--model", default="", help="The model to ask for. Default: the first in /v1/models")
    add(
        "--api-key",
        default="",
        env_var="LOCUST_API_KEY",
        is_secret=True,
        help="The key to send, as a bearer token",
    )
    add(
        "--context-tokens",
        type=_positive,
        default=3000,
        help="Prompts grow to about this many tokens",
    )
    add("--output-tokens", type=_positive, default=48, help="The tokens in each reply")
    add(
        "--documents",
        type=_positive,
        default=24,
        help="The number of documents that RAG users ask about",
    )
    add("--think-time", type=float, default=1.0, help="Mean seconds between a user's requests")
    add(
        "--seed",
        default="",
        help="Runs with the same seed send the same prompts. Default: new prompts, so that the "
        "caches are cold",
    )


class _Chatter(User):
    abstract = True

    def on_start(self) -> None:
        self.options: Namespace = self.environment.parsed_options
        self.seed = self.options.seed or _RUN
        worker = getattr(self.environment.runner, "worker_index", 0)
        self.rng = Random(f"{self.seed} {worker} {next(_numbers)}")
        self.history: list[Message] = []
        self.history_tokens = 0
        self._session = Session()
        self._session.headers.update(headers_for(self.options.api_key))
        self._url = (self.host or "").rstrip("/").removesuffix("/v1")

    def on_stop(self) -> None:
        self._session.close()

    def wait_time(self) -> float:
        return float(max(0, self.options.think_time) * self.rng.uniform(0.5, 1.5))

    def tokens(self, share: float) -> int:
        return max(1, int(share * self.options.context_tokens))

    def shared(self, name: str, share: float) -> str:
        """Text that is the same for all users."""
        return words(f"{self.seed} {name}", self.tokens(share))

    def fresh(self, share: float) -> str:
        return words(self.rng.random(), self.tokens(share))

    def converse(self, system: str, turn_share: float, streamed: bool = True) -> None:
        """Adds a turn to the conversation, or starts a new one if it would not fit."""
        needed = self.tokens(turn_share) + self.options.output_tokens
        if not self.history or self.history_tokens + needed > self.options.context_tokens:
            self.history = [{"role": "system", "content": system}]
        self.history.append({"role": "user", "content": self.fresh(turn_share)})
        if reply := self.ask(self.history, streamed):
            self.history.append({"role": "assistant", "content": reply.text})
            counted = reply.prompt_tokens + reply.output_tokens
            self.history_tokens = counted or sum(m["content"].count(" ") for m in self.history)
        else:
            self.history = []

    def ask(self, messages: list[Message], streamed: bool = True) -> MeasuredReply | None:
        """None if it failed."""
        body = chat_body(self._model, messages, self.options.output_tokens, streamed)
        reply, failure = MeasuredReply(streamed, time.monotonic()), None
        try:
            self._send(body, reply)
        except (ReplyError, RequestException) as error:
            failure = error
        self._report(reply, failure)
        return None if failure else reply

    def _send(self, body: bytes, reply: MeasuredReply) -> None:
        with self._session.post(
            self._url + CHAT, body, stream=True, timeout=_TIMEOUT_S
        ) as response:
            if response.status_code != 200:
                check_status(response.status_code, response.content)
            for data in response.iter_content(None):
                reply.feed(data, time.monotonic())
        reply.end(time.monotonic())

    def _report(self, reply: MeasuredReply, failure: Exception | None) -> None:
        name = type(self).__name__
        self.environment.events.request.fire(
            request_type="POST",
            name=name,
            response_time=1000 * (time.monotonic() - reply.sent_at),
            response_length=reply.prompt_tokens,
            exception=failure,
        )
        if failure:
            return
        row = self.environment.stats.get
        for kind, seconds in (("TTFT", reply.first_token_s), ("TPOT", reply.per_token_s)):
            if seconds is not None:
                row(name, kind).log(1000 * seconds, 0)
        if reply.cached_tokens is not None and reply.prompt_tokens:
            share = reply.cached_tokens / reply.prompt_tokens
            row(name, "HIT").log(100 * share, reply.cached_tokens)

    @cached_property
    def _model(self) -> str:
        """This waits for the first task, since locust logs a traceback if `on_start` raises."""
        return self.options.model or self._find_model()

    def _find_model(self) -> str:
        try:
            response = self._session.get(f"{self._url}/v1/models", timeout=_TIMEOUT_S)
            check_status(response.status_code, response.content)
            return first_model(response.content)
        except (ReplyError, RequestException) as error:
            logging.error(
                "Cannot find the model; check -H and --api-key, or give --model: %s", error
            )
            self.environment.process_exit_code = 1
            runner = self.environment.runner
            (runner.quit if self.options.headless else runner.stop)()
            raise StopUser from error


class Chat(_Chatter):
    """Conversations of several turns under one system prompt."""

    weight = 3

    @task
    def turn(self) -> None:
        self.converse(self.shared("chat", 0.2), turn_share=0.1)


class Rag(_Chatter):
    """Single questions about documents of uneven popularity."""

    weight = 2

    @task
    def question(self) -> None:
        ranks = range(1, self.options.documents + 1)
        [rank] = self.rng.choices(ranks, [rank**-0.7 for rank in ranks])
        text = self.shared(f"document {rank}", 0.7) + self.fresh(0.03)
        system = self.shared("rag", 0.05)
        self.ask([{"role": "system", "content": system}, {"role": "user", "content": text}])


class Agent(_Chatter):
    """Quick steps on a long prompt that keeps growing. Half are not streamed."""

    weight = 2

    def wait_time(self) -> float:
        return super().wait_time() / 4

    @task
    def step(self) -> None:
        self.converse(self.shared("agent", 0.4), turn_share=0.05, streamed=self.rng.random() < 0.5)


class Unique(_Chatter):
    """Prompts that share nothing, so that only the balance of load counts."""

    weight = 1

    @task
    def prompt(self) -> None:
        self.ask([{"role": "user", "content": self.fresh(self.rng.uniform(0.1, 0.6))}])


@events.quitting.add_listener  # type: ignore[untyped-decorator]
def _fail_if_nothing_ran(environment: Environment, **_: object) -> None:
    if not (isinstance(environment.runner, WorkerRunner) or environment.stats.total.num_requests):
        logging.error("No request ended before the run did.")
        environment.process_exit_code = 1


@events.quitting.add_listener  # type: ignore[untyped-decorator]
def _print_hit_rate(environment: Environment, **_: object) -> None:
    """By tokens, as engines count it. The HIT rows weigh all requests alike."""
    stats = environment.stats
    if isinstance(environment.runner, WorkerRunner) or not stats.total.total_content_length:
        return
    hits = [row for (_name, kind), row in stats.entries.items() if kind == "HIT"]
    cached, prompt = sum(row.total_content_length for row in hits), stats.total.total_content_length
    if hits:
        print(f"Hit rate: {cached / prompt:.1%} of {prompt:,} prompt tokens")
    else:
        print("Hit rate: not reported. vLLM needs --enable-prompt-tokens-details.")
