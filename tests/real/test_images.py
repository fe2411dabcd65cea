"""A real vision model, whose processor turns an image into a run of placeholder ids."""

import base64
import io
from collections import Counter
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support import vllm
from tests.support.gateway import gateway_before, user
from tests.support.texts import prose

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = ("--mm-processor-kwargs", '{"do_image_splitting": false}')


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    limit = ("--limit-mm-per-prompt", '{"image": 1}', "--max-model-len", "1024")
    with vllm.serving(tmp_path_factory.mktemp("vision"), *ONE_TILE, *limit, model=MODEL) as url:
        yield SimpleNamespace(url=url)


def chat(seed, colour):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    before, after = ({"type": "text", "text": prose(f"{seed} {side}", 150)} for side in "ab")
    return [user([before, {"type": "image_url", "image_url": {"url": url}}, after])]


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_another_image_matches_up_to_the_image_and_expanded_ids_are_logged(
    engine, tmp_path, hashing
):
    model = {"name": MODEL, "tokenizer": MODEL}
    async with gateway_before(
        tmp_path, engine, model=model, routing={"hashing": hashing}
    ) as gateway:
        asked = await gateway.chat(chat(hashing, "red"), max_tokens=1, return_token_ids=True)
        other, same = [await gateway.chat(chat(hashing, c), max_tokens=1) for c in ("blue", "red")]
        records = [await gateway.record_of(reply) for reply in (asked, other, same)]

    ids = asked.json()["prompt_token_ids"]
    ((placeholder, count),) = Counter(ids).most_common(1)
    assert count == 64
    assert [record["prompt_token_ids"] for record in records] == [ids] * 3
    assert records[0]["media_digests"] == records[2]["media_digests"] != records[1]["media_digests"]
    image_at = ids.index(placeholder)
    assert image_at - vllm.BLOCK_SIZE <= records[1]["cached_tokens"] <= image_at
    # The gateway does not know how many of the engine's tokens are the image's.
    assert 0 < records[1]["expected_cached_tokens"] < image_at + count
    assert float(same.headers["x-prefixgate-match"]) > 0.8
