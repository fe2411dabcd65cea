"""A seeded storm that mixes the gateway's features with faults, at any moment.

Each round gives one or two orders and strikes with one or two faults, all within a moment of each
other, while clients keep sending. Then it waits for the gateway to settle, and compares what it
finds with a ledger of the orders. An order that got no answer may or may not have taken effect, so
the ledger allows both outcomes until it has seen one.

To add a feature, put it into `Site.settings`, give it an order in `Operator`, and check it in
`Storm.verify`.
"""

import asyncio
import json
import signal
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random
from time import monotonic

import aiohttp
import psutil

from benchmarks.bench.engines import SIMULATED
from benchmarks.bench.processes import HOST, BenchError, free_ports, running
from prefixgate.loadtest.client.reply import words
from tests.chaos import stand_ins
from tests.chaos.episodes import Agents
from tests.chaos.stage import AS_ADMIN, Finding, admin_settings, comes_true, session

MODELS = ("launched", "listed", "stops", "sleeps", "scales")
LAUNCHED, LISTED, STOPS, SLEEPS, SCALES = MODELS
ADAPTER = "poet"
RATE = 20  # Requests a minute for the key that has a quota.
TIME_LIMIT_S = 120  # For a request to end, and for the gateway to settle.
PROMPTS = [words(number, 150) for number in range(4)]
NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_ONCE = {"Connection": "close"}


