"""Compose and the Dockerfile, as far as they can be checked with no container engine."""

import json
import re
import shlex
import shutil
import sys

import pytest
import yaml
from typer.main import get_command

from capacity.units import parse_duration
from gateway.cli import build_app
from gateway.config.load import load_settings
from tests.deploy.tools import COMPOSE, DEPLOY, attempt, run, tool, weir_check
from tests.harness import ROOT, Program, free_port

SHARED = {"redis", "prometheus", "grafana"}
PROFILES = {
    "simulated": ([], "gateway", {"chat", "long", "traffic"}),
    "gpu": (["--profile", "gpu"], "gateway-gpu", {"vllm-chat", "vllm-long"}),
}


@pytest.mark.parametrize("profile", PROFILES)
def test_composes_configurations_pass_weir_check(profile):
    weir_check(COMPOSE / profile / "weir.yaml")


@pytest.mark.parametrize("profile", PROFILES)
def test_composes_dashboard_needs_no_token_and_is_published_on_loopback_only(profile):
    services = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
    assert load_settings(COMPOSE / profile / "weir.yaml").admin_published_on_loopback
    assert all(port.startswith("127.0.0.1:") for port in services[PROFILES[profile][1]]["ports"])


@pytest.mark.deploy
@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_is_valid_private_and_agrees_with_its_gateway(profile):
    flags, gateway, others = PROFILES[profile]
    config = run(tool("docker-compose"), *flags, "config", "--format", "json", cwd=COMPOSE)
    services = json.loads(config)["services"]
    assert set(services) == {gateway, *others, *SHARED}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or (ROOT / volume["source"]).exists()

    settings = load_settings(f"{services[gateway]['volumes'][0]['source']}/weir.yaml")
    stop_s = parse_duration(services[gateway]["stop_grace_period"])
    assert stop_s > settings.shutdown.delay_s + settings.shutdown.grace_s
    for pool in settings.policy.pools.values():
        [backend] = pool.backends
        command = " ".join(services[backend.split("//")[1].removesuffix(":8000")]["command"]) + " "
        assert f"--max-num-seqs {pool.max_num_seqs} " in command
        assert f"--max-num-batched-tokens {pool.max_num_batched_tokens} " in command


@pytest.mark.parametrize("service", sorted(PROFILES["simulated"][2]))
def test_weir_understands_composes_commands(service):
    services = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
    name, *arguments = shlex.split(services[service]["command"])
    context = get_command(build_app([name])).commands[name].make_context(name, arguments)
    assert context.params.get("host") == "0.0.0.0" or context.params["url"] == "http://gateway:8080"


def instructions(keyword):
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{keyword} ")]


@pytest.mark.deploy
@pytest.mark.timeout(600)
async def test_the_dockerfiles_steps_give_a_gateway_that_passes_its_health_check(
    start_replica, cleanup, tmp_path
):
    port = str(free_port())
    places = {
        "/src": f"{tmp_path}/src",
        "/opt/weir": f"{tmp_path}/venv",
        "/etc/weir": str(tmp_path),
        "0.0.0.0:8081": "127.0.0.1:0",
        "0.0.0.0": "127.0.0.1",
        "8080": port,
    }

    def here(words):
        """The same command, with the image's paths and addresses moved to the test's."""
        return [re.sub("|".join(places), lambda found: places[found[0]], word) for word in words]

    (tmp_path / "src").mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            copy = shutil.copytree if (ROOT / line[1:]).is_dir() else shutil.copy
            copy(ROOT / line[1:], tmp_path / "src" / line[1:])
    _compiler, make_venv, install, _user = (here(shlex.split(step)) for step in instructions("RUN"))
    assert (tmp_path / "src/hatch_build.py").exists()
    run(sys.executable, *make_venv[1:])
    run("env", "WEIR_COMPILE=0", *install, "--no-compile")  # `make installs` tries the compiler
    shutil.rmtree(tmp_path / "src")

    replica = await start_replica()
    (tmp_path / "weir.yaml").write_text(f"pools: {{chat: {{backends: ['{replica.url}']}}}}")
    env = {"PATH": f"{tmp_path}/venv/bin", "PYTHONPATH": ""}
    health_check = here(json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2]))
    command = here(json.loads(instructions("ENTRYPOINT")[0]) + json.loads(instructions("CMD")[0]))
    container = Program(command, tmp_path / "log", env)
    cleanup.push_async_callback(container.kill)
    await container.spawn()
    await container.wait_for_http(f"http://127.0.0.1:{port}/ready")
    run(*health_check, env=env)
    await container.kill()
    assert attempt(*health_check, env=env).returncode == 1
