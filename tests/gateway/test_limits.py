"""Past a limit, a request gets a clear refusal and costs nothing afterwards."""

import asyncio
import gzip
import json
import socket
import time
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
import zmq
import zmq.asyncio
from msgspec.msgpack import encode
from yarl import URL

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.guards import MAX_PROMPTS, refuse_foreign_media
from prefixgate.replicas.kv_events.subscriber import EventSource, Subscriber
from prefixgate.replicas.replica import Replica
from prefixgate.replicas.tasks import cancel
from tests.chaos import excesses
from tests.chaos.excesses import attempt, connected, head, read_verdict
from tests.support.gateway import CHAT, gateway_before, user
from tests.support.scripted import answer_at_once, scripted, whole
from tests.support.waiting import until

MIB = 1 << 20


def chat_of(size):
    empty = json.dumps({"messages": [user("")]})
    return json.dumps({"messages": [user("a" * (size - len(empty)))]}).encode()


@asynccontextmanager
async def limited(folder, script=answer_at_once, **sections):
    async with scripted(script) as replica, gateway_before(folder, replica, **sections) as gateway:
        gateway.port, gateway.replica = URL(gateway.url).port, replica
        yield gateway


@asynccontextmanager
async def with_no_replica(folder, **routing):
    """Its one replica is drained, so requests wait in the queue."""
    async with limited(folder, routing=routing) as gateway:
        (replica,) = await gateway.replicas()
        await gateway.admin("POST", f"/admin/replicas/{replica['id']}/drain?force&wait")
        gateway.put_back = lambda: gateway.admin("POST", f"/admin/replicas/{replica['id']}/restart")
        yield gateway


async def test_a_body_of_megabytes_arrives_whole_with_default_settings(tmp_path):
    body = chat_of(6 * MIB)
    async with limited(tmp_path) as gateway:
        assert (await gateway.http.post(CHAT, content=body)).status_code == 200
    assert json.loads(gateway.replica.bodies[0])["messages"] == json.loads(body)["messages"]


@pytest.mark.parametrize("way", ["plain", "chunked", "gzip"])
async def test_one_byte_over_the_limit_is_refused_and_reaches_no_replica(tmp_path, way):
    def framed(body):
        if way == "chunked":
            return [
                head("Transfer-Encoding: chunked"),
                b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body),
            ]
        if way == "gzip":
            return excesses.whole(gzip.compress(body), "Content-Encoding: gzip")
        return excesses.whole(body)

    async with limited(tmp_path, server={"max_body_mb": 1}) as gateway:
        status, body, _ = await attempt(gateway.port, framed(chat_of(MIB + 1)))
        error = json.loads(body)["error"]
        assert (status, error["code"], gateway.replica.bodies) == (413, 413, [])
        assert "1 MB" in error["message"]
        assert (await gateway.records(1))[0]["status"] == 413
        assert (await attempt(gateway.port, framed(chat_of(MIB)))).status == 200


async def test_a_body_that_is_not_in_its_encoding_is_refused(tmp_path):
    async with limited(tmp_path) as gateway:
        sent = excesses.whole(chat_of(100), "Content-Encoding: gzip")
        status, body, _ = await attempt(gateway.port, sent)
    assert status == 400
    assert b"Content-Encoding" in body


@pytest.mark.parametrize(
    ("start", "status"), [(head("Content-Length: 99999"), 408), (b"POST /", None)]
)
async def test_a_trickle_of_bytes_does_not_extend_the_time_to_read(tmp_path, start, status):
    async with (
        limited(tmp_path, server={"read_timeout_s": 0.5}) as gateway,
        connected(gateway.port) as (reader, writer),
    ):
        writer.write(start)
        verdict = asyncio.create_task(read_verdict(reader))
        await until(lambda: verdict.done() or writer.write(b"a"))
    assert verdict.result().status == status


async def test_a_client_that_asks_first_is_told_to_continue_or_is_refused_at_once(tmp_path):
    body = chat_of(100)
    async with limited(tmp_path, server={"max_body_mb": 1}) as gateway:
        async with connected(gateway.port) as (reader, writer):
            writer.write(head("Content-Length: 100", "Expect: 100-continue"))
            assert (await read_verdict(reader)).status == 100
            writer.write(body)
            assert (await read_verdict(reader)).status == 200
        too_large = head(f"Content-Length: {2 * MIB}", "Expect: 100-continue")
        assert (await attempt(gateway.port, [too_large])).status == 413