class Site:
    """The gateway's processes, and the engines that it does not launch."""

    def __init__(self, folder, stack, http):
        self.folder, self.http = folder, http
        port, admin_port, *engine_ports = free_ports(6)
        self._server = {"port": port, "admin_port": admin_port, "workers": 2}
        self.url, self.admin_url = f"http://{HOST}:{port}", f"http://{HOST}:{admin_port}"
        self.reference, *self.listed = (f"http://{HOST}:{each}" for each in engine_ports)
        self.gateway, self.engines, self.revision = None, {}, 0
        self._stack, self._serials = stack, count()
        (folder / "adapter").mkdir()
        for url in (self.reference, *self.listed):
            self.start_engine(url)

    def settings(self):
        sim = {"engine": "sim", "control": True, "replicas": 1}
        keys = [{"key": "free"}, {"key": "limited", "name": "limited", "requests_per_minute": RATE}]
        return {
            "server": {**self._server, **admin_settings(self.folder), "api_keys": keys},
            "health": {
                "interval_s": 0.25,
                "stall_s": 10,
                "drain_timeout_s": 10,
                "update_timeout_s": 4,
                "log_dir": str(self.folder / "replicas"),
            },
            "routing": {
                "queue_timeout_s": 30,
                "reuse_weight": 8 + self.revision % 2,
                "protect_sessions": self.revision % 3 < 2,
            },
            "token_log": {"path": str(self.folder / "tokens.jsonl")},
            "usage": {"path": str(self.folder / "usage.db")},
            "models": [
                {
                    **sim,
                    "name": LAUNCHED,
                    "replicas": 2,
                    "exact_turns": True,
                    "speculation": "suffix",
                    "args": ["--data-parallel-size", "2"],
                    "prefill": {"replicas": 1, "split": "always"},
                    "cache": {"host_mb": 256, "disk": str(self.folder / "kv")},
                },
                {
                    "name": LISTED,
                    "urls": self.listed,
                    "exact_turns": True,
                    "tokenizer": "sim",
                    "control": True,
                    "adapters": {ADAPTER: str(self.folder / "adapter")},
                },
                {**sim, "name": STOPS, "idle": {"after_s": 1, "action": "stop"}},
                {**sim, "name": SLEEPS, "idle": {"after_s": 1, "action": "sleep"}},
                {
                    **sim,
                    "name": SCALES,
                    "replicas": {"min": 1, "max": 3, "shrink_after_s": 2},
                    "args": ["--max-num-seqs", "1", "--sim-speed", "1"],
                },
                *stand_ins.models(),
            ],
        }

    def save_settings(self):
        (draft := self.folder / "draft").write_text(json.dumps(self.settings()))
        return draft.replace(self.folder / "prefixgate.yaml")

    def start_engine(self, url):
        port = url.rpartition(":")[2]
        command = [*SIMULATED, "serve", LISTED, "--port", port]
        command += ["--enable-lora", "--enable-scale-out"]
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        self.engines[url] = self._run(command, "engine", env)

    async def start_gateway(self, *flags):
        command = [sys.executable, "-m", "prefixgate", "serve", str(self.save_settings()), *flags]
        program = self._run(command, "gateway", {})

        async def listens():
            ended = program.process.poll() is not None
            return ended or "Listening on" in program.output.read_text(errors="replace")

        await comes_true(listens, TIME_LIMIT_S)
        if program.process.poll() is None:
            self.gateway = program
        elif not flags:  # A take-over may fail beside a fault, and the old gateway then goes on.
            raise BenchError(f"the gateway did not start:\n{program.output.read_text()[-2000:]}")

    async def stop_gateway(self):
        self.gateway.process.terminate()
        await asyncio.to_thread(self.gateway.process.wait, TIME_LIMIT_S)

    async def admin(self, method, route, **body):
        """The status and the JSON. The status is None if no answer came."""
        with suppress(*NETWORK_ERRORS):
            async with self.http.request(
                method, self.admin_url + route, json=body or None, headers=AS_ADMIN | _ONCE
            ) as reply:
                return reply.status, await reply.json()
        return None, None

    async def replicas(self, model=None):
        status, listed = await self.admin("GET", "/admin/replicas")
        return [each for each in listed if model in (None, each["model"])] if status == 200 else []

    async def is_ready(self, model):
        with suppress(*NETWORK_ERRORS):
            async with self.http.get(f"{self.url}/ready?model={model}", headers=_ONCE) as reply:
                return reply.status == 200
        return None

    def outputs(self):
        return [each.read_text(errors="replace") for each in self.folder.glob("gateway-*.log")]

    def scalings(self):
        """How often the model that scales has grown, and how often it has shrunk."""
        return ["".join(self.outputs()).count(it) for it in ("so it grows", f"{SCALES} shrinks")]

    def exceptions(self):
        return [it.partition("Traceback")[2][:2000] for it in self.outputs() if "Traceback" in it]

    def _run(self, command, name, env):
        output = self.folder / f"{name}-{next(self._serials)}.log"
        return self._stack.enter_context(running(command, output, env))


@dataclass
class Expected:
    """The ledger of one model. A set with two members is an order that got no answer."""

    paused: set = field(default_factory=lambda: {False})
    weights: set = field(default_factory=lambda: {"default"})
    drained: dict = field(default_factory=dict)  # By replica's id, a set likewise.
    # Each version that replies may show, and the time from which new requests must not get it.
    until: dict = field(default_factory=lambda: {"default": float("inf")})

    def may_get(self, version):
        self.weights.add(version)
        self.until[version] = float("inf")

    def has(self, version):
        self.weights = {version}
        for other, moment in self.until.items():
            self.until[other] = min(moment, monotonic()) if other != version else float("inf")


