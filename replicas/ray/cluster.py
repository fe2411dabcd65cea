"""The core's view of a Ray cluster: which GPUs it holds there, and which more it could get.

The GPU ledger counts both kinds, so fractions, sleep and scaling work as they do on one machine. A
GPU that Ray has yet to give has a provisional name. Once a replica has taken such a name, Ray
chooses the real node and device.
"""

import asyncio
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

from msgspec import msgpack
from msgspec.structs import replace

from prefixgate.config.settings import RaySettings
from prefixgate.replicas.launch.command import NotThisMachine
from prefixgate.replicas.launch.gpus import GpuLedger, Need, host_of
from prefixgate.replicas.ray import wire
from prefixgate.replicas.ray.node import Node
from prefixgate.replicas.ray.orders import (
    NO_ANSWER_YET,
    ClusterView,
    NodeView,
    Reserve,
    Sync,
    gpu_name,
)
from prefixgate.replicas.tasks import Changes, Tasks, first

_log = logging.getLogger(__name__)

_DRIVER = (sys.executable, "-P", "-m", "prefixgate.replicas.ray.driver")
_PROVISIONAL = "?"
_POLL_S = 1.0
_RETRY_S = 2.0
_LOOK_S = 20  # The driver has this long for an answer,
_WORK_S = 75  # and this long if it has actors to start.
_FAREWELL_S = 5
# A node that is stopped for less than this, as for a restart of Ray, keeps its engines.
_LEFT_S = 30
_AVOID_S = 15  # No replica is placed for this long on a node whose agent could not be reached.


class RayUnavailable(Exception):
    """The message says why, for the operator."""


class _DriverProcess:
    """The driver's process, which is started whenever there is none."""

    def __init__(self, address: str, gateway: str, log: Callable[[], Path]) -> None:
        self._arguments, self._log = (address, gateway), log
        self._process: asyncio.subprocess.Process | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    async def ask(self, order: Sync, seconds: float) -> ClusterView:
        """Raises RayUnavailable. The process is ended unless it has answered."""
        address, view = self._arguments[0], None
        try:
            async with asyncio.timeout(seconds):
                process = self._process = self._process or await self._start()
                assert process.stdin is not None
                assert process.stdout is not None
                wire.send(process.stdin, order)
                view = msgpack.decode(await wire.receive(process.stdout), type=ClusterView)
        except TimeoutError:
            raise RayUnavailable(
                f"Ray's head ({address}) did not answer within {seconds:g} s. Check that it runs, "
                "and that this machine has joined it with `ray start`."
            ) from None
        except OSError:
            message = f"The connection to Ray's head ({address}) has ended: see {self._log()}."
            raise RayUnavailable(message) from None
        finally:
            if view is None or view.error:
                await self.end()
        if view.error:
            raise RayUnavailable(f"Ray ({address}) cannot be used. {view.error.rstrip('.')}.")
        return view

    async def _start(self) -> asyncio.subprocess.Process:
        pipe, log = asyncio.subprocess.PIPE, self._log()
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            errors = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError:
            errors = os.open(os.devnull, os.O_WRONLY)
        try:
            return await asyncio.create_subprocess_exec(
                *_DRIVER,
                *self._arguments,
                stdin=pipe,
                stdout=pipe,
                stderr=errors,
                env={"RAY_USAGE_STATS_ENABLED": "0", **os.environ},
                start_new_session=True,  # It is still needed after a Ctrl-C.
            )
        finally:
            os.close(errors)

    async def end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@dataclass(slots=True)
class _Claim:
    """A replica that waits for Ray to place it."""

    amount: float
    placed: asyncio.Future[Node | None]


