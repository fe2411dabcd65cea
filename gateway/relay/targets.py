"""Judges a request that has ended by its model's targets."""

from msgspec import Struct

from prefixgate.gateway.records.record import CLIENT_LEFT
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.chunks import ReplyState, count_output


class Times(Struct, frozen=True, kw_only=True, gc=False):
    """How long a request took from its arrival, and whether that met the targets."""

    first_token_s: float | None
    total_s: float
    in_time: bool | None


def times_of(progress: Progress, reply_state: ReplyState, total_s: float) -> Times:
    first_token_s = progress.first_token_s
    in_time = _in_time(progress, reply_state, first_token_s, total_s)
    return Times(first_token_s=first_token_s, total_s=total_s, in_time=in_time)


def _in_time(
    progress: Progress, reply_state: ReplyState, first_token_s: float | None, total_s: float
) -> bool | None:
    """Return None if the request says nothing about how quickly its model serves."""
    if progress.target is None or progress.request.route.utility or progress.request.background:
        return None
    targets, result = progress.target.model.settings.targets, progress.result
    if result.status == CLIENT_LEFT:
        waited_s = first_token_s or total_s
        return False if progress.streamed and waited_s > targets.first_token_s else None
    if result.status >= 500 or result.incomplete:
        return False
    if result.status >= 400 or result.error:
        return False if result.refusal and result.refusal.cause == "queue_full" else None
    output = reply_state.output_tokens or sum(map(count_output, reply_state.output.values()))
    if (sequences := len(progress.prompts) * progress.n) > 1:
        # They are generated side by side, so the longest sets the time.
        output = max(map(count_output, reply_state.output.values()), default=output // sequences)
    return targets.met(first_token_s, total_s, output)