class Operator:
    """Gives orders, and notes in the ledger what each may have done."""

    def __init__(self, site, random):
        self.site, self.random = site, random
        self.ledger = {model: Expected() for model in MODELS}
        self.sources = {"default": None}  # For each version, its path or its transfer's part.

    async def pause(self, model):
        expected = self.ledger[model]
        pausing = expected.paused == {False}
        expected.paused = {False, True}
        body = {"mode": self.random.choice(["keep", "wait"])} if pausing else {}
        operation = self.random.choice(["pause", "sleep"]) if pausing else "resume"
        if await self._order(operation, model, **body) in (200, 502):
            expected.paused = {pausing}

    async def drain(self, model):
        """Drains the last decoder of a model that has several, or brings it back."""
        decoders = [each for each in await self.site.replicas(model) if each["role"] != "prefill"]
        if len(decoders) < 2 or model == SCALES:  # Its ids come and go, which no ledger can follow.
            return await self.reset_cache(model)
        drained, name = self.ledger[model].drained, max(each["id"] for each in decoders)
        draining = drained.get(name, {False}) == {False}
        drained[name] = {False, True}
        path = f"/admin/replicas/{name}/{'drain' if draining else 'restart'}?force"
        if (await self.site.admin("POST", path))[0] == 200:
            drained[name] = {draining}
        return None

    async def reset_cache(self, model):
        await self._order("reset-cache", model)

    async def load_weights(self, model):
        (path := self.site.folder / (version := f"v{len(self.sources)}")).mkdir()
        self.sources[version] = str(path)
        await self._update(model, version, "weights/reload", path=str(path))

    async def transfer(self, model, finish=True):
        version = f"v{len(self.sources)}"
        self.sources[version] = part = {"names": [version]}
        for step, body in (("start", {}), ("update", {"update_info": part})):
            if await self._order(f"weights/{step}", model, **body) not in (200, 502):
                return
            await asyncio.sleep(self.random.random() / 5)
        if finish:
            await self._update(model, version, "weights/finish")

    async def transfer_as_a_trainer(self, model):
        version, base = f"v{len(self.sources)}", f"/models/{model}"
        self.sources[version] = part = {"names": [version]}
        for path, body in (("start_weight_update", {}), ("update_weights", {"update_info": part})):
            if (await self.site.admin("POST", f"{base}/{path}", **body))[0] not in (200, 502):
                return
        self.ledger[model].may_get(version)
        path = f"{base}/finish_weight_update"
        if (await self.site.admin("POST", path, weight_version=version))[0] == 200:
            self.ledger[model].has(version)

    async def abandon_transfer(self, model):
        await self.transfer(model, finish=False)

    async def _update(self, model, version, operation, **body):
        self.ledger[model].may_get(version)
        path = f"/admin/{operation}"
        _, answer = await self.site.admin("POST", path, model=model, version=version, **body)
        if answer and answer.get("weights") == version:
            self.ledger[model].has(version)

    async def _order(self, operation, model, **body):
        return (await self.site.admin("POST", f"/admin/{operation}", model=model, **body))[0]


ORDERS = [
    *[Operator.pause, Operator.drain, Operator.load_weights] * 2,
    *(Operator.reset_cache, Operator.transfer, Operator.abandon_transfer),
    Operator.transfer_as_a_trainer,
]


