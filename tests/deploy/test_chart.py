"""The Helm chart, as real Helm renders it."""

import base64
import json
import re
import signal
import tomllib

import pytest
import yaml

from gateway.config.load import settings_from_text
from gateway.config.settings import Timeouts
from tests.deploy.tools import (
    CHART,
    DASHBOARD,
    PRODUCTION,
    RULES,
    attempt,
    helm,
    render,
    rules_in,
    run,
    tool,
    weir_check,
)
from tests.harness import ROOT, WEIR, Program, chat, free_port, wait_until

pytestmark = pytest.mark.deploy

POOLS = "pools: {chat: {backends: [vllm:8000], max_num_seqs: 8, max_num_batched_tokens: 2048}}\n"
SCALING = {"scaleTargetRef": {"name": "vllm"}, "minReplicas": 1, "maxReplicas": 4}


@pytest.fixture(scope="module")
def production():
    return render("--values", PRODUCTION)


def config_of(objects):
    return objects["ConfigMap/weir"]["data"]["weir.yaml"]


def pod_of(objects):
    return objects["Deployment/weir"]["spec"]["template"]


@pytest.mark.parametrize("flags", [[], ["--values", PRODUCTION]], ids=["defaults", "production"])
def test_it_lints_and_its_configuration_passes_weir_check(flags, tmp_path):
    helm("lint", "--strict", CHART, *flags)
    (tmp_path / "weir.yaml").write_text(config_of(render(*flags)))
    weir_check(tmp_path / "weir.yaml", "--no-secrets")


def test_its_app_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicaCount": 2}, "needs redis"),
        ({"replicaCount": 2, "config": POOLS + "redis: null"}, "needs redis"),
        ({"replicaCount": 2, "config": POOLS + "redis: false"}, "needs redis"),
        ({"replicaCount": 2, "config": POOLS + "redis: ${URL:-}"}, "needs redis"),
        ({"replicaCount": 2, "config": POOLS + "redis: {namespace: a}"}, "needs redis"),
        ({"replicas": 2}, "replicas"),
        ({"config": {"pools": {}}}, "string"),
        ({"config": "pools: ["}, "not valid YAML"),
        ({"config": "routes: []"}, "no pools"),
        ({"config": "weir.yaml"}, "--set-file"),
        ({"config": json.dumps(yaml.safe_load(POOLS))}, "start of their lines"),
        ({"config": POOLS + "shutdown: {grace: 1h}"}, "Move shutdown"),
        ({"config": POOLS + "admin_token: abc"}, "Move admin_token"),
        ({"config": POOLS + "admin_published_on_loopback: true"}, "needs a token"),
        ({"secret": {"existingName": "a", "values": {"b": "c"}}}, "not both"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"httpRoute": {"enabled": True}}, "needs httpRoute.parentRefs"),
        ({"httpRoute": {"timeout": "1.5h"}}, "timeout"),
        ({"config": "pools: {a: {backends: 'k8s+http://a.${NS}'}}"}, "rbac.namespaces"),
        ({"keda": {"pools": {"default": SCALING}}}, "needs keda.prometheusUrl"),
        ({"keda": {"pools": {"chta": SCALING}}}, "not a pool in config"),
        ({"keda": {"pools": {"default": SCALING | {"minReplicas": 5}}}}, "above maxReplicas"),
        ({"keda": {"pools": {"default": SCALING | {"minReplicas": 0}}}}, "set scale_to_zero"),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["Nope"]}}, "no such alert: Nope"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(values, message):
    done = helm("template", "weir", CHART, values=values, runner=attempt)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(
    "text",
    [POOLS.strip(), f"---\n{POOLS}...\n", "\ufeff" + POOLS.replace("\n", "\r\n"), f"# é\n{POOLS}#"],
    ids=["no-newline", "markers", "windows", "comments"],
)
def test_a_file_means_the_same_in_the_chart_however_it_was_saved(text):
    assert settings_from_text(config_of(render(config=text))).policy == (
        settings_from_text(POOLS).policy
    )


def test_the_pod_outlives_weirs_own_shutdown():
    objects = render(shutdown={"delaySeconds": 20, "graceSeconds": 3600})
    shutdown = settings_from_text(config_of(objects)).shutdown
    assert (shutdown.delay_s, shutdown.grace_s) == (20, 3600)
    assert pod_of(objects)["spec"]["terminationGracePeriodSeconds"] > 3620


def test_only_a_setting_that_needs_a_restart_replaces_the_pods():
    before = pod_of(render(config=POOLS))
    assert pod_of(render(config=POOLS + "mode: observe", secret={"adminTokenKey": ""})) == before
    assert pod_of(render(config=POOLS + "redis: redis://redis")) != before


