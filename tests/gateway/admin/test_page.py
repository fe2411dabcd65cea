"""The status page in headless Chromium, and its token texts from vLLM."""

import asyncio
import json
import os
import signal
from itertools import count

import pytest

from tests.gateway.admin.browser import CUT_OFF, MARKUP, WIDTHS, is_on_screen, page_of, shows
from tests.gateway.admin.test_status import STORY, detail_of
from tests.gateway.records.records import run
from tests.gateway.test_finding_out import every_id_finds_its_record
from tests.support.gateway import gateway_on_sims, gateway_with, served, settings_data
from tests.support.programs import browser_page
from tests.support.sim import MODEL
from tests.support.waiting import until

pytestmark = pytest.mark.real
at_both_widths = pytest.mark.parametrize("width", WIDTHS)


@at_both_widths
async def test_one_failure_among_many_is_found_and_its_story_told(tmp_path, width):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        refused = await gateway.chat("Hello", temperature=-3)
        for _ in range(30):
            await asyncio.gather(*(gateway.chat(STORY) for _ in range(10)))
        gateway.engines[0].fault(status=500, count=None)
        prompts = (f"{n} Hello" for n in count())
        while (record := await gateway.record_of(await gateway.chat(next(prompts))))[
            "attempts"
        ] < 2:
            pass

        async with page_of(gateway, width) as page:
            await shows(page, "#tiles", "Since the start: 0 failed, 1 refused, 1 retried")
            await shows(page, "#replicas", "failed here")
            assert await page.locator("#replicas .badge.good").count() == 1
            await page.evaluate(
                "document.querySelector('#replicas tbody tr').scrollIntoView({block: 'center'})"
            )
            assert await is_on_screen(page, "#replicas td[data-title=Replica]")
            assert await is_on_screen(page, "#replicas td[data-title='In flight']")
            assert await page.evaluate(CUT_OFF) == []

            await page.select_option("[name=status]", "errors")
            await page.locator("#requests").get_by_text("400", exact=True).click()
            await shows(page, "#request", refused.json()["error"]["message"])
            assert await is_on_screen(page, "#request h2")
            await page.click("#close")

            await page.select_option("[name=status]", "")
            await page.fill("[name=q]", record["reply_id"])
            await shows(page, "#requests", "200 retried")
            await until(lambda: rows_are(page, 1))
            await page.focus("#requests a")
            await page.keyboard.press("Enter")
            await shows(page, "#request", f"went to {record['replica']} at attempt 2")
            story = await page.text_content("#request")
            for part in (MODEL, "4 tokens of output", "“length”", "answered 500", "in seconds"):
                assert part in story
            assert ("\\" in story, await page.evaluate(CUT_OFF)) == (False, [])
            await page.keyboard.press("Escape")
            assert await page.evaluate("document.activeElement.hash") == f"#{record['id']}"


async def rows_are(page, rows):
    return await page.locator("#requests tbody tr").count() == rows


@at_both_widths
async def test_the_page_says_when_it_is_held_paused_or_waiting(tmp_path, width):
    async with gateway_on_sims(tmp_path) as gateway, page_of(gateway, width, "#.") as page:
        await shows(page, "#request", "has the id '.'")
        await gateway.chat("Hello", {"x-request-id": "."})
        await shows(page, "#request", "It ended after")

        await page.route("**/admin/request?*", lambda route: None)  # It is never answered.
        await page.evaluate("location.hash = 'next'")
        await shows(page, "#request", "Loading")
        assert "It ended after" not in await page.text_content("#request")
        await page.click("#close")

        await until(lambda: rows_are(page, 1))
        if width < 500:
            await page.tap("#requests tbody tr")
            await page.tap("#close")
        else:
            await page.hover("#requests tbody tr")
        await gateway.chat("Hello")
        if width > 500:
            await shows(page, "#held", "1 newer")
            await page.mouse.move(0, 0)
        await until(lambda: rows_are(page, 2))

        chart = page.locator("#tiles .card").first.locator("polyline")
        await until(lambda: has_idled(gateway))
        runs = await chart.count()
        await gateway.chat("Hello")
        await chart.nth(runs).wait_for(state="attached")  # A line of its own, after the gap.

        await page.click("#pause")
        await shows(page, "#freshness", "Paused.")


