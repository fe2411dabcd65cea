"""Keeps one task on each of a model's sources, and merges what they find."""

import asyncio
import importlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address

from prefixgate.config.elsewhere import KubernetesSettings, split_dns
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.discovery.findings import Findings, Found, url_of
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.tasks import Tasks

_MAX_PAUSE_S = 10


async def follow_name(setting: str, findings: Findings, interval_s: Callable[[], float]) -> None:
    """Report a replica at every address of one DNS name, for as long as this runs."""
    name, port = split_dns(setting)
    while True:
        try:
            found = await _resolve(name, port)
        except OSError as error:  # Resolvers also say "no such name" when they are cut off.
            findings.failed(error.strerror or str(error))
        else:
            findings.recovered()
            findings.report(found)
        await asyncio.sleep(min(interval_s(), _MAX_PAUSE_S))


async def _resolve(name: str, port: int) -> Found:
    entries = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    addresses = {ip_address(entry[4][0]) for entry in entries}
    # A host with an address of each family is one replica, with one cache.
    chosen = {address for address in addresses if address.version == 4} or addresses
    return dict.fromkeys(url_of(address, port) for address in chosen)


async def check_access(model: str, settings: KubernetesSettings) -> None:
    """Raises SettingsError for what waiting cannot cure. The API server itself may be down."""
    try:  # Off the event loop, as it takes most of a second.
        await asyncio.to_thread(importlib.import_module, "kubernetes_asyncio")
    except ImportError as error:
        raise SettingsError(
            f"Model {model}: `kubernetes` needs the extra of that name ({error}). "
            "In prefixgate's checkout, run: pip install '.[kubernetes]'"
        ) from None
    from prefixgate.replicas.discovery.kubernetes import NoAccess, connect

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
    def __init__(self, context: FleetContext, changed: Callable[[], None]) -> None:
        self._context, self._changed = context, changed
        self._urls: tuple[str, ...] = ()
        self._active: dict[str, _Source] = {}  # By the key in the settings.
        self._tasks = Tasks()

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
        task = self._tasks.start(work)
        task.add_done_callback(self._ended)
        return _Source(setting, findings, task)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._context.changes.notify()
