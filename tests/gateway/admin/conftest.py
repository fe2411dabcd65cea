from math import inf

import pytest

from prefixgate.gateway.link import shared_page


@pytest.fixture(autouse=True)
def _fresh_pages(monkeypatch):
    """A busy machine makes any page costly, and a test would then be given the one before."""
    monkeypatch.setattr(shared_page, "_CHEAP_S", inf)
