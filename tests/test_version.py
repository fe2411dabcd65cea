"""pyproject.toml has the version. Files that cannot read it from there must agree with it."""

import re
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_chart_has_the_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/prefixgate/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)


def test_every_image_in_deploy_and_the_manual_has_the_version():
    files = [it for it in (*ROOT.glob("deploy/**/*"), *ROOT.glob("docs/**/*.md")) if it.is_file()]
    tag = re.compile(rb"prefixgate(?:-vllm)?:(\d+\.\d+\.\d+)")
    assert {found for it in files for found in tag.findall(it.read_bytes())} == {VERSION.encode()}


def test_the_changelogs_newest_release_has_the_version():
    assert re.findall(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == VERSION
