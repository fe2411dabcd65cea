"""What the status page tells an operator of a fleet that is well, or that is not."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from tests.gateway.admin.browser import MARKUP, WIDTHS, page_of, shows
from tests.gateway.admin.scenes import (
    KEYS,
    bearer,
    chatting,
    findings_of,
    fleet_of,
    status_of,
    until_found,
)
from tests.gateway.admin.test_status import STORY, status_command
from tests.support import batches
from tests.support.gateway import gateway_on_sims, gateway_with, user
from tests.support.gateways import has_relays, successor
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import until

pytestmark = pytest.mark.slow
at_both_widths = pytest.mark.parametrize("width", WIDTHS)

CELLS = """table => [...document.querySelectorAll(`${table} tbody tr`)].map((row) =>
    Object.fromEntries([...row.cells].map((cell) => [cell.dataset.title, cell.innerText])))"""

ON_FIRST_SCREEN = """() => [...document.querySelectorAll("#headline, #findings li")]
    .filter((node) => node.getBoundingClientRect().bottom <= innerHeight)
    .map((node) => node.textContent).join(" ")"""

# It paints each text's backgrounds over each other, and compares the result as WCAG does.
LEAST_CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (colours) => {
        for (const colour of colours) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map((v) => v / 255)
            .map((v) => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const behind = (node) =>
        node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const hasText = (node) => [...node.childNodes].some((it) => it.data?.trim());
    return [...document.querySelectorAll("body *")]
        .filter((node) => node.checkVisibility() && hasText(node))
        .map((node) => {
            const back = luminance(behind(node)) + 0.05;
            const front = luminance([...behind(node), getComputedStyle(node).color]) + 0.05;
            return [Math.max(back / front, front / back), node.className];
        })
        .sort(([one], [other]) => one - other)[0];
}"""


async def rows_of(page, table):
    """Each row's cells by their titles, under the first line of its first cell."""
    rows = await page.evaluate(CELLS, table)
    return {next(iter(row.values())).split()[0]: row for row in rows}


def milliseconds(text):
    figure, unit = text.split()
    return float(figure) * {"ms": 1, "s": 1000}[unit]


async def polls(page, count=2):
    for _ in range(count):
        async with page.expect_response("**/admin/status*"):
            pass


async def names_the_key_and_the_replica(gateway, width):
    async with page_of(gateway, width) as page:
        await shows(page, "#findings", "The key crawler is flooding")
        await shows(page, "#findings", f"The replica {MODEL}-2 is slow")
        await page.click("#pause")
        first_screen = await page.evaluate(ON_FIRST_SCREEN)
        keys, replicas = await rows_of(page, "#keys"), await rows_of(page, "#replicas")
    assert "key crawler" in first_screen
    assert f"{MODEL}-2 is slow" in first_screen
    assert not any(name in first_screen for name in ("key chat", f"{MODEL}-0", f"{MODEL}-1"))
    opened = {name: int(row["Queued"]) + int(row["In flight"]) for name, row in keys.items()}
    assert opened["crawler"] > 10 > opened["chat"]
    assert (keys["crawler"]["Weight"], keys["crawler"]["Refused"]) == ("1", "0")
    assert keys["crawler"]["Share of tokens"].endswith("%")
    assert milliseconds(keys["crawler"]["Mean wait"]) > 0
    assert [row["State"] for row in replicas.values()] == ["ready", "ready", "slow"]
    assert max(replicas, key=lambda it: milliseconds(replicas[it]["Per token"])) == f"{MODEL}-2"


@pytest.mark.timeout(240)
async def test_a_flooding_key_and_a_slow_replica_are_named_also_after_a_take_over(tmp_path):
    async with fleet_of(tmp_path, [1, 1, 0.2], workers=2) as gateway, AsyncExitStack() as stack:
        new = successor(tmp_path, gateway.config, "--take-over")
        await has_relays(gateway, 2)
        async with (
            chatting(gateway, "crawler", 90, max_tokens=40, stream=True),
            chatting(gateway, "chat", 2, max_tokens=20, stream=True),
        ):
            for width in WIDTHS:
                await names_the_key_and_the_replica(gateway, width)
            printed = (await status_command(gateway.admin_url)).output
            assert "The key crawler is flooding" in printed, printed
            assert f"The replica {MODEL}-2 is slow" in printed

            await asyncio.to_thread(new.__enter__)
            stack.push_async_callback(asyncio.to_thread, new.__exit__, None, None, None)
            await until(lambda: gateway.running.process.poll() == 0, 60)
            await until_found(gateway, "key_flooding", "replica_slow")
            for width in WIDTHS:
                await names_the_key_and_the_replica(gateway, width)
            relays = await has_relays(gateway, 2)
            async with page_of(gateway, 390) as page:
                await shows(page, "#gateways", ", ".join(map(str, relays)))
                await shows(page, "#log", "none from before the start")


