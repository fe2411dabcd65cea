"""Answers from the engine's own libraries, which live in another Python environment.

Tests call `ask`, which runs this module there.
"""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

_ROOT = Path(__file__).parents[2]


def ask(vllm_program, function, calls):
    """The results of this module's `function`, for each list of arguments in `calls`."""
    done = subprocess.run(
        [Path(vllm_program).with_name("python"), "-m", __name__, function.__name__],
        input=json.dumps(calls, default=str),
        env={**os.environ, "PYTHONPATH": f"{_ROOT}{os.pathsep}{_ROOT / 'src'}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@cache
def _hugging_face(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@cache
def _ours(folder):
    if "xxhash" not in sys.modules and not find_spec("xxhash"):
        sys.modules["xxhash"] = Mock()  # Rendering text hashes nothing.
    from prefixgate.routing.prompt.renderer import Renderer

    return Renderer.from_folder(folder)


def transformers_ids(folder, body, as_parts=False):
    """What a user of transformers would make of a request."""
    tokenizer = _hugging_face(folder)
    if "prompt" in body:
        special = body.get("add_special_tokens", True)
        return tokenizer.encode(body["prompt"], add_special_tokens=special)
    for message in body["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if as_parts and message["role"] != "tool":
            message["content"] = [{"type": "text", "text": message["content"]}]
    text = tokenizer.apply_chat_template(
        body["messages"],
        tools=body.get("tools"),
        add_generation_prompt=body.get("add_generation_prompt", True),
        continue_final_message=body.get("continue_final_message", False),
        tokenize=False,
        **body.get("chat_template_kwargs", {}),
    )
    return tokenizer.encode(text, add_special_tokens=body.get("add_special_tokens", False))


def vllm_text(folder, prompt_ids, ids, options):
    """The text, stop string and count of ids that vLLM's detokeniser ends with."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    options["include_stop_str_in_output"] = options.pop("include_stop")
    request = SimpleNamespace(
        request_id="0", prompt_token_ids=prompt_ids, sampling_params=SamplingParams(**options)
    )
    stream = IncrementalDetokenizer.from_new_request(_hugging_face(folder), request)
    stop = next(filter(None, (stream.update([id_], False) for id_ in ids)), None)
    return [stream.get_next_output_text(finished=True, delta=False), stop, len(stream.token_ids)]


def our_results(folder, body):
    """The version of tokenizers, and what this project's code makes of a request with it."""
    import tokenizers

    from prefixgate.routing.prompt.detokenizer import marked_pieces

    renderer = _ours(str(folder))
    tokenizer = renderer.tokenizer
    ids = (renderer.completion(body)[0] if "prompt" in body else renderer.chat(body)).ids
    texts = [tokenizer.decode(ids, skip) for skip in (False, True)]
    facts = [tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id, len(tokenizer.special_ids)]
    return [tokenizers.__version__, ids, texts, marked_pieces(tokenizer, [*ids, 2**31]), facts]


if __name__ == "__main__":
    print(json.dumps([globals()[sys.argv[1]](*call) for call in json.load(sys.stdin)]))
