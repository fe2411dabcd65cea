import json
from contextlib import suppress
from typing import Annotated

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.config.convert import convert
from prefixgate.config.document import read_document
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings, load_settings
from prefixgate.config.section import Section

MODEL = "models:\n  - name: m\n"
SECRET = "sk-hush1234"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("settings") / "gateway.yaml"


@pytest.fixture(scope="module")
def load(file):
    def load(text, **options):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(file, **options)

    return load


@pytest.fixture
def refusal(load):
    def refusal(text, **options):
        with pytest.raises(SettingsError) as caught:
            load(text, **options)
        return str(caught.value)

    return refusal


def value_at(settings, dotted):
    for step in dotted.split("."):
        settings = settings[int(step)] if step.isdigit() else getattr(settings, step)
    return settings


@pytest.mark.parametrize(
    ("text", "key", "meant"),
    [
        ("routing: {queue: off}", "routing.queue", "off"),
        ("routing: {queue: no}", "routing.queue", "off"),
        ("routing: {kv_events: true}", "routing.kv_events", "auto"),
        ("routing: {hashing: Token}", "routing.hashing", "token"),
        ("routing: {policy: Round-Robin}", "routing.policy", "round_robin"),
        ("routing: {policy: 'mine:Best'}", "routing.policy", "mine:Best"),
        ("routing:", "routing.hashing", "string"),
        ("server: {port: '8080'}", "server.port", 8080),
        ("server: {port: 0700}", "server.port", 700),
        ("server: {allow_anonymous: Yes}", "server.allow_anonymous", True),
        ("server: {max_body_mb: 2GB}", "server.max_body_mb", 2048),
        ("server: {api_keys: [0123, 1e3]}", "server.api_keys", ("0123", "1e3")),
        ("server: {api_keys: one}", "server.api_keys", ("one",)),
        ("server: {api_keys: [{key: 007}]}", "server.api_keys.0.key", "007"),
        ("server:\n  api_keys:", "server.api_keys", ()),
        ("health: {stall_s: 30s}", "health.stall_s", 30),
        ("health: {stall_s: 1h 2m}", "health.stall_s", 3720),
        ("health: {interval_s: 250ms}", "health.interval_s", 0.25),
        ("token_log: off", "token_log.enabled", False),
        ("token_log:", "token_log.enabled", True),
        ("    tokenizer: None", "models.0.tokenizer", "none"),
        ("    tokenizer: null", "models.0.tokenizer", None),
        ("    args: [--a, 1.10, --b, no]", "models.0.args", ("--a", "1.10", "--b", "no")),
        ("    args: --a '{\"b\":1}'", "models.0.args", ("--a", '{"b":1}')),
        ("    args: |\n      --a \\\n      --b", "models.0.args", ("--a", "--b")),
        ("    command: python -m vllm", "models.0.command", ("python", "-m", "vllm")),
        ("    env: {A: 010, B: true, C: }", "models.0.env", {"A": "010", "B": "true", "C": ""}),
        ("    urls: http://a:1/v1, http://b:2/", "models.0.urls", ("http://a:1", "http://b:2")),
        ("---\n", "models.0.name", "m"),
    ],
)
def test_values_read_as_they_were_meant(load, text, key, meant):
    assert value_at(load(MODEL + text), key) == meant


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_bom_and_any_line_ending_read_as_plain_text(load, encoding, ending):
    text = "\ufeffmodels:\n  - name: café\n".replace("\n", ending)
    assert load(text.encode(encoding)).models[0].name == "café"


@pytest.mark.parametrize("style", ["|", ">-"])
def test_comments_in_a_block_of_args_are_read_as_a_shell_reads_them(load, style):
    lines = [
        "--seed 1  # it's the usual one \\",
        "# --tensor-parallel-size 2",
        "--revision a#b \\",
        "--stop '# x' \\#y",
    ]
    block = "".join(f"      {line}\n" for line in lines)
    (model,) = load(f"models:\n  - name: m\n    args: {style}\n{block}").models
    assert model.args == ("--seed", "1", "--revision", "a#b", "--stop", "# x", "#y")
    assert model.gpus_per_replica == 1


def test_a_key_beside_a_merge_wins_and_is_no_repeat(load):
    settings = load(
        "x-a: &a {engine: sim, replicas: 3}\nx-b: &b {replicas: 4, source: s}\n"
        "models:\n  - {<<: [*a, *b], name: one}\n  - {replicas: 5, <<: *a, name: two}\n"
    )
    found = [(model.engine, model.replicas, model.source) for model in settings.models]
    assert found == [("sim", 3, "s"), ("sim", 5, None)]


