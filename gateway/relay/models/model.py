"""One model as a relay sees it: its replicas' endpoints, and what is known of its tokenizer."""

import asyncio
import logging
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Self

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.link.messages import Hold, ReplicaView
from prefixgate.gateway.records.record import TokenizerName
from prefixgate.gateway.relay.models.bos import BosGuard
from prefixgate.gateway.relay.models.tokenizing import agrees
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.replicas import tokenizer_files
from prefixgate.replicas.replica import State
from prefixgate.replicas.tasks import Tasks
from prefixgate.routing.messages import Job
from prefixgate.routing.prompt.hashing import Pages
from prefixgate.routing.prompt.options import TokenizerUnavailable

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Renderer
    from prefixgate.routing.prompt.turns import Turns

_log = logging.getLogger(__name__)


@dataclass(slots=True, frozen=True)
class LoadedModel:
    """A model's settings, with all that could fail already done."""

    settings: ModelSettings
    routing: RoutingSettings
    renderer: "Renderer | None"
    tokenizer: TokenizerName | None
    vocabulary: int | None
    turns: "Turns | None" = None

    @classmethod
    def load(cls, model: ModelSettings, routing: RoutingSettings, old: "Model | None") -> Self:
        """Blocks. Raises SettingsError."""
        if old and _tokenising(model, routing) == _tokenising(old.settings, old.routing):
            return cls(model, routing, old.renderer, old.tokenizer, old.vocabulary, old.turns)
        renderer = _renderer(model, routing)
        name, vocabulary = _tokenizer_name(model), _vocabulary(model, renderer)
        return cls(model, routing, renderer, name, vocabulary, _turns(model, routing, renderer))


