"""Tokens in, tokens out: grows one sequence over three turns, and never tokenises it again.

Usage: python token_loop.py [GATEWAY_URL]
"""

import json
import sys
from urllib.request import Request, urlopen

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"


def generate(**prompt):
    params = {"max_new_tokens": 64, "ignore_eos": True}
    body = json.dumps({**prompt, "sampling_params": params, "return_token_ids": True})
    request = Request(f"{url}/generate", body.encode(), {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        return json.load(reply)


result = generate(text="Once upon a time")
for turn in (2, 3):
    ids = result["input_ids"] + result["output_ids"]
    result = generate(input_ids=ids)
    assert result["input_ids"] == ids
    cached = result["meta_info"]["cached_tokens"]
    print(f"turn {turn}: {len(ids)} ids in, {cached} of them cached: {result['text'][:40]!r}")
