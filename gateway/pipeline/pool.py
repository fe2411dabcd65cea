"""One model: its replicas, its scheduler, and what is known of its tokenizer."""

import asyncio
import logging
from typing import TYPE_CHECKING, Self

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.pipeline.bos import BosGuard
from prefixgate.gateway.pipeline.dispatch import Dispatcher
from prefixgate.gateway.pipeline.member import Member
from prefixgate.gateway.pipeline.tokenising import agrees
from prefixgate.gateway.tokenlog.record import TokenizerName
from prefixgate.replicas import tokenizer_files
from prefixgate.replicas.replica import Replica, State
from prefixgate.routing.messages import ReplicaInfo

if TYPE_CHECKING:
    from prefixgate.routing.tokens.renderer import Renderer

_log = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, model: ModelSettings, routing: RoutingSettings, renderer: "Renderer | None"
    ) -> None:
        self.name = model.name
        self.model = model
        self.renderer = renderer
        self.tokenises_here = renderer is not None
        self.tokenizer: TokenizerName | None = None
        self.members: dict[str, Member] = {}
        self.dispatcher = Dispatcher(routing)
        self.scheduler = self.dispatcher.scheduler
        self.bos = BosGuard()
        if model.tokens_only:
            self.bos.take_from(renderer.tokenizer if renderer else None)
        self._compares = routing.tokenize == "auto" and not model.tokens_only
        self._greeted: dict[str, int] = {}  # The generation at which each was last ready.
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def load(cls, model: ModelSettings, routing: RoutingSettings) -> Self:
        """Raises SettingsError if the model needs a tokenizer that cannot be had."""
        pool = cls(model, routing, await asyncio.to_thread(_renderer, model, routing))
        await pool._name_tokenizer()
        return pool

    @property
    def ready(self) -> bool:
        return any(member.replica.state is State.READY for member in self.members.values())

    def routable(self, only: frozenset[str] | None = None) -> list[Member]:
        return [
            member
            for id_, member in self.members.items()
            if member.replica.routable and (only is None or id_ in only)
        ]

    def least_busy(self, only: frozenset[str] | None = None) -> Member | None:
        return min(self.routable(only), key=lambda member: len(member.attempts), default=None)

    def update(self, replica: Replica) -> None:
        member = self.members.get(replica.id)
        if member is None or member.replica is not replica:
            member = self.members[replica.id] = Member(replica)
        member.refresh()
        if replica.state is State.READY and self._greeted.get(replica.id) != replica.generation:
            self._greeted[replica.id] = replica.generation
            self._greet(member)
        info = ReplicaInfo(
            replica.id,
            replica.routable,
            replica.generation,
            replica.block_size,
            replica.cache_tokens,
            replica.events,
        )
        self.dispatcher.tell(self.scheduler.replica_changed, info)

    def remove(self, replica: Replica) -> None:
        self._greeted.pop(replica.id, None)
        if member := self.members.pop(replica.id, None):
            member.origin.close()
            self.dispatcher.tell(self.scheduler.replica_removed, replica.id)

    def close(self) -> None:
        self.bos.close()
        for task in self._tasks:
            task.cancel()
        for member in self.members.values():
            member.origin.close()

    def _greet(self, member: Member) -> None:
        """Learns from a replica that has just become ready."""
        if self.bos.bos is None and not self.model.tokens_only:
            self.bos.start_asking(member)
        task = asyncio.create_task(self._compare(member))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _compare(self, member: Member) -> None:
        if self.tokenizer and self.tokenizer.revision is None:
            await self._name_tokenizer()  # By now the engine has downloaded it.
        comparable = self._compares and self.tokenises_here
        if comparable and self.renderer and not await agrees(self.renderer, member):
            self.tokenises_here = False

    async def _name_tokenizer(self) -> None:
        if source := tokenizer_files.tokenizer_source(self.model):
            revision = await asyncio.to_thread(tokenizer_files.tokenizer_revision, self.model)
            self.tokenizer = TokenizerName(source, revision)


def _renderer(model: ModelSettings, routing: RoutingSettings) -> "Renderer | None":
    if model.tokens_only:
        wanted = tokenizer_files.tokenizer_source(model) is not None
    else:
        wanted = routing.hashing == "token" and routing.tokenize != "engine"
    try:
        return tokenizer_files.load_renderer(model) if wanted else None
    except tokenizer_files.TokenizerUnavailable as error:
        if model.tokens_only or routing.tokenize == "local":
            raise SettingsError(f"model {model.name}: {error}") from error
        _log.warning("The engine will be asked for the ids of %s's prompts: %s", model.name, error)
        return None