class Faults:
    def __init__(self, site, operator, random):
        self.site, self.operator, self.random = site, operator, random
        self.cores_lost = []  # When. Each loss may cost the last second of the keys' debts.
        self.excused = []  # The periods in which requests may fail, since their relay has gone.

    async def kill_replica(self):
        if url := self.random.choice([None, None, *self.site.listed[:2]]):
            self.site.engines[url].process.kill()
            await asyncio.sleep(0.5)  # No engine starts sooner, and this spans a health check.
            self.site.start_engine(url)
        elif process := await self._replica():
            self._signal(process, signal.SIGKILL)

    async def freeze_replica(self):
        listed = psutil.Process(self.site.engines[self.random.choice(self.site.listed)].process.pid)
        await self._freeze(self.random.choice([listed, await self._replica()]), 3)

    async def kill_core(self):
        self.cores_lost.append(monotonic())
        self._signal(await self._process("core"), signal.SIGKILL)

    async def freeze_core(self):
        self.cores_lost.append(monotonic())
        await self._freeze(await self._process("core"), 6)

    async def kill_relay(self):
        relay = await self._process("relay")
        self.excused.append((monotonic(), monotonic() + 1))
        self._signal(relay, signal.SIGKILL)

    async def freeze_relay(self):
        await self._freeze(await self._process("relay"), 9)

    async def reload(self):
        self.site.revision += 1
        self.site.save_settings()
        await self.site.admin("POST", "/admin/reload")

    async def take_over(self):
        self.cores_lost.append(monotonic())
        await self.site.start_gateway("--take-over")

    async def restart(self):
        """A model that is launched afresh serves its source, with no pause and no drain."""
        began, launched = monotonic(), [name for name in MODELS if name != LISTED]
        for name in launched:
            self.operator.ledger[name].may_get("default")
        await self.site.stop_gateway()
        await self.site.start_gateway()
        self.excused.append((began, monotonic()))
        for name in launched:  # The round's orders may have come before the restart or after it.
            expected = self.operator.ledger[name]
            expected.may_get("default")
            for possible in (expected.paused, *expected.drained.values()):
                possible.add(False)

    async def _replica(self):
        pids = [each["pid"] for each in await self.site.replicas() if each["pid"]]
        return self._of(self.random.choice(pids)) if pids else None

    async def _process(self, role):
        status, listed = await self.site.admin("GET", "/admin/gateways")
        pids = [each["pid"] for each in listed if each["role"] == role] if status == 200 else []
        return self._of(self.random.choice(pids)) if pids else None

    def _of(self, pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid)
        return None

    def _signal(self, process, number):
        with suppress(psutil.NoSuchProcess):
            if process:
                process.send_signal(number)

    async def _freeze(self, process, longest_s):
        self._signal(process, signal.SIGSTOP)
        try:
            await asyncio.sleep(self.random.uniform(0.2, longest_s))
        finally:
            self._signal(process, signal.SIGCONT)


# A round has at most one of the second kind, since they all replace the gateway's first process.
FAULTS = [
    *[Faults.kill_replica, Faults.kill_core] * 2,
    *(Faults.freeze_replica, Faults.freeze_core, Faults.kill_relay, Faults.freeze_relay),
    Faults.reload,
]
SUCCESSIONS = [Faults.take_over, Faults.take_over, Faults.restart]


@dataclass
class Reply:
    model: str
    prompt: int
    sent_at: float
    ended_at: float = 0
    status: object = None  # Or `broken`, or `unended`.
    text: str = ""
    error: str = ""
    weights: str = ""  # As the reply names them.
    makers: set = field(default_factory=set)  # Those of them that made any of its text.


async def ask(site, model, prompt, *, stream=False, key="free"):
    reply = Reply(model, prompt, monotonic())
    body = {"model": model, "prompt": PROMPTS[prompt], "max_tokens": 24, "temperature": 0}
    try:
        async with (
            asyncio.timeout(TIME_LIMIT_S),
            site.http.post(
                f"{site.url}/v1/completions",
                json=body | {"stream": stream, "ignore_eos": True},
                headers={"x-api-key": key} | _ONCE,
            ) as response,
        ):
            reply.status, content = response.status, await response.text()
            reply.weights = response.headers.get("x-prefixgate-weights", "")
    except TimeoutError:
        reply.status = "unended"
    except NETWORK_ERRORS:
        reply.status = "broken"
    reply.ended_at = monotonic()
    if reply.status == 200:
        _read(reply, content.split("\n") if stream else [f"data: {content}"])
    elif reply.status == 503:
        reply.error = json.loads(content)["error"]["message"]
    return reply


def _read(reply, lines):
    for line in lines:
        if line.startswith(": x-prefixgate-weights: "):
            reply.weights = line.rpartition(" ")[2]
        elif line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            reply.status = "broken" if "error" in event else reply.status
            text = "".join(choice["text"] for choice in event.get("choices", ()))
            reply.text += text
            versions = reply.weights.split(",")
            reply.makers.update(versions if len(lines) == 1 else versions[-1:] if text else ())


