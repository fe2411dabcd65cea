import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from prefixgate.gateway.batch.lines import BadBatchFiles
from prefixgate.gateway.batch.results import Results
from tests.gateway.batch.files import questions, request
from tests.support.gateway import is_gone
from tests.support.waiting import wait_until

HERE = Path(__file__).parent


def assert_each_succeeded_once(batch, requests):
    results = batch.results()
    assert results.keys() == {line["custom_id"] for line in requests}
    assert {result["response"]["status_code"] for result in results.values()} == {200}


@pytest.mark.parametrize("hashing", ["string", "token"])
@pytest.mark.slow
def test_killed_halfway_and_rerun_it_holds_each_result_once(batch, engine, hashing):
    requests = questions(prefixes=50, each=40)
    batch.write(requests)
    batch.launch(2, "--sim-cache-tokens=2048", "--sim-speed=5", routing={"hashing": hashing})
    with batch.running("--concurrency", "16") as process:
        wait_until(lambda: batch.count() >= 1000, within=100)
        replicas = psutil.Process(process.pid).children(recursive=True)
    assert len(replicas) >= 2
    wait_until(lambda: all(map(is_gone, replicas)))
    kept, left = batch.output.read_bytes().rpartition(b"\n")[0], 2000 - batch.count()
    assert left > 0
    batch.log.unlink()

    batch.configure({"urls": [engine.url]}, routing={"hashing": hashing})
    assert batch.run().returncode == 0

    assert_each_succeeded_once(batch, requests)
    assert batch.output.read_bytes().startswith(kept)
    assert len(batch.records()) == left


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_requests_cut_off_by_a_signal_are_not_results(batch, number):
    endless = request("endless", prompt="b", max_tokens=100_000, ignore_eos=True)
    batch.write([endless, request("quick", prompt="a")])
    batch.launch(1)
    with batch.running() as process:
        wait_until(batch.count, within=100)
        replicas = psutil.Process(process.pid).children(recursive=True)
        with pytest.raises(BadBatchFiles, match="Another run"):
            Results(batch.output)
        process.send_signal(number)
        assert process.wait() == 130
    assert all(map(is_gone, replicas))
    assert list(batch.results()) == ["quick"]
    assert sorted(record["status"] for record in batch.records()) == [200, 499]


def test_a_replica_that_dies_costs_no_result(batch):
    requests = questions(prefixes=10, each=20, words=50)
    batch.write(requests)
    batch.launch(2)
    with batch.running("--concurrency", "4") as process:
        wait_until(batch.count, within=100)
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(next(c.pid for c in children if "--port" in c.cmdline()), signal.SIGKILL)
        assert process.wait() == 0
    assert_each_succeeded_once(batch, requests)


def test_a_rerun_resumes_from_the_first_release_s_file(batch):
    """The file has a success, a refusal, a bad line since mended, a success and half a line."""
    shutil.copy(HERE / "version1_in.jsonl", batch.input)
    shutil.copy(HERE / "version1_out.jsonl", batch.output)
    batch.output.chmod(0o640)
    old = batch.output.read_bytes().splitlines()

    assert batch.run().returncode == 0

    assert batch.output.read_bytes().splitlines()[:2] == [old[0], old[3]]
    assert sorted(batch.results()) == ["chat", "mended", "refused", "text", "torn"]
    assert len(batch.records()) == 3
    assert batch.output.stat().st_mode & 0o777 == 0o640


def test_a_finished_batch_launches_nothing(batch):
    lines = (HERE / "version1_in.jsonl").read_text().splitlines()
    batch.write(lines[:1])
    batch.output.write_bytes((HERE / "version1_out.jsonl").read_bytes().splitlines()[0])
    batch.launch(1)
    assert batch.run().returncode == 0
    assert (batch.count(), (batch.folder / "replicas").exists()) == (1, False)


@pytest.mark.parametrize("custom_id", ["chat", "other"])
def test_the_results_of_another_input_are_refused_and_left_alone(batch, custom_id):
    batch.write([request(custom_id, prompt="Something else")])
    shutil.copy(HERE / "version1_out.jsonl", batch.output)
    done = batch.run()
    assert done.returncode == 2
    assert "does not hold this input's results" in done.stderr
    assert batch.output.read_bytes() == (HERE / "version1_out.jsonl").read_bytes()


@pytest.mark.parametrize("text", ["notes", "notes\n", '{"a": 1}', '{"a": 1}\n{'])
def test_a_file_of_another_kind_is_never_cut(tmp_path, text):
    (path := tmp_path / "out").write_text(text)
    results = Results(path)
    with pytest.raises(BadBatchFiles, match="line 1, it is not a result"):
        results.resume(lambda custom_id, digest: None)
    results.close()
    assert path.read_text() == text


def test_the_lock_outlasts_a_rewrite(tmp_path):
    path = Path(shutil.copy(HERE / "version1_out.jsonl", tmp_path))
    results = Results(path)
    results.resume(lambda custom_id, digest: None)
    with pytest.raises(BadBatchFiles, match="Another run"):
        Results(path)
    results.close()
    assert (list(tmp_path.iterdir()), path.read_bytes().count(b"\n")) == ([path], 2)


def test_a_disk_with_no_room_stops_the_run_at_a_whole_line(batch):
    requests = [request(str(n), prompt="a") for n in range(30)]
    batch.write(requests)

    done = batch.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)))

    assert done.returncode == 1
    assert f"Cannot write {batch.output}" in done.stderr
    assert 0 < len(batch.results()) < 30
    assert batch.run().returncode == 0
    assert_each_succeeded_once(batch, requests)
