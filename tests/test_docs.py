"""Every YAML block, command and link in the README and the docs.

Commands that finish by themselves are run. Those that serve, take minutes or need a GPU or another
machine are parsed: their program must take the arguments, and the files that they name must exist.
The steps of the guides depend on each other, so test_guides.py runs those, in their order.
"""

import ast
import asyncio
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import click
import msgspec
import pytest
import yaml

from prefixgate.config.loader import load_settings
from prefixgate.gateway.cli.main import main
from prefixgate.replicas.sim.flags import ScriptedReply, parse_flags
from tests.support.gateway import gateway_on_sims, served
from tests.support.manual import ROOT, blocks_of
from tests.support.sim import sim_engine

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [block for page in PAGES for block in blocks_of(page)]
# The tests in tests/deploy run these programs on the files that the docs give them.
OUTSIDE = {"docker", "helm", "systemctl", "useradd", "install", "cp", "cd", "export", "vllm", "git"}
RUN_ELSEWHERE = {"serve", "batch", "trial", "tune"}  # Their own tests run these.
MODULES = {"python", ".venv/bin/python"}


def commands_in(text):
    text = re.sub(r"<<'(\w+)'\n.*?\n\1$", "", text.replace("\\\n", " "), flags=re.S | re.M)
    for line in text.replace("\n  ", " ").splitlines():
        for command in line.partition(" > ")[0].split(" && "):
            if words := shlex.split(command, comments=True):
                yield words


SCRIPTS = [block for block in BLOCKS if block.language == "sh"]
COMMANDS = [words for block in SCRIPTS for words in commands_in(block.text)]
STANDALONE = [words for block in SCRIPTS if not block.is_step for words in commands_in(block.text)]


def starting_with(*programs, among=COMMANDS):
    return [words for words in among if Path(words[0]).name in programs]


def parse(command, arguments):
    """Raises for an unknown or incomplete option, and for an argument too many."""
    arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    _, extra, _ = command.make_parser(
        click.Context(command, **command.context_settings)
    ).parse_args(list(arguments))
    assert not extra


def test_every_block_is_of_a_kind_that_is_checked():
    assert {block.language for block in BLOCKS} <= {"sh", "yaml", "python", "json", "toml", "text"}
    known = {"prefixgate", "make", "curl", "python", "python3", "pip", "locust", "pytest"}
    known |= {"echo", "cat", ".", "jq", "duckdb"}
    assert {Path(words[0]).name or "." for words in STANDALONE} <= known | OUTSIDE


def test_the_toml_blocks_load():
    assert all(tomllib.loads(block.text) for block in BLOCKS if block.language == "toml")


def has_only_keys_of(values, defaults):
    mappings = isinstance(values, dict) and isinstance(defaults, dict) and defaults
    return not mappings or all(
        k in defaults and has_only_keys_of(v, defaults[k]) for k, v in values.items()
    )


@pytest.mark.parametrize(
    "block", [b for b in BLOCKS if b.language == "yaml"], ids=lambda b: b.page.name
)
def test_a_yaml_block_loads(block, tmp_path, monkeypatch):
    data = yaml.safe_load(block.text)
    if isinstance(data, list):
        assert msgspec.convert(data, list[ScriptedReply])
        return
    if "gateway" in data:
        chart = yaml.safe_load((ROOT / "deploy/helm/prefixgate/values.yaml").read_text())
        assert has_only_keys_of(data, chart)
        return
    for name in re.findall(r"\$\{(\w+)\}", block.text):
        monkeypatch.setenv(name, name.lower())
    path = tmp_path / "block.yaml"
    path.write_text(block.text + ("" if "models" in data else "models: [{name: m}]\n"))
    assert load_settings(path).models


@pytest.mark.parametrize("words", starting_with("prefixgate"), ids=" ".join)
def test_a_prefixgate_command_takes_its_arguments(words):
    parse(main.get_command(None, words[1]), words[2:])


def test_every_command_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES)
    assert [
        name
        for name in main.list_commands(None)
        if not re.search(rf"(prefixgate |`){name}\b", text)
    ] == []


@pytest.mark.parametrize("words", starting_with("make"), ids=" ".join)
def test_a_make_command_has_a_recipe_whose_module_takes_its_arguments(words):
    recipe = subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    assert recipe.returncode == 0, recipe.stderr
    for inner in commands_in(recipe.stdout.replace("exec ", "")):
        if inner[0] in MODULES and inner[2].startswith(("benchmarks.", "tests.chaos")):
            test_a_python_module_takes_its_arguments(inner)


