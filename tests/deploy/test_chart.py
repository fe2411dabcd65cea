import json

import pytest
import yaml

from prefixgate.config.engine_args import flag_object
from prefixgate.config.loader import load_settings
from prefixgate.config.server import split_address
from tests.deploy.programs import CHART, DEPLOY, EXAMPLE_JOBS, jobs

pytestmark = pytest.mark.real

PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
FULL = {
    "models": [
        {"name": "org/Large.1", "gpus": 4, "args": ["--max-model-len", "8192"], "replicas": None},
        {"name": "small", "gpus": 0, "replicas": 0, "settings": {"aliases": ["default"]}},
    ],
    "existingSecret": "keys",
    "hubTokenSecret": "hub",
    "monitoring": {"enabled": True, "dashboard": True},
    "networkPolicy": {"clients": [PROMETHEUS]},
}


@pytest.fixture
def helm(tools):
    def run(*command, values):
        (tools.home / "values.yaml").write_text(yaml.safe_dump(values))
        return tools.run("helm", *command, CHART, "--values=values.yaml")

    return run


@pytest.fixture
def render(helm):
    def run(values):
        documents = filter(None, yaml.safe_load_all(helm("template", "prefixgate", values=values)))
        return {(each["kind"], each["metadata"]["name"]): each for each in documents}

    return run


def pod(objects, name):
    kind = "StatefulSet" if name == "prefixgate" else "Deployment"
    return objects[kind, name]["spec"]["template"]


@pytest.mark.parametrize("values", [{}, FULL], ids=["defaults", "full"])
def test_the_chart_passes_lint(helm, values):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=values)


def test_the_settings_load_and_name_each_models_service(render, tmp_path, monkeypatch):
    objects = render(FULL)
    path = tmp_path / "prefixgate.yaml"
    path.write_text(objects["ConfigMap", "prefixgate"]["data"][path.name])
    monkeypatch.setenv("PREFIXGATE_API_KEY", "demo-key")
    monkeypatch.setenv("ENGINE_KEY", "demo-engine-key")
    monkeypatch.setenv("PREFIXGATE_ADMIN_KEY", "demo-admin-key")
    monkeypatch.setenv("POD_IP", "fd00::7")
    settings = load_settings(path)
    large, small = settings.models
    assert split_address(settings.cluster.address) == ("fd00::7", 8002)
    assert small.aliases == ("default",)
    assert {("Service", model.kubernetes.service) for model in (large, small)} < objects.keys()
    assert "Secret" not in {kind for kind, _ in objects}


@pytest.mark.parametrize(
    ("gateway", "joined"),
    [
        ({"cluster": None}, True),  # As with --reuse-values, from a chart that lacked the key.
        ({"cluster": False}, False),
        ({"settings": {"models": [{"name": "launched", "engine": "sim"}]}}, False),
    ],
)
def test_gateways_are_joined_unless_that_is_unwanted_or_impossible(render, gateway, joined):
    (text,) = render({"gateway": gateway})["ConfigMap", "prefixgate"]["data"].values()
    assert ("cluster" in yaml.safe_load(text)) == joined


def test_a_model_overrides_the_engines_defaults_even_with_nothing(render):
    objects = render(FULL)
    (large,) = pod(objects, "prefixgate-vllm-large-1")["spec"]["containers"]
    (small,) = pod(objects, "prefixgate-vllm-small")["spec"]["containers"]
    assert large["resources"] == {"limits": {"nvidia.com/gpu": 4}}
    assert large["args"][-3:] == ["--tensor-parallel-size=4", "--max-model-len", "8192"]
    assert small["resources"] == {}
    assert "replicas" not in objects["Deployment", "prefixgate-vllm-large-1"]["spec"]
    assert objects["Deployment", "prefixgate-vllm-small"]["spec"]["replicas"] == 0


