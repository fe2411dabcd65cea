"""Tells the client which weights made a reply, and whether a pause cut the reply short."""

from time import monotonic

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Drained, Headers, UpstreamError
from prefixgate.gateway.relay.upstream.exchange import Sink
from prefixgate.gateway.relay.upstream.sse import ABORTED_MARK, WEIGHTS, mark_of
from prefixgate.replicas.control.desired import INCOMPLETE


class WeightMarks:
    """Follows the weights of one attempt's replica, for a model with `control`."""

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
        no_output_yet = self._progress.streamed and not (self._streaming or reply_state.events)
        if not self.versions or no_output_yet:
            self.versions = (version,)
            return True
        self.versions += (version,)
        self.changed_after += (reply_state.output_count(range(1)) if self._streaming else None,)
        if self._streaming:
            self._sink.write(mark_of(self._weights_header()))
        return True

    def stream_headers(self) -> Headers:
        self._streaming = True
        return [self._weights_header()] if self.versions else []

    def finish(self, headers: Headers | None) -> None:
        """Add the marks to the `headers` of a whole reply, or else to the end of the stream."""
        if headers is not None and self.versions:
            headers.append(self._weights_header())
        if self._progress.editor and self._progress.editor.aborted:
            if headers is None:
                self._sink.write(mark_of(ABORTED_MARK))
            else:
                headers.append(ABORTED_MARK)

    def end_if_aborted(self, failure: UpstreamError) -> None:
        """End a stream properly if it broke because a pause aborted it. Otherwise, raise."""
        editor = self._progress.editor
        if self._sink.committed and self.wants_abort() and not isinstance(failure, Drained):
            if not isinstance(editor, CompletionEditor):
                raise ApiError(409, "The request was aborted by a pause.", cause="aborted")
            editor.carry_on()
            self._sink.write(editor.feed(editor.aborted_ending()) + editor.close())
            self.finish(None)
        elif failure.reply and failure.reply.status == 503 and self._model.hold.held:
            raise Drained from None  # It came just after the pause, and waits like the others.
        else:
            raise failure

    def _weights_header(self) -> tuple[str, str]:
        return WEIGHTS, ",".join(self.versions)
