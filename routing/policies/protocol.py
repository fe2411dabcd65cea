"""What a policy is given and what it answers."""

from typing import Protocol

from msgspec import Struct

from prefixgate.config.routing import RoutingSettings


class Request(Struct, gc=False):
    prompt_tokens: int  # Estimated where prompts are hashed as text.
    hot_tokens: int  # Leading tokens that so much traffic shares that another copy would pay.
    expected_output: float
    priority: int
    prefill_s: float  # The fleet's typical time for a token at the start of a prompt,
    step_s: float  # for a decode step,
    context_s: float  # and what each token held by running requests adds to a step.
    host_s: float = 0  # Its time to load a token from host memory,
    disk_s: float = 0  # and from the disk.


class Candidate(Struct, gc=False):
    replica: str
    cached_tokens: int  # In the GPU's cache.
    in_flight: int  # This gateway's requests.
    running: int  # Sequences, with those that bypassed the gateway.
    kv_tokens: int  # Held by those.
    pending_s: float  # Prefill that would run before this request's.
    slowness: float  # Against the fleet's typical speed; 1 unless the difference is clear.
    eviction_age_s: float  # Since the last use of what this prompt would evict; inf if nothing.
    last_sent: int  # Higher for a replica that was chosen more recently.
    hinted: bool  # The request's session was last served here.
    home: float = 0  # Always 0.
    host_tokens: int = 0  # Those that follow `cached_tokens` in host memory,
    disk_tokens: int = 0  # and after them on the disk.
    pending_fetch_s: float = 0  # Loads that would run before this request's.
    pending_room_s: float = 0  # Until running requests leave room for it in the GPU's cache.
    adapter_s: float = 0  # To load the request's adapter, if the replica lacks it.
    idling_s: float = 0  # Its wait for a slot, if another replica has nothing to do meanwhile.


class Policy(Protocol):
    def __init__(self, settings: RoutingSettings) -> None: ...

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        """Named terms. The candidate with the lowest sum wins, and equal ones take turns."""
        ...
