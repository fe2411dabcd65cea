import pytest

from prefixgate.config.changes import check_change
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings


def settings(**sections):
    return build_settings({"models": [{"name": "m"}]} | sections, "test")


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("routing", "hashing", "token"),
        ("routing", "chunk_bytes", 512),
        ("routing", "block_tokens", 32),
        ("server", "host", "localhost"),
        ("server", "port", 9),
        ("server", "tls_cert", "new.pem"),
        ("server", "admin_port", 9),
    ],
)
def test_what_is_fixed_for_life_is_refused_with_the_reason(section, key, value):
    with pytest.raises(SettingsError, match=rf"{section}\.{key} cannot change .* to {value}: \w"):
        check_change(settings(), settings(**{section: {key: value}}))


def test_a_refusal_names_every_fixed_key_and_no_other():
    new = settings(routing={"hashing": "token", "policy": "prefix"}, server={"port": 9})
    with pytest.raises(SettingsError, match=r"hashing.*port") as caught:
        check_change(settings(), new)
    assert "policy" not in str(caught.value)
    check_change(settings(), settings(routing={"policy": "prefix"}, token_log="off"))
