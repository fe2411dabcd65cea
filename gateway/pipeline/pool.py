"""One model: its replicas, its scheduler, and what is known of its tokenizer."""

import asyncio
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.pipeline.bos import BosGuard
from prefixgate.gateway.pipeline.dispatch import Dispatcher
from prefixgate.gateway.pipeline.member import Member
from prefixgate.gateway.pipeline.tokenising import agrees
from prefixgate.gateway.tokenlog.record import TokenizerName
from prefixgate.replicas import tokenizer_files
from prefixgate.replicas.replica import Replica, State
from prefixgate.routing.hashing import Pages
from prefixgate.routing.messages import Job, Lease, Outcome, ReplicaInfo
from prefixgate.routing.policies import load_policy

if TYPE_CHECKING:
    from prefixgate.routing.tokens.renderer import Renderer
    from prefixgate.routing.tokens.turns import Turns

_log = logging.getLogger(__name__)

_NO_DECISION: dict[str, Any] = {}


@dataclass(slots=True, frozen=True)
class PoolSettings:
    """A model's settings, with all that could fail already done."""

    model: ModelSettings
    routing: RoutingSettings
    renderer: "Renderer | None"
    tokenizer: TokenizerName | None
    vocabulary: int | None
    turns: "Turns | None" = None

    @classmethod
    def load(cls, model: ModelSettings, routing: RoutingSettings, old: "Pool | None") -> Self:
        """Blocks. Raises SettingsError."""
        load_policy(routing.policy)
        if old and _tokenising(model, routing) == _tokenising(old.model, old.routing):
            return cls(model, routing, old.renderer, old.tokenizer, old.vocabulary, old.turns)
        renderer = _renderer(model, routing)
        name, vocabulary = _tokenizer_name(model), _vocabulary(model, renderer)
        return cls(model, routing, renderer, name, vocabulary, _turns(model, routing, renderer))


class Pool:
    def __init__(self, settings: PoolSettings) -> None:
        self.name = settings.model.name
        self.model, self.routing = settings.model, settings.routing
        self.retired = False  # It has left the settings, and its replicas are draining.
        self.members: dict[str, Member] = {}
        self.dispatcher = Dispatcher(settings.routing)
        self.scheduler = self.dispatcher.scheduler
        self.bos = BosGuard()
        self.pages = Pages(settings.routing.chunk_bytes)
        self._engines_changed = self._locked_out = False
        self._disagreeing: set[str] = set()  # Replicas that tokenise otherwise than we do.
        self._greeted: dict[str, int] = {}  # The generation at which each was last ready.
        self._tasks: set[asyncio.Task[None]] = set()
        self._take_tokenizer(settings)

    def configure(self, settings: PoolSettings) -> None:
        """Keeps the index, the queue and every open request."""
        before = _tokenising(self.model, self.routing)
        self.model, self.routing, self.retired = settings.model, settings.routing, False
        if _tokenising(self.model, self.routing) != before:
            self._engines_changed = True
            self._take_tokenizer(settings)
            for member in self.routable():
                self._greet(member)
        self.scheduler.configure(settings.routing)
        self.dispatcher.start_due()

    async def lease(self, job: Job, light: bool) -> Lease:
        """A light job does not run the model, so it passes the queue and counts as no load."""
        if self._locked_out:
            raise _key_refused(self.name)
        if light and (members := self.routable(job.only)):
            member = min(members, key=lambda m: (m.replica.id in job.avoid, len(m.attempts)))
            return Lease(job, member.replica.id, 0, 0.0, _NO_DECISION)
        return await self.dispatcher.lease(job)

    def release(self, lease: Lease, outcome: Outcome) -> None:
        if lease.decision is not _NO_DECISION:
            self.dispatcher.tell(self.scheduler.done, lease, outcome)

    @property
    def ready(self) -> bool:
        return any(member.replica.state is State.READY for member in self.members.values())

    @property
    def tokenises_here(self) -> bool:
        return self.renderer is not None and not self._disagreeing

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
            replica.url,
            replica.host_tokens,
            replica.disk,
            replica.disk_tokens,
        )
        self.dispatcher.tell(self.scheduler.replica_changed, info)
        self._locked_out = all(member.replica.key_refused for member in self.members.values())
        if self._locked_out:
            self.dispatcher.refuse_waiting(_key_refused(self.name))

    def remove(self, replica: Replica) -> None:
        self._greeted.pop(replica.id, None)
        self._disagreeing.discard(replica.id)
        if member := self.members.pop(replica.id, None):
            member.origin.close()
            self.dispatcher.tell(self.scheduler.replica_removed, replica.id)

    def close(self) -> None:
        self.bos.close()
        for task in self._tasks:
            task.cancel()
        for member in self.members.values():
            member.origin.close()

    def _take_tokenizer(self, settings: PoolSettings) -> None:
        self.renderer, self.tokenizer = settings.renderer, settings.tokenizer
        self.vocabulary, self.turns = settings.vocabulary, settings.turns
        if self.model.tokens_only:
            self.bos.take_from(self.renderer.tokenizer if self.renderer else None)

    def _greet(self, member: Member) -> None:
        """Learns from a replica that has just become ready."""
        if (self.bos.bos is None or self._engines_changed) and not self.model.tokens_only:
            self.bos.start_asking(member)
        task = asyncio.create_task(self._compare(member))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _compare(self, member: Member) -> None:
        # By now the engine has fetched the model's files.
        if self.model.tokens_only:
            self.vocabulary = await asyncio.to_thread(_vocabulary, self.model, self.renderer)
        if self.tokenizer and self.tokenizer.revision is None:
            self.tokenizer = await asyncio.to_thread(_tokenizer_name, self.model)
        if self.renderer and self.routing.tokenize == "auto" and not self.model.tokens_only:
            if await agrees(self.renderer, member):
                self._disagreeing.discard(member.replica.id)
            else:
                self._disagreeing.add(member.replica.id)


def _key_refused(model: str) -> ApiError:
    message = (
        f"The replicas of {model} refuse the gateway's authentication. The operator must put the "
        "model's `api_key` right."
    )
    return ApiError(502, message, cause="no_replica")


def _tokenising(model: ModelSettings, routing: RoutingSettings) -> object:
    """All the settings that bear on how a prompt becomes ids."""
    return tokenizer_files.tokenizer_source(model), model.args, routing.tokenize


def _tokenizer_name(model: ModelSettings) -> TokenizerName | None:
    source = tokenizer_files.tokenizer_source(model)
    return TokenizerName(source, tokenizer_files.tokenizer_revision(model)) if source else None


def _vocabulary(model: ModelSettings, renderer: "Renderer | None") -> int | None:
    """How many ids there are, for a model whose replicas may not check that themselves."""
    if not model.tokens_only:
        return None
    return tokenizer_files.vocabulary_size(model) or (
        renderer.tokenizer.vocab_size if renderer else None
    )


def _turns(
    model: ModelSettings, routing: RoutingSettings, renderer: "Renderer | None"
) -> "Turns | None":
    if renderer is None or model.tokens_only:
        return None
    from prefixgate.routing.tokens.turns import Turns  # String mode never loads a tokenizer.

    return Turns.of(renderer, routing.block_tokens)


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