def has_had_plenty(status):
    keys = status["key_traffic"]
    return (
        status["traffic"]["requests"] >= 100
        and len(keys) == 2
        and all(it["requests"] >= 4 for it in keys)
    )


@pytest.mark.timeout(240)
async def test_uneven_but_normal_traffic_raises_no_alarm(tmp_path):
    """One key has long prompts and replies, and the other sends many short ones.

    A busy machine really does make requests late, and one replica slower than another. So the
    targets are out of its reach, and `test_verdict.py` compares replicas in simulated time.
    """
    model = {"targets": {"first_token_s": 3000, "per_token_s": 3000}}
    async with (
        fleet_of(tmp_path, [1], slots=16, model=model, workers=2) as gateway,
        chatting(gateway, "crawler", 1, words=1500, turns=3, max_tokens=100, stream=True),
        chatting(gateway, "chat", 4, turns=4, max_tokens=30),
    ):
        while not has_had_plenty(status := await status_of(gateway)):
            assert status["verdict"]["level"] == "ok", status["verdict"]
            await asyncio.sleep(0.1)
        size = {it["name"]: it["tokens"] / it["requests"] for it in status["key_traffic"]}
        assert size["crawler"] > 10 * size["chat"]
        for width in WIDTHS:
            async with page_of(gateway, width) as page:
                await shows(page, "#sessions", "crawler")
                assert await page.evaluate(ON_FIRST_SCREEN) == "All is well."
                assert await page.locator(".badge.warn, .badge.bad").count() == 0
                model = (await rows_of(page, "#models"))[MODEL]
                assert "first token within 3000 s" in model["In time"]
                assert status["models"][0]["why_wanted"][-1] == model["Replicas wanted"][-1] == "."
                for absent in ("#batches", "#nodes", "#tiers", "#failures"):
                    assert await page.is_hidden(absent)
                assert "Tokens a step" not in await page.text_content("#replicas")


@at_both_widths
async def test_failing_replicas_say_what_they_answered_and_their_attempts_are_found(
    tmp_path, width
):
    async with (
        gateway_on_sims(tmp_path, 2, server={"api_keys": KEYS}) as gateway,
        page_of(gateway, width) as page,
    ):
        bad, number = f"{MODEL}-0", 0
        gateway.engines[0].fault(status=500, count=None)
        while "replica_failing" not in await findings_of(gateway):
            await gateway.chat(f"{(number := number + 1)} Hello", bearer("chat"))
        await gateway.chat("Hello", bearer("nobody"))
        retried = len(gateway.engines[0].requests)

        await shows(page, "#findings", f"The replica {bad} is failing.")
        await shows(page, "#findings", "1 request had no valid key")
        counts = f"0 failed, 0 refused, {retried} retried, 1 with no valid key"
        await until(lambda: is_counted(page.locator("#tiles").get_by_text(counts), 2))
        row = (await rows_of(page, "#replicas"))[bad]
        assert "The engine answered 500" in row["State"]
        assert f"127.0.0.1:{gateway.engines[0].port}" in row["Replica"]
        await page.select_option("[name=replica]", bad)
        failures = page.locator("#requests").get_by_text(f"Replica {bad}: The engine answered 500")
        await until(lambda: is_counted(failures, retried))

        gateway.engines[1].fault(status=500, count=None)
        for number in range(3):
            await gateway.chat(f"{number} Again", bearer("chat"))
        await shows(page, "#findings", f"The model {MODEL} fails its requests on every replica")
        await shows(page, "#state", "failing")
        assert await page.locator(":is(#state, #models, #replicas) .badge.good").count() == 0

        await page.select_option("[name=replica]", "")
        await page.locator("#requests a").first.click()
        await shows(page, "#request", "The client was told")
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            least, where = await page.evaluate(LEAST_CONTRAST)
            assert least >= 4.5, (scheme, where)


async def is_counted(locator, count):
    return await locator.count() == count


