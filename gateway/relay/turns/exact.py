"""Exact turns: a prompt that continues a reply of ours is built on the ids that were sampled."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from time import monotonic

from msgspec import Struct

from prefixgate.config.settings import TokenSettings
from prefixgate.gateway.records.record import TurnLink
from prefixgate.gateway.relay.models.catalog import Target
from prefixgate.gateway.relay.models.repair import NO_REPAIR, Repair
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.turns.history import History, Said, read_history, reply_key
from prefixgate.gateway.relay.turns.new_ids import ids_after_reply
from prefixgate.gateway.relay.turns.store import (
    Match,
    NewReply,
    ServedReply,
    StoreError,
    TurnStore,
    packed,
)
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, UpstreamError
from prefixgate.gateway.relay.upstream.traits import gives_weight_spans, takes_prompt_ids
from prefixgate.gateway.routes import CHAT, RESPONSES
from prefixgate.routing.prompt.reading import UNREADABLE, Prompt

_log = logging.getLogger(__name__)

_INLINE_BYTES = 1 << 16  # A larger history is read in a thread.
_WARN_EVERY_S, _TIDY_EVERY_S = 60, 600
_MAX_REPLICAS_ASKED = 3
# With any of these fields, vLLM does not take a prompt's ids, or does not return the sampled ones.
_OBSTACLES = (
    *("echo", "return_prompt_text", "truncate_prompt_tokens", "use_beam_search"),
    *("previous_response_id", "previous_input_messages", "background"),
)


class SampledReply(Struct, frozen=True, kw_only=True):
    """One choice of a reply, as the engine returned it."""

    said: Said
    ids: list[int]
    logprobs: list[float] | None
    ends_turn: bool


class _NewSequence(Exception):
    """The request cannot go on from an earlier turn. The message says why."""


class ExactTurns:
    """Holds a relay's turn store, keeps it tidy, and logs its faults at most once a minute."""

    def __init__(self, store: TurnStore) -> None:
        self.store = store
        self._quiet_until = 0.0

    async def keep_tidying(self) -> None:
        while True:
            try:
                await self.store.tidy()
            except StoreError as error:
                self.report(error)
            await asyncio.sleep(_TIDY_EVERY_S)

    def report(self, error: StoreError) -> None:
        if monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + _WARN_EVERY_S
            _log.error("Turns are not exact, because %s. The file may safely be deleted.", error)