@pytest.mark.parametrize(
    "words", [w for w in starting_with("python") if w[1] == "-m"], ids=" ".join
)
def test_a_python_module_takes_its_arguments(words):
    if words[2] == "prefixgate.replicas.sim":
        assert parse_flags(words[3:]).ignored == []
        return
    module = import_module(words[2])
    module = import_module(f"{words[2]}.__main__") if hasattr(module, "__path__") else module
    command, arguments = module.main, words[3:]
    if isinstance(command, click.Group):
        command = command.commands[arguments.pop(0)]
    parse(command, arguments)


def test_the_files_that_commands_name_exist():
    named = [
        w
        for words in COMMANDS
        for w in words
        if re.match(r"(config|deploy|docs|loadtest|tests)/", w)
    ]
    assert named
    assert [path for path in named if not list(ROOT.glob(path))] == []


async def test_the_requests_and_the_example_work_on_a_running_gateway(tmp_path):
    async with gateway_on_sims(tmp_path, model={"aliases": ["simulated"]}) as gateway:
        admin_key = await gateway.admin_key()
        urls = {"8000": gateway.url, "8001": gateway.admin_url, "8100": gateway.engines[0].url}

        def local(word):
            word = word.replace("$PREFIXGATE_ADMIN_KEY", admin_key)
            return re.sub(r"^(?:http://)?(?:127.0.0.1|localhost):(\d+)", lambda m: urls[m[1]], word)

        programs = starting_with("python", among=STANDALONE)
        runs = [[sys.executable, *words[1:]] for words in programs if words[1] != "-m"]
        runs += [[*words, "--fail-with-body"] for words in starting_with("curl", among=STANDALONE)]
        for words in runs:
            done = await asyncio.to_thread(
                subprocess.run, list(map(local, words)), cwd=ROOT, capture_output=True, text=True
            )
            assert done.returncode == 0, (words, done.stdout, done.stderr)
            gateway.engines[0].fault()


@pytest.mark.slow
async def test_the_commands_that_need_no_gpu_run_beside_a_gateway(tmp_path):
    (tmp_path / "config").symlink_to(ROOT / "config")
    files = {"token_log": {"path": "logs/tokens.jsonl"}, "usage": {"path": "logs/usage.db"}}
    models = [{"name": "demo", "engine": "sim", "control": True}]
    keys = {"api_keys": [{"key": "k", "name": "shop"}]}
    async with served(tmp_path, models, server=keys, **files) as gateway, sim_engine() as engine:
        gateway.log = tmp_path / gateway.log
        for fields in ({"temperature": -3}, {}, {}):
            reply = await gateway.chat("Hello " * 40, {"x-api-key": "k"}, **fields)
        await gateway.record_of(reply)
        program = str(Path(sys.executable).with_name("prefixgate"))
        local = {"prefixgate": program, "/opt/prefixgate/bin/prefixgate": program}
        local |= {"http://127.0.0.1:8100": engine.url}
        local |= {"http://127.0.0.1:8000": gateway.url, "20s": "2s"}
        env = os.environ | {"PREFIXGATE_ADMIN_URL": gateway.admin_url, "LOCUST_API_KEY": "k"}
        await gateway.admin("GET", "/admin/usage")  # It writes the file first.
        readers = filter(shutil.which, ("jq", "duckdb"))
        for words in starting_with("prefixgate", *readers, among=STANDALONE):
            if words[1] in RUN_ELSEWHERE or any("Qwen" in word for word in words):
                continue
            # A search takes many minutes, and the traces are not in the repository.
            if {"--capacity", "--best-split", "--trace"} & set(words):
                continue
            command = [local.get(word, word) for word in words]
            done = await asyncio.to_thread(
                subprocess.run, command, cwd=tmp_path, env=env, capture_output=True, text=True
            )
            assert (done.returncode, bool(done.stdout)) == (0, True), (words, done.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.S | re.M)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_architecture_names_only_files_and_code_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    folders = "config", "routing", "replicas", "gateway"
    trees = [ast.parse(file.read_text()) for it in folders for file in (ROOT / it).rglob("*.py")]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    known = {each.name for each in classes}
    known |= {f"{it.name}.{getattr(member, 'name', '')}" for it in classes for member in it.body}
    named = re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?)`", text)
    assert len(named) > 50
    assert [name for name in named if name not in known] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_readme_fits_two_screens_before_its_table():
    assert len((ROOT / "README.md").read_text().partition("## Manual")[0].splitlines()) <= 48