def test_aliases_of_aliases_do_not_multiply_the_work(load):
    levels = [f"x-{n}: &n{n} [{', '.join([f'*n{n - 1}'] * 9)}]" for n in range(1, 30)]
    assert load("\n".join(["x-0: &n0 a", *levels, MODEL])).models[0].name == "m"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("    replica: 2", 3, "models[0]: unknown key `replica`; did you mean `replicas`?"),
        ("routng: {}", 3, "did you mean `routing`?"),
        ("server:\n  Max-Body-MB: 1", 4, "did you mean `max_body_mb`?"),
        ("server:\n  policy: cost", 4, "under `routing`"),
        ("    health: {}", 3, "belongs at the top level"),
        ("server:\n  port: 1\n  port: 2", 5, "`port` is repeated (first on line 4)"),
        ("routing:\n  hashing: tokens", 4, "routing.hashing: 'tokens' does not fit"),
        ("routing:\n  hashing: tokens", 4, "did you mean `token`?"),
        ("server:\n  port: 70000", 4, "at most 65535"),
        ("server:\n  port: 80.5", 4, "a whole number"),
        ("server:\n  port: true", 4, "a number"),
        ("server:\n  port:", 4, "has no value"),
        ("server:\n  port: [1]", 4, "not a list"),
        ("server:\n  max_body_mb: 1,5", 4, "without a comma"),
        ("health:\n  stall_s: .nan", 4, "30s or 2m"),
        ("health:\n  stall_s: 1e999", 4, "30s or 2m"),
        ("health:\n  stall_s: 2 weeks", 4, "30s or 2m"),
        ("health:\n  stall_s: 0", 4, "more than 0"),
        ("server:\n\tport: 1", 4, "a tab in column 1"),
        ("server:\n  port: 1\n   host: a", 5, "not valid YAML"),
        ("server:\n  admin_key: none", 4, "would become the secret"),
        ("server:\n  api_keys: a,b", 4, "as a list"),
        ("server:\n  port:\xa01", 4, "a no-break space"),
        ("server:\n  admin_key: “abc”", 4, "a curly quote"),
        ("token_log:\n  path: off", 4, "write `token_log: off`"),
        ("server: [1]", 3, "expected a mapping"),
        ("  - source: s", 3, "models[1]: `name` is required"),
        ("    args: --a '{\"b\": 1}'", 3, "needs quotes"),
        ("    args: --a 'b", 3, "no closing quotation"),
        ("    args: [--a, {b: 1}]", 3, "in quotes"),
        ("    source: ${PREFIXGATE_UNSET}", 3, "PREFIXGATE_UNSET is not set"),
        ("    source: ${a b}", 3, "$${ for a literal"),
        ("    source: a\x00", 3, "control character"),
        ("    source: !!python/object/apply:os.getcwd []", 3, "not a list"),
        ("---\nserver: {}", 4, "second document"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_cause(refusal, file, text, line, words):
    message = refusal(MODEL + text)
    assert message.startswith(f"{file}, line {line}: ")
    assert words in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "`models` is required"),
        ("models: []", "1 or more"),
        ("just words", "expected a mapping"),
        ("models: &a [*a]", "holds itself"),
        ("models:\n" + "- " * 2000, "nested too deeply"),
        ("models:\n  - name: café".encode("cp1252"), "line 2: not UTF-8"),
    ],
    ids=range(6),
)
def test_a_file_that_holds_no_settings_is_refused(refusal, text, words):
    assert words in refusal(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"absent\.yaml: cannot read"):
        load_settings(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    "text",
    [
        f"server:\n  api_keys: [{{{SECRET}: alice}}]",
        f"server:\n  api_keys:\n    - {SECRET}: alice\n      {SECRET}: bob",
        f"server:\n  api_keys: [{{key: [{SECRET}]}}]",
        f"server:\n  api_keys: {SECRET}, other",
        f"server:\n  api_keys: ['{SECRET}",
        f"server:\n  admin_key: *{SECRET}",
        f"server:\n  admin_key: !{SECRET}",
        f"server:\n  admin_key:{SECRET}",
        f"server: {{admin_key:{SECRET}}}",
        f"server:\n  admin_kye: {SECRET}",
        "server:\n  port: ${HELD}",
        "    urls: ${HELD}",
        f"    urls: ['http://me:{SECRET}@host']",
    ],
)
def test_no_error_shows_a_secret(refusal, monkeypatch, text):
    monkeypatch.setenv("HELD", SECRET)
    assert SECRET not in refusal(MODEL + text)