class Storm:
    def __init__(self, site, seed, say):
        self.site, self.random, self.say = site, Random(seed), say
        self.operator = Operator(site, Random(seed + 1))
        self.faults = Faults(site, self.operator, Random(seed + 2))
        self.events, self.replies, self.limited = Counter(), [], []
        self.forgotten, self.lies, self.stale = [], [], []
        self.stuck_models = 0
        self._open, self._paused_rounds = set(), Counter()

    async def send(self, random):
        """The idle models are asked so seldom that they go idle in between.

        The model that scales gets more than one replica can serve, for a quarter of the time.
        """
        models = [LAUNCHED] * 30 + [LISTED] * 20 + [ADAPTER] * 10 + [STOPS, SLEEPS]
        for beat in count():
            options = {"stream": random.random() < 0.5}
            if beat % 240 < 60 or beat % 20 == 0:
                self._start(self.replies, SCALES, random.randrange(4), **options)
            self._start(self.replies, random.choice(models), random.randrange(4), **options)
            self._start(self.limited, LISTED, 0, key="limited")
            await asyncio.sleep(0.1)

    def _start(self, results, model, prompt, **options):
        async def request():
            results.append(reply := await ask(self.site, model, prompt, **options))
            self._check_version(reply)

        self._open.add(task := asyncio.create_task(request()))
        task.add_done_callback(self._open.discard)

    def _check_version(self, reply):
        until = self.operator.ledger[LISTED if reply.model == ADAPTER else reply.model].until
        if any(reply.sent_at > until.get(version, 0) for version in reply.makers):
            self.stale.append(f"{reply.model} answered with {reply.weights}")

    async def round(self):
        random = self.random
        orders = [(random.choice(ORDERS), model) for model in random.sample(MODELS, 2)]
        orders = orders[: random.randint(1, 2)]
        faults = random.sample(FAULTS, random.randint(1, 2))
        if random.random() < 0.3:
            faults[0] = random.choice(SUCCESSIONS)
        names = [order.__name__ for order, _ in orders] + [fault.__name__ for fault in faults]
        self.events.update(names)
        self.say(f"{self.events.total()}: {', '.join(names)} ({', '.join(m for _, m in orders)})")

        async def after(seconds, event, *arguments):
            await asyncio.sleep(seconds)
            await event(*arguments)

        # A succession takes about a second to begin, so the other events are spread over that.
        spread_s = 1.5 if faults[0] in SUCCESSIONS else random.choice([0.02, 0.3])
        await asyncio.gather(
            *(after(random.random() * spread_s, it, self.operator, name) for it, name in orders),
            *(after(random.random() * min(spread_s, 0.3), it, self.faults) for it in faults),
        )
        await asyncio.gather(*map(self.verify, MODELS))

    async def verify(self, model):
        """Wait for the model to settle, compare it with the ledger, and leave it able to serve."""
        site, expected = self.site, self.operator.ledger[model]
        seen = await self._settled(model)
        paused = any("until `prefixgate" in (each["problem"] or "") for each in seen["replicas"])
        paused |= seen["held"] and not any(map(_can_serve, seen["replicas"]))
        drained = {it["id"]: "It was drained" in (it["problem"] or "") for it in seen["replicas"]}
        asleep = all(each["state"] == "stopped" for each in seen["replicas"])  # It shows no pause.
        found = [("weights", seen["weights"], expected.weights)]
        found += [] if asleep else [("a pause", paused, expected.paused)]
        found += [(name, it, expected.drained.get(name, {False})) for name, it in drained.items()]
        for what, value, possible in found:
            if value not in possible:
                self.forgotten.append(f"{model}: {what} is {value}, not one of {possible}")
        expected.has(seen["weights"])
        expected.drained = {name: {value} for name, value in drained.items()}
        expected.paused = expected.paused if asleep else {paused}

        # A pause lasts for a round or two, so that the requests which it holds end in time.
        if len(expected.paused) > 1 or (True in expected.paused and self._pause_is_over(model)):
            await site.admin("POST", "/admin/resume", model=model)
            expected.paused, seen = {False}, await self._settled(model)
        await self._check_readiness(model, seen, paused=True in expected.paused)
        if any("Only a trainer" in (each["problem"] or "") for each in seen["replicas"]) or (
            model in (STOPS, SLEEPS, SCALES)
            and isinstance(self.operator.sources[seen["weights"]], dict)
        ):
            await self.operator.load_weights(model)

    def _pause_is_over(self, model):
        self._paused_rounds[model] = rounds = (self._paused_rounds[model] + 1) % 2
        return not rounds

    async def _check_readiness(self, model, seen, *, paused):
        ready = await self.site.is_ready(model)
        if ready and not paused:
            self.replies.append(reply := await ask(self.site, model, 0))
            self._check_version(reply)
            if reply.status != 200:
                self.lies.append(f"{model} was ready, and answered {reply.status}")
        elif not ready and (paused or any(map(_can_serve, seen["replicas"]))):
            self.lies.append(f"{model} was not ready, with {seen}")
        self.stuck_models += not ready

    async def _settled(self, model):
        """Its status, once it has stood still for a second with nothing on its way."""
        seen, since = None, monotonic()

        async def stands_still():
            nonlocal seen, since
            code, status = await self.site.admin("GET", "/admin/status")
            now = _view_of(model, status) if code == 200 else None
            if now is None or _shape(now) != _shape(seen) or any(map(_is_moving, now["replicas"])):
                since = monotonic()
            seen = now
            return monotonic() - since > 1

        if not await comes_true(stands_still, TIME_LIMIT_S):
            raise BenchError(f"{model} did not settle within {TIME_LIMIT_S} s: {seen}")
        return seen

    async def until_scaled(self):
        """A short storm may have paused or restarted the model each time before it could shrink."""
        await self.site.admin("POST", "/admin/resume", model=SCALES)

        async def has_scaled():
            return all(self.site.scalings())

        await comes_true(has_scaled, TIME_LIMIT_S / 2)

    async def finish(self):
        for model in MODELS:
            await self.site.admin("POST", "/admin/resume", model=model)
        await asyncio.gather(*self._open)