def test_probes_and_the_ingress_follow_tls_on_the_client_port():
    config = POOLS + "tls: {cert_file: tls.crt, key_file: tls.key}"
    objects = render(config=config, ingress={"enabled": True, "host": "llm.example.com"})
    [container] = pod_of(objects)["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["scheme"] == "HTTPS"
    annotations = objects["Ingress/weir"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"


def test_the_ingress_waits_longer_than_weir_and_reaches_only_the_client_port(production):
    ingress = production["Ingress/weir"]
    patience_s = ingress["metadata"]["annotations"][
        "nginx.ingress.kubernetes.io/proxy-read-timeout"
    ]
    route = settings_from_text(POOLS + "routes: [{background: true}]").policy.routes[0]
    assert int(patience_s) > route.queue_timeout_s + Timeouts().response_s
    [path] = ingress["spec"]["rules"][0]["http"]["paths"]
    service = production[f"Service/{path['backend']['service']['name']}"]
    assert [port["targetPort"] for port in service["spec"]["ports"]] == ["http"]


def test_the_http_route_cuts_no_stream_and_reaches_only_the_client_port():
    route = {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": ["llm.example.com"]}
    objects = render(httpRoute=route, service={"port": 80})
    [rule] = objects["HTTPRoute/weir"]["spec"]["rules"]
    assert rule["timeouts"] == {"request": "0s"}
    [backend] = rule["backendRefs"]
    [port] = objects[f"Service/{backend['name']}"]["spec"]["ports"]
    assert (port["port"], port["targetPort"]) == (backend["port"], "http")


def test_by_default_it_watches_pods_so_that_one_that_terminates_is_drained():
    objects = render()
    assert "k8s+http://vllm" in config_of(objects)
    assert "Role/weir" in objects


def test_only_k8s_backends_bring_a_token_and_rights_in_their_own_namespaces():
    def rights(config, **values):
        objects = render(config=config, **values)
        pod = pod_of(objects)["spec"]
        roles = [each for each in objects.values() if each["kind"] == "Role"]
        assert all(role["rules"][0]["verbs"] == ["list", "watch"] for role in roles)
        namespaces = sorted(role["metadata"]["namespace"] for role in roles)
        return pod["automountServiceAccountToken"], pod.get("serviceAccountName"), namespaces

    assert rights(f"# k8s+http://vllm\n{POOLS}") == (False, None, [])
    config = "pools: {a: {backends: [k8s+http://a, 'K8S+b.gpu.svc:80']}, c: {backends: k8s+c.llm}}"
    assert rights(config) == (True, "weir", ["gpu", "llm"])
    assert rights(config, rbac={"create": False}, serviceAccountName="own") == (True, "own", [])
    hidden = "pools: {a: {backends: '${BACKENDS}'}}"
    assert rights(hidden, rbac={"namespaces": ["gpu"]}) == (True, "weir", ["gpu"])


def test_the_service_monitor_finds_the_admin_service_alone(production):
    monitor = production["ServiceMonitor/weir"]["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    [service] = [
        each
        for each in production.values()
        if each["kind"] == "Service" and wanted <= each["metadata"]["labels"].items()
    ]
    assert service["spec"]["ports"][0]["name"] == monitor["endpoints"][0]["port"] == "admin"


def test_the_rules_and_dashboard_are_the_tested_ones_narrowed_to_the_release():
    objects = render(
        release="blue",
        prometheusRule={"enabled": True, "disabledAlerts": ["WeirNotice"]},
        serviceMonitor={"enabled": True},
        grafanaDashboard={"enabled": True},
    )
    job = objects["ServiceMonitor/blue-weir"]["spec"]["endpoints"][0]["relabelings"][0]
    source = RULES.read_text().replace('job="weir"', f'namespace="llm", job="{job["replacement"]}"')
    kept = [rule for rule in rules_in(yaml.safe_load(source)) if rule.get("alert") != "WeirNotice"]
    assert rules_in(objects["PrometheusRule/blue-weir"]["spec"]) == kept
    assert objects["ConfigMap/blue-weir-dashboard"]["data"]["weir.json"] == DASHBOARD.read_text()


def test_keda_asks_for_the_fleets_replicas_with_or_without_redis(production, tmp_path):
    [trigger] = production["ScaledObject/weir-chat"]["spec"]["triggers"]

    def case(wanted, demands, replicas):
        series = {'weir_pool_replicas_wanted{namespace="other", job="weir", pool="chat"}': 99}
        for gateway, demand in enumerate(demands):
            labels = f'namespace="llm", job="weir", instance="{gateway}"'
            series[f'weir_pool_replicas_wanted{{{labels}, pool="chat"}}'] = wanted
            series[f'weir_pool_replicas_wanted{{{labels}, pool="long"}}'] = 50
            series[f'weir_pool_demand_replicas{{{labels}, pool="chat"}}'] = demand
            series[f"weir_autoscaling_burst_margin_ratio{{{labels}}}"] = 0.2
            series[f"weir_autoscaling_spare_replicas{{{labels}}}"] = 1
        expected = [{"labels": "{}", "value": value} for value in replicas]
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": str(v)} for name, v in series.items()],
            "promql_expr_test": [{"expr": trigger["metadata"]["query"], "exp_samples": expected}],
        }

    cases = [
        case(wanted=7, demands=[1.5, 1.5, 1.5], replicas=[7]),  # ceil(4.5 / 0.8) + 1
        case(wanted=3, demands=[1.5, 1.5, 1.5], replicas=[7]),  # each knows only of itself
        case(wanted=2, demands=[0, 0, 0], replicas=[2]),
        case(wanted=0, demands=[0, 0, 0], replicas=[0]),  # idle, and it scales to zero
        case(wanted=0, demands=[0, 0.009, 0], replicas=[2]),
        case(wanted=0, demands=[], replicas=[]),  # no data, rather than zero
    ]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": cases}))
    run(tool("promtool"), "test", "rules", tmp_path / "cases.yaml")


def test_keda_waits_as_long_to_remove_the_last_replica_as_any_other():
    config = "pools: {chat: {backends: k8s+http://vllm, models: llama, scale_to_zero: true}}"
    keda = {"prometheusUrl": "http://prometheus", "pools": {"chat": SCALING | {"minReplicas": 0}}}
    spec = render(config=config, keda=keda)["ScaledObject/weir-chat"]["spec"]
    assert (spec["minReplicaCount"], spec["cooldownPeriod"]) == (0, 900)


@pytest.mark.parametrize("release", ["weir", "a" * 53])
def test_scaled_objects_have_distinct_names_that_keda_can_use(release):
    pools = ["chat", "Chat", "long_docs", "long.docs", "x" * 60]
    config = yaml.safe_dump({"pools": {pool: {"backends": [f"{pool}:1"]} for pool in pools}})
    keda = {"prometheusUrl": "http://prometheus:9090", "pools": dict.fromkeys(pools, SCALING)}
    objects = render(release=release, config=config, keda=keda).values()
    names = [each["metadata"]["name"] for each in objects if each["kind"] == "ScaledObject"]
    assert len(names) == len(pools)
    for name in names:
        assert re.fullmatch(r"[a-z0-9-]{1,62}[a-z0-9]", f"keda-hpa-{name}")


def project(objects, volume, version):
    """Lays the pod's projected volume out, and updates it, with the kubelet's links."""
    files = {"weir.yaml": config_of(objects).encode()}
    files |= {key: base64.b64decode(text) for key, text in objects["Secret/weir"]["data"].items()}
    (volume / version).mkdir(parents=True)
    for name, content in files.items():
        (volume / version / name).write_bytes(content)
    (volume / "..data_tmp").symlink_to(version)
    (volume / "..data_tmp").replace(volume / "..data")
    for name in files:
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")


async def test_the_pods_command_passes_its_probes_reloads_a_secret_and_stops_gracefully(
    start_replica, cleanup, http, tmp_path
):
    replica = await start_replica()
    config = POOLS.replace("vllm:8000", f"'{replica.url}'")
    config += "tenants: [{name: search, keys: [{file: search-keys}]}]"

    def release(key):
        secret = {"values": {"search-keys": key, "admin-token": "the-admin-token"}}
        shutdown = {"delaySeconds": 0}
        return render(config=config, secret=secret, shutdown=shutdown, listenHost="127.0.0.1")

    objects, volume = release("first-key"), tmp_path / "volume"
    project(objects, volume, "..1")
    [container] = pod_of(objects)["spec"]["containers"]
    command = "\n".join(container["args"]).replace("/etc/weir", str(volume))
    urls = {}
    for port in container["ports"]:
        address = f"127.0.0.1:{free_port()}"
        command = command.replace(f"127.0.0.1:{port['containerPort']}", address)
        urls[port["name"]] = f"http://{address}"
    pod = Program([WEIR, *command.split("\n")], tmp_path / "log")
    cleanup.push_async_callback(pod.kill)
    await pod.spawn()
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        get = container[probe]["httpGet"]
        await pod.wait_for_http(urls[get["port"]] + get["path"])

    async def works(key, port="http", path="/v1/chat/completions", body=None):
        headers = {"authorization": f"Bearer {key}"}
        return (await http.post(urls[port] + path, json=body or chat(), headers=headers)).is_success

    assert await works("first-key")
    assert await works("the-admin-token", "admin", "/api/mode", {"mode": None})
    assert not await works("first-key", "admin", "/api/mode", {"mode": None})
    project(release("second-key"), volume, "..2")
    await wait_until(lambda: works("second-key"), interval_s=0.2)
    assert not await works("first-key")
    pod.send_signal(signal.SIGTERM)
    assert await pod.wait() == 0
