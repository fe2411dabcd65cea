"""Token texts from a vocabulary that spells spaces and bytes as SentencePiece does."""

from types import SimpleNamespace

from msgspec import Raw

from prefixgate.gateway.relay.models.token_texts import show_prompt
from prefixgate.gateway.relay.upstream.endpoint import Tokenized
from tests.gateway.admin.test_memory import record


async def test_marks_become_spaces_bytes_join_and_controls_are_escaped():
    class Member:
        open_attempts = 0

        async def detokenize(self, ids):
            return "<s> café€\n\x1b"

        async def tokenize(self, fields):
            names = ["<s>", "▁caf", "é", "<0xE2>", "<0x82>", "<0xAC>", "<0x0A>", "<0x1B>"]
            return Tokenized(list(range(8)), names)

    pool = SimpleNamespace(renderer=None, routable=lambda: [Member()])
    shown = await show_prompt(record(prompt_token_ids=Raw(b"[0,1,2,3,4,5,6,7]")), pool)
    assert shown["parts"][0]["texts"] == ["<s>", " caf", "é", "", "", "€", "\n", r"\x1b"]
