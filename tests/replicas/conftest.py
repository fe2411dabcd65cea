import logging

import pytest

from tests.support.fleet import Rig, alive


@pytest.fixture
async def rig(tmp_path, caplog, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    caplog.set_level(logging.INFO, "prefixgate")
    rig = Rig(tmp_path)
    yield rig
    await rig.close()
    pids = [pid for entry in rig.records() for pid in (entry["pid"], entry["child"]) if pid]
    assert not list(filter(alive, pids))
    assert not [entry for entry in caplog.get_records("call") if entry.levelno >= logging.ERROR]
