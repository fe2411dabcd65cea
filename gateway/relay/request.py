"""What a client asked for, and the keys by which its prompt is routed. Neither ever changes."""

from collections.abc import Sequence
from time import monotonic, time
from typing import Any

from msgspec import Struct, field

from prefixgate.gateway.body import Body
from prefixgate.gateway.keys import Client
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.routes import RESPONSES, Kind, Route
from prefixgate.routing.messages import Lineage
from prefixgate.routing.prompt.hashing import Prefix, Unit

_NO_BODY = Body(b"{}")
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_BYTES_A_TOKEN = 4


class Request(Struct, frozen=True, kw_only=True, eq=False):
    """What a client or a batch line asked for, once the guards have passed it."""

    route: Route  # The engine's route that serves it.
    path: str  # The route that the client called, which the log names.
    request_id: str
    body: Body = _NO_BODY
    headers: bytes = b""  # The header lines to send on to the engine.
    first_index: int = 0  # Its position in a list of prompts that /generate has split up.
    client: Client | None = None
    tenant: str | None = None  # None if no key has a tenant, and empty if only this key has none.
    priority: int = 0
    session: str | None = None  # The id of the session that the client named.
    planned: str | None = None  # The engine that a batch wants for the first attempt.
    custom_id: str | None = None  # The id of a batch line, or the `rid` of /generate.
    background: bool = False  # It takes only capacity that other requests leave unused.
    deadline: float | None = None  # A batch line may wait until then, by the clock of `arrived`.
    arrived: float = field(default_factory=monotonic)
    wall_time: float = field(default_factory=time)

    @property
    def key_name(self) -> str:
        """The name of its API key, which is empty if the gateway asks for no key."""
        return self.client.name if self.client else ""

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields that control generation, which one route keeps in an object of their own."""
        if self.route.kind is not Kind.TOKENS:
            return self.body.fields
        params = self.body.fields.get("sampling_params")
        return params if isinstance(params, dict) else {}

    @property
    def choices(self) -> int:
        """How many outputs it wants for each prompt."""
        n = self.sampling.get("n")
        return 1 if n is None else _positive(n) or 1

    @property
    def max_output(self) -> int | None:
        if self.route.pooling:
            return 1
        return _positive(next(filter(None, map(self.sampling.get, _OUTPUT_LIMITS)), None))

    @property
    def wants_prompt_logprobs(self) -> bool:
        """For these, vLLM computes all of the prompt, whatever it has cached."""
        fields = self.sampling
        if fields.get("echo") and (self.route.chat or fields.get("logprobs") is not None):
            return True
        return fields.get("prompt_logprobs") is not None

    @property
    def previous_response(self) -> str | None:
        id_ = self.body.fields.get("previous_response_id") if self.route is RESPONSES else None
        return id_ if isinstance(id_, str) and id_ else None


class PromptKeys(Struct, frozen=True, kw_only=True):
    """What a request is routed by, and the ids that were found on the way to that."""

    prefix: Prefix  # The keys of the first prompt.
    other_size: int = 0  # The size of the other prompts, in the prefix's unit.
    digest: int = 0  # A hash of the body, by which the core knows a request that kills replicas.
    ids: Sequence[Sequence[int]] | None = None  # What the engine should see, for each prompt.
    ids_from_engine: bool = False
    problem: tuple[Warn, Any] | None = None  # Why the prefix has no keys, with the details.
    lineage: Lineage | None = None

    @property
    def estimated_tokens(self) -> int:
        size = self.prefix.size + self.other_size
        return 1 + size // _BYTES_A_TOKEN if self.prefix.unit is Unit.BYTES else size


def _positive(value: object) -> int | None:
    """Above any real limit, a number is the engine's to refuse and of no use to us."""
    return value if type(value) is int and 0 < value < 1 << 31 else None
