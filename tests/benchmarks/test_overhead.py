import json
import os
import re
import sys
from itertools import islice
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.bench.processes import BenchError
from benchmarks.overhead import bodies, requests, streams
from benchmarks.overhead.__main__ import main
from benchmarks.overhead.engine.cache import Cache
from benchmarks.overhead.engine.tokens import Prompts, array_of, write_tokenizer
from benchmarks.overhead.report import ratios, report
from benchmarks.overhead.stage import DIRECT, TOKEN_EVENTS, Site, started
from benchmarks.overhead.turns import Load
from prefixgate.gateway.records.reader import read_records
from prefixgate.routing.prompt.renderer import Renderer

KB = bodies.KB
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it pins processes to cores")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overhead") / "tokenizer"
    write_tokenizer(folder)
    return folder


def test_the_engines_give_a_prompts_true_ids_and_find_its_shared_part(tokenizer):
    prompts, renderer = Prompts(tokenizer), Renderer.from_folder(tokenizer)
    cache, shares = Cache(100_000, None), []
    for body in islice(bodies.families(32 * KB, "seed"), bodies.FAMILIES + 1):
        assert len(body) == pytest.approx(32 * KB, rel=0.05)
        ids, pieces = renderer.chat(json.loads(body)).ids, prompts.pieces(json.loads(body))
        assert json.loads(array_of(pieces)) == ids
        shares.append(cache.use(pieces) / len(ids))
    assert shares == pytest.approx([0] * bodies.FAMILIES + [0.75], abs=0.02)


@on_linux
async def test_a_short_run_measures_a_gateway_that_does_all_its_work(tokenizer, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("run")  # Short enough for a socket's path.
    site = Site(scratch, scratch, tokenizer, max(os.sched_getaffinity(0)))
    with started([TOKEN_EVENTS, DIRECT], site) as subjects:
        ours, label = subjects[0], TOKEN_EVENTS.label
        load = Load("8 KB", lambda seed: bodies.families(8 * KB, seed), 4, warm_up=8)
        figures = await requests.measure(subjects, load, rounds=2)
        records = [r for r in read_records(ours.router.token_log) if r.prompt_tokens > 1000]
        figures |= await streams.open_memory(ours, 5)
        ours.check()
        with pytest.raises(BenchError, match="failed a request with status 400"):
            await ours.client.post(b"{")
        with pytest.raises(BenchError, match="warnings"):
            ours.check()
        for subject in subjects:
            subject.client.close()

    assert figures[label, "8 KB"] > 0
    assert figures[label, "8 KB: hits"] == pytest.approx(0.75, abs=0.02)
    assert figures[label, "open MB"] > 10
    assert {len(json.loads(bytes(r.prompt_token_ids))) - r.prompt_tokens for r in records} == {0}
    assert len(records) == 20
    assert len(list(scratch.glob("*/tokens.jsonl.seg*.zst"))) == 2


def test_only_what_was_measured_is_compared():
    figures = {
        ("prefixgate, string, events", "32 KB"): 600,
        ("prefixgate, string", "32 KB"): 500,
        ("smg", "32 KB"): 400,
        ("smg", "chunk"): 20,
    }
    assert ratios(figures) == {
        "CPU at 32 KB with events, to smg's": 1.5,
        "CPU at 32 KB with events, to without": 1.2,
    }
    assert "1.500" in report(figures)


def test_each_cost_is_set_against_the_releases():
    twin = TOKEN_EVENTS.twin(Path("release"))
    figures = {}
    for row, cpu_us, idle_mb in ((TOKEN_EVENTS, 450, 88), (twin, 500, 80)):
        figures |= {(row.label, "1 KB"): cpu_us, (row.label, "idle MB"): idle_mb}
        figures[row.label, "blocks"] = 7  # This is no cost.
    table = report(figures).partition("Against the release")[2]
    assert re.findall(r"\d\.\d{3}", table) == ["0.900", "1.100"]


@on_linux
def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    result = CliRunner().invoke(main, ["--release", str(tmp_path), "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert "is no checkout" in result.output


@on_linux
def test_a_missing_peer_is_named_with_its_remedy(tmp_path):
    result = CliRunner().invoke(main, ["--peers", str(tmp_path), "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert "smg is missing: `make peers` installs it" in result.output
