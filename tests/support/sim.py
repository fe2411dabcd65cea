"""The simulated engine on a real socket, in the test's own event loop or as a process."""

import json
import os
import subprocess
import sys
from collections import deque
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from prefixgate.replicas.sim.flags import Faults, parse_flags
from prefixgate.replicas.sim.http import HttpExchange
from prefixgate.replicas.sim.server import Server
from prefixgate.replicas.tokenizer_files import tokenizer_folder

MODEL = "sim-model"
TOKENIZER = tokenizer_folder("sim")
BOS, BOS_ID, EOS_ID = "<|bos|>", 1, 2
COMMAND = [sys.executable, "-m", "prefixgate.replicas.sim", "serve"]
# Later flags win, so a test can change any of these.
DEFAULTS = [
    *("--port", "0", "--sim-speed", "inf"),
    *("--enable-prompt-tokens-details", "--enable-scale-out"),
]
TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")


@dataclass
class Received:
    path: str
    headers: dict[str, str]  # Names are in lower case.
    body: bytes
    exchange: HttpExchange

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def cancelled(self):
        """The client closed the connection before the reply was whole."""
        return self.exchange.client_left


class Sim(Server):
    """`received` holds the last 2,000 requests, and `requests` those of them that generate."""

    def __init__(self, flags):
        super().__init__(flags, self._exit)
        self.model = flags.served_model_name[0]
        self.received = deque(maxlen=2000)
        self.exit_code = None
        self.url = self.port = None

    @property
    def requests(self):
        return [request for request in self.received if request.path in GENERATING]

    @property
    def in_flight(self):
        return len(self.inference.open_replies)

    def fault(self, **faults):
        """Takes the fields of POST /sim/faults. With none, it heals."""
        self.set_faults(msgspec.convert(faults, Faults))

    def handle(self, exchange):
        path = exchange.target.partition("?")[0]
        self.received.append(Received(path, exchange.headers, exchange.body, exchange))
        super().handle(exchange)

    def _exit(self, code):
        self.exit_code = code
        self.stop()


@asynccontextmanager
async def sim_engine(*flags, model=MODEL):
    """It has no delay, unless `flags` give a `--sim-speed`. `stop()` is as good as a kill."""
    sim = Sim(parse_flags(["serve", model, *DEFAULTS, *map(str, flags)]))
    sim.port = await sim.start()
    sim.url = f"http://127.0.0.1:{sim.port}"
    try:
        yield sim
    finally:
        sim.stop()


@dataclass
class SimProcess:
    url: str
    process: subprocess.Popen
    output: str  # What it printed before it listened.
    model: str
    tokenizer: Path = TOKENIZER


@contextmanager
def sim_process(*flags, model=MODEL, env=None):
    """`sim_engine` in a process of its own, for blocking clients and for signals."""
    command = [*COMMAND, model, *DEFAULTS, *map(str, flags)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env={**os.environ, **(env or {})}, **options) as process:
        try:
            output = ""
            while not (line := process.stdout.readline()).startswith("Listening on "):
                assert line, f"the simulated engine exited:\n{output}"
                output += line
            yield SimProcess(line.split()[-1], process, output, model)
        finally:
            process.kill()
