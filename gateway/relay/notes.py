"""What a reply has shown so far, for the scheduler, the token log and failover."""

from msgspec import Struct, field

from prefixgate.gateway.relay.chunks import Timings


class Notes(Struct):
    prompt_ids: dict[int, bytes] = field(default_factory=dict)  # JSON arrays, by prompt.
    # By choice. Each id follows a comma, or a `[` if it was the first of its chunk.
    output: dict[int, bytearray] = field(default_factory=dict)
    finish_reasons: dict[int, str] = field(default_factory=dict)  # By choice.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    timings: Timings | None = None
    events: int = 0  # Of a stream; about one for each token.
    error_status: int | None = None  # Of a client's error that came inside a stream.
    error_event: bytes = b""  # Its JSON.
    reply_id: object = None  # As the client was given it.

    def output_ids(self, choice: int) -> bytes | None:
        ids = self.output.get(choice)
        return None if ids is None else b"[" + ids[1:].replace(b"[", b",") + b"]"

    def add_output(self, choice: int, array: bytes) -> None:
        ids = self.output.setdefault(choice, bytearray())
        if items := array[1:-1].strip():
            ids += b"[" + items

    def output_count(self, choices: range) -> int | None:
        seen = [self.output[choice] for choice in choices if choice in self.output]
        return sum(map(count_output, seen)) if seen else None


def count_ids(array: bytes) -> int:
    return array.count(b",") + 1 if array[1:16].strip() != b"]" else 0


def count_output(ids: bytearray) -> int:
    return ids.count(b",") + ids.count(b"[")
