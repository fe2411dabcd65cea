"""Records and logs for the tests of this folder."""

import json
from datetime import UTC, datetime, timedelta

from click.testing import CliRunner
from msgspec import Raw

from prefixgate.gateway.cli.main import main
from prefixgate.gateway.records.record import Record, encode_line


def time_of(second):
    time = datetime(2026, 1, 5, tzinfo=UTC) + timedelta(seconds=second)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def record(name, ids=(1, 2, 3), second=0, **fields):
    defaults = {
        "id": str(name),
        "time": time_of(second),
        "request_id": f"request-{name}",
        "route": "/v1/completions",
        "model": "m",
        "replica": "m-0",
        "status": 200,
        "prompt_token_ids": Raw(json.dumps(ids).encode()),
        "ids_from": ids and "engine",
        "prompt_tokens": ids and len(ids),
        "cached_tokens": 0,
    }
    return Record(**defaults | fields)


def save(path, records):
    path.write_bytes(b"".join(map(encode_line, records)))
    return path


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, color=True)
