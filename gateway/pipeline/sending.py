"""What both legs of a request have in common: their headers, and what the core hears of them."""

import re

from prefixgate.gateway.call import Call
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.relay.chunks import Timings
from prefixgate.gateway.relay.notes import Notes
from prefixgate.routing.messages import Outcome

_THEIR_LABEL = re.compile(rb"^x-session-id:.*\n", re.IGNORECASE | re.MULTILINE)


def headers_for(call: Call, grant: Grant) -> bytes:
    """For the engine. It copies the label into its KV events, which ties them to this lease."""
    headers = call.headers
    if grant.rank is not None:
        headers += b"X-data-parallel-rank: %d\r\n" % grant.rank
    if not grant.label:
        return headers
    if call.hint is not None:
        headers = _THEIR_LABEL.sub(b"", headers)
    return b"%bX-Session-ID: %b\r\n" % (headers, grant.label.encode())


def outcome_of(notes: Notes, completed: bool, *, one_prompt: bool = True) -> Outcome:
    timings = notes.timings or Timings()
    return Outcome(
        completed=completed,
        prefilled=completed or bool(notes.prompt_ids),
        prompt_tokens=notes.prompt_tokens if one_prompt else None,
        cached_tokens=notes.cached_tokens if one_prompt else None,
        output_tokens=notes.output_tokens,
        engine_queue_s=_seconds(timings.queue_time_ms),
        engine_first_token_s=_seconds(timings.time_to_first_token_ms),
        engine_per_token_s=_seconds(timings.mean_itl_ms),
    )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
