"""The storm's part for fallbacks, canaries and the Batch API.

Clients ask for a model that has one slot and a canary, and falls back to a third model. A batch
runs beside them for the whole storm.
"""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from itertools import count
from time import monotonic

import aiohttp

from prefixgate.loadtest.client.reply import words
from tests.chaos.stage import Finding, comes_true

FRONT, CANARY, FALLBACK = "front", "canary", "fallback"
_APIS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
_HEADERS = {"x-api-key": "free", "Connection": "close"}
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_LINES, _PROMPTS = 20_000, 50
_LIMIT_S = 120


def models():
    sim = {"engine": "sim", "replicas": 1}
    front = {
        "canary": {"model": CANARY, "share": 0.3},
        "fallback": {"model": FALLBACK, "after_s": 0.1},
        "args": ["--max-num-seqs", "1"],
    }
    few_slots = {"args": ["--max-num-seqs", "2"]}
    return [
        {**sim, "name": FRONT, **front},
        {**sim, "name": CANARY},
        {**sim, "name": FALLBACK, **few_slots},
    ]


def _completion(number):
    prompt = words(number % _PROMPTS, 30)
    return {"model": FALLBACK, "prompt": prompt, "max_tokens": 40, "temperature": 0}


class StandIns:
    def __init__(self, site):
        self._site = site
        self._served = Counter()
        self._mislabelled, self._unended = [], 0
        self._open = set()
        self._batch = None

    async def send(self, random):
        await self._start_batch()
        for beat in count():
            session = f"storm-{beat // 20}-{random.randrange(6)}"
            asking = self._ask(session, random.choice(_APIS), stream=random.random() < 0.5)
            self._open.add(task := asyncio.create_task(asking))
            task.add_done_callback(self._open.discard)
            await asyncio.sleep(random.random() / 3)

    async def _ask(self, session, path, *, stream):
        messages = [{"role": "user", "content": words(session, 100)}]
        body = {"messages": messages, "max_tokens": 40}
        if path == "/v1/responses":
            body = {"input": messages, "max_output_tokens": 40}
        body |= {"model": FRONT, "stream": stream}
        headers = _HEADERS | {"x-session-id": session}
        try:
            async with (
                asyncio.timeout(_LIMIT_S),
                self._site.http.post(self._site.url + path, json=body, headers=headers) as reply,
            ):
                text = await reply.text()
        except TimeoutError:
            self._unended += 1
        except _NETWORK_ERRORS:
            pass
        else:
            if reply.status == 200:
                self._count(reply.headers["x-prefixgate-model"], text)

    def _count(self, model, text):
        self._served[model] += 1
        others = {FRONT, CANARY, FALLBACK} - {model}
        compact = text.replace(" ", "")
        if any(f'"model":"{name}"' in compact for name in others):
            self._mislabelled.append(f"the header said {model}, and the body did not")

    async def _call(self, method, path, **options):
        """Repeats the call until a gateway answers it. `data` makes a form anew each time."""
        deadline = monotonic() + _LIMIT_S
        while True:
            made = {name: it() if callable(it) else it for name, it in options.items()}
            url, failure = self._site.url + path, None
            with suppress(*_NETWORK_ERRORS):
                async with self._site.http.request(method, url, headers=_HEADERS, **made) as reply:
                    if (failure := reply.status) == 200:
                        return await reply.read()
            assert monotonic() < deadline, f"{path} failed with {failure}"
            await asyncio.sleep(0.2)

    async def _start_batch(self):
        lines = (
            {
                "custom_id": str(n),
                "method": "POST",
                "url": "/v1/completions",
                "body": _completion(n),
            }
            for n in range(_LINES)
        )
        content = "\n".join(map(json.dumps, lines)).encode()

        def form():
            data = aiohttp.FormData({"purpose": "batch"})
            data.add_field("file", content, filename="storm.jsonl")
            return data

        file = json.loads(await self._call("POST", "/v1/files", data=form))
        asked = {"endpoint": "/v1/completions", "completion_window": "24h"}
        created = await self._call(
            "POST", "/v1/batches", json=asked | {"input_file_id": file["id"]}
        )
        self._batch = f"/v1/batches/{json.loads(created)['id']}"

    async def findings(self):
        await asyncio.gather(*self._open)
        served = ", ".join(f"{model} {number:,}" for model, number in self._served.most_common())
        return [
            Finding(
                len(self._served) == 3 and not (self._mislabelled or self._unended),
                f"every reply named the model that served it ({served}); "
                f"{len(self._mislabelled)} did not, and {self._unended} requests did not end",
            ),
            await self._judge_batch(),
        ]

    async def _judge_batch(self):
        batch = json.loads(await self._call("POST", f"{self._batch}/cancel"))

        async def is_cancelled():
            batch.update(json.loads(await self._call("GET", self._batch)))
            return batch["status"] == "cancelled"

        await comes_true(is_cancelled, _LIMIT_S)
        good, bad = [
            await self._results(batch[name]) for name in ("output_file_id", "error_file_id")
        ]
        right = {}
        for number in {int(each["custom_id"]) % _PROMPTS for each in good}:
            reply = await self._call("POST", "/v1/completions", json=_completion(number))
            right[number] = json.loads(reply)["choices"][0]["text"]
        wrong = sum(
            each["response"]["body"]["choices"][0]["text"]
            != right[int(each["custom_id"]) % _PROMPTS]
            for each in good
        )
        failed = sum(each["error"]["code"] != "batch_cancelled" for each in bad)
        once = sorted(int(each["custom_id"]) for each in good + bad) == list(range(_LINES))
        return Finding(
            once and bool(good) and not (wrong or failed),
            f"{'each' if once else 'not each'} line of a batch had one result: {len(good):,} were "
            f"served before it was cancelled, {wrong} with a wrong text, and {failed} failed",
        )

    async def _results(self, file):
        content = await self._call("GET", f"/v1/files/{file}/content") if file else b""
        return list(map(json.loads, content.splitlines()))
