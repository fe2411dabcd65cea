"""The trial's gateway, and requests through it. It opens no port, and its files are temporary."""

import asyncio
import platform
import secrets
import subprocess
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import Any

from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import IdleSettings, ModelSettings
from prefixgate.config.routing import ModelRouting
from prefixgate.config.settings import Settings, TokenLogSettings, UsageSettings
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.records.record import Record
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.errors import Headers, Reply
from prefixgate.gateway.routes import COMPLETIONS
from prefixgate.gateway.runtime.embedded import Gateway
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.replica import Replica, State

REPLICAS = 2

_ANSWER_S = 20


class StepFailed(Exception):
    """A step could not be finished. The message is a sentence."""


async def small_fleet(settings: Settings, model: ModelSettings, files: ExitStack) -> Settings:
    """Return settings for two replicas, which share a GPU if need be. Raises SettingsError."""
    own = apart(settings, replace(model, replicas=REPLICAS), files)
    try:
        await Planner().plan(own)
    except SettingsError:
        if model.gpus_per_replica != 1:
            raise
        return replace(own, models=(replace(own.models[0], gpus_per_replica=1 / REPLICAS),))
    return own


def apart(settings: Settings, model: ModelSettings, files: ExitStack) -> Settings:
    """Return settings for this model alone, which touch nothing of a gateway in service."""
    folder = files.enter_context(TemporaryDirectory(prefix="prefixgate-trial-"))
    small = replace(
        model,
        urls=(),
        dns=None,
        kubernetes=None,
        prefill=None,
        fallback=None,
        canary=None,
        control=False,
        idle=IdleSettings(),
        routing=ModelRouting(),
        cache=replace(model.cache, disk=model.cache.disk and _inside(model.cache.disk, files)),
    )
    return replace(
        settings,
        models=(small,),
        routing=settings.routing_for(model),
        server=replace(settings.server, api_keys=()),
        health=replace(settings.health, log_dir=folder, orphan_s=0),
        token_log=TokenLogSettings(enabled=False),
        usage=UsageSettings(enabled=False),
        cluster=None,
    )


def _inside(disk: str, files: ExitStack) -> str:
    """Keep to the disk that is to be tried, but apart from the cache that it may hold."""
    try:
        (parent := Path(disk).expanduser()).mkdir(parents=True, exist_ok=True)
        return files.enter_context(TemporaryDirectory(prefix="trial-", dir=parent))
    except (OSError, RuntimeError) as error:
        raise SettingsError(f"cache.disk: {disk} cannot be written ({error}).") from None


class _Listener:
    """A sink that drops the reply: the record has all that the trial needs."""

    def __init__(self, on_write: Callable[[], None]) -> None:
        self.committed = False
        self._on_write = on_write

    async def open(self, headers: Headers) -> None:
        self.committed = True

    def write(self, data: bytes) -> None:
        self._on_write()

    async def send(self, reply: Reply) -> None: ...

    async def drain(self) -> None: ...

    async def close(self) -> None: ...


class Harness:
    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self.gateway, self.settings, self.model = gateway, settings, settings.models[0]
        self._records: dict[str, asyncio.Future[Record]] = {}
        gateway.relay.recorder.listeners.append(self._recorded)

    @property
    def replicas(self) -> list[Replica]:
        return list(self.gateway.fleet.replicas.values())

    @property
    def context_tokens(self) -> int:
        limits = (entry.get("max_model_len") for each in self.replicas for entry in each.served)
        return min((limit for limit in limits if isinstance(limit, int)), default=2048)

    async def until(self, condition: Callable[[], object]) -> None:
        await self.gateway.relay.models.changes.until(condition)

    async def all_ready(self) -> None:
        """Raises Failed. A start that is only tried again without its tier leaves no output."""
        began = time()

        def failures() -> list[str]:
            last = ((each.id, each.last_failure) for each in self.replicas)
            return [
                f"Replica {name} did not start. {it.cause}\n{it.output}"
                for name, it in last
                if it and it.output and it.at >= began
            ]

        def ready() -> bool:
            return sum(each.state is State.READY for each in self.replicas) == self.model.replicas

        await self.until(lambda: ready() or failures())
        if not ready():
            raise StepFailed(failures()[0])

    async def complete(
        self,
        prompt: str,
        tokens: int,
        *,
        replica: str | None = None,
        on_write: Callable[[Progress], None] = lambda progress: None,
    ) -> Record:
        """A greedy stream of exactly so many tokens. Raises Failed."""
        fields: dict[str, Any] = {"model": self.model.name, "prompt": prompt, "stream": True}
        fields |= {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body, id_ = Body(dumps(fields)), secrets.token_hex(8)
        progress = Progress(
            Request(
                route=COMPLETIONS, path=COMPLETIONS.path, request_id=id_, body=body, planned=replica
            )
        )
        recorded = self._records[id_] = asyncio.Future[Record]()
        await self.gateway.relay.handler.serve(progress, _Listener(lambda: on_write(progress)))
        if (record := await recorded).error:
            raise StepFailed(f"A request got {record.status}: {record.error}")
        return record

    def _recorded(self, progress: Progress, record: Record) -> None:
        if (waiting := self._records.pop(record.request_id, None)) and not waiting.done():
            waiting.set_result(record)


async def described() -> str:
    """Describe the machine for a bug report, without naming it or its user."""
    gpus = Counter(await _of_each_gpu("name,memory.total,driver_version"))
    listed = "; ".join(f"{count} x {name}" for name, count in gpus.items())
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return f"prefixgate {version('prefixgate')} on {system}. NVIDIA GPUs: {listed or 'none seen'}."


async def used_mib() -> int | None:
    """Return the memory in use on all GPUs together."""
    sizes = [line.removesuffix(" MiB") for line in await _of_each_gpu("memory.used")]
    return sum(map(int, sizes)) if sizes and all(map(str.isdigit, sizes)) else None


async def _of_each_gpu(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        output = await asyncio.to_thread(subprocess.check_output, command, timeout=_ANSWER_S)
        return output.decode(errors="replace").splitlines()
    return []