class RayCluster:
    def __init__(
        self, settings: RaySettings, gateway: str, ledger: GpuLedger, log: Callable[[], Path]
    ) -> None:
        """`gateway` names the actors and agents, so that a successor finds them."""
        self.changes = Changes()
        self.gpus: tuple[str, ...] = ()  # The real ones come first.
        self.spread = True  # Otherwise nodes are filled in turn, which keeps whole ones free.
        self._driver = _DriverProcess(settings.address, gateway, log)
        self._ledger = ledger
        self._view = ClusterView()
        self._failure: str | None = None
        self._real: dict[str, Node] = {}  # Actors hold these GPUs, or our engines are on them.
        self._engines: dict[object, tuple[Node, tuple[str, ...]]] = {}  # Sleeping ones too.
        self._claims: dict[object, _Claim] = {}
        self._watches: dict[Node, asyncio.Task[None]] = {}
        self._stopped_at: dict[str, float] = {}  # By host.
        self._unreachable: dict[str, tuple[float, str]] = {}  # By host: until when, and why.
        self._said: set[str] = set()  # These problems have been logged.
        self._due = asyncio.Event()
        self._tasks, self._watchers = Tasks(), Tasks()

    async def look(self, *, must_answer: bool) -> None:
        """Check that the cluster can be used, and change nothing there. Raises SettingsError."""
        if find_spec("ray") is None:
            raise NotThisMachine("ray: Ray is not installed. Run `pip install 'prefixgate[ray]'`.")
        if not must_answer or self._tasks:
            return
        try:
            self._take_view(await self._driver.ask(Sync(), _LOOK_S))
        except RayUnavailable as error:
            raise NotThisMachine(f"ray: {error}") from None
        nodes = self._view.nodes
        if not any(node.problem in (None, NO_ANSWER_YET.format(node.host)) for node in nodes):
            problems = " ".join(str(node.problem) for node in nodes)
            await self._driver.end()
            raise NotThisMachine(f"ray: no node can be used. {problems}")

    def start(self) -> None:
        """Call once the engines have been adopted, since every other GPU is then given back."""
        if not self._tasks:
            self._tasks.keep_running(self._keep_in_step)

    async def close(self, *, release: bool) -> None:
        """Actors also end with their agents, so `release` only frees the GPUs sooner."""
        await self._tasks.close()
        if release and self._driver.running:
            with suppress(RayUnavailable):
                await self._driver.ask(Sync(keep=[]), _FAREWELL_S)
        await self._driver.end()
        await self._watchers.close()

    # What the supervisors ask.

    def need(self, amount: float) -> Need:
        return Need(amount, self.gpus)

    async def place(self, holder: object, amount: float) -> Node | None:
        """Make the GPUs that `holder` has in the ledger real. None means that it must ask again."""
        if node := self._node_of(self._ledger.held(holder)):
            return node
        claim = self._claims[holder] = _Claim(amount, asyncio.get_running_loop().create_future())
        self._due.set()
        try:
            return await claim.placed
        finally:
            del self._claims[holder]

    def occupy(self, holder: object, node: Node, gpus: tuple[str, ...]) -> None:
        """An engine is on these GPUs until `vacate`, so they are held even while it sleeps."""
        self._engines[holder] = node, gpus
        for gpu in gpus:
            self._real.setdefault(gpu, node)
        self._update()

    def vacate(self, holder: object) -> None:
        self._engines.pop(holder, None)

    def why_no_room(self, amount: float) -> str | None:
        """Say so if a replica would find no node even if all GPUs were free."""
        largest = max((node.gpus for node in self.usable_nodes), default=amount)
        if amount <= largest:
            return None
        if not largest:
            return "No node that can be used has a GPU."
        return f"A replica needs {amount:g} GPUs on one node, and the largest has {largest}."

    def has_left(self, host: str) -> bool:
        """Whether the node was taken out of the cluster on purpose, so its engines must go."""
        return monotonic() - self._stopped_at.get(host, float("inf")) >= _LEFT_S

    @property
    def nodes(self) -> list[NodeView]:
        """The living nodes, as the head last described them, and why any cannot be reached."""
        reasons = {host: reason for host, (_, reason) in self._unreachable.items()}
        return [replace(it, problem=it.problem or reasons.get(it.host)) for it in self._view.nodes]

    @property
    def usable_nodes(self) -> list[NodeView]:
        return [node for node in self._view.nodes if not node.problem]

    @property
    def settled(self) -> bool:
        """The head answers and holds all our GPUs, so `gpus` is all that the cluster offers."""
        return bool(self._view.nodes) and self._real.keys() <= self._view.held.keys()

    @property
    def problems(self) -> list[str]:
        """What the operator should know of the cluster."""
        if self._failure:
            return [f"{self._failure} Running replicas keep serving."]
        found = [node.problem for node in self._view.nodes if node.problem]
        found += [reason for _, reason in self._unreachable.values()]
        unheld = sorted(gpu for gpu in self._real if gpu not in self._view.held)
        if unheld and self._view.nodes:
            found.append(
                f"Engines run on GPUs that Ray does not hold for them: {', '.join(unheld)}. The "
                "gateway reserves those GPUs again once their nodes have joined, unless another "
                "job has taken them."
            )
        return found

    # Keeping Ray in step with the ledger.

    async def _keep_in_step(self) -> None:
        while True:
            self._due.clear()
            holder, reserve = self._next_claim()
            keep = sorted(self._real.keys() & self._in_use())
            slow = reserve or not self._view.held.keys() >= {*keep}
            try:
                seconds = _WORK_S if slow and self._driver.running else _LOOK_S
                order = Sync(keep, reserve) if self._driver.running else Sync()
                view = await self._driver.ask(order, seconds)
            except RayUnavailable as error:
                self._failure, self._stopped_at = str(error), {}
                self._view = ClusterView(held=self._view.held)
                self._update()
                await asyncio.sleep(_RETRY_S)
                continue
            self._take_view(view, holder)
            if not (view.reserved and self._claims):
                await first(self._due.wait(), asyncio.sleep(_POLL_S, True))

    def _in_use(self) -> set[str]:
        return self._ledger.in_use().union(*(gpus for _, gpus in self._engines.values()))

    def _next_claim(self) -> tuple[object, Reserve | None]:
        usable = self._usable_hosts()
        for holder, claim in self._claims.items():
            if usable and not claim.placed.done():
                gpus = self._ledger.held(holder)
                real = [gpu for gpu in gpus if gpu in self._real]
                hosts = [host_of(real[0])] if real else usable
                return holder, Reserve(len(gpus) - len(real), hosts, self.spread)
        return None, None

    def _usable_hosts(self) -> list[str]:
        return [node.host for node in self.usable_nodes if node.host not in self._unreachable]

    def _take_view(self, view: ClusterView, holder: object = None) -> None:
        now, in_use = monotonic(), self._in_use()
        self._view, self._failure = view, None
        self._stopped_at = {host: self._stopped_at.get(host, now) for host in view.stopped}
        self._unreachable = {host: it for host, it in self._unreachable.items() if it[0] > now}
        self._real = {gpu: node for gpu, node in self._real.items() if gpu in in_use}
        self._real |= {
            gpu: Node(agent)
            for gpu, agent in view.held.items()
            if agent.host not in self._unreachable
        }
        claim = self._claims.get(holder)
        if view.reserved and claim and not claim.placed.done():
            ours = [gpu for gpu in self._ledger.held(holder) if gpu in self._real]
            gpus = (*ours, *view.reserved.gpus)
            is_complete = len(gpus) == len(self._ledger.held(holder))
            # After a fresh head, Ray may hand out a GPU that one of our engines is still on.
            if is_complete and in_use.isdisjoint(view.reserved.gpus):
                self._ledger.keep(holder, gpus, Need(claim.amount))
                claim.placed.set_result(Node(view.reserved.agent))
        elif claim:  # Others get their turn first.
            self._claims[holder] = self._claims.pop(holder)
        self._update()

    def _update(self) -> None:
        """Work out the GPUs that there are now, and tell everyone whom that concerns."""
        unheld = Counter(host_of(gpu) for gpu in self._real if gpu not in self._view.held)
        usable, before = self._usable_hosts(), self.gpus
        self.gpus = (
            *sorted(gpu for gpu in self._real if not self.has_left(host_of(gpu))),
            *(
                gpu_name(f"{_PROVISIONAL}{number}", node.host)
                for node in self._view.nodes
                if node.host in usable
                for number in range(node.free - unheld[node.host])
            ),
        )
        self._fit_claims(changed=self.gpus != before)
        self._watch({*self._real.values(), *(node for node, _ in self._engines.values())})
        for problem in (problems := set(self.problems)) - self._said:
            _log.warning("%s", problem)
        self._said = problems
        if self.gpus != before:
            self._ledger.changes.notify()
        self.changes.notify()

    def _fit_claims(self, *, changed: bool) -> None:
        """Provisional names do not last, so the waiting replicas take theirs anew."""
        waiting = {it: claim for it, claim in self._claims.items() if not claim.placed.done()}
        for holder in waiting if changed else ():
            self._ledger.release(holder)
        for holder, claim in waiting.items():
            gpus = self._ledger.take(holder, self.need(claim.amount)) if changed else ()
            if (node := self._node_of(gpus or ())) or gpus is None:
                claim.placed.set_result(node)

    def _node_of(self, gpus: Collection[str]) -> Node | None:
        nodes = [self._real.get(gpu) for gpu in gpus]
        return nodes[0] if nodes and all(nodes) else None

    def _watch(self, nodes: Iterable[Node]) -> None:
        wanted = {node for node in nodes if node.host not in self._unreachable}
        for node in self._watches.keys() - wanted:
            self._watches.pop(node).cancel()
        for node in wanted - self._watches.keys():
            self._watches[node] = self._watchers.start(self._until_lost(node))

    async def _until_lost(self, node: Node) -> None:
        """Its engines have gone with its agent, so its GPUs are no longer ours."""
        try:
            async with node.watch() as reader:
                await reader.read()
            cause = "it has ended"
        except OSError as error:
            cause = error.strerror or str(error) or "it did not answer"
        reason = (
            f"The agent on the node {node.host} cannot be reached at port {node.agent.port} "
            f"({cause}), so no replica is placed there for now."
        )
        self._unreachable[node.host] = monotonic() + _AVOID_S, reason
        self._real = {gpu: other for gpu, other in self._real.items() if other != node}
        del self._watches[node]
        self._update()
