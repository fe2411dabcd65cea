"""When the watch of the settings file takes a save for finished."""

import asyncio
from types import SimpleNamespace

import pytest

from prefixgate.config.loader import build_settings
from prefixgate.gateway.runtime import reload
from prefixgate.gateway.runtime.reload import Reloader, SettingsFile


class Reloaded(Exception):
    """It ends the watch."""


async def test_a_changed_file_must_rest_for_a_whole_poll_however_near_the_next_tick_is(
    tmp_path, monkeypatch
):
    path, waits = tmp_path / "gateway.yaml", []
    path.write_text("old")

    async def sleep(seconds):
        waits.append(seconds)
        path.write_text("half")

    def start_reload():
        raise Reloaded

    settings = build_settings({"models": [{"name": "m", "engine": "sim"}]}, "the test")
    reloader = Reloader(SettingsFile(path, lambda _: settings), None, lambda: settings)
    monkeypatch.setattr(reloader, "start_reload", start_reload)
    monkeypatch.setattr(reload, "until_tick", lambda period_s: period_s / 20)
    monkeypatch.setattr(reload, "monotonic", lambda: 0)
    monkeypatch.setattr(reload, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    with pytest.raises(Reloaded):
        await reloader.watch()
    assert waits == [0.025, 0.5]
