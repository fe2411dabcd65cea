"""The gateway's side of one replica: its connections, and the calls that we make to it."""

import logging
from collections import OrderedDict
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.pipeline.routes import Route
from prefixgate.gateway.relay.exchange import fetch
from prefixgate.gateway.relay.failures import Broken, Declined, Unsupported, UpstreamError
from prefixgate.gateway.relay.upstream import Origin
from prefixgate.replicas.replica import Replica

if TYPE_CHECKING:
    from prefixgate.gateway.pipeline.attempt import Attempt

_log = logging.getLogger(__name__)

_QUICK_S = 5
_RENDER_S = 30
_MAX_RESPONSES = 20_000  # One that has been forgotten is still found, by asking each replica.


class _Rendered(Struct):
    token_ids: Raw


class Tokenized(Struct):
    tokens: list[int]
    token_strs: list[str] | None = None


class _Detokenized(Struct):
    prompt: str


class Member:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.origin = Origin(replica.url, replica.api_key)
        self.attempts: set[Attempt] = set()
        self.trusted = False  # Its last request succeeded.
        self.past_output = 0  # The `output` of its attempts that have ended.
        self.served_name = replica.model  # What the replica itself calls the model.
        self.responses: OrderedDict[str, None] = OrderedDict()  # Ids of its latest ones.
        self._address = (replica.url, replica.api_key)
        self._lacks_render: dict[str, int] = {}  # By route, the generation that was found to.
        self._warned = False

    @property
    def progress(self) -> int:
        return self.past_output + sum(attempt.output for attempt in self.attempts)

    def refresh(self) -> None:
        """Follows a change to the replica."""
        replica = self.replica
        if (address := (replica.url, replica.api_key)) != self._address:
            self.origin.close()
            self.origin, self._address = Origin(*address), address
        names = [entry.get("id") for entry in replica.served if not entry.get("parent")]
        known = not names or replica.model in names
        self.served_name = replica.model if known else str(names[0])

    def sweep(self, stall_s: float) -> None:
        """Closes idle connections, and gives up on streams that have fallen silent."""
        self.origin.close_idle()
        now = monotonic()
        for attempt in list(self.attempts):
            attempt.check_stall(now, stall_s)

    def note_response(self, id_: str) -> None:
        self.responses[id_[:256]] = None
        if len(self.responses) > _MAX_RESPONSES:
            self.responses.popitem(last=False)

    def naming(self, body: Body) -> dict[str, Any]:
        """The change that `body` needs if this replica knows the model by another name."""
        model = self.replica.model
        renamed = self.served_name != model and body.fields.get("model") == model
        return {"model": self.served_name} if renamed else {}

    async def render(self, route: Route, body: Body, *, media: bool = False) -> list[bytes]:
        """Each prompt's ids as a JSON array, made by the code that serves `route`."""
        replica = self.replica
        if self._lacks_render.get(route.path) == replica.generation:
            raise Unsupported("has no /render route")
        extra = self.naming(body) | ({"mm_payload": "none"} if media else {})
        try:
            rendered = await self._post(
                f"{route.path}/render", body.encode(extra), _Rendered | list[_Rendered], _RENDER_S
            )
        except Unsupported:
            if not self._warned:
                self._warned = True
                _log.warning(
                    "Replica %s has no %s/render, so ids that a reply does not carry cannot be "
                    "logged. vLLM offers that route with --enable-scale-out.",
                    replica.id,
                    route.path,
                )
            self._lacks_render[route.path] = replica.generation
            raise
        items = rendered if isinstance(rendered, list) else [rendered]
        return [bytes(item.token_ids) for item in items]

    async def tokenize(self, fields: dict[str, Any], timeout_s: float = _QUICK_S) -> Tokenized:
        body = dumps({"model": self.served_name, **fields})
        tokenized: Tokenized = await self._post("/tokenize", body, Tokenized, timeout_s)
        return tokenized

    async def detokenize(self, ids: list[int]) -> str:
        body = dumps({"model": self.served_name, "tokens": ids})
        detokenized: _Detokenized = await self._post("/detokenize", body, _Detokenized, _QUICK_S)
        return detokenized.prompt

    async def is_dead(self) -> bool:
        """Slow is not dead."""
        try:
            return (await fetch(self.origin, "/health", None, _QUICK_S)).status >= 500
        except UpstreamError:
            return True
        except TimeoutError:
            return False

    async def _post(self, path: str, body: bytes, shape: Any, timeout_s: float) -> Any:
        try:
            reply = await fetch(self.origin, path, body, timeout_s)
        except TimeoutError:
            raise Broken(f"did not answer {path} within {timeout_s} s") from None
        if reply.status in (403, 404, 405, 501) and b"does not exist" not in reply.body:
            raise Unsupported(f"has no {path} route")
        if reply.status != 200:
            raise Declined(f"answered {path} with {reply.status}")
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except ValueError as error:
            raise Declined(f"answered {path} in an unknown form ({error})") from None
