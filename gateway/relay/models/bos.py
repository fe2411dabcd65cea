"""Keeps a prompt to one BOS token.

A tokenizer adds the BOS to a completion's text. Text that came out of a chat template already
starts with it, so the model sees two, and no block matches the chat route's cache.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prefixgate.config.settings import TokenSettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.models.repair import NO_REPAIR, Repair
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, UpstreamError
from prefixgate.gateway.relay.upstream.traits import first_ids_of_responses, takes_prompt_ids
from prefixgate.gateway.routes import RESPONSES
from prefixgate.routing.prompt.reading import Prompt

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
    """Checks the prompts of one model. It learns the BOS from a replica, without a tokenizer."""

    def __init__(self) -> None:
        self.known = False
        self.bos: Bos | None = None  # None also where the tokenizer adds none.
        self._asking: asyncio.Task[None] | None = None

    def take_from(self, tokenizer: "Tokenizer | None") -> None:
        """Learn the BOS from the gateway's own tokenizer, where the replicas have none."""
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

    async def check(
        self,
        request: Request,
        prompts: Sequence[Prompt],
        settings: TokenSettings,
        endpoint: Endpoint | None,
    ) -> Repair | None:
        """Apply `tokens.double_bos`. Return None if that needs a replica and there is none yet.

        Raises ApiError if the policy is to reject the request.
        """
        policy = settings.double_bos
        if (bos := self.bos) is None:
            return NO_REPAIR if self.known else None
        # No field stops vLLM from adding a BOS on /v1/responses, so the repair needs its ids.
        if request.route is RESPONSES and bos.in_template and not request.previous_response:
            if policy == "warn" or prompts[0].media:  # With media, the engine takes no ids.
                return NO_REPAIR
            return await _repair_response(request, bos, endpoint) if endpoint else None
        if not any(doubled := _doubled(request, prompts, bos)):
            return NO_REPAIR
        if policy == "reject":
            raise ApiError(
                400,
                f"The prompt would start with two BOS tokens (id {bos.id}). Take one out, or set "
                "add_special_tokens to false, so that the tokenizer adds none.",
                param="add_special_tokens" if request.route.chat else "prompt",
                cause="double_bos",
            )
        # The field covers all of a request's prompts, so it can only help if all of them need it.
        ours = request.body.fields.get("add_special_tokens") is None and prompts[0].ids is None
        if policy == "fix" and ours and bos.alone and all(doubled):
            return Repair(changes={"add_special_tokens": False}, warning=Warn.DOUBLE_BOS_FIXED)
        return NO_REPAIR

    def verdict(self, ids: bytes) -> Warn | None:
        """The warning that a prompt's final ids, a JSON array, deserve."""
        if self.bos is None:
            return None
        bos = b"%d" % self.bos.id
        first = ids[:64].translate(None, b"[] \n").split(b",", 2)[:2]
        if first[0] != bos:
            return Warn.MISSING_BOS
        return Warn.DOUBLE_BOS if first == [bos, bos] else None

    async def _ask(self, endpoint: Endpoint) -> None:
        try:
            self.bos = await _find_bos(endpoint)
        except UpstreamError as error:
            # A replica that is in trouble may yet answer, or another will: it is asked again.
            if self.known or not (isinstance(error, Declined) or endpoint.replica.routable):
                return
            _log.warning(
                "Prompts are not checked for a doubled BOS. %s", error.at(endpoint.replica.id)
            )
        self.known = True


async def _repair_response(request: Request, bos: Bos, endpoint: Endpoint) -> Repair:
    """Send the rendered ids with one BOS. No client can avoid the second, so none is rejected."""
    with suppress(UpstreamError):
        doubles = await first_ids_of_responses(endpoint) == [bos.id, bos.id]
        if doubles and await takes_prompt_ids(endpoint):
            rendered = await endpoint.render(request.route, request.body)
            ids = read_as(list[int], rendered[0]) if rendered else None
            if ids and ids[:2] == [bos.id, bos.id]:
                changes = {"kv_transfer_params": {"prompt_token_ids": ids[1:]}}
                return Repair(changes=changes, warning=Warn.DOUBLE_BOS_FIXED, ids=[ids[1:]])
    return NO_REPAIR


def _doubled(request: Request, prompts: Sequence[Prompt], bos: Bos) -> list[bool]:
    if not request.route.returns_ids:  # There, only the final ids tell.
        return []
    asked = request.body.fields.get("add_special_tokens")
    if request.route.chat:
        return [bool(asked) and bos.in_template]
    start = bos.text if asked is None or asked else bos.text * 2
    return [
        prompt.ids[:2] == [bos.id, bos.id]
        if prompt.ids
        else bool(start) and prompt.text.startswith(start)
        for prompt in prompts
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
