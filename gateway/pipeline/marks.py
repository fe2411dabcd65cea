"""Tells the client and the log which weights made a reply, and whether a pause cut it short."""

from time import monotonic

from prefixgate.gateway.call import Call
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.failures import Drained, Headers, UpstreamError
from prefixgate.gateway.relay.sink import Sink
from prefixgate.gateway.relay.sse import WEIGHTS, mark_of
from prefixgate.replicas.control.course import TORN

_ABORTED = ("x-prefixgate-aborted", "true")


class Marks:
    """For one attempt on a model with `control`."""

    def __init__(self, call: Call, model: Model, endpoint: Endpoint, sink: Sink) -> None:
        self._call, self._model, self._endpoint, self._sink = call, model, endpoint, sink
        self._began = monotonic()
        self._torn = False  # The next weights are new ones, even under the same name.
        self._streaming = sink.committed  # The headers have gone out.
        if not sink.committed:
            call.weights = ()
            call.warnings.pop("mixed_weights", None)
        self.note_weights()

    def wants_abort(self) -> bool:
        return self._model.has_aborted(since=self._began)

    def note_weights(self) -> bool:
        """True if they have changed."""
        call, version = self._call, self._endpoint.replica.weights
        if version is None or version == TORN:
            self._torn |= version == TORN
            return False
        torn, self._torn = self._torn, False
        if call.weights[-1:] == (version,) and not torn:
            return False
        if not call.weights or (call.streamed and not (self._streaming or call.notes.events)):
            call.weights = (version,)
            return True
        call.weights += (version,)
        tokens = call.notes.output_count(range(1)) if self._streaming else None
        mixed = call.warnings.setdefault("mixed_weights", {"changed_after_tokens": []})
        mixed["changed_after_tokens"].append(tokens)
        if self._streaming:
            self._sink.write(mark_of(self._weights_header()))
        return True

    def stream_headers(self) -> Headers:
        self._streaming = True
        return [self._weights_header()] if self._call.weights else []

    def finish(self, headers: Headers | None) -> None:
        """`headers` are those of a whole reply."""
        call = self._call
        if headers is not None and call.weights:
            headers.append(self._weights_header())
        if call.editor and call.editor.aborted:
            call.warnings["aborted"] = None
            if headers is None:
                self._sink.write(mark_of(_ABORTED))
            else:
                headers.append(_ABORTED)

    def excuse(self, failure: UpstreamError) -> None:
        """Returns once it has ended a stream that a pause aborted. Otherwise it raises."""
        editor = self._call.editor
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
        return WEIGHTS, ",".join(self._call.weights)
