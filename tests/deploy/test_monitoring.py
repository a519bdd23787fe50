"""The alert rules and the Grafana dashboard, against real Prometheus."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import COMPOSE, DASHBOARD, RULES, rules_in, run, tool
from tests.harness import ROOT, WEIR, Program, free_port, wait_until
from tests.redis_server import RedisServer

CASES = Path(__file__).with_name("alerts.yaml")
ALL_RULES = rules_in(yaml.safe_load(RULES.read_text()))
ALERTS = [rule for rule in ALL_RULES if "alert" in rule]
GRAFANA = json.loads(DASHBOARD.read_text())
QUERIES = [target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", [])]
VARIABLES = {"namespace": ".*", "job": "weir", "route": ".*", "pool": ".*", "__rate_interval": "2m"}


def test_promtool_passes_the_rules_and_their_unit_tests():
    run(tool("promtool"), "check", "rules", "--lint-fatal", RULES)
    run(tool("promtool"), "test", "rules", CASES)


def test_every_alert_has_a_unit_test_and_a_runbook_entry():
    names = [rule["alert"] for rule in ALERTS]
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == set(names)
    assert re.findall(r"^### (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M) == names
    for rule in ALERTS:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


def test_every_selector_names_the_job_so_that_two_fleets_never_mix():
    unscoped = re.compile(r'\b(?:[\w:]*weir_[\w:]+|up)(?![\w:]|\{[^}]*job="(?:weir|\$job)")')
    expressions = [rule["expr"] for rule in ALL_RULES] + QUERIES
    assert [expression for expression in expressions if unscoped.search(expression)] == []


async def test_every_metric_that_a_rule_or_a_panel_names_is_exported(
    cleanup, tmp_path, start_replica, start_gateway, http
):
    redis = RedisServer(tmp_path)
    cleanup.push_async_callback(redis.kill)
    await redis.start()
    replica = await start_replica()
    config = {"redis": redis.url, "pools": {"chat": {"backends": [replica.url]}}}
    gateway = await start_gateway(yaml.safe_dump(config))
    page = (await http.get(f"{gateway.admin_url}/metrics")).text
    named = re.findall(r"\b(?<!:)(weir_\w+?)(?:_bucket)?\{", RULES.read_text() + " ".join(QUERIES))
    assert named
    assert set(named) - set(re.findall(r"^# TYPE (\w+)", page, re.M)) == set()


async def start_prometheus(cleanup, directory, target):
    """With Compose's configuration, but at a faster pace and with the target on loopback."""
    config = yaml.safe_load((COMPOSE / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    (directory / "rules.yaml").symlink_to(RULES)
    address = f"127.0.0.1:{free_port()}"
    command = [tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    server = Program([*command, f"--web.listen-address={address}"], directory / "prometheus.log")
    cleanup.push_async_callback(server.kill)
    await server.spawn()
    await server.wait_for_http(f"http://{address}/-/ready")
    return f"http://{address}/api/v1"


def with_variables(query):
    return re.sub(r"\$(\w+)", lambda found: VARIABLES[found[1]], query)


@pytest.mark.timeout(300)
async def test_prometheus_scrapes_the_demo_and_every_grafana_query_returns_data(
    cleanup, tmp_path, http
):
    admin = f"127.0.0.1:{free_port()}"
    api = await start_prometheus(cleanup, tmp_path, admin)
    flags = ["--listen", "127.0.0.1:0", "--admin-listen", admin]
    demo = Program([WEIR, "demo", *flags], tmp_path / "demo.log")
    cleanup.push_async_callback(demo.kill)
    await demo.spawn()

    async def ask(path, **parameters):
        reply = await http.get(f"{api}/{path}", params=parameters)
        assert reply.is_success, f"{parameters}: {reply.text}"
        return reply.json()["data"]

    empty = [with_variables(query) for query in QUERIES]

    async def all_have_had_data():  # sheds begin with the demo's second phase
        while empty:
            series = (await ask("query", query=empty[0]))["result"]
            if not any(math.isfinite(float(each["value"][1])) for each in series):
                return False
            empty.pop(0)
        return True

    try:
        await wait_until(all_have_had_data, timeout_s=180, interval_s=1)
    finally:
        print("Without data:", empty[:1])

    for variable in GRAFANA["templating"]["list"]:
        if variable["name"] in ("job", "route", "pool"):  # only Kubernetes adds a namespace
            found = re.fullmatch(r"label_values\((.+), (\w+)\)", with_variables(variable["query"]))
            assert await ask(f"label/{found[2]}/values", **{"match[]": found[1]})

    async def all_rules_evaluate():
        return [rule["health"] for rule in rules_in(await ask("rules"))] == ["ok"] * len(ALL_RULES)

    await wait_until(all_rules_evaluate, interval_s=0.5)
    page = await http.get(f"http://{admin}/metrics")
    run(tool("promtool"), "check", "metrics", input=page.text)
