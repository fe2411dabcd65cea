"""An RL loop over a chat agent that knows nothing of token ids.

python docs/examples/episodes.py http://127.0.0.1:8000 logs/tokens.jsonl [CHECKPOINT...]

The model needs `exact_turns: true`, and `control: true` if you give checkpoints. Run it on the
gateway's machine. If the gateway has `api_keys`, put one into PREFIXGATE_API_KEY, and if its admin
port is not the default, put that port's URL into PREFIXGATE_ADMIN_URL.
"""

import json
import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx

url, log, *checkpoints = sys.argv[1:]
http = httpx.Client(timeout=None, headers={"x-api-key": os.environ.get("PREFIXGATE_API_KEY", "")})
model = http.get(f"{url}/v1/models").json()["data"][0]["id"]
QUESTIONS = ("Name a colour.", "Name another.", "Which of the two is warmer?")


def agent(base_url):
    """Hold a conversation, and return its reward. Any agent that takes a base URL will do."""
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        body = {"model": model, "messages": messages, "max_tokens": 16, "temperature": 1}
        reply = http.post(f"{base_url}/chat/completions", json=body).raise_for_status()
        messages.append(reply.json()["choices"][0]["message"])
    return float("red" in (messages[-1]["content"] or ""))


def prefixgate(*arguments):
    return subprocess.check_output([sys.executable, "-m", "prefixgate", *arguments], text=True)


def episodes_of(sessions):
    """A record is written just after its reply, so wait until the log has every turn."""
    for _ in range(30):
        exported = map(json.loads, prefixgate("episodes", "--log", log).splitlines())
        episodes = [episode for episode in exported if episode["session"] in sessions]
        if sum(len(episode["records"]) for episode in episodes) >= len(sessions) * len(QUESTIONS):
            return episodes
        time.sleep(1)
    sys.exit("The log lacks some turns. Does the model have `exact_turns: true`?")


def collect():
    sessions = [uuid.uuid4().hex for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        played = pool.map(agent, [f"{url}/sessions/{session}/v1" for session in sessions])
        rewards = dict(zip(sessions, played, strict=True))
    for episode in episodes_of(rewards):
        # A trainer would now learn from `token_ids`, `loss_mask`, `logprobs` and the reward.
        versions = ",".join(sorted(set(filter(None, episode["weights"])))) or "default"
        sampled, length = sum(episode["loss_mask"]), len(episode["token_ids"])
        reward = rewards[episode["session"]]
        print(f"{versions} sampled {sampled} of {length} tokens, for a reward of {reward}")


collect()
for step, checkpoint in enumerate(checkpoints, start=1):
    prefixgate("load-weights", checkpoint, "--model", model, "--version", f"step-{step}")
    collect()
