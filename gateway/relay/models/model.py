"""One model as a relay sees it: its replicas' endpoints, and what is known of its tokenizer."""

import asyncio
import logging
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Self

from prefixgate.config.engine_args import flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.link.messages import Hold, ReplicaView
from prefixgate.gateway.records.record import TokenizerName
from prefixgate.gateway.relay.models.bos import BosGuard
from prefixgate.gateway.relay.models.tokenizing import agrees
from prefixgate.gateway.relay.upstream.adapters import Adapter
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

_EMBEDDINGS = "--enable-mm-embeds"


class OutputPace:
    """How long a model takes for each token of one output, going by its recent replies."""

    _MIN_TOKENS = 16  # The time of a shorter reply is mostly its prefill.
    _WEIGHT = 0.1

    def __init__(self) -> None:
        self.token_s = 0.02  # Until a reply has been timed, this is a usual pace for a GPU.
        self.tokens_per_event = 1.0  # An engine that speculates streams several at once.
        self._timed = False
        self._streams = 0

    def observe_stream(self, tokens: int, events: int) -> None:
        if tokens >= self._MIN_TOKENS and events:
            self._streams += 1
            weight = max(self._WEIGHT, 1 / self._streams)
            self.tokens_per_event += weight * (max(1, tokens / events) - self.tokens_per_event)

    def tokens_in(self, events: int) -> int:
        """Estimate the output of a stream that has not stated it."""
        return int(events * self.tokens_per_event)

    def observe(self, tokens: float, seconds: float) -> None:
        if tokens >= self._MIN_TOKENS and seconds > 0:
            weight, self._timed = self._WEIGHT if self._timed else 1, True
            self.token_s += weight * (seconds / tokens - self.token_s)


@dataclass(slots=True, frozen=True)
class LoadedModel:
    """A model's settings, with all that could fail already done."""

    settings: ModelSettings
    routing: RoutingSettings
    tokenizing: object  # All the settings and files that bear on how a prompt becomes ids.
    renderer: "Renderer | None"
    tokenizer: TokenizerName | None
    vocabulary: int | None
    turns: "Turns | None"
    adapters: dict[str, Adapter]
    takes_embeddings: bool

    @classmethod
    def load(cls, model: ModelSettings, routing: RoutingSettings, old: "Model | None") -> Self:
        """Load the tokenizer and digest the adapters. This blocks. Raises SettingsError."""
        tokenizing = tokenizer_files.tokenizing_inputs(model), routing.tokenize
        if old and tokenizing == old.tokenizing:
            renderer, name = old.renderer, old.tokenizer
            vocabulary, turns = old.vocabulary, old.turns
        else:
            renderer, name = _renderer(model, routing), _tokenizer_name(model)
            vocabulary, turns = _vocabulary(model, renderer), _turns(model, routing, renderer)
        return cls(
            settings=model,
            routing=routing,
            tokenizing=tokenizing,
            renderer=renderer,
            tokenizer=name,
            vocabulary=vocabulary,
            turns=turns,
            adapters={each: Adapter.read(each, path) for each, path in model.adapters.items()},
            takes_embeddings=flag_values(model.engine_args, _EMBEDDINGS) is not None,
        )