@at_both_widths
async def test_cut_lists_selections_clocks_and_usage_that_is_off(tmp_path, width):
    async def set_the_clock_a_year_ahead(page):
        await page.add_init_script("{const now = Date.now; Date.now = () => now() + 3.2e10}")

    tier, keys = ("--kv-offloading-size", 1), {"api_keys": KEYS}
    async with (
        gateway_on_sims(tmp_path, flags=tier, server=keys) as gateway,
        page_of(gateway, width, prepare=set_the_clock_a_year_ahead) as page,
    ):
        await shows(page, "#requests", "No request has ended since the start.")
        for _ in range(51):
            await gateway.chat(STORY, bearer("chat"))
        await shows(page, "#listed", "the newest 50")
        await shows(page, "#log", "reaches back")
        assert (await page.text_content("#log")).endswith((" s.", " min."))
        await shows(page, "#tiers tbody", "100.0%")
        assert (await rows_of(page, "#tiers"))[f"{MODEL}-0"][
            "Share of hits from the GPU"
        ] == "100.0%"

        for part in ("#replicas .title small", "#requests a", "#summary"):
            await page.evaluate(
                "it => getSelection().selectAllChildren(document.querySelector(it))", part
            )
            selected = await page.evaluate("getSelection().toString()")
            await gateway.chat("Hello", bearer("chat"))
            await polls(page)
            assert await page.evaluate("getSelection().toString()") == selected != ""
        await shows(page, "#freshness", "selected text is not updated")
        await page.evaluate("getSelection().empty()")
        await shows(page, "#summary", "54 requests")

        await shows(page, "#usage", "chat")
        settings = gateway.gateway.settings
        await gateway.gateway.apply(replace(settings, usage=replace(settings.usage, enabled=False)))
        await shows(page, "#no-usage", "Usage is not counted")
        assert await page.is_hidden("#usage")


@pytest.mark.timeout(120)
async def test_a_sleeping_model_is_no_problem_and_a_replica_shows_its_pid_and_drafts(tmp_path):
    drafts = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3})]
    model = {"name": "demo", "engine": "sim", "replicas": 1, "control": True, "args": drafts}
    async with gateway_with(tmp_path, [model]) as gateway:
        await until(gateway.all_ready)
        await gateway.chat(STORY, max_tokens=60)
        await until(lambda: gateway.metric("prefixgate_tokens_per_step"))
        assert (await gateway.admin("POST", "/admin/sleep", json={})).is_success
        [replica] = await gateway.replicas()
        for width in WIDTHS:
            async with page_of(gateway, width) as page:
                await shows(page, "#replicas", "asleep")
                assert (
                    await page.evaluate(ON_FIRST_SCREEN) == "All is well. The model demo is asleep."
                )
                assert await page.locator("main :is(.warn, .bad)").count() == 0
                row = (await rows_of(page, "#replicas"))["demo-0"]
                assert f"pid {replica['pid']}" in row["Replica"]
                assert 1 < float(row["Tokens a step"]) <= 4


@at_both_widths
async def test_names_sessions_errors_batches_and_nodes_stay_text(tmp_path, width):
    """A node is put into the reply, and so is a session's id that the gateway would hash."""
    name = '<img src=x onerror="document.title=1">'

    async def add_markup(page):
        async def answer(route):
            status = await (await route.fetch()).json()
            node = {"host": name, "gpus": 8, "free": 2, "problem": MARKUP, "replicas": []}
            sessions = status["models"][0]["sessions"]["largest"]
            sessions += [each | {"id": name} for each in sessions]
            await route.fulfill(json=status | {"ray_nodes": [node]})

        await page.route("**/admin/status*", answer)

    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(sim_engine(model=name))
        models = [{"name": name, "tokenizer": "sim", "urls": [engine.url]}]
        keys = {"api_keys": [{"key": "k", "name": name}]}
        gateway = await stack.enter_async_context(gateway_with(tmp_path, models, server=keys))
        page = await stack.enter_async_context(page_of(gateway, width, prepare=add_markup))
        headers = bearer("k") | {"x-session-id": name}
        for turns in (1, 2):
            await gateway.chat([user(STORY)] * turns, headers)
        await gateway.chat("Hello", headers, model=MARKUP[:80])
        engine.fault(hang=True)
        client = await stack.enter_async_context(batches.sdk(gateway, "k"))
        batch = await batches.start(client, [batches.line(n, model=name) for n in range(3)])

        for part in ("#models", "#keys", "#sessions .title", "#usage", "#batches", "#nodes"):
            await shows(page, part, name)
        await shows(page, "#sessions .title", "h-")
        await shows(page, "#batches", "in progress")
        assert (await rows_of(page, "#batches"))[batch.id]["Lines"] == "3"
        await shows(page, "#nodes", MARKUP)
        await shows(page, "#requests .rest", "<script>")
        assert await page.locator("body script, body style, main img").count() == 0
        assert (await page.title()).startswith("prefixgate")
        engine.fault()
        await page.locator("#batches").wait_for(state="hidden")
        await page.unroute_all(behavior="ignoreErrors")


async def test_no_hits_draw_an_empty_bar_and_commands_have_no_backticks(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        await gateway.chat(STORY)
        async with page_of(gateway, 1280) as page:
            await shows(page, "#replicas .hit", "0.0%")
            await shows(page, "#log code", "prefixgate failures")
            assert "`" not in await page.inner_text("body")
            colours = await page.evaluate(
                """() => {
                    const bar = document.querySelector("#replicas .bar");
                    const line = bar.appendChild(document.createElement("i"));
                    line.style.background = "var(--line)";
                    return [bar, line].map((node) => getComputedStyle(node).backgroundColor);
                }"""
            )
    assert colours[0] == colours[1]