def test_a_variable_is_one_value_whatever_it_holds(load, monkeypatch):
    held = "a, b]\nserver: {port: 1} ${PORT} #"
    monkeypatch.setenv("HELD", held)
    monkeypatch.setenv("PORT", "81")
    settings = load(
        "models:\n  - name: m\n    args: --a ${HELD} $${PORT} $5 ${PREFIXGATE_UNSET:-d}\n"
        "    env: {P_${PORT}: x${PORT}}\nserver: {port: ${PORT}, api_keys: [${PORT}]} # ${UNSET}"
    )
    assert settings.models[0].args == ("--a", held, "${PORT}", "$5", "d")
    assert settings.models[0].env == {"P_81": "x81"}
    assert (settings.server.port, settings.server.api_keys) == (81, ("81",))


@pytest.mark.parametrize("key", ["api_keys", "admin_key"])
def test_an_empty_variable_does_not_turn_a_key_off(refusal, monkeypatch, key):
    monkeypatch.setenv("HELD", "")
    assert "is empty" in refusal(f"{MODEL}server:\n  {key}: ${{HELD}}")


def test_flags_are_laid_over_the_file_and_blamed_for_their_own_mistakes(load, refusal):
    text = MODEL + "server: {port: 1, admin_port: 2}\nrouting:"
    settings = load(text, overrides={"server": {"port": 3}, "routing": {"hashing": "token"}})
    assert (settings.server.port, settings.server.admin_port) == (3, 2)
    assert settings.routing.hashing == "token"
    assert refusal(text, overrides={"server": {"port": -1}}).startswith("the command line: server.")


def test_plain_data_is_taken_literally():
    settings = build_settings({"models": [{"name": "null", "args": ["${X}", 1]}]}, "flags")
    assert (settings.models[0].name, settings.models[0].args) == ("null", ("${X}", "1"))
    assert build_settings(msgspec.to_builtins(settings), "again") == settings


def test_an_outside_check_is_reported_at_its_line(refusal):
    def refuse(name):
        raise ValueError(f"no {name}")

    message = refusal(MODEL + "routing:\n  policy: odd", checks={"routing.policy": refuse})
    assert message.endswith("line 4: routing.policy: no odd")


class Leaf(Section, frozen=True, kw_only=True):
    name: str
    wait_s: Annotated[float, msgspec.Meta(ge=0)] | None = None


class Tree(Section, frozen=True, kw_only=True):
    leaves: tuple[Leaf, ...] = ()
    named: dict[str, Leaf] = {}  # noqa: RUF012

    def __post_init__(self):
        if len(self.leaves) > 1:
            raise ValueError("leaves.1.name: one too many")


def test_any_typed_section_loads_and_can_blame_a_field(file):
    file.write_text("named:\n  a: {name: b, wait_s: 2m}")
    assert convert(read_document(file), Tree).named == {"a": Leaf(name="b", wait_s=120)}
    file.write_text("leaves:\n  - name: a\n  - wait_s: 1\n    name: b")
    with pytest.raises(SettingsError, match=r"line 4: leaves\[1\]\.name: one too many"):
        convert(read_document(file), Tree)


@given(st.text(st.characters(codec="utf-8", max_codepoint=0xFFFF, exclude_characters="\0")))
def test_quoted_text_survives_exactly(load, text):
    written = json.dumps(text.replace("${", "$${"))
    assert load(f"{MODEL}    env: {{A: {written}}}").models[0].env == {"A": text}


WHOLE = MODEL + "    args: &a [--x, 1]\n    env: {A: b}\nserver:\n  api_keys: [{key: k}]\n"


@given(st.lists(st.tuples(st.integers(0, len(WHOLE)), st.sampled_from("\n\t :-[]{}&*!'\"$#|?\\"))))
def test_a_damaged_file_raises_nothing_but_a_settings_error(load, slips):
    text = WHOLE
    for at, char in slips[:3]:
        text = text[:at] + char + text[at + 1 :]
    with suppress(SettingsError):
        assert load(text).models
