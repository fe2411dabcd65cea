"""A trainer's loop: rollouts as token ids, then new weights. The model needs `control: true`.

python docs/examples/rollouts.py http://127.0.0.1:8000 http://127.0.0.1:8001 CHECKPOINT...

The admin key comes from PREFIXGATE_ADMIN_KEY, or else from the gateway's own file. If the gateway
has `api_keys`, put one into PREFIXGATE_API_KEY.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from prefixgate.gateway.cli.admin_client import find_key

url, admin_url, *checkpoints = sys.argv[1:]
api_headers = {"x-api-key": os.environ.get("PREFIXGATE_API_KEY", "")}
# A request waits for as long as a pause lasts.
http = httpx.Client(timeout=None, headers=api_headers)
model = http.get(f"{url}/v1/models").json()["data"][0]["id"]
admin_key = os.environ.get("PREFIXGATE_ADMIN_KEY") or find_key(admin_url)
admin_headers = {"x-api-key": admin_key or ""}


def order(operation, **body):
    body["model"] = model
    reply = http.post(f"{admin_url}/admin/{operation}", json=body, headers=admin_headers)
    if not reply.is_success:
        sys.exit(reply.json()["error"]["message"])


def roll_out(prompt_ids):
    body = {"model": model, "prompt": prompt_ids, "max_tokens": 16, "return_token_ids": True}
    reply = http.post(f"{url}/v1/completions", json=body).raise_for_status()
    return reply.headers["x-prefixgate-weights"], reply.json()["choices"][0]["token_ids"]


def collect():
    prompts = [[100 + number, 101, 102] for number in range(4)]
    with ThreadPoolExecutor() as pool:
        for weights, ids in pool.map(roll_out, prompts):
            print(weights, ids)


for step, checkpoint in enumerate(checkpoints, start=1):
    collect()  # A trainer would now learn from these, and save the checkpoint.
    order("pause", mode="wait")
    try:
        order("weights/reload", path=checkpoint, version=f"step-{step}")
    finally:  # Or a mistyped path would leave the model paused.
        order("resume")
collect()
