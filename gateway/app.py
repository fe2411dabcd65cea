"""Wires the parts together, and starts and stops them in order. It listens on no port."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Self

from prefixgate.config.changes import check_change
from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.metrics import Metrics
from prefixgate.gateway.pipeline.pipeline import Pipeline, model_removed, shutting_down
from prefixgate.gateway.pipeline.pool import Pool, PoolSettings
from prefixgate.gateway.pipeline.pools import Pools
from prefixgate.gateway.pipeline.recorder import Recorder
from prefixgate.gateway.pipeline.retries import Retries
from prefixgate.gateway.reloading import Reloader, Source
from prefixgate.gateway.tokenlog.writer import TokenLog
from prefixgate.gateway.tracing.switch import Tracing
from prefixgate.replicas.fleet import Fleet

_LAST_LOOK_UPS_S = 5
_LAST_REPLIES_S = 2


class Gateway:
    """`async with Gateway(settings)` starts the replicas, and leaves none behind."""

    def __init__(self, settings: Settings, source: Source | None = None) -> None:
        self.settings = settings
        self.draining = False
        self.pools = Pools()
        self.fleet = Fleet(settings, self.pools)
        self.token_log = TokenLog(settings.token_log)
        self.reloader = Reloader(source, self.apply, self.fleet)
        self.metrics = Metrics(self.pools, self.token_log, self.reloader)
        self._retries = Retries(self.fleet)
        self.recorder = Recorder(self.token_log, self.metrics, enabled=settings.token_log.enabled)
        self.pipeline = Pipeline(settings, self.pools, self._retries, self.recorder)
        self.tracing = Tracing()
        self.on_settings: list[Callable[[Settings], None]] = []  # Told of each that is applied.
        self._tasks: list[asyncio.Task[None]] = []
        self._hurrying: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self.tracing.configure(self.settings.tracing)
            for loaded in await self._load_models(self.settings):
                self.pools.by_name[loaded.model.name] = Pool(loaded)
            await self.fleet.start()
        except BaseException:
            await self._stop()
            raise
        chores = (self._keep_sweeping(), self.reloader.watch(), self.metrics.watch())
        self._tasks = [*map(asyncio.create_task, chores)]
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._stop()

    @property
    def ready(self) -> bool:
        return self.pools.ready and not self.draining

    async def until_ready(self) -> None:
        while not self.pools.ready:
            await self.pools.changed.wait()

    async def apply(self, settings: Settings) -> None:
        """Adopts new settings whole, or raises SettingsError and changes nothing. One at a time."""
        if self.draining:
            raise SettingsError("the gateway is stopping.")
        check_change(self.settings, settings)
        models = {loaded.model.name: loaded for loaded in await self._load_models(settings)}
        pools = self.pools
        # The fleet announces replicas as it accepts them, so their pools must be there first.
        pools.joining = set(models)
        for name in models.keys() - pools.by_name.keys():
            pools.by_name[name] = Pool(models[name])
            pools.by_name[name].retired = True
        try:
            await self._apply_to_log_and_fleet(settings)
            self.recorder.flush()
            self.settings = self.pipeline.settings = settings
            self.recorder.enabled = settings.token_log.enabled
            for follow in self.on_settings:
                follow(settings)
            for name, pool in list(pools.by_name.items()):
                if name in models:
                    pool.configure(models[name])
                else:
                    pool.retired = True
                    pool.dispatcher.refuse_waiting(model_removed(pool))
            # Clients see the models in the settings' order.
            pools.by_name = {name: pools.by_name[name] for name in models} | pools.by_name
        finally:
            pools.joining = set()
            pools.announce()

    async def drain(self) -> None:
        """Takes no new requests, and waits up to `drain_timeout_s` for the open ones."""
        self.draining = True
        for pool in self.pools.by_name.values():
            if not pool.routable():
                pool.dispatcher.refuse_waiting(shutting_down())
        await self._until_idle(self.settings.health.drain_timeout_s)

    def hurry(self) -> None:
        """Cuts a drain or a stop short: open requests get an error, and replicas no grace."""
        self.pipeline.cut_off()
        self._hurrying = self._hurrying or asyncio.create_task(self.fleet.stop(now=True))

    async def _load_models(self, settings: Settings) -> list[PoolSettings]:
        return [
            await asyncio.to_thread(
                PoolSettings.load,
                model,
                settings.routing_for(model),
                self.pools.by_name.get(model.name),
            )
            for model in settings.models
        ]

    async def _apply_to_log_and_fleet(self, settings: Settings) -> None:
        self.recorder.flush()
        self.token_log.configure(settings.token_log)
        try:
            await self.tracing.configure(settings.tracing)
            await self.fleet.apply(settings)
        except SettingsError:
            await self.tracing.configure(self.settings.tracing)
            self.token_log.configure(self.settings.token_log)
            raise

    async def _until_idle(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.pipeline.idle.wait()

    async def _stop(self) -> None:
        self.draining = True
        try:
            self.pipeline.cut_off()
            await self._until_idle(_LAST_REPLIES_S)
            self.recorder.flush()
            await self.recorder.late_ids.close(0 if self._hurrying else _LAST_LOOK_UPS_S)
        finally:
            for task in self._tasks:
                task.cancel()
            self.reloader.close()
            self.metrics.replicas.close()
            self._retries.crashes.close()
            for pool in self.pools.by_name.values():
                pool.close()
            self.recorder.flush()
            self.token_log.close()
            await self.fleet.stop()
            await self.tracing.close()

    async def _keep_sweeping(self) -> None:
        while True:
            stall_s = self.settings.health.stall_s
            await asyncio.sleep(min(stall_s / 4, 1))
            for member in self.pools.members():
                member.sweep(stall_s)
