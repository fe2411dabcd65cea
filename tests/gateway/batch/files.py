"""Batch files, and `prefixgate batch` as a process."""

import json
import random
import subprocess
from contextlib import contextmanager

import yaml

from tests.support.gateway import CHAT, COMPLETIONS, PROGRAM, read_log, settings_data, user
from tests.support.sim import MODEL


def request(custom_id, url=COMPLETIONS, **body):
    body = {"model": MODEL, "max_tokens": 2, **body}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def questions(prefixes, each, words=300):
    """Shuffled chats, `each` about every one of `prefixes` documents."""
    rng = random.Random(0)
    vocabulary = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as"]
    requests = []
    for prefix in range(prefixes):
        system = {"role": "system", "content": " ".join(rng.choices(vocabulary, k=words))}
        for n in range(each):
            requests.append(request(f"{prefix}-{n}", CHAT, messages=[system, user(f"{n}?")]))
    rng.shuffle(requests)
    return requests


class Batch:
    def __init__(self, folder):
        self.folder = folder
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.config, self.log = folder / "prefixgate.yaml", folder / "tokens.jsonl"

    def configure(self, model, **sections):
        data = settings_data(
            self.folder, [{"name": MODEL, "tokenizer": "sim", **model}], **sections
        )
        self.config.write_text(yaml.safe_dump(data))

    def launch(self, replicas, *args, **sections):
        self.configure({"engine": "sim", "replicas": replicas, "args": list(args)}, **sections)

    def write(self, lines):
        with self.input.open("w") as file:
            for line in lines:
                print(line if isinstance(line, str) else json.dumps(line), file=file)

    def command(self, *flags, source=None, output=None):
        files = [source or self.input, "-o", output or self.output, "--config", self.config]
        return [*PROGRAM, "batch", *map(str, files), *flags]

    def run(self, *flags, source=None, output=None, **options):
        command = self.command(*flags, source=source, output=output)
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    @contextmanager
    def running(self, *flags, **options):
        with subprocess.Popen(self.command(*flags), cwd=self.folder, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def results(self):
        lines = self.output.read_bytes().splitlines()
        results = {result["custom_id"]: result for result in map(json.loads, lines)}
        assert len(results) == len(lines), "a custom_id has two results"
        return results

    def records(self):
        return read_log(self.log)