def _view_of(model, status):
    """None while a relay is missing."""
    fields = "id", "state", "problem", "role"
    replicas = [each for each in status["replicas"] if each["model"] == model]
    [shown] = [each for each in status["models"] if each["name"] == model]
    view = {"weights": shown["weights"], "held": shown["held"]}
    view["replicas"] = [{name: each[name] for name in fields} for each in replicas]
    return view if sum(each["role"] == "relay" for each in status["gateways"]) == 2 else None


def _shape(view):
    return view and (view["weights"], [each["id"] for each in view["replicas"]])


def _is_moving(replica):
    problem = replica["problem"] or ""
    if replica["state"] in ("starting", "draining", "failed") or "are updated" in problem:
        return True
    lasting = "until `prefixgate", "Only a trainer", "It is idle", "is stopped until"
    return replica["state"] not in ("ready", "failing") and not any(it in problem for it in lasting)


def _can_serve(replica):
    problem = replica["problem"] or ""
    idle = ("It is idle" in problem or "until it is needed" in problem) and "trainer" not in problem
    return replica["role"] != "prefill" and (replica["state"] in ("ready", "failing") or idle)


async def _wrong_texts(site, sources, replies):
    """Compares each reply with that of an engine which has no faults, and the same weights."""

    async def call(path, body):
        async with site.http.post(site.reference + path, json=body, raise_for_status=True) as reply:
            return await reply.text()

    adapter = {"lora_name": ADAPTER, "lora_path": str(site.folder / "adapter")}
    await call("/v1/load_lora_adapter", adapter)
    wrong = []
    for version, source in sources.items():
        if isinstance(source, str):
            load = {"method": "reload_weights", "kwargs": {"weights_path": source}}
            await call("/collective_rpc", load)
        elif source:
            await call("/start_weight_update", {})
            await call("/update_weights", {"update_info": source})
            await call("/finish_weight_update", {})
        texts = {}
        for reply in (each for each in replies if each.weights == version):
            name = ADAPTER if reply.model == ADAPTER else LISTED
            if (key := (name, reply.prompt)) not in texts:
                body = {"model": name, "prompt": PROMPTS[reply.prompt], "max_tokens": 24}
                answer = await call(
                    "/v1/completions", body | {"temperature": 0, "ignore_eos": True}
                )
                texts[key] = json.loads(answer)["choices"][0]["text"]
            if reply.text != texts[key]:
                wrong.append(f"{reply.model} gave another text than {version} does")
    return wrong