def test_one_of_several_models_being_down_leaves_the_gateways_ready(render):
    def path(values):
        (container,) = pod(render(values), "prefixgate")["spec"]["containers"]
        return container["readinessProbe"]["httpGet"]["path"]

    assert (path({}), path(FULL)) == ("/ready", "/health")


def test_only_gateways_reach_the_kv_events(render):
    objects = render(FULL)
    policy = objects["NetworkPolicy", "prefixgate-vllm"]["spec"]
    engine = pod(objects, "prefixgate-vllm-small")["metadata"]["labels"]
    assert policy["podSelector"]["matchLabels"].items() <= engine.items()
    gateways = {"podSelector": {"matchLabels": pod(objects, "prefixgate")["metadata"]["labels"]}}
    assert [(rule["from"], [p["port"] for p in rule["ports"]]) for rule in policy["ingress"]] == [
        ([gateways], [8000, 5557, 5558]),
    ]
    assert objects["NetworkPolicy", "prefixgate"]["spec"]["ingress"][0]["from"] == [PROMETHEUS]


def test_monitoring_has_the_shipped_alerts_and_dashboard(render):
    objects = render(FULL)
    alerts = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())
    assert objects["PrometheusRule", "prefixgate"]["spec"] == alerts
    (dashboard,) = objects["ConfigMap", "prefixgate-dashboard"]["data"].values()
    assert json.loads(dashboard)["panels"]
    monitor, service = objects["ServiceMonitor", "prefixgate"], objects["Service", "prefixgate"]
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    endpoints = monitor["spec"]["endpoints"]
    assert {e["relabelings"][0]["replacement"]: e["path"] for e in endpoints} == jobs(EXAMPLE_JOBS)


def test_gateways_restart_only_for_settings_that_cannot_be_reloaded(render):
    def with_routing(**routing):
        return pod(render({"gateway": {"settings": {"routing": routing}}}), "prefixgate")

    assert with_routing() == with_routing(policy="prefix") != with_routing(hashing="string")


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([{"name": "a/model"}, {"name": "b/model"}], "give b/model an `id`"),
        ([{"name": "m", "gpu": 2}], "unknown key `gpu`"),
        ([{"name": "m", "args": ["--max-model-len", 8192]}], "string"),
        ([{"name": "m", "args": ["--port", "9000"]}], "`--port` cannot be used"),
        ([{"name": "m", "args": ["--data-parallel-size=2"]}], "need a multiple of 2"),
        ([{"name": "m", "prefill": {"replica": 2}}], "unknown key `replica`"),
        ([{"name": "m", "prefill": {}}, {"name": "m-prefill"}], "an `id` of its own"),
    ],
)
def test_bad_values_are_explained(render, models, message):
    with pytest.raises(AssertionError, match=message):
        render({"models": models})


def test_tensor_parallelism_takes_the_gpus_that_pipeline_stages_leave(render):
    objects = render({"models": [{"name": "m", "gpus": 4, "args": ["-pp", "2"]}]})
    assert "--tensor-parallel-size=2" in str(pod(objects, "prefixgate-vllm-m"))


def test_each_rank_has_gpus_a_part_of_the_tier_and_event_ports_open_to_the_gateways(render):
    model = {"name": "m", "gpus": 8, "args": ["-dp", "4"], "hostCacheGiB": 10}
    objects = render({"models": [model]})
    args = pod(objects, "prefixgate-vllm-m")["spec"]["containers"][0]["args"]
    assert {"--tensor-parallel-size=2", "--kv-offloading-size=2.5"} <= {*args}
    events = flag_object(args, "--kv-events-config")
    assert (events["endpoint"], events["replay_endpoint"]) == ("tcp://*:5557", "tcp://*:5561")
    (rule,) = objects["NetworkPolicy", "prefixgate-vllm"]["spec"]["ingress"]
    assert [each["port"] for each in rule["ports"]] == [8000, *range(5557, 5565)]


