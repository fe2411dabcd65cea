"""Tells the client and the log which version of the weights made each token of a reply."""

from itertools import groupby
from time import monotonic

from prefixgate.gateway.records.record import WeightSpan
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.chunks import count_output
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Headers
from prefixgate.gateway.relay.upstream.exchange import Sink
from prefixgate.gateway.relay.upstream.sse import WEIGHTS, mark_of
from prefixgate.replicas.control.desired import INCOMPLETE
from prefixgate.replicas.control.engine import VERSION


class WeightMarks:
    """Follows the weights of one attempt's replica, for a model with `control`.

    While a reply runs, it goes by what the core announces. If the reply's end has the engine's own
    spans, those decide, since they also show an update that a trainer made at the engine.
    """

    def __init__(self, progress: Progress, model: Model, endpoint: Endpoint, sink: Sink) -> None:
        earlier = progress.report if sink.committed else None
        self.versions = earlier.weights if earlier else ()
        self.changed_after = earlier.weights_changed_after if earlier else ()
        self._progress, self._model, self._endpoint, self._sink = progress, model, endpoint, sink
        self._began = monotonic()
        self._torn = False  # The next weights are new ones, even under the same name.
        self._streaming = sink.committed  # The headers have gone out.
        self.check()

    def wants_abort(self) -> bool:
        return self._model.has_aborted(since=self._began)

    def check(self) -> bool:
        """Look at the replica's weights, and return whether they have changed."""
        version = self._endpoint.replica.weights
        if version is None or version == INCOMPLETE:
            self._torn |= version == INCOMPLETE
            return False
        torn, self._torn = self._torn, False
        if self.versions[-1:] == (version,) and not torn:
            return False
        reply_state = self._progress.reply_state
        streams = self._progress.request.body.fields.get("stream") is True
        if not self.versions or (streams and not (self._streaming or reply_state.events)):
            self.versions = (version,)
            return True
        lengths = {choice: count_output(ids) for choice, ids in reply_state.output.items()}
        self.versions += (version,)
        self.changed_after += (lengths if self._streaming and lengths else None,)
        if self._streaming:
            self._sink.write(mark_of(self._weights_header()))
        return True

    def stream_headers(self) -> Headers:
        self._streaming = True
        return [self._weights_header()] if self.versions else []

    def finish(self, headers: Headers | None) -> None:
        """Add the versions to the `headers` of a whole reply, or correct those of a stream."""
        announced = self.versions
        self._follow_engine()
        if headers is not None and self.versions:
            headers.append(self._weights_header())
        elif self.versions != announced:
            self._sink.write(mark_of(self._weights_header()))

    def _follow_engine(self) -> None:
        by_choice = self._progress.reply_state.weight_spans or {}
        longest_first = sorted(by_choice.values(), key=len, reverse=True)
        names = [*dict.fromkeys(span.version for spans in longest_first for span in spans)]
        if not (names and all(map(VERSION.fullmatch, names))):
            return
        if len(self.versions) > len(names) and [n for n, _ in groupby(self.versions)] == names:
            return  # An update kept its version's name, which the engine's spans cannot show.
        self.versions = tuple(names)
        self.changed_after = tuple(
            {choice: _length_under(spans, names[:count]) for choice, spans in by_choice.items()}
            for count in range(1, len(names))
        )

    def _weights_header(self) -> tuple[str, str]:
        return WEIGHTS, ",".join(self.versions)


def _length_under(spans: list[WeightSpan], versions: list[str]) -> int:
    return sum(span.end - span.start for span in spans if span.version in versions)
