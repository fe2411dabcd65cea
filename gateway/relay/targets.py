"""Judges a request that has ended by its model's targets."""

from prefixgate.gateway.records.record import CLIENT_LEFT
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.chunks import ReplyState, count_output


def in_time(progress: Progress, reply_state: ReplyState, total_s: float) -> bool | None:
    """Return None if the request says nothing about how quickly its model serves."""
    if progress.target is None or progress.request.route.utility or progress.request.background:
        return None
    targets, result = progress.target.model.settings.targets, progress.result
    if result.status == CLIENT_LEFT:
        waited_s = progress.first_token_s or total_s
        return False if progress.streamed and waited_s > targets.first_token_s else None
    if result.status >= 500 or result.incomplete:
        return False
    if result.status >= 400 or result.error:
        return False if result.refusal and result.refusal.cause == "queue_full" else None
    output = reply_state.output_tokens or sum(map(count_output, reply_state.output.values()))
    if (sequences := len(progress.prompts) * progress.n) > 1:
        # They are generated side by side, so the longest sets the time.
        output = max(map(count_output, reply_state.output.values()), default=output // sequences)
    return targets.met(progress.first_token_s, total_s, output)
