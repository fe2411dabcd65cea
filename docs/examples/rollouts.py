"""A trainer's loop: rollouts as token ids, then new weights. The model needs `control: true`.

python docs/examples/rollouts.py http://127.0.0.1:8000 http://127.0.0.1:8001 CHECKPOINT...

The admin key comes from PREFIXGATE_ADMIN_KEY, or else from the gateway's own file. If the gateway
has `api_keys`, put one into PREFIXGATE_API_KEY.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import click
import httpx

from prefixgate.gateway.cli.admin_client import find_key

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url", help="the gateway's URL")
parser.add_argument("admin_url", help="the URL of its admin port")
parser.add_argument("checkpoints", nargs="*", default=[], help="the weights to load, in turn")
args = parser.parse_args()
api_headers = {"x-api-key": os.environ.get("PREFIXGATE_API_KEY", "")}
# A request waits for as long as a pause lasts.
http = httpx.Client(timeout=None, headers=api_headers)


def call(method, url, **options):
    """Return a successful reply, or else exit with the reason."""
    try:
        reply = http.request(method, url, **options)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        sys.exit(f"No gateway answered at {url} ({error}).")
    if not reply.is_success:
        sys.exit(f"{url} answered {reply.status_code}: {reply.text}")
    return reply


model = call("GET", f"{args.url}/v1/models").json()["data"][0]["id"]
try:
    admin_key = os.environ.get("PREFIXGATE_ADMIN_KEY") or find_key(args.admin_url)
except click.ClickException:
    sys.exit(f"No admin port answered at {args.admin_url}.")
admin_headers = {"x-api-key": admin_key or ""}


def order(operation, **body):
    body["model"] = model
    call("POST", f"{args.admin_url}/admin/{operation}", json=body, headers=admin_headers)


def roll_out(prompt_ids):
    body = {"model": model, "prompt": prompt_ids, "max_tokens": 16, "return_token_ids": True}
    reply = call("POST", f"{args.url}/v1/completions", json=body)
    if "x-prefixgate-weights" not in reply.headers:
        sys.exit(f"The model {model} needs `control: true`.")
    return reply.headers["x-prefixgate-weights"], reply.json()["choices"][0]["token_ids"]


def collect():
    prompts = [[100 + number, 101, 102] for number in range(4)]
    with ThreadPoolExecutor() as pool:
        for weights, ids in pool.map(roll_out, prompts):
            print(weights, ids)


for step, checkpoint in enumerate(args.checkpoints, start=1):
    collect()  # A trainer would now learn from these, and save the checkpoint.
    order("pause", mode="wait")
    try:
        order("weights/reload", path=checkpoint, version=f"step-{step}")
    finally:  # Or a mistyped path would leave the model paused.
        order("resume")
collect()
