"""Opens the status page in headless Chromium."""

from contextlib import asynccontextmanager

from tests.support.programs import browser_page

WIDTHS = 390, 1280

CUT_OFF = """() => [...document.querySelectorAll("body *")]
    .filter((node) => node.checkVisibility() && node.matches("td, th, .card, button, select, pre"))
    .filter((node) => {
        const edge = node.parentNode.closest(".card")?.getBoundingClientRect().right ?? innerWidth;
        return node.getBoundingClientRect().right > Math.min(edge, innerWidth) + 1;
    })
    .map((node) => node.textContent.slice(0, 40))"""

MARKUP = (
    '<script>document.title = "ran"</script><img src=x onerror="document.title = `ran`">'
    '</span></div><a href="javascript:1">link</a><style>* {display: none}</style>&lt; {{1}} ${1}'
)


@asynccontextmanager
async def page_of(gateway, width, hash_="", prepare=None):
    """Fails if a script of the page does, or if in the end anything is cut off."""
    phone = {"is_mobile": True, "has_touch": True} if width < 500 else {}
    async with browser_page(viewport={"width": width, "height": 800}, **phone) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        if prepare:
            await prepare(page)
        await page.goto(await gateway.page_link())
        await page.wait_for_url(f"{gateway.admin_url}/")  # The key has left the address bar.
        await page.goto("about:blank")
        await page.goto(f"{gateway.admin_url}/{hash_}")
        yield page
        assert (errors, await page.evaluate(CUT_OFF)) == ([], [])
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def shows(page, selector, text):
    await page.locator(selector).get_by_text(text).first.wait_for()


async def is_on_screen(page, selector):
    """In one call, since the page may replace an element between two."""
    return await page.evaluate(
        """selector => {
            const box = document.querySelector(selector).getBoundingClientRect();
            const across = box.width > 0 && box.left >= 0 && box.right <= innerWidth;
            return across && box.top >= 0 && box.top < innerHeight;
        }""",
        selector,
    )
