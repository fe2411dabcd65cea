"""Decides whether a request whose attempt failed is tried again, and which replicas it avoids."""

import logging

from msgspec import Struct

from prefixgate.config.settings import RetrySettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import AttemptFailed, RetryVerdict, Unreachable
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.records.record import without_input
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.prefill import Unsplit
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.resume.strategy import NotResumable, strategies
from prefixgate.gateway.relay.upstream.errors import UpstreamError

_log = logging.getLogger(__name__)


class RetryHistory(Struct):
    """What the failed attempts of one request mean for its next attempt."""

    avoid: frozenset[str] = frozenset()
    tried: frozenset[str] = frozenset()
    unreachable: frozenset[tuple[str, int]] = frozenset()  # Replicas, with their generations.
    deliveries: int = 0
    incidents: tuple[int, ...] = ()  # The core's numbers for the failures that it took part in.
    may_split: bool = True
    failed_prefillers: frozenset[str] = frozenset()
    distrusts_cache: bool = False  # A decoder may have pulled wrong blocks, and cached them.

    def record_unsplit(self, failure: Unsplit) -> None:
        self.may_split &= failure.may_split_again
        self.distrusts_cache |= failure.distrusts_cache
        if failure.prefiller:
            self.failed_prefillers |= {failure.prefiller}

    async def may_retry(
        self,
        progress: Progress,
        model: Model,
        error: UpstreamError,
        core: CoreClient,
        settings: RetrySettings,
    ) -> bool:
        """Record a failure, and ask the core about it if the replica may be at fault.

        Raises ApiError if the client should be told something other than the failure itself.
        """
        assert progress.report is not None
        assert progress.keys is not None
        replica, generation = progress.report.grant.replica, progress.report.generation
        _log.debug("%s", error.at(replica))
        self.avoid = self.tried = self.tried | {replica}
        self.deliveries += error.delivered
        if error.lost:
            if not error.delivered:
                core.send(Unreachable(replica, generation))
            if (replica, generation) in self.unreachable:  # The last one keeps being offered.
                raise _none_reachable(model)
            self.unreachable |= {(replica, generation)}
        routable = (endpoint.replica.id for endpoint in model.routable(progress.only))
        untried = [name for name in routable if name not in self.tried]
        worth_it = error.retryable and (bool(untried) or error.reply is None)
        if not (error.delivered and error.blames):
            return worth_it
        failure = AttemptFailed(
            replica=replica,
            generation=generation,
            digest=progress.keys.digest,
            request_id=progress.request.request_id,
            lost=error.lost,
            answered=error.reply is not None,
            deliveries=self.deliveries,
            untried=untried,
            incidents=list(self.incidents),
            cause=without_input(str(error)) or "",
        )
        try:
            verdict: RetryVerdict = await core.ask(failure, RetryVerdict)
        except NoAnswer:
            return worth_it and self.deliveries < settings.max_attempts
        self.avoid |= set(verdict.avoid)
        self.incidents = tuple(verdict.incidents)
        return verdict.retry


def check_resumable(progress: Progress, failure: str, *, allowed: bool, spent: bool) -> None:
    """Raise ApiError unless a broken stream may go on. `spent` means that no attempt is left."""
    verdict = "The stream cannot be continued exactly."
    try:
        strategies(progress)
    except NotResumable as obstacle:
        verdict = f"{verdict} {obstacle}"
    else:
        if allowed:
            return
        if spent:
            verdict = "The stream has had all of its attempts (`retry.max_attempts`)."
    raise ApiError(502, f"{failure} {verdict} Send the request again.", cause="replica_failed")


def _none_reachable(model: Model) -> ApiError:
    message = (
        f"No replica of {model.name} can be reached. Try again later; the operator can see why "
        "with `prefixgate status`."
    )
    return ApiError(503, message, retry_after_s=2, cause="no_replica")