def _largest_excess(replies, cores_lost):
    """How far the key ever got beyond its quota, in requests. A lost core forgives it two."""
    admitted = [(each.sent_at, 1) for each in replies if each.status == 200]
    debt = largest = last = 0
    for moment, amount in sorted(admitted + [(moment, -2) for moment in cores_lost]):
        debt, last = max(max(debt - (moment - last) * RATE / 60, 0) + amount, 0), moment
        largest = max(largest, debt - RATE)
    return largest


def _finding(text, problems):
    shown = "; ".join(f"{number} x {each}" for each, number in Counter(problems).most_common(8))
    return Finding(not problems, f"{text}: but {shown}" if problems else text)


async def mixed(folder, events, seed, say):
    with ExitStack() as stack:
        async with session() as http:
            site = Site(folder, stack, http)
            await site.start_gateway()
            storm = Storm(site, seed, say)
            await asyncio.gather(*map(storm.verify, MODELS))
            others = stand_ins.StandIns(site)
            sending = [asyncio.create_task(it.send(Random(seed))) for it in (storm, others)]
            agents = Agents(site, TIME_LIMIT_S)
            sending += map(asyncio.create_task, map(agents.play, (LAUNCHED, LISTED, ADAPTER)))
            try:
                while storm.events.total() < events:
                    await storm.round()
                await storm.until_scaled()
            finally:
                for task in sending:
                    task.cancel()
            await storm.finish()
            of_stand_ins = await others.findings()
            replies = storm.replies + storm.limited
            served = [each for each in replies if each.status == 200]
            wrong = await _wrong_texts(site, storm.operator.sources, served)
        await site.stop_gateway()

    def is_excused(reply):
        return any(reply.sent_at <= b and a <= reply.ended_at for a, b in storm.faults.excused)

    endings = Counter(each.error or each.status for each in replies if not is_excused(each))
    excess = _largest_excess(storm.limited, storm.faults.cores_lost)
    refused = sum(each.status == 429 for each in storm.limited)
    say(f"Events: {dict(storm.events)}.")
    say(f"Endings, apart from requests beside a killed relay or a restart: {dict(endings)}.")
    grew, shrank = site.scalings()
    return [
        Finding(grew > 0 and shrank > 0, f"a model grew {grew} times, and shrank {shrank} times"),
        _finding(f"none of {len(served):,} replies came from stale weights", storm.stale + wrong),
        _finding(f"no order was forgotten in {storm.events.total()} events", storm.forgotten),
        Finding(
            refused > 0 and excess <= 2,
            f"a key of {RATE} requests a minute was refused {refused:,} times, and was at most "
            f"{excess:.1f} requests over",
        ),
        _finding(
            f"all of {len(replies):,} requests ended",
            [f"one for {each.model} did not" for each in replies if each.status == "unended"],
        ),
        _finding(f"/ready told the truth, {storm.stuck_models} times of a stuck model", storm.lies),
        *of_stand_ins,
        agents.finding(folder / "tokens.jsonl"),
        _finding("no gateway logged an exception", site.exceptions()),
    ]
