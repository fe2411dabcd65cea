"""Outside programs for the `real` tests of metrics, proxies and the status page."""

import subprocess
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@cache
def program(name):
    """Installs it if it is missing."""
    script = ROOT / "scripts" / "install-observability-tools"
    found = subprocess.run([script, name], stdout=subprocess.PIPE, text=True, check=True)
    return Path(found.stdout.strip())


@asynccontextmanager
async def browser_page(**options):
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        chromium = playwright.chromium
        browser = await chromium.launch(executable_path=program("chromium"), args=_OFFLINE)
        async with browser:
            page = await browser.new_page(**options)
            page.set_default_timeout(30_000)
            yield page