def test_a_prefill_pool_has_its_own_pods_which_only_its_decoders_may_reach(render):
    prefill = {"gpus": 2, "args": ["--enforce-eager"], "hostCacheGiB": 1}
    settings = {"prefill": {"lease_s": 60}}
    model = {"name": "m", "args": ["--dtype=half"], "prefill": prefill, "settings": settings}
    objects = render({"models": [model, {"name": "other"}]})
    decoder, prefiller, other = (
        pod(objects, f"prefixgate-vllm-{name}") for name in ("m", "m-prefill", "other")
    )
    first, second = (each["spec"]["containers"][0] for each in (prefiller, decoder))
    both = flag_object(first["args"], "--kv-transfer-config")
    nixl, tier = both["kv_connector_extra_config"]["connectors"]
    assert (nixl["kv_role"], tier["kv_connector"]) == ("kv_producer", "OffloadingConnector")
    assert nixl["kv_connector_extra_config"] == {"kv_lease_duration": 60}
    assert flag_object(second["args"], "--kv-transfer-config")["kv_role"] == "kv_consumer"
    assert {"--dtype=half", "--enforce-eager", "--tensor-parallel-size=2"} <= {*first["args"]}
    assert "status.podIP" in str(first["env"])
    assert objects["Deployment", "prefixgate-vllm-m-prefill"]["spec"]["replicas"] == 1

    def selected(selector):
        pods = decoder, prefiller, other
        return [selector.items() <= each["metadata"]["labels"].items() for each in pods]

    policy = objects["NetworkPolicy", "prefixgate-vllm-m-prefill"]["spec"]
    for selector in (policy["podSelector"], policy["ingress"][0]["from"][0]["podSelector"]):
        assert selected(selector["matchLabels"]) == [True, True, False]
    service = objects["Service", "prefixgate-vllm-m"]["spec"]
    assert selected(service["selector"]) == [True, False, False]
    shown = yaml.safe_load(objects["ConfigMap", "prefixgate"]["data"]["prefixgate.yaml"])
    found = {"service": "prefixgate-vllm-m-prefill", "namespace": "default"}
    assert shown["models"][0]["prefill"] == {"kubernetes": found, "lease_s": 60}


def test_a_host_tier_gets_its_flag_and_the_memory_that_it_needs(render):
    def engine(**model):
        values = {"engine": {"hostCacheGiB": 128}, "models": [{"name": "m", **model}]}
        spec = pod(render(values), "prefixgate-vllm-m")["spec"]
        return spec["containers"][0], spec["volumes"][1]["emptyDir"]["sizeLimit"]

    container, shm = engine()
    assert "--kv-offloading-size=128" in container["args"]
    assert (container["resources"]["requests"], shm) == ({"memory": "144Gi"}, "139264Mi")

    limits = {"limits": {"memory": "200G"}}
    own, shm = engine(args=["--kv-transfer-config", "{}"], sharedMemory="0.5Gi", resources=limits)
    assert ("offloading-size" in str(own), "requests" in own["resources"]) == (False, False)
    assert ("rm -f /dev/shm/vllm_offload_*" in own["command"][2], shm) == (True, "131584Mi")

    assert engine(hostCacheGiB=0)[1] == "8Gi"
    with pytest.raises(AssertionError, match="64Gi of memory cannot hold"):
        engine(resources={"limits": {"memory": "64Gi"}})


