"""The texts of a recorded prompt come from the tokenizer that its record names."""

from msgspec import Raw
from msgspec.json import encode

from prefixgate.gateway.records.record import TokenizerName
from prefixgate.gateway.relay.models.token_texts import show_prompt
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.gateway.admin.test_memory import record
from tests.support.sim import TOKENIZER

IDS = Tokenizer.from_folder(TOKENIZER).encode(" café€\n\x1b", False)


async def shown_with(source):
    logged = record(prompt_token_ids=Raw(encode(IDS)), tokenizer=TokenizerName(source))
    return (await show_prompt(logged, None))["parts"][0]


async def test_bytes_join_and_controls_are_escaped():
    texts = (await shown_with("sim"))["texts"]
    assert (len(texts), "".join(texts)) == (len(IDS), " café€\n\\x1b")


async def test_without_the_tokenizer_only_ids_are_shown(tmp_path):
    assert await shown_with(str(tmp_path)) == {"start": 0, "ids": IDS, "texts": None}
