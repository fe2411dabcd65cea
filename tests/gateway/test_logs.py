"""The process's log, and what reloads leave in it and in the metrics."""

import json

import yaml

from tests.support.gateway import served
from tests.support.sim import MODEL
from tests.support.waiting import until


async def test_format_and_level_follow_a_reload_and_a_refusal_shows_everywhere(tmp_path):
    async with served(tmp_path, [{"name": MODEL, "engine": "sim", "replicas": 1}]) as gateway:
        data = yaml.safe_load(gateway.config.read_text())

        async def reload(**logging):
            gateway.config.write_text(yaml.safe_dump(data | {"logging": logging}))
            return (await gateway.admin("POST", "/admin/reload")).status_code

        await gateway.record_of(await gateway.chat("Hello", headers={"x-request-id": "quiet"}))
        readable = gateway.running.output
        assert "quiet" not in readable
        assert "\x1b" not in readable

        assert await reload(format="json", level="debug") == 200
        await gateway.chat("a private prompt", headers={"x-request-id": "loud"})
        assert await reload(level="chatty") == 400
        await until(lambda: "loud" in gateway.running.output)
        later = gateway.running.output.removeprefix(readable)
        entries = [json.loads(line) for line in later[later.index('{"time"') :].splitlines()]
        said = {entry["level"]: entry["message"] for entry in entries}
        assert "Request loud" in said["debug"]
        assert "chatty" in said["error"]
        assert "private" not in later

        status = (await gateway.admin("GET", "/admin/status")).json()
        assert "chatty" in status["settings"]["problem"]
        assert await gateway.metric("prefixgate_settings_in_force") == 0
        assert await gateway.metric("prefixgate_reloads_total", result="refused") >= 1
        assert await gateway.metric("prefixgate_reloads_total", result="applied") >= 1

        before = gateway.running.output.count("are in force")
        assert await reload(level="error") == 200
        assert gateway.running.output.count("are in force") == before
        assert await gateway.metric("prefixgate_settings_in_force") == 1
