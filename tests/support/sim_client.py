"""A blocking client for an engine, simulated or real, that checks the framing of what it reads."""

import json
import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


class EngineClient(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=100, **options)

    def send_json(self, path, body):
        return self.post(
            path, content=json.dumps(body), headers={"content-type": "application/json"}
        )

    def whole(self, path, **body):
        response = self.send_json(path, body)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"] == "application/json"
        return compact(response.text)

    def events(self, path, **body):
        response = self.send_json(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: {") for event in events)
        return [compact(event.removeprefix("data: ")) for event in events]

    def complete(self, prompt="Once upon a time", **body):
        return self.whole(COMPLETIONS, prompt=prompt, **_greedy(body))

    def complete_stream(self, prompt="Once upon a time", **body):
        return self.events(COMPLETIONS, prompt=prompt, **_greedy(body))

    def chat(self, messages=None, **body):
        return self.whole(CHAT, messages=messages or [user("Hi")], **_greedy(body))

    def chat_stream(self, messages=None, **body):
        return self.events(CHAT, messages=messages or [user("Hi")], **_greedy(body))

    def choice(self, prompt="Once upon a time", **body):
        """A completion's only choice, with its ids."""
        [choice] = self.complete(prompt, return_token_ids=True, **body)["choices"]
        return choice

    def cached(self, prompt, **body):
        reply = self.complete(prompt, **{"max_tokens": 1, **body})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def tokenize(self, **body):
        return self.whole("/tokenize", **body)["tokens"]

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name):
        values = [sample.value for sample in self.samples() if sample.name == f"vllm:{name}"]
        assert values, f"there is no vllm:{name}"
        return sum(values)

    def cache_info(self):
        [info] = [sample for sample in self.samples() if sample.name == "vllm:cache_config_info"]
        return info.labels


def user(content):
    return {"role": "user", "content": content}


def keys(mapping):
    """Without those that vLLM 0.35 has added, since the real tests run on 0.32."""
    added = {"weight_versions"}
    if "choices" in mapping and "service_tier" not in mapping:  # A chunk.
        added.add("kv_transfer_params")
    return " ".join(key for key in mapping if key not in added)


def compact(text):
    """Parse JSON that must have no spaces between its tokens, nor escapes for what is not ASCII."""
    assert not re.search(r"\s", _STRING.sub("", text)), text
    assert not re.search(r"(?<!\\)\\u(?!00[01])", text), text
    return json.loads(text)


def entries(chunks):
    return [entry for chunk in chunks for entry in chunk["choices"]]


def _greedy(body):
    return {"max_tokens": 3, "temperature": 0, **body}