def test_a_gateways_working_folder_outlasts_its_pod_unless_that_is_turned_off(render):
    objects = render({})
    (claim,) = objects["StatefulSet", "prefixgate"]["spec"]["volumeClaimTemplates"]
    spec, name = pod(objects, "prefixgate")["spec"], claim["metadata"]["name"]
    assert {"name": name, "mountPath": "/var/lib/prefixgate"} in spec["containers"][0][
        "volumeMounts"
    ]
    assert name not in [volume["name"] for volume in spec["volumes"]]
    without = render({"gateway": {"persistence": {"enabled": False}}})["Deployment", "prefixgate"]
    assert {"name": name, "emptyDir": {}} in without["spec"]["template"]["spec"]["volumes"]


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ({}, "/health_generate?timeout_s=20"),
        ({"settings": {"control": True}}, "/health"),
        ({"settings": {"idle": {"after_s": 60}}}, "/health"),
        ({"env": {"VLLM_SERVER_DEV_MODE": "1"}}, "/health"),
    ],
)
def test_an_engine_that_can_be_paused_is_not_restarted_for_it(render, model, path):
    engine = pod(render({"models": [{"name": "m", **model}]}), "prefixgate-vllm-m")
    assert engine["spec"]["containers"][0]["livenessProbe"]["httpGet"]["path"] == path


def test_a_model_on_an_older_image_can_leave_out_the_flag_for_prompt_ids(render):
    objects = render({"models": [{"name": "new"}, {"name": "old", "promptTokenIds": False}]})
    pods = [str(pod(objects, f"prefixgate-vllm-{name}")) for name in ("new", "old")]
    assert ["--enable-prompt-token-ids" in each for each in pods] == [True, False]


def test_prometheus_reaches_the_admin_port_with_its_key_and_the_service_does_not(render):
    objects = render(FULL)
    endpoint = objects["ServiceMonitor", "prefixgate"]["spec"]["endpoints"][0]
    (container,) = pod(objects, "prefixgate")["spec"]["containers"]
    assert {"name": endpoint["targetPort"], "containerPort": 8001} in container["ports"]
    key = {"secretKeyRef": endpoint["authorization"]["credentials"]}
    assert {"name": "PREFIXGATE_ADMIN_KEY", "valueFrom": key} in container["env"]
    assert {"port": 8001} in objects["NetworkPolicy", "prefixgate"]["spec"]["ingress"][0]["ports"]
    assert [port["name"] for port in objects["Service", "prefixgate"]["spec"]["ports"]] == ["http"]


def scaled(**autoscaling):
    model = {"name": "org/Large", "autoscaling": {"max": 5, **autoscaling}, "prefill": {}}
    return {"models": [model, {"name": "fixed"}], "monitoring": {"enabled": True}}


def test_keda_or_an_hpa_sizes_a_models_decoders_by_the_gauge(render):
    name = "prefixgate-vllm-large"
    labels = 'namespace="default",service="prefixgate",model="org/Large"'
    query = f"max(prefixgate_replicas_wanted{{{labels}}})"
    objects = render(scaled(**{"with": "keda", "prometheus": "http://prometheus:9090"}))
    keda = objects["ScaledObject", name]["spec"]
    assert (keda["scaleTargetRef"]["name"], keda["maxReplicaCount"]) == (name, 5)
    assert keda["triggers"][0]["metadata"]["query"] == query
    sizes = {
        n: it["spec"].get("replicas") for (kind, n), it in objects.items() if kind == "Deployment"
    }
    assert sizes == {name: None, f"{name}-prefill": 1, "prefixgate-vllm-fixed": 2}

    objects = render(scaled(**{"with": "hpa"}))
    [rule] = objects["PrometheusRule", name]["spec"]["groups"][0]["rules"]
    [metric] = objects["HorizontalPodAutoscaler", name]["spec"]["metrics"]
    asked = metric["external"]["metric"]
    assert (rule["expr"], rule["record"]) == (query, asked["name"])
    assert asked["selector"]["matchLabels"].items() <= rule["labels"].items()


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (scaled(**{"with": "keda"}), "needs the address"),
        (scaled(**{"with": "hpa", "min": 6}), "above its `max`"),
        (scaled(**{"with": "hpa"}) | {"monitoring": {}}, "monitoring.enabled"),
    ],
)
def test_autoscaling_that_could_not_work_is_refused(render, values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        render(values)