class Turn:
    """One request to a model with `exact_turns`, from the repair of its prompt to its reply."""

    def __init__(
        self, turns: ExactTurns, request: Request, prompts: Sequence[Prompt], target: Target
    ) -> None:
        self.problem = _obstacle(request, prompts)  # Why it does not go on from an earlier turn.
        self.possible = self.problem is None  # It can at least begin a sequence.
        self.link: TurnLink | None = None  # It is set once the reply is known to be whole.
        self.replies: list[SampledReply] = []
        self.engine_gives_spans = False
        self._turns, self._target, self._session = turns, target, request.session
        self._history: History | None = None
        self._parent: Match | None = None
        self._reused: list[int] = []  # The ids up to the end of the parent.
        self._prompt: list[int] | None = None  # The ids that the engine is asked to use.

    async def check(
        self,
        request: Request,
        prompts: Sequence[Prompt],
        settings: TokenSettings,
        endpoint: Endpoint | None,
    ) -> Repair | None:
        """Return the prompt's ids as a repair, or None if that needs a replica and none answers."""
        if not self.possible:
            return NO_REPAIR
        try:
            if self._history is None:
                await self._find_parent(request)
            if not await self._ask_replicas(request, endpoint) and self._parent:
                self.problem = "no replica could render what is new in it"
                return None
        except _NewSequence as reason:
            self.problem, self._parent = str(reason), None
        if self._prompt is None:
            return NO_REPAIR
        self.problem = None
        ids = {"kv_transfer_params": {"prompt_token_ids": self._prompt}}
        return Repair(changes=ids, ids=[self._prompt])

    async def finish(self, prompt: list[int] | None, replies: list[SampledReply]) -> None:
        """Keep the turn. This must end before the client has all of its reply."""
        if not (prompt and self._history and any(reply.ids for reply in replies)):
            self.problem = "the engine did not return the ids that it used and sampled"
            return
        if self._prompt is not None and prompt != self._prompt:
            self.problem = "the engine did not use the ids that it was given"
        parent = self._parent if prompt == self._prompt else None
        self.replies, start = replies, len(self._reused) if parent else 0
        id_ = secrets.token_hex(8)
        self.link = link = TurnLink(
            id=id_,
            sequence=parent.reply.sequence if parent else id_,
            follows=parent.reply.turn if parent else None,
            follows_choice=parent.reply.choice if parent else 0,
            reused_tokens=start,
            forks=bool(parent and self._session and parent.session not in (None, self._session)),
        )
        earlier = parent.reply.reasoning if parent else self._history.reasoning
        try:
            new = self._as_stored(link, self._history, prompt, earlier)
            await self._turns.store.save(parent, prompt[start:], self._session, new)
        except OverflowError:
            self.link, self.problem = None, "the engine returned numbers that are not token ids"
        except StoreError as error:  # The turn itself is good, and the next one will say why not.
            self._turns.report(error)

    def _as_stored(
        self, link: TurnLink, history: History, prompt: list[int], earlier: list[bytes]
    ) -> list[NewReply]:
        prompt_digest = blake2b(packed(prompt), digest_size=16).digest()
        return [
            NewReply(
                key=reply_key(history.digest, reply.said),
                ids=reply.ids,
                reply=ServedReply(
                    turn=link.id,
                    sequence=link.sequence,
                    choice=choice,
                    digest=blake2b(prompt_digest + packed(reply.ids), digest_size=16).digest(),
                    ends_turn=reply.ends_turn,
                    call_ids=[call.id for call in reply.said.calls],
                    reasoning=[*earlier, reply.said.reasoning_digest],
                ),
            )
            for choice, reply in enumerate(self.replies)
            if reply.ids
        ]

    async def _find_parent(self, request: Request) -> None:
        """Read the history, and find the stored reply that it ends in. Raises _NewSequence."""
        model = self._target.model.settings
        scope = [request.key_name, model.name, self._target.adapter]
        scope += [model.weights, model.tokenizer]  # Ids mean nothing to another tokenizer.
        asked = request.route, request.body.fields, scope
        try:
            if len(request.body.raw) <= _INLINE_BYTES:
                history = self._history = read_history(*asked)
            else:
                history = self._history = await asyncio.to_thread(read_history, *asked)
        except RecursionError:
            self.possible = False
            raise _NewSequence("its history is nested too deeply") from None
        store, last = self._turns.store, history.last_reply
        if self._session:
            try:
                await store.note_request(history.digest, self._session)
            except StoreError as error:
                self._turns.report(error)
        if last is None:
            return
        try:
            parent = _choose(await store.matches(last.key, self._session, last.answers), history)
            self._reused = await store.continue_from(parent)
        except StoreError as error:
            self._turns.report(error)
            raise _NewSequence("the earlier turns cannot be read") from None
        if not self._reused:
            raise _NewSequence("its earlier turns have just been dropped for lack of room")
        self._parent = parent

    async def _ask_replicas(self, request: Request, endpoint: Endpoint | None) -> bool:
        """Try `_ask` on a few replicas, and return whether one of them has answered."""
        target, tried = self._target, frozenset[str]()
        for _ in range(_MAX_REPLICAS_ASKED):
            endpoint = endpoint or target.model.answering(target.only, avoid=tried)
            if endpoint is None or endpoint.replica.id in tried:
                break
            with suppress(UpstreamError):
                await self._ask(request, endpoint)
                return True
            tried, endpoint = tried | {endpoint.replica.id}, None
        return False

    async def _ask(self, request: Request, endpoint: Endpoint) -> None:
        """Learn whether the engine reports weight versions, and have it render what is new."""
        if self._target.model.settings.control:
            self.engine_gives_spans = await gives_weight_spans(endpoint)
        parent, history = self._parent, self._history
        if not (parent and history and history.last_reply) or self._prompt:
            return
        try:
            new = await ids_after_reply(
                endpoint,
                request,
                history.last_reply,
                self._reused[-1],
                ends_turn=parent.reply.ends_turn,
            )
        except Declined as refusal:
            raise _NewSequence(f"its new ids are not known. {refusal}") from None
        if not await takes_prompt_ids(endpoint):
            raise _NewSequence("the engine takes no ids. vLLM needs --enable-prompt-token-ids")
        self._prompt = self._reused + new


def _obstacle(request: Request, prompts: Sequence[Prompt]) -> str | None:
    if request.route not in (CHAT, RESPONSES):
        return "only chats and responses have exact turns"
    if prompts[0].media:
        return "the engine takes no ids beside media"
    if field := next(filter(request.body.fields.get, _OBSTACLES), None):
        return f"the field `{field}` does not allow it"
    return "its prompt cannot be read" if prompts[0] is UNREADABLE else None


def _choose(matches: list[Match], history: History) -> Match:
    """Pick the reply that the history means. Raises _NewSequence unless its ids are certain."""
    assert history.last_reply is not None
    matches = [match for match in matches if _has_same_reasoning(history, match.reply.reasoning)]
    if not matches:
        raise _NewSequence("its history was edited, or its last reply is not one that is kept")
    call_ids = [call.id for call in history.last_reply.said.calls]
    matches = [match for match in matches if match.reply.call_ids == call_ids] or matches
    if len({match.reply.digest for match in matches}) > 1:
        raise _NewSequence("its last reply matches several that have different ids")
    return matches[0]


def _has_same_reasoning(history: History, reasoning: list[bytes]) -> bool:
    """A client may leave out any reply's reasoning, but what it shows must be what was sampled."""
    pairs = zip(reversed(history.reasoning), reversed(reasoning), strict=False)
    return all(shown in (b"", sampled) for shown, sampled in pairs)
