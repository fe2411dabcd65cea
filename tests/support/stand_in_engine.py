"""A stand-in for `vllm serve` that starts in a moment. Standard library only; run with `-I -S`.

It notes each start and each unanswered call in $RECORD. Flags: `--gate FILE` (listen only once FILE
exists, `{gpu}` standing for its GPUs), `--fail TEXT` (print it and exit with 3), `--fail-if FILE`,
`--child` (start a child that ignores SIGTERM; `--child-session`: in a session of its own),
`--fail-with TEXT` (fail if that is in its `--kv-transfer-config`), `--shm` (as vLLM does),
`--refuse-parser NAME` (fail if that is its tool parser),
`--stubborn` (ignore SIGTERM) and `--bare` (serve only /health). `GET /set?name=value` changes it.
"""

import json
import os
import signal
import socketserver
import sys
import time


def option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def record(event, **more):
    line = json.dumps({"event": event, "pid": os.getpid(), **more}) + "\n"
    with open(os.environ["RECORD"], "a") as file:  # noqa: PTH123  pathlib is slow to import.
        file.write(line)


def exists(path):
    return os.access(path, os.F_OK)


class Engine(socketserver.ThreadingTCPServer):
    """Also used inside the tests' own process, as a replica that someone else runs."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, port, model, key=None, bare=False):
        super().__init__(("127.0.0.1", port), Handler)
        self.key, self.bare = key, bare
        self.calls = []  # Path and Authorization header.
        self.state = {
            "health": "200",
            "generate": "200",
            "health_generate": "404",
            "silent": "",
            "tokens": "0",
            "tokens_step": "0",
            "running": "0",
            "models": model,
            "sources": "{}",
        }

    def answer(self, path):
        state = self.state
        if self.bare and path != "/health":
            return 404, ""
        if path == "/metrics":
            state["tokens"] = str(int(state["tokens"]) + int(state["tokens_step"]))
            return 200, METRICS % state
        if path == "/v1/models":
            names = state["models"].split(",")
            return 200, json.dumps({"data": [{"id": n, "created": time.time()} for n in names]})
        if path == "/kv_event_sources":
            return 200, state["sources"]
        name = {"/v1/completions": "generate"}.get(path, path[1:])
        return state.get(name, 404), "{}"


METRICS = """\
vllm:num_requests_running{engine="0"} %(running)s
vllm:num_requests_waiting{engine="0"} 0.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:generation_tokens_total{engine="0"} %(tokens)s
vllm:cache_config_info{block_size="32",kv_cache_size_tokens="6400"} 1.0
"""


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        engine, headers = self.server, {}
        if not (request := self.rfile.readline().split()):
            return
        path, _, query = request[1].decode().partition("?")
        while line := self.rfile.readline().strip():
            name, _, value = line.decode().partition(": ")
            headers[name.lower()] = value
        self.rfile.read(int(headers.get("content-length", 0)))
        sent = headers.get("authorization")
        engine.calls.append((path, sent))
        if path == "/set":
            engine.state.update(pair.split("=") for pair in query.split("&"))
            status, body = 200, ""
        elif engine.key and path != "/health" and sent != f"Bearer {engine.key}":
            status, body = 401, ""
        else:
            status, body = engine.answer(path)
        if status == "hang" or (engine.state["silent"] and path != "/set"):
            self.rfile.read()  # Until the caller gives up.
            if "RECORD" in os.environ:
                record("unanswered")
            return
        head = f"HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())


def start_child():
    """Returns its pid once it ignores SIGTERM."""
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if (pid := os.fork()) == 0:
        if "--child-session" in sys.argv:
            os.setsid()
        time.sleep(300)
        os._exit(0)
    signal.signal(signal.SIGTERM, before)
    return pid


def main():
    if "--stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = start_child() if {"--child", "--child-session"} & set(sys.argv) else None
    shared = None
    if "--shm" in sys.argv:
        from multiprocessing.shared_memory import SharedMemory

        shared = SharedMemory(create=True, size=1).name
    record("start", argv=sys.argv[1:], env=dict(os.environ), child=child, shared=shared)
    print("loading with key", os.environ.get("VLLM_API_KEY"))
    if option("--fail-with") and option("--fail-with") in option("--kv-transfer-config", ""):
        sys.exit("that connector is not supported")
    if option("--refuse-parser") and option("--refuse-parser") == option("--tool-call-parser"):
        sys.exit("that parser is not known")
    if option("--fail") or exists(option("--fail-if", "")):
        print(option("--fail", "told to fail"), file=sys.stderr)
        sys.exit(3)
    gate = option("--gate", "/").format(gpu=os.environ.get("CUDA_VISIBLE_DEVICES"))
    while not exists(gate):
        time.sleep(0.02)
    port, model = int(option("--port")), option("--served-model-name")
    engine = Engine(port, model, os.environ.get("VLLM_API_KEY"), "--bare" in sys.argv)
    engine.serve_forever()


if __name__ == "__main__":
    main()
