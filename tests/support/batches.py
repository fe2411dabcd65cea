"""The Batch API, through the official client."""

import json

import httpx
from openai import APIConnectionError, AsyncOpenAI, InternalServerError

from tests.support.gateway import CHAT, user
from tests.support.sim import MODEL
from tests.support.waiting import until

ENDED = ("completed", "failed", "expired", "cancelled")


def sdk(gateway, key="none"):
    return AsyncOpenAI(
        base_url=f"{gateway.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=httpx.AsyncClient(trust_env=False, timeout=120),
    )


def line(number, text=None, url=CHAT, **fields):
    messages = [user(text or f"Question {number}")]
    body = {"model": MODEL, "messages": messages, "max_tokens": 4, "temperature": 0, **fields}
    return {"custom_id": f"line-{number}", "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


async def start(client, lines, endpoint=CHAT, window="24h", **options):
    content = lines if isinstance(lines, bytes) else jsonl(lines)
    file = await client.files.create(file=("in.jsonl", content), purpose="batch")
    return await client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
    )


async def once(client, batch, condition, within=60):
    """The batch, once it meets the condition. The gateway may be away meanwhile."""

    async def met():
        try:
            current = await client.batches.retrieve(batch.id)
        except (APIConnectionError, InternalServerError):
            return None
        return condition(current) and current

    return await until(met, within)


async def ended(client, batch, within=60):
    return await once(client, batch, lambda current: current.status in ENDED, within)


async def read(client, file_id):
    if file_id is None:
        return []
    return list(map(json.loads, (await client.files.content(file_id)).content.splitlines()))


async def results(client, batch):
    """The successes and the failures by `custom_id`, each of which must have only one."""
    good, bad = await read(client, batch.output_file_id), await read(client, batch.error_file_id)
    assert len({each["custom_id"] for each in good + bad}) == len(good + bad)
    counts = batch.request_counts
    assert (counts.total, counts.completed, counts.failed) == (len(good + bad), len(good), len(bad))
    return [{each["custom_id"]: each for each in part} for part in (good, bad)]


def texts(successes):
    bodies = {name: each["response"]["body"] for name, each in successes.items()}
    return {name: body["choices"][0]["message"]["content"] for name, body in bodies.items()}