async def test_open_bodies_are_limited_together_and_every_exit_frees_its_share(tmp_path):
    async def script(request):
        await released.wait()
        return whole()

    released, body = asyncio.Event(), chat_of(MIB * 3 // 4)
    server = {"max_body_mb": 1, "max_open_bodies_mb": 1}
    async with limited(tmp_path, script, server=server) as gateway:
        first = asyncio.create_task(gateway.http.post(CHAT, content=body))
        await until(lambda: gateway.replica.in_flight)
        refused = await gateway.http.post(CHAT, content=body)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        released.set()
        assert (await first).status_code == 200

        assert (await gateway.http.post(CHAT, content=body[:-1])).status_code == 400
        assert (await attempt(gateway.port, excesses.chunked(2))).status == 413
        async with connected(gateway.port) as (reader, writer):  # It leaves half way.
            writer.writelines([head(f"Content-Length: {MIB}"), body])
            writer.write_eof()
            await read_verdict(reader)
        assert (await gateway.http.post(CHAT, content=chat_of(MIB))).status_code == 200


@pytest.mark.parametrize("limit", [{"max_queue": 2}, {"max_queue_mb": 2500 / MIB}])
async def test_a_full_queue_refuses_newcomers_and_serves_those_in_it(tmp_path, limit):
    async def full():
        return await gateway.metric("prefixgate_queued_requests") == 2

    body = chat_of(1000)
    async with with_no_replica(tmp_path, **limit) as gateway:
        waiting = asyncio.gather(*(gateway.http.post(CHAT, content=body) for _ in range(2)))
        await until(full)
        refused = await gateway.http.post(CHAT, content=body)
        assert refused.status_code == 429
        assert int(refused.headers["retry-after"]) >= 1
        assert "queue_full" in (await gateway.record_of(refused))["warnings"]
        await gateway.put_back()
        assert [reply.status_code for reply in await waiting] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_wait_past_the_limit_ends_with_503(tmp_path, stream):
    async with with_no_replica(tmp_path, queue_timeout_s=0.2) as gateway:
        reply = await gateway.chat("Hi", stream=stream)
        assert reply.status_code == 503
        assert int(reply.headers["retry-after"]) >= 1
        record = await gateway.record_of(reply)
        assert "queue_timeout" in record["warnings"]
        assert record["queue_ms"] >= 200
        assert await gateway.metric("prefixgate_queued_requests") == 0


def test_a_stray_messages_field_does_not_get_a_rerank_past_the_media_guard():
    documents = [{"content": [{"type": "image_url", "image_url": {"url": "http://a.example/"}}]}]
    refuse_foreign_media({"messages": [], "documents": documents}, ())
    with pytest.raises(ApiError, match="media_domains"):
        refuse_foreign_media({"messages": [], "documents": documents, "query": "a"}, ())


async def test_too_many_prompts_are_refused(tmp_path):
    async with limited(tmp_path) as gateway:
        reply = await gateway.complete(["a"] * (MAX_PROMPTS + 1))
    assert (reply.status_code, reply.json()["error"]["param"]) == (413, "prompt")


@pytest.mark.parametrize("headers", [["a: " + "b" * 9000], [f"a{n}: b" for n in range(200)]])
async def test_headers_that_are_too_long_or_too_many_are_refused(tmp_path, headers):
    async with limited(tmp_path) as gateway:
        assert (await attempt(gateway.port, excesses.whole(chat_of(100), *headers))).status == 400


async def test_a_client_that_never_reads_a_whole_reply_is_cut_off(tmp_path):
    async def script(request):
        return whole("a" * 16 * MIB)

    def was_reset():
        try:
            client.send(b" ")
        except ConnectionError:
            return True

    async with limited(tmp_path, script, server={"write_timeout_s": 0.2}) as gateway:
        with socket.create_connection(("127.0.0.1", gateway.port)) as client:
            client.sendall(b"".join(excesses.whole(chat_of(100))))
            await gateway.records(1)
            await until(was_reset)


async def test_a_busy_event_loop_takes_a_backlog_of_kv_events_many_at_a_turn():
    """At one a turn it would fall ever further behind, and the backlog would fill its memory."""
    replica = Replica("m-0", "m", "")
    counts, taken = replica.event_counts, [0]
    with zmq.asyncio.Context.instance().socket(zmq.XPUB) as engine:
        engine.bind("tcp://127.0.0.1:*")
        source = EventSource(engine.last_endpoint.decode())
        following = asyncio.create_task(Subscriber(source, *replica.engines, bool, list).run())
        await engine.recv()  # The subscription.
        for sequence in range(640):
            await engine.send_multipart([b"", sequence.to_bytes(8, "big"), encode([0.0, []])])
        while counts.batches < 640:
            time.sleep(0.002)  # The other work of a busy turn.
            await asyncio.sleep(0)
            taken.append(counts.batches)
        await cancel(following)
    assert 3 < max(after - before for before, after in pairwise(taken)) < 640
