"""Keys that the settings know only by their hash, and keys that expire."""

import json
from time import time

import pytest
from click.testing import CliRunner

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings, load_settings
from prefixgate.config.server import ApiKey, sha256_of
from prefixgate.gateway.cli.main import main
from prefixgate.gateway.keys import Keyring, clients_of
from prefixgate.gateway.timespec import iso_time
from tests.support.gateway import gateway_on_sims


def make_key(*arguments):
    return CliRunner().invoke(main, ["key", *arguments])


@pytest.mark.parametrize("name", ["anna", "no", "a: b, {c} #d", 'sa"y ${HOME}', "雪 🦊", "007"])
def test_the_printed_entry_admits_the_printed_key_and_does_not_hold_it(name, tmp_path):
    lines = make_key(name, "--expires", "90d").output.splitlines()
    key, entry = next(line for line in lines if line.startswith("pg-")), lines[-1]
    path = tmp_path / "settings.yaml"
    path.write_text(f"models: [{{name: m}}]\nserver:\n  api_keys:\n    {entry}\n")
    client = Keyring(load_settings(path).server.api_keys).identify({"x-api-key": key})
    assert key not in entry
    assert (client.name, round((client.expires_at - time()) / 86400)) == (name, 90)


@pytest.mark.parametrize(
    "arguments",
    [[""], ["a\nb"], ["a", "--expires", "2001-01-01"], ["a", "--expires", "30/06/2999"]],
)
def test_a_bad_name_or_expiry_makes_no_key(arguments):
    result = make_key(*arguments)
    assert (result.exit_code, "pg-" in result.output) == (2, False)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ([{"key_sha256": "the-secret-itself"}], "64 hex digits"),
        ([{"key_sha256": sha256_of("a"), "key": "a"}], "only one of"),
        ([{"key_sha256": sha256_of("a").upper()}, "a"], "listed twice"),
        ([{"key": "a", "expires": "01/02/2027"}], "2027-06-30"),
    ],
)
def test_a_bad_entry_is_refused(keys, problem):
    with pytest.raises(SettingsError, match=problem) as refusal:
        build_settings({"models": [{"name": "m"}], "server": {"api_keys": keys}}, "the test")
    assert "the-secret-itself" not in str(refusal.value)


def test_a_key_keeps_its_usage_and_its_debts_when_it_is_replaced_by_its_hash():
    plain, hashed = clients_of(["secret", ApiKey(key_sha256=sha256_of("secret"))])
    assert (plain.name, plain.account) == (hashed.name, hashed.account)


async def test_once_every_key_has_expired_every_request_gets_401(tmp_path, monkeypatch):
    made = json.loads(make_key("anna", "--expires", "1h", "--json").output)
    keys = [made["entry"], {"key": "old", "expires": iso_time(time() - 1)}]
    async with gateway_on_sims(tmp_path, server={"api_keys": keys}) as gateway:

        async def status(key):
            return (await gateway.chat("Hello", {"x-api-key": key} if key else {})).status_code

        offers = made["key"], "old", made["entry"]["key_sha256"], None
        assert [await status(key) for key in offers] == [200, 401, 401, 401]
        monkeypatch.setattr("prefixgate.gateway.keys.time", lambda: time() + 3601)
        assert [await status(key) for key in offers] == [401] * 4
        assert "expired (anna)" in (await gateway.chat("Hello", {"x-api-key": made["key"]})).text
        assert (await gateway.records(1))[0]["key"] == "anna"