async def has_idled(gateway):
    history = (await gateway.admin("GET", "/admin/requests")).json()["history"]
    return not any(piece["requests"] for piece in history[-2:]) and history[-3]["requests"]


@at_both_widths
async def test_failures_of_replicas_settings_and_the_gateway_are_shown(tmp_path, width):
    models = [{"name": "demo", "engine": "sim", "replicas": 2}]
    async with served(tmp_path, models) as gateway, page_of(gateway, width) as page:

        async def reload(model, server):
            data = settings_data(tmp_path, [models[0] | model], server=server)
            gateway.config.write_text(json.dumps(data))
            await gateway.admin("POST", "/admin/reload", headers={"authorization": "Bearer k"})

        os.kill((await gateway.replicas())[0]["pid"], signal.SIGKILL)
        await shows(page, "#failures", "signal 9")
        await until(gateway.all_ready)
        await reload({"args": ["--block-size", "many"]}, {})
        await shows(page, "#findings", "--block-size")
        await until(gateway.all_ready)
        await shows(page, "#failures", "signal 9")
        await page.locator("#failures summary").first.click()
        await shows(page, "#failures pre", "Hint: The engine rejected a flag")

        await reload({}, {"admin_key": "k"})
        await page.locator("#login").wait_for()
        await reload({}, {})
        await page.locator("#login").wait_for(state="hidden")

        gateway.running.process.send_signal(signal.SIGSTOP)
        try:
            await page.locator("#freshness").get_by_text("Stale").wait_for(timeout=10_000)
            assert await page.is_hidden("#verdict")
        finally:
            gateway.running.process.send_signal(signal.SIGCONT)
        await page.locator("#freshness").wait_for(state="hidden")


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
        await page.locator("#findings").get_by_text(MARKUP).wait_for()
        await page.locator("#requests tbody tr").nth(2).wait_for()
        await page.locator("#requests tbody tr").nth(0).click()
        await page.locator("#request .note").get_by_text("<script>").first.wait_for()
        await page.locator("#requests tbody tr").nth(1).click()
        await page.locator(".tokens").wait_for()

        assert STORY + MARKUP in await page.text_content(".tokens")
        usage = reply.json()["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert await page.locator(".tokens .cached").count() == cached > 0
        assert await page.locator(".tokens .computed").count() == usage["prompt_tokens"] - cached
        assert await page.locator(".candidates tbody tr").count() == 2
        chosen = await page.text_content(".candidates .chosen td")
        assert chosen == reply.headers["x-prefixgate-replica"]
        assert await page.locator("body script, body style, main img, #request a").count() == 0
        assert await page.title() == "prefixgate: 1 thing needs attention."
        assert all(url.startswith(gateway.admin_url + "/") for url in fetched)
        assert errors == []

        gateway.engines[0].stop()
        await page.locator("#replicas").get_by_text("failed", exact=True).wait_for()
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>'")


async def test_vllms_token_texts_ids_and_errors_are_shown(tmp_path, real_vllm):
    text = "Grüße, 世界 🙂\n  <b>and</b>"
    models = [{"name": real_vllm.model, "urls": [real_vllm.url]}]
    async with gateway_with(tmp_path, models) as gateway:
        reply = await gateway.complete(text, max_tokens=1)
        detail = await detail_of(gateway, reply)
        async with page_of(gateway, 390, f"#{reply.json()['id']}") as page:
            assert (await page.text_content(".tokens")).endswith(text)
        await gateway.record_of(reply)
        explained = await asyncio.to_thread(
            run, "explain", reply.json()["id"], "--log", gateway.log
        )
        assert text in explained.stdout
        await every_id_finds_its_record(gateway)
        refused = await gateway.chat("Hello", temperature=-3)
        assert (await gateway.record_of(refused))["error"] == refused.json()["error"]["message"]
        metrics = (await gateway.http.get("/metrics/replicas")).text
    [part] = detail["prompt"]["parts"]
    assert len(part["texts"]) == detail["prompt_tokens"]
    assert "".join(part["texts"]).endswith(text)
    assert f'vllm:num_requests_running{{model="{real_vllm.model}",replica=' in metrics
