"""Keeps a prompt to one BOS token.

A tokenizer adds the BOS to a completion's text. Text that came out of a chat template already
starts with it, so the model sees two, and no block matches the chat route's cache.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.request import Call
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, UpstreamError

if TYPE_CHECKING:
    from prefixgate.routing.prompt.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


@dataclass(slots=True, frozen=True)
class Bos:
    id: int
    text: bytes
    alone: bool  # The tokenizer adds nothing else, so telling it to add nothing loses nothing.
    in_template: bool


class BosGuard:
    """For one model. It learns the BOS from a replica, so it needs no tokenizer."""

    def __init__(self) -> None:
        self.known = False
        self.bos: Bos | None = None  # None also where the tokenizer adds none.
        self._asking: asyncio.Task[None] | None = None

    def take_from(self, tokenizer: "Tokenizer | None") -> None:
        """For replicas that have no tokenizer to ask."""
        self.known, self.bos = True, None
        if tokenizer and (before := tokenizer.added_before):
            alone = len(before) == 1 and not tokenizer.added_after
            self.bos = Bos(before[0], tokenizer.token(before[0]).encode(), alone, False)

    def start_asking(self, endpoint: Endpoint) -> asyncio.Task[None]:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(endpoint))
        return self._asking

    async def learn(self, endpoint: Endpoint) -> None:
        """Returns once the BOS is known, or the replica has failed to say."""
        await asyncio.wait([self.start_asking(endpoint)])

    def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()

    def check(self, call: Call, policy: str) -> bool:
        """Applies `tokens.double_bos` to the request, and says whether that changed it."""
        call.bos_checked = True
        if (bos := self.bos) is None or not any(doubled := _doubled(call, bos)):
            return False
        if policy == "reject":
            raise ApiError(
                400,
                f"The prompt would start with two BOS tokens (id {bos.id}). Take one out. To text, "
                "the tokenizer adds one unless add_special_tokens is false.",
                param="add_special_tokens" if call.route.chat else "prompt",
                cause="double_bos",
            )
        # The field covers all of a request's prompts, so it can only help if all of them need it.
        ours = call.body.fields.get("add_special_tokens") is None and call.prompts[0].ids is None
        if policy == "fix" and ours and bos.alone and all(doubled):
            call.body.set("add_special_tokens", False)
            call.warnings["double_bos_fixed"] = None
            return True
        return False

    def verdict(self, ids: bytes) -> str | None:
        """The warning that a prompt's final ids, a JSON array, deserve."""
        if self.bos is None:
            return None
        bos = b"%d" % self.bos.id
        first = ids[:64].translate(None, b"[] \n").split(b",", 2)[:2]
        if first[0] != bos:
            return "missing_bos"
        return "double_bos" if first == [bos, bos] else None

    async def _ask(self, endpoint: Endpoint) -> None:
        try:
            self.bos = await _find_bos(endpoint)
        except UpstreamError as error:
            # A replica that is in trouble may yet answer, or another will: it is asked again.
            if self.known or not (isinstance(error, Declined) or endpoint.replica.routable):
                return
            _log.warning(
                "Replica %s %s, so prompts are not checked for a doubled BOS.",
                endpoint.replica.id,
                error,
            )
        self.known = True


def _doubled(call: Call, bos: Bos) -> list[bool]:
    if not call.route.returns_ids:  # There, only the final ids tell.
        return []
    asked = call.body.fields.get("add_special_tokens")
    if call.route.chat:
        return [bool(asked) and bos.in_template]
    start = bos.text if asked is None or asked else bos.text * 2
    return [
        prompt.ids[:2] == [bos.id, bos.id]
        if prompt.ids
        else bool(start) and prompt.text.startswith(start)
        for prompt in call.prompts
    ]


async def _find_bos(endpoint: Endpoint) -> Bos | None:
    added = await endpoint.tokenize({"prompt": "", "return_token_strs": True})
    # What is added to nothing could be an EOS alone, as with T5.
    if (
        not added.tokens
        or (await endpoint.tokenize({"prompt": "a"})).tokens[:1] != added.tokens[:1]
    ):
        return None
    first = added.tokens[0]
    text = ""  # Without it, a doubled BOS can still be seen in the final ids.
    with suppress(Declined):
        text = added.token_strs[0] if added.token_strs else await endpoint.detokenize([first])
    try:
        chat = (await endpoint.tokenize({"messages": [{"role": "user", "content": "a"}]})).tokens
    except Declined:  # No chat template.
        chat = []
    return Bos(first, text.encode(), len(added.tokens) == 1, chat[:1] == [first])
