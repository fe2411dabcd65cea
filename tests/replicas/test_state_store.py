"""The state store, and the committed sample of its first format."""

import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.core.quotas import _SavedDebt
from prefixgate.gateway.core.usage import _KnownFile
from prefixgate.gateway.runtime.settings_history import _History
from prefixgate.replicas.control.desired import (
    LoadedWeights,
    Orders,
    PendingUpdate,
    ReplicaOrders,
    Rollback,
)
from prefixgate.replicas.state_store import FILE_NAME, StateError, StateStore

SAMPLE = Path(__file__).with_name("state_store_version1.db")


def test_the_committed_sample_still_opens(tmp_path):
    shutil.copy(SAMPLE, tmp_path / FILE_NAME)
    with closing(StateStore(tmp_path, "127.0.0.1:8000")) as store:
        orders = store.read("orders", Orders)["org/model"]
        assert (orders.rest, orders.weights, orders.path) == ("paused", "v1", "/checkpoints/1")
        assert orders.update == PendingUpdate(version="v2", path="/checkpoints/2")
        assert store.read("rollback", Rollback)["org/model"].reason == "model-0: It exited."
        (replicas := ReplicaOrders(store)).read()
        assert replicas.drained == {"listed org/model http://10.0.0.1:8000": True}
        assert replicas.halted == {"launched org/model model-0": "order"}
        assert replicas.loaded == {"launched org/model model-0": LoadedWeights("v1", 7)}
        assert store.read("quota", _SavedDebt) == {"shop": _SavedDebt(3, 1200, 1798880000)}
        assert [*store.read("usage", _KnownFile).values()] == [_KnownFile("gateway-0", 1798880400)]
        [history] = store.read("settings", _History).values()
        assert (history.settings, history.api_keys) == (("older", "newer"), {"digest"})


def test_gateways_that_share_a_folder_keep_their_rows_apart_and_private(tmp_path):
    folder = tmp_path / "state"
    with closing(StateStore(folder, "a")) as one, closing(StateStore(folder, "b")) as other:
        one.write("drain", {"x": True})
        assert (one.read("drain", bool), other.read("drain", bool)) == ({"x": True}, {})
        modes = {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


def test_a_file_that_is_no_store_or_a_later_one_is_refused_and_left_alone(tmp_path):
    (file := tmp_path / FILE_NAME).write_bytes(b"notes " * 100)
    with pytest.raises(StateError, match="not a database"):
        StateStore(tmp_path)
    assert file.read_bytes() == b"notes " * 100
    shutil.copy(SAMPLE, file)
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StateError, match="later prefixgate"):
        StateStore(tmp_path)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(0, 9))), st.randoms())
def test_a_copy_agrees_in_whatever_order_it_gets_the_rows(writes, random):
    with closing(StateStore()) as core, closing(StateStore()) as copy:
        rows = []
        core.on_write = rows.extend
        for key, value in writes:
            core.write("halt", {key: value})
        random.shuffle(rows)
        copy.merge(rows * 2)
        expected = {key: value for key, value in dict(writes).items() if value is not None}
        assert copy.read("halt", int) == core.read("halt", int) == expected
