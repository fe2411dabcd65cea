"""`tune --write` changes one model, and leaves the rest of the file as it was."""

import errno

import pytest

from prefixgate.config.engine_args import flag_value
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.gateway.capacity.changes import Change
from prefixgate.gateway.capacity.rewriting import write_change

EVERYTHING = Change(
    speculation="suffix", drafts=8, step_tokens=2048, replies=True, gpus=2, fp8=True
)
COMMENTED = """\
# The fleet of the café team.
server:
  api_keys: [${KEY}]  # From the environment.
models:
  - name: other
    args: ["--seed", '0123']
  - name: m  # This one is tuned.
    replicas: 4
    cache:
      host_mb: off  # It would be false in YAML 1.1.
    args:
      - --max-num-batched-tokens
      - 8192  # The budget.
routing: {kv_events: off}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "a-secret")
    return tmp_path / "settings.yaml"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_the_changed_lines_differ(path, ending):
    path.write_text(COMMENTED, newline=ending)
    path.chmod(0o640)
    (link := path.with_name("link.yaml")).symlink_to(path)
    write_change(link, "m", Change(step_tokens=2048))
    expected = COMMENTED.replace("- 8192  #", "- '2048'  #").replace("\n", ending)
    assert path.read_bytes().decode() == expected
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert sorted(path.parent.iterdir()) == [link, path]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "more",
    [
        "",
        "args:",
        "args: --seed 1",
        "args: '--seed 1 -tp 1'",
        "args: |\n    --seed 1  # A comment.",
        "args: >\n    --seed 1\n    --max-num-batched-tokens 512",
        "args: [--max_num_batched_tokens=512, --tensor-parallel-size, 1]",
        "speculation: off\n  cache: {disk: /kv}",
    ],
)
def test_every_form_of_an_entry_takes_the_change(path, encoding, more):
    path.write_text(f"models:\n- name: m\n  replicas: {{min: 2, max: 8}}\n  {more}\n", encoding)
    seed = flag_value(load_settings(path).models[0].args, "--seed")
    write_change(path, "m", EVERYTHING)
    [model] = load_settings(path).models
    flags = ("--seed", "--max-num-batched-tokens", "--kv-cache-dtype")
    assert [flag_value(model.args, flag) for flag in flags] == [seed, "2048", "fp8"]
    assert (model.drafting.method, model.drafting.drafts, model.cache.replies) == (
        "suffix",
        8,
        True,
    )
    assert (model.tensor_parallel, model.range.min, model.range.max) == (2, 1, 4)


@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_arguments_that_models_share_change_for_one_alone(path, name):
    path.write_text(
        "models:\n- {name: a, args: &args [--seed, 1]}\n- &b {name: b, args: *args}\n"
        "- {<<: *b, name: c}\n"
    )
    before = path.read_text()
    if name == "b":
        with pytest.raises(SettingsError, match="through a YAML anchor"):
            write_change(path, name, Change(step_tokens=512))
        assert path.read_text() == before
    else:
        write_change(path, name, Change(step_tokens=512))
        assert [it.name for it in load_settings(path).models if "512" in it.args] == [name]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "# Top.\n---\nmodels:\n    -   name: m  # Ours.\n\n    # The next.\n    -   name: n\n",
            "# Top.\n---\nmodels:\n    -   name: m  # Ours.\n        speculation: ngram\n"
            "        args: [--max-num-batched-tokens, '512']\n\n    # The next.\n    -   name: n\n",
        ),
        (
            "models:\n- name: m\n  speculation:\n    # Why.\n    method: suffix  # Old.\n"
            "    tokens: 2\n  args: [\n    --a, True,  # One.\n    # Two.\n    --b, 010,\n  ]",
            "models:\n- name: m\n  speculation: ngram\n  # Why.\n  # Old.\n  args: [\n"
            "    --a, True,  # One.\n    # Two.\n"
            "    --b, 010, --max-num-batched-tokens, '512',\n  ]",
        ),
        (
            "models:\n- name: m\n  args: >\n    --a 1\n    --b 2\n\n# End.\n",
            "models:\n- name: m\n  args: >\n    --a 1\n    --b 2\n"
            "    --max-num-batched-tokens 512\n  speculation: ngram\n\n# End.\n",
        ),
        (
            '{\n "models": [\n  {"name": "m", "args": []}\n ]\n}\n',
            '{\n "models": [\n  {"name": "m", "args": ["--max-num-batched-tokens", "512"], '
            '"speculation": "ngram"}\n ]\n}\n',
        ),
    ],
)
def test_nothing_but_the_change_is_written(path, before, after):
    path.write_text(before)
    write_change(path, "m", Change(speculation="ngram", step_tokens=512))
    assert path.read_text() == after


def test_a_model_that_was_renamed_during_the_search_is_an_error(path):
    path.write_text("models:\n- name: renamed\n")
    with pytest.raises(SettingsError, match="no longer has the model m"):
        write_change(path, "m", Change(step_tokens=512))


def test_a_file_that_cannot_be_replaced_leaves_no_copy_of_its_keys(path, monkeypatch):
    def mounted_alone(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    path.write_text(COMMENTED)
    monkeypatch.setattr("pathlib.Path.replace", mounted_alone)
    with pytest.raises(SettingsError, match="was not changed: Device or resource busy"):
        write_change(path, "m", EVERYTHING)
    assert list(path.parent.iterdir()) == [path]
