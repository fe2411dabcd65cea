import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings


def model(tmp_path, line):
    (tmp_path / "settings.yaml").write_text(f"models:\n  - name: m\n    {line}\n")
    return load_settings(tmp_path / "settings.yaml").models[0]


@pytest.mark.parametrize(("written", "port"), [("8000", 8000), ("api", "api")])
def test_a_port_is_a_number_or_a_name(tmp_path, written, port):
    assert model(tmp_path, f"kubernetes: {{service: a, port: {written}}}").kubernetes.port == port


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dns: vllm", "dns: write a host name and a port"),
        ("dns: http://vllm:8000", "dns: write a host name and a port"),
        ("dns: vllm:70000", "dns: write a host name and a port"),
        ("dns: a..b:8000", "dns: write a host name and a port"),
        ("kubernetes: {namespace: a}", "`service` is required"),
        ("kubernetes: {service: vllm.default}", "service: 'vllm.default' is not a Kubernetes name"),
        ("kubernetes: {service: a, namespace: A/b}", "namespace: 'A/b' is not a Kubernetes name"),
        ("kubernetes: {service: a, port: 0}", "port: a number must be from 1 to 65535"),
    ],
)
def test_a_bad_source_is_explained(tmp_path, line, message):
    with pytest.raises(SettingsError, match=message):
        model(tmp_path, line)
