"""How the events of /v1/messages are fitted to an old stream."""

from prefixgate.gateway.relay.editors.blocks import Step
from prefixgate.gateway.relay.editors.messages import TEXTS, MessagesEditor
from prefixgate.gateway.relay.resuming.blocks import BlockSplice
from prefixgate.gateway.relay.resuming.debt import Json

_PROMPT_PARTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesSplice(BlockSplice[MessagesEditor]):
    LIMIT = "max_tokens"

    def _fit(self, event: Json, step: Step) -> Json:
        if "index" in event:
            event["index"] += self._shift
        if self._start and (usage := event.get("usage")):
            room = len(self._start.prompt)
            for name in filter(usage.get, _PROMPT_PARTS):
                usage[name] = min(usage[name], room)
                room -= usage[name]
            usage["input_tokens"] = room
            usage["output_tokens"] += len(self._start.ids) if usage["output_tokens"] else 0
        return event

    def _with_text(self, event: Json, text: str) -> Json:
        event["delta"][TEXTS[event["delta"]["type"]]] = text
        return event

    def _closing(self, text: str) -> list[Json]:
        return [{"type": "content_block_stop", "index": 0}]