class Model:
    """One model's replicas as this relay knows them, with its tokenizer and its adapters."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.name = loaded.settings.name
        self.settings, self.routing = loaded.settings, loaded.routing
        self.openai = loaded.settings.engine == "openai"  # A reload cannot change that.
        self.retired = False  # It has left the settings, and its replicas are draining.
        self.endpoints: dict[str, Endpoint] = {}
        self.prefillers: dict[str, Endpoint] = {}  # Those of its `prefill` pool are kept apart.
        self.adapters: dict[str, Adapter] = {}  # Those of the settings, by the clients' names.
        self.takes_embeddings = False  # Clients may send media as tensors.
        self.pace = OutputPace()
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
        self._follow_adapters(loaded.adapters)
        self.takes_embeddings = loaded.takes_embeddings
        self.settings, self.routing, self.retired = loaded.settings, loaded.routing, False
        if loaded.tokenizing != self.tokenizing:
            self._engines_changed = True
            self._take_tokenizer(loaded)
            for endpoint in self.routable():
                self._greet(endpoint)

    @property
    def ready(self) -> bool:
        states = (each.replica.state for each in self.endpoints.values())
        return self.hold.held or State.READY in states

    def will_serve(self, only: frozenset[str] | None) -> bool:
        """Whether one of these replicas serves now, or may once the model is no longer held."""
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
        """Choose a replica for a call that does not run the model, and so needs no lease."""
        able = self.routable(only)
        return min(able, key=lambda e: (e.replica.id in avoid, e.open_attempts), default=None)

    def answering(
        self, only: frozenset[str] | None = None, avoid: frozenset[str] = frozenset()
    ) -> Endpoint | None:
        """Choose as `least_busy` does, or else a replica that is paused, which still tokenises."""
        if endpoint := self.least_busy(only, avoid):
            return endpoint
        resting = (
            endpoint
            for id_, endpoint in self.endpoints.items()
            if endpoint.replica.state.resting and (only is None or id_ in only)
        )
        return min(resting, key=lambda each: each.replica.id in avoid, default=None)

    def update(self, replica: ReplicaView) -> None:
        pool = self.prefillers if replica.prefills else self.endpoints
        if endpoint := pool.get(replica.id):
            endpoint.update(replica)
        else:
            endpoint = pool[replica.id] = Endpoint(replica, self.adapters, openai=self.openai)
        if replica.prefills:
            return
        self._unload_unmarked(endpoint)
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

    def engine_name(self, adapter: str | None) -> str | None:
        """Return the name under which the engines know an adapter, and cache its blocks."""
        known = self.adapters.get(adapter) if adapter else None
        return known.engine_name if known else adapter

    async def load_adapter(self, endpoint: Endpoint, adapter: Adapter) -> None:
        """Load it on a replica, unless its files have changed. Raises UpstreamError.

        New files must not be loaded under the old version's name, so they become the adapter's
        current version, and the caller asks again.
        """
        current = await asyncio.to_thread(Adapter.read, adapter.name, adapter.path)
        if current == adapter:
            await endpoint.adapters.load(endpoint.connections, adapter)
        elif self.adapters.get(adapter.name) == adapter:
            self.adapters[adapter.name] = current

    def _follow_adapters(self, adapters: dict[str, Adapter]) -> None:
        gone = [old for name, old in self.adapters.items() if name not in adapters]
        self.adapters.clear()  # The endpoints share this table.
        self.adapters.update(adapters)
        for endpoint in self.endpoints.values():
            for adapter in gone:
                self._unload(endpoint, adapter.engine_name)
            self._unload_unmarked(endpoint)

    def _unload_unmarked(self, endpoint: Endpoint) -> None:
        """Unload copies of our adapters under their plain names, as older gateways loaded them.

        Such a copy would pass for the engine's own adapter once it had left the settings.
        """
        for entry in endpoint.replica.served if self.adapters else ():
            adapter = self.adapters.get(str(entry.get("id")))
            if adapter and entry.get("root") == adapter.path:
                self._unload(endpoint, adapter.name)

    def _unload(self, endpoint: Endpoint, engine_name: str) -> None:
        self._tasks.start(endpoint.adapters.unload(endpoint.connections, engine_name))

    def _take_tokenizer(self, loaded: LoadedModel) -> None:
        self.tokenizing = loaded.tokenizing
        self.renderer, self.tokenizer = loaded.renderer, loaded.tokenizer
        self.vocabulary, self.turns = loaded.vocabulary, loaded.turns
        if self.settings.tokens_only:
            self.bos.take_from(self.renderer.tokenizer if self.renderer else None)
        elif self.openai:  # A repair would add a field.
            self.bos.take_from(None)

    def _greet(self, endpoint: Endpoint) -> None:
        """Learns from a replica that has just become ready."""
        if self.openai:
            return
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
    if model.tokens_only or model.engine == "openai":
        wanted = tokenizer_files.tokenizer_source(model) is not None
    else:
        wanted = routing.hashing == "token" and routing.tokenize != "engine"
    try:
        return tokenizer_files.load_renderer(model) if wanted else None
    except TokenizerUnavailable as error:
        if model.tokens_only or model.engine == "openai" or routing.tokenize == "local":
            raise SettingsError(f"model {model.name}: {error}") from error
        _log.warning("The engine will be asked for the ids of %s's prompts: %s", model.name, error)
        return None