class Model:
    def __init__(self, loaded: LoadedModel) -> None:
        self.name = loaded.settings.name
        self.settings, self.routing = loaded.settings, loaded.routing
        self.retired = False  # It has left the settings, and its replicas are draining.
        self.endpoints: dict[str, Endpoint] = {}
        self.prefillers: dict[str, Endpoint] = {}  # Those of its `prefill` pool are kept apart.
        self.dropped: set[str] = set()  # Adapters that have left the settings.
        self.hold = Hold(self.name)
        self.aborted_at = -inf  # When a pause last told its requests to return what they had.
        self.bos = BosGuard()
        self.pages = Pages(loaded.routing.chunk_bytes)
        self._engines_changed = False
        self._disagreeing: set[str] = set()  # Replicas that tokenise otherwise than we do.
        self._greeted: dict[str, int] = {}  # The generation at which each was last ready.
        self._tasks = Tasks()
        self._take_tokenizer(loaded)

    def configure(self, loaded: LoadedModel) -> None:
        before = _tokenising(self.settings, self.routing)
        self._follow_adapters(loaded.settings.adapters)
        self.settings, self.routing, self.retired = loaded.settings, loaded.routing, False
        if _tokenising(self.settings, self.routing) != before:
            self._engines_changed = True
            self._take_tokenizer(loaded)
            for endpoint in self.routable():
                self._greet(endpoint)

    @property
    def ready(self) -> bool:
        states = (each.replica.state for each in self.endpoints.values())
        return self.hold.held or State.READY in states

    def will_serve(self, only: frozenset[str] | None) -> bool:
        """One of these replicas does now, or may once the model is no longer held."""
        resting = self.hold.held and (only is None or not only.isdisjoint(self.endpoints))
        return resting or bool(self.routable(only))

    @property
    def tokenises_here(self) -> bool:
        return self.renderer is not None and not self._disagreeing

    def routable(self, only: frozenset[str] | None = None) -> list[Endpoint]:
        return [
            endpoint
            for id_, endpoint in self.endpoints.items()
            if endpoint.replica.routable and (only is None or id_ in only)
        ]

    def has_aborted(self, since: float) -> bool:
        return self.hold.orders.aborting or self.aborted_at >= since

    def strands(self, job: Job) -> bool:
        """Whether it waits in vain. A first leg holds its decoder, so it waits out no pause."""
        if job.only is None or not job.first_leg:
            return job.only is not None and not self.will_serve(job.only)
        theirs = (self.prefillers[id_].replica for id_ in job.only & self.prefillers.keys())
        return self.hold.held or not any(replica.routable for replica in theirs)

    def least_busy(
        self, only: frozenset[str] | None = None, avoid: frozenset[str] = frozenset()
    ) -> Endpoint | None:
        """For a call that does not run the model, and so needs no lease."""
        able = self.routable(only)
        return min(able, key=lambda e: (e.replica.id in avoid, e.open_attempts), default=None)

    def update(self, replica: ReplicaView) -> None:
        pool = self.prefillers if replica.prefills else self.endpoints
        if endpoint := pool.get(replica.id):
            endpoint.update(replica)
        else:
            endpoint = pool[replica.id] = Endpoint(replica)
            endpoint.adapters.paths = self.settings.adapters
        if replica.prefills:
            return
        if replica.state is State.READY and self._greeted.get(replica.id) != replica.generation:
            self._greeted[replica.id] = replica.generation
            self._greet(endpoint)

    def remove(self, replica: str) -> None:
        self._greeted.pop(replica, None)
        self._disagreeing.discard(replica)
        if endpoint := self.endpoints.pop(replica, None) or self.prefillers.pop(replica, None):
            endpoint.connections.close()

    def close(self) -> None:
        self.bos.close()
        self._tasks.cancel()
        for endpoint in (*self.endpoints.values(), *self.prefillers.values()):
            endpoint.connections.close()

    def _follow_adapters(self, paths: dict[str, str]) -> None:
        gone = self.settings.adapters.keys() - paths.keys()
        self.dropped = (self.dropped | gone) - paths.keys()
        for endpoint in self.endpoints.values():
            endpoint.adapters.paths = paths
            for name in gone:
                self._tasks.start(endpoint.adapters.remove(endpoint.connections, name))

    def _take_tokenizer(self, loaded: LoadedModel) -> None:
        self.renderer, self.tokenizer = loaded.renderer, loaded.tokenizer
        self.vocabulary, self.turns = loaded.vocabulary, loaded.turns
        if self.settings.tokens_only:
            self.bos.take_from(self.renderer.tokenizer if self.renderer else None)

    def _greet(self, endpoint: Endpoint) -> None:
        """Learns from a replica that has just become ready."""
        if (self.bos.bos is None or self._engines_changed) and not self.settings.tokens_only:
            self.bos.start_asking(endpoint)
        self._tasks.start(self._compare(endpoint))

    async def _compare(self, endpoint: Endpoint) -> None:
        # By now the engine has fetched the model's files.
        if self.settings.tokens_only:
            self.vocabulary = await asyncio.to_thread(_vocabulary, self.settings, self.renderer)
        if self.tokenizer and self.tokenizer.revision is None:
            self.tokenizer = await asyncio.to_thread(_tokenizer_name, self.settings)
        if self.renderer and self.routing.tokenize == "auto" and not self.settings.tokens_only:
            if await agrees(self.renderer, endpoint):
                self._disagreeing.discard(endpoint.replica.id)
            else:
                self._disagreeing.add(endpoint.replica.id)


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
    from prefixgate.routing.prompt.turns import Turns  # String mode never loads a tokenizer.

    return Turns.of(renderer, routing.block_tokens)


def _renderer(model: ModelSettings, routing: RoutingSettings) -> "Renderer | None":
    if model.tokens_only:
        wanted = tokenizer_files.tokenizer_source(model) is not None
    else:
        wanted = routing.hashing == "token" and routing.tokenize != "engine"
    try:
        return tokenizer_files.load_renderer(model) if wanted else None
    except TokenizerUnavailable as error:
        if model.tokens_only or routing.tokenize == "local":
            raise SettingsError(f"model {model.name}: {error}") from error
        _log.warning("The engine will be asked for the ids of %s's prompts: %s", model.name, error)
        return None
