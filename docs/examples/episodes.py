"""An RL loop over a chat agent that knows nothing of token ids.

python docs/examples/episodes.py http://127.0.0.1:8000 logs/tokens.jsonl [CHECKPOINT...]

The model needs `exact_turns: true`, and `control: true` if you give checkpoints. Run it on the
gateway's machine. If the gateway has `api_keys`, put one into PREFIXGATE_API_KEY, and if its admin
port is not the default, put that port's URL into PREFIXGATE_ADMIN_URL.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url", help="the gateway's URL")
parser.add_argument("log", help="the path of its token log")
parser.add_argument("checkpoints", nargs="*", default=[], help="the weights to load, in turn")
args = parser.parse_args()
http = httpx.Client(timeout=None, headers={"x-api-key": os.environ.get("PREFIXGATE_API_KEY", "")})
QUESTIONS = ("Name a colour.", "Name another.", "Which of the two is warmer?")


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


def agent(base_url):
    """Hold a conversation, and return its reward. Any agent that takes a base URL will do."""
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        body = {"model": model, "messages": messages, "max_tokens": 16, "temperature": 1}
        reply = call("POST", f"{base_url}/chat/completions", json=body)
        messages.append(reply.json()["choices"][0]["message"])
    return float("red" in (messages[-1]["content"] or ""))


def prefixgate(*arguments):
    command = [sys.executable, "-m", "prefixgate", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:  # The command has said why.
        sys.exit(done.returncode)
    return done.stdout


def episodes_of(sessions):
    """A record is written just after its reply, so wait until the log has every turn."""
    for _ in range(30):
        exported = map(json.loads, prefixgate("episodes", "--log", args.log).splitlines())
        episodes = [episode for episode in exported if episode["session"] in sessions]
        if sum(len(episode["records"]) for episode in episodes) >= len(sessions) * len(QUESTIONS):
            return episodes
        time.sleep(1)
    sys.exit("The log lacks some turns. Does the model have `exact_turns: true`?")


def collect():
    sessions = [uuid.uuid4().hex for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        played = pool.map(agent, [f"{args.url}/sessions/{session}/v1" for session in sessions])
        rewards = dict(zip(sessions, played, strict=True))
    for episode in episodes_of(rewards):
        # A trainer would now learn from `token_ids`, `loss_mask`, `logprobs` and the reward.
        versions = ",".join(sorted(set(filter(None, episode["weights"])))) or "default"
        sampled, length = sum(episode["loss_mask"]), len(episode["token_ids"])
        reward = rewards[episode["session"]]
        print(f"{versions} sampled {sampled} of {length} tokens, for a reward of {reward}")


collect()
for step, checkpoint in enumerate(args.checkpoints, start=1):
    prefixgate("load-weights", checkpoint, "--model", model, "--version", f"step-{step}")
    collect()
