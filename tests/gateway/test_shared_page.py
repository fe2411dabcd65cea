import pytest

from prefixgate.gateway.link import shared_page
from prefixgate.gateway.link.shared_page import SharedPage


@pytest.mark.parametrize(
    ("took_s", "later_s", "made"), [(0.05, 0.01, 2), (0.5, 1.9, 1), (0.5, 2.1, 2), (9, 5.1, 2)]
)
async def test_only_a_costly_page_is_reused_and_not_for_long(monkeypatch, took_s, later_s, made):
    now, pages = 0.0, 0

    async def make():
        nonlocal now, pages
        now, pages = now + took_s, pages + 1
        return pages

    monkeypatch.setattr(shared_page, "monotonic", lambda: now)
    page = SharedPage()
    await page.get(make)
    now += later_s
    assert await page.get(make) == made
