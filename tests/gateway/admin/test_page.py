"""The status page in headless Chromium, and its token texts from vLLM."""

import pytest

from tests.gateway.admin.test_status import STORY, detail_of
from tests.support.gateway import gateway_on_sims, gateway_with
from tests.support.programs import browser_page

pytestmark = pytest.mark.real

MARKUP = (
    '<script>document.title = "ran"</script><img src=x onerror="document.title = `ran`">'
    '</span></div><a href="javascript:1">link</a><style>* {display: none}</style>&lt; {{1}} ${1}'
)


async def test_the_page_asks_for_the_key_and_shows_markup_as_coloured_text(tmp_path):
    key = {"admin_key": "secret"}
    tier = ("--kv-offloading-size", 1)
    async with gateway_on_sims(tmp_path, 2, tier, server=key) as gateway, browser_page() as page:
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "401" in said.text or errors.append(said.text))
        await page.goto(gateway.admin_url)
        await page.fill("#key", "wrong")
        await page.press("#key", "Enter")
        await page.get_by_text("That key is not valid.").wait_for()
        assert await page.is_hidden("main")
        await page.fill("#key", "secret")
        await page.press("#key", "Enter")
        await page.get_by_text("2 of 2 replicas ready").wait_for()

        assert await page.locator("#tiers").get_by_text("8,192").count() == 2

        await gateway.chat(STORY)
        reply = await gateway.chat(STORY + MARKUP)
        await gateway.chat("Hello", model=MARKUP[:80])
        gateway.gateway.reloader.refusal = MARKUP
        await page.locator("#problems").get_by_text(MARKUP).wait_for()
        await page.locator("#requests tbody tr").nth(2).wait_for()
        await page.locator("#requests tbody tr").nth(0).click()
        await page.locator(".note").get_by_text("<script>").wait_for()
        await page.locator("#requests tbody tr").nth(1).click()

        assert STORY + MARKUP in await page.text_content(".tokens")
        usage = reply.json()["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert await page.locator(".tokens .cached").count() == cached > 0
        assert await page.locator(".tokens .computed").count() == usage["prompt_tokens"] - cached
        assert await page.locator(".candidates tbody tr").count() == 2
        chosen = await page.text_content(".candidates .chosen td")
        assert chosen == reply.headers["x-prefixgate-replica"]
        assert await page.locator("body script, body style, main img, #request a").count() == 0
        assert await page.title() == "prefixgate"
        assert all(url.startswith(gateway.admin_url + "/") for url in fetched)
        assert errors == []

        gateway.engines[0].stop()
        await page.locator("#replicas").get_by_text("failed", exact=True).wait_for()
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>'")


async def test_vllm_gives_the_texts_of_a_prompts_tokens(tmp_path, real_vllm):
    text = "Grüße, 世界 🙂\n  <b>and</b>"
    models = [{"name": real_vllm.model, "urls": [real_vllm.url]}]
    async with gateway_with(tmp_path, models) as gateway:
        detail = await detail_of(gateway, await gateway.complete(text, max_tokens=1))
        page = (await gateway.http.get("/metrics/replicas")).text
    [part] = detail["prompt"]["parts"]
    assert len(part["texts"]) == detail["prompt_tokens"]
    assert "".join(part["texts"]).endswith(text)
    assert f'vllm:num_requests_running{{model="{real_vllm.model}",replica=' in page
