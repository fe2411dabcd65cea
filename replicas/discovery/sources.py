"""Keeps one task on each of a model's sources, and merges what they find."""

import asyncio
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from prefixgate.config.discovery import KubernetesSettings
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.discovery.dns import follow_name
from prefixgate.replicas.discovery.findings import Findings, Found
from prefixgate.replicas.tasks import spawn
from prefixgate.replicas.writer import Context


async def check_access(model: str, settings: KubernetesSettings) -> None:
    """Raises SettingsError for what waiting cannot cure. The API server itself may be down."""
    try:  # Off the event loop, as it takes most of a second.
        await asyncio.to_thread(importlib.import_module, "kubernetes_asyncio")
    except ImportError as error:
        raise SettingsError(
            f"Model {model}: `kubernetes` needs the extra of that name ({error}). "
            "In prefixgate's checkout, run: pip install '.[kubernetes]'"
        ) from None
    from prefixgate.replicas.discovery.cluster import NoAccess, connect

    try:
        await (await connect(settings)).client.close()
    except NoAccess as error:
        raise SettingsError(f"Model {model}: {error}.") from None


@dataclass(slots=True, frozen=True)
class _Source:
    setting: KubernetesSettings | str
    findings: Findings
    task: asyncio.Task[None]


class Sources:
    def __init__(self, context: Context, changed: Callable[[], None]) -> None:
        self._context, self._changed = context, changed
        self._urls: tuple[str, ...] = ()
        self._active: dict[str, _Source] = {}  # By the key in the settings.
        self._tasks: set[asyncio.Task[None]] = set()  # With those that are closing their sockets.

    def follow(self, model: ModelSettings | None) -> None:
        """A source that is replaced hands its replicas on, until the new one has answered."""
        self._urls = model.urls if model else ()
        wanted = {"dns": model.dns, "kubernetes": model.kubernetes} if model else {}
        before, self._active = self._active, {}
        for key, setting in wanted.items():
            old = before.get(key)
            if old and old.setting == setting:
                self._active[key] = before.pop(key)
            elif setting:
                self._active[key] = self._start(setting, old.findings.found if old else {})
        for source in before.values():
            source.task.cancel()

    @property
    def found(self) -> Found:
        discovered = (source.findings.found.items() for source in self._active.values())
        return {url: pod for each in discovered for url, pod in each} | dict.fromkeys(self._urls)

    @property
    def pending(self) -> bool:
        """A source has yet to give its first answer."""
        return not all(source.findings.answered for source in self._active.values())

    @property
    def running(self) -> bool:
        return bool(self._tasks)

    async def finished(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _start(self, setting: KubernetesSettings | str, inherited: Found) -> _Source:
        if isinstance(setting, str):
            findings = Findings(f"The name {setting}", inherited, self._changed)
            work = follow_name(setting, findings, lambda: self._context.settings.health.interval_s)
        else:
            from prefixgate.replicas.discovery.kubernetes import follow_service

            findings = Findings(f"The Service {setting.service}", inherited, self._changed)
            work = follow_service(setting, findings)
        task = spawn(work, "discovery")
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return _Source(setting, findings, task)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._context.changes.notify()
