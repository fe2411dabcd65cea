"""What is deleted from a disk tier, and in which order."""

import os
import shutil
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.replicas.tiers import folder
from prefixgate.replicas.tiers.folder import make_private
from prefixgate.replicas.tiers.janitor import Janitor, JanitorOrder, Recency, Use

SIZE = 100


@pytest.fixture
def weights(tmp_path):
    return make_private(tmp_path / "kv", "a" * 16)


def write(weights, *blocks, suffix=".bin"):
    for block in blocks:
        file = weights / f"m_0123_r0/abc/de_g0/abcde{'0' * 43}{block:016x}{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(SIZE))
        os.utime(file, (block, block))
    return file


def held(weights):
    return sorted(int(file.stem[-16:], 16) for file in weights.rglob("*.bin"))


def trim(janitor, weights, blocks, *uses):
    """Leaves so many blocks. Each use is a kind, blocks and, for a store, their parent."""
    uses = [Use(weights.name, "r", k, array("Q", b).tobytes(), *parent) for k, b, *parent in uses]
    return janitor.handle(
        JanitorOrder(int((blocks + 0.1) * SIZE / 0.8), [weights.name], uses, last=True)
    )


def test_a_block_that_was_hit_outlasts_newer_ones_even_for_the_next_gateway(weights):
    write(weights, 1, 2, 3, 4, 5, 6)
    stores = ("stored", [1, 2, 3]), ("stored", [4, 5, 6])
    evictions = ("removed", [6, 5, 4]), ("removed", [3, 2, 1])  # So 1, 2, 3 were used again.
    trim(Janitor(weights.parent), weights, 6, *stores, *evictions)

    report = trim(Janitor(weights.parent), weights, 4)

    assert held(weights) == [1, 2, 3, 4]
    assert array("Q", report.dropped[weights.name]).tolist() == [6, 5]
    assert report.block_bytes == {weights.name: SIZE}


def test_only_what_engines_wrote_is_deleted(weights, tmp_path):
    block = write(weights, 1)
    unfinished = write(weights, 2, suffix=".bin_123.tmp")
    elsewhere = write(tmp_path / "elsewhere", 3)
    (weights.parent / f"prefixgate-{'b' * 16}").symlink_to(tmp_path / "elsewhere")
    (weights / "linked_r0").symlink_to(elsewhere.parents[2])
    kept = [write(weights.parent / "mine", 4), block.with_name("notes.bin"), weights / block.name]
    for file in kept:
        file.touch()

    trim(Janitor(weights.parent), weights, 0)

    assert (block.exists(), unfinished.exists()) == (False, False)
    assert all(file.exists() for file in (*kept, elsewhere))


def test_old_weights_go_first_and_a_deleted_folder_is_reported(weights):
    janitor, old = Janitor(weights.parent), make_private(weights.parent, "b" * 16)
    write(old, 1, 2)
    write(weights, 3, 4)
    trim(janitor, weights, 2)
    assert (held(weights), list(old.iterdir())) == ([3, 4], [])

    shutil.rmtree(weights.parent)
    assert trim(janitor, weights, 2).dropped == {weights.name: None}


@pytest.mark.parametrize(("free", "cap"), [(4000, 4000), (0, 500)])
def test_the_disk_is_left_room_to_spare_whatever_the_cap(weights, monkeypatch, free, cap):
    write(weights, *range(1, 11))
    usage = shutil.disk_usage(weights)._make((10_000, 10_000 - free, free))
    monkeypatch.setattr(folder.shutil, "disk_usage", lambda _: usage)
    assert trim(Janitor(weights.parent), weights, 1000).cap_bytes == cap
    assert len(held(weights)) * SIZE <= cap


def test_a_folder_with_other_files_keeps_its_mode(tmp_path):
    (tmp_path / "other").touch()
    tmp_path.chmod(0o755)
    assert make_private(tmp_path, "a" * 16).stat().st_mode & 0o777 == 0o700
    assert tmp_path.stat().st_mode & 0o777 == 0o755


PROMPTS = st.text("ab", min_size=1, max_size=5)


@given(st.lists(st.tuples(st.sampled_from("xy"), PROMPTS | st.sampled_from([None, 0]))))
def test_no_block_outranks_its_parent(steps):
    """Two GPUs of 6 blocks, which evict as vLLM does. A block is named by its prefix."""
    recency, gpus, dates = Recency(), {"x": {}, "y": {}}, {}
    for now, (name, prompt) in enumerate([*steps, ("x", 0)]):
        gpu = gpus[name]
        if prompt is None:
            gpu.clear()
            recency.cleared(name)
        elif prompt:
            chain = [prompt[:length] for length in range(1, len(prompt) + 1)]
            new = [block for block in chain if block not in gpu]
            if new:
                recency.stored(name, new[0][:-1] or None, new)
            for block in reversed(chain):
                gpu[block] = gpu.pop(block, None)
            recency.removed(name, evicted := list(gpu)[:-6])
            for block in evicted:
                del gpu[block]
        else:
            dates |= {block: (now, -rank) for rank, block in enumerate(recency.ranking())}
    assert all(dates[block[:-1]] > date for block, date in dates.items() if len(block) > 1)


def test_a_new_cap_ends_the_rest(weights, monkeypatch):
    monkeypatch.setattr("prefixgate.replicas.tiers.janitor._REST", 10**9)
    janitor = Janitor(weights.parent)
    janitor.handle(JanitorOrder(None, [weights.name], []))
    assert janitor.handle(JanitorOrder(None, [weights.name], [])) is None

    assert janitor.handle(JanitorOrder(10**8, [weights.name], [])).cap_bytes == 10**8
