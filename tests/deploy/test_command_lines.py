"""Every command line that we write passes the argument parser of the vLLM that users get.

That vLLM ships only for GPUs. Its Python files are run by the CPU build's interpreter, which has
enough of its dependencies for the parser.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from prefixgate.config.loader import build_settings
from prefixgate.replicas.launch.guard import GUARD, PLUGINS
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.tiers.flags import Tiers
from prefixgate.replicas.tokenizer_files import engine_options
from tests.deploy.programs import CHART, DEPLOY, ROOT, run, unit_command
from tests.support import vllm

pytestmark = pytest.mark.real

VERSION = "0.36.0"
MODELS = {
    "plain": {},
    "shared GPU": {"gpus_per_replica": 0.5, "tokenizer": "org/tokenizer"},
    "tensor parallel": {"gpus_per_replica": 2},
    "CPU": {"gpus_per_replica": 0},
    "control": {"control": True},
    "suffix": {"speculation": "suffix"},
    "ngram": {"speculation": {"method": "ngram", "tokens": 8}},
    "idle": {"idle": {"after_s": 60}},
    "adapters": {"adapters": {"poet": "/adapters/poet"}},
    "prefill pool": {"prefill": {"replicas": 1}},
    "ranks": {"args": "--data-parallel-size 2", "control": True},
    "tokens only": {"tokens_only": True},
    "own middleware": {"args": "--middleware my.Own"},
}
TIERS = [
    {},
    {"host_bytes": 2**30},
    {"host_bytes": 2**30, "disk": "/kv"},
    {"host_bytes": 2**30, "disk": "/kv", "on_cpu": True},
]


@pytest.fixture(scope="module")
def in_vllm():
    """Returns a function that runs a Python program with that vLLM, and gives its last line."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "prefixgate")
    source = cache / f"vllm-source-{VERSION}"
    if not source.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            download_source(Path(work)).rename(source)
    python = Path(vllm.program()).resolve().with_name("python")
    env = {**os.environ, **vllm.ENV, "VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = f"{source}{os.pathsep}{PLUGINS}"

    def last_line(*program, given=""):
        return run(python, "-P", *program, input=given, env=env).splitlines()[-1]

    return last_line


def download_source(work):
    download = ("download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", work)
    run(sys.executable, "-m", "pip", *download, f"vllm=={VERSION}")
    with zipfile.ZipFile(next(work.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if name.endswith((".py", ".json", "METADATA"))]
        wheel.extractall(work / "source", names)
    return work / "source"


@pytest.fixture
def parse(in_vllm):
    def parsed(lines):
        program = ROOT / "tests/support/vllm_parser.py"
        return json.loads(in_vllm(program, given=json.dumps(lines)))

    return parsed


def assert_accepted(lines, results):
    for line, result in zip(lines, results, strict=True):
        assert "refused" not in result, f"{shlex.join(line)}: {result['refused']}"
        assert result["enable_prompt_token_ids"], shlex.join(line)


def test_this_is_the_version_that_users_get():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"vllm=={VERSION.rpartition('.')[0]}.*" in project["optional-dependencies"]["vllm"]


async def test_the_command_lines_of_launched_replicas_pass_and_an_unknown_flag_does_not(parse):
    async def lines_of(fields):
        settings = build_settings({"models": [{"name": "org/m", **fields}]}, "the test")
        return [
            plan.launch.argv(8100, RunDir(Path("/run-0")), Tiers(**each, engine_version=VERSION))[
                1:
            ]
            for plan in await Planner(8).plan(settings)
            for each in TIERS
        ]

    lines = [line for fields in MODELS.values() for line in await lines_of(fields)]
    unknown = (await lines_of({"args": "--no-such-flag"}))[0]
    *results, refusal = parse([*lines, unknown])
    assert_accepted(lines, results)
    assert all(GUARD in result["middleware"] for result in results)
    assert "unrecognized arguments: --no-such-flag" in refusal["refused"]


def test_we_read_template_arguments_as_vllm_does(parse):
    flag = "--default-chat-template-kwargs"
    cases = [
        [f"{flag}.a.b", "1", f"{flag}.a.c_d=text"],
        [f"{flag}.a", "1", flag, '{"b": 2}'],
        [f"{flag}.a+", "x,y", f"{flag}.a+", "z"],
        [f"{flag}.a", '{"b": 1}', f"{flag}.a", '{"c": 2}', f"{flag}.d", "2k", f"{flag}.e", "-1"],
    ]
    results = parse([["serve", "m", *args] for args in cases])
    theirs = [result["default_chat_template_kwargs"] for result in results]
    assert [engine_options(args).template_kwargs for args in cases] == theirs


def test_the_cpu_plug_in_has_every_method_that_vllm_asks_for(in_vllm):
    classes = "p.CpuTiers.__abstractmethods__ | p._MemoryMover.__abstractmethods__"
    assert in_vllm("-c", f"import prefixgate_cpu_tiers as p; print(sorted({classes}))") == "[]"


def test_the_command_lines_in_deploy_pass(parse, tools):
    units = "prefixgate-replica@.service", "prefixgate-remote-replica@.service"
    lines = [unit_command(unit, MODEL="m")[0][1:] for unit in units]

    compose = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())
    script = f"printf '%s\\n' {compose['services']['vllm-0']['command']}"
    printed = subprocess.check_output(["sh", "-c", script], env={"HOST_CACHE_GIB": "8"}, text=True)
    lines.append(["serve", *printed.splitlines()])

    models = [
        {"name": "plain"},
        {"name": "large", "gpus": 4, "hostCacheGiB": 8, "args": ["-dp", "2"]},
        {"name": "pair", "prefill": {"hostCacheGiB": 8}},
        {"name": "ids", "settings": {"tokens_only": True}},
    ]
    (tools.home / "values.yaml").write_text(yaml.safe_dump({"models": models}))
    rendered = tools.run("helm", "template", "prefixgate", CHART, "--values=values.yaml")
    for each in filter(None, yaml.safe_load_all(rendered)):
        if each["kind"] == "Deployment" and "-vllm-" in each["metadata"]["name"]:
            lines.append(["serve", *each["spec"]["template"]["spec"]["containers"][0]["args"]])
    assert len(lines) == 3 + 5
    assert_accepted(lines, parse(lines))
