"""Tokens in, tokens out: grows one sequence over three turns, and never tokenises it again.

Usage: python token_loop.py [GATEWAY_URL]
"""

import argparse
import json
import sys
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="the gateway's URL")
url = parser.parse_args().url


def generate(**prompt):
    params = {"max_new_tokens": 64, "ignore_eos": True}
    body = json.dumps({**prompt, "sampling_params": params, "return_token_ids": True})
    try:
        request = Request(f"{url}/generate", body.encode(), {"Content-Type": "application/json"})
        with urlopen(request) as reply:
            return json.load(reply)
    except HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode(errors='replace')}")
    except (OSError, HTTPException, ValueError) as error:
        sys.exit(f"No gateway answered at {url} ({error}).")


result = generate(text="Once upon a time")
for turn in (2, 3):
    ids = result["input_ids"] + result["output_ids"]
    result = generate(input_ids=ids)
    assert result["input_ids"] == ids
    cached = result["meta_info"]["cached_tokens"]
    print(f"turn {turn}: {len(ids)} ids in, {cached} of them cached: {result['text'][:40]!r}")
