"""The files in deploy/, and the programs that read them."""

import os
import subprocess

import yaml

from tests.harness import ROOT, WEIR, require_program

DEPLOY = ROOT / "deploy"
COMPOSE = DEPLOY / "compose"
CHART = DEPLOY / "helm/weir"
PRODUCTION = DEPLOY / "helm/production.yaml"
RULES = CHART / "files/rules.yaml"
DASHBOARD = CHART / "files/dashboard.json"


def tool(name):
    if name in ("prometheus", "promtool"):
        return require_program(name, "apt-get install prometheus")
    installed = ROOT / ".tools/deploy/bin" / name
    return installed if installed.exists() else require_program(name, "tests/deploy/install.sh")


def attempt(*command, env=None, **options):
    words = [str(word) for word in command]
    env = os.environ | (env or {})
    return subprocess.run(words, capture_output=True, text=True, env=env, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def helm(*arguments, values=None, runner=run, kubeconfig=os.devnull):
    """Never reads the developer's own kubeconfig, so it can reach no real cluster."""
    env = {"KUBECONFIG": str(kubeconfig), "HELM_KUBEAPISERVER": "", "HELM_KUBECONTEXT": ""}
    text = yaml.safe_dump(values or {})
    return runner(tool("helm"), *arguments, "--values", "-", input=text, env=env)


def render(*flags, release="weir", **values):
    """The chart's objects, by kind and name, such as "Service/weir-admin"."""
    text = helm("template", release, CHART, "--namespace", "llm", *flags, values=values)
    objects = [found for found in yaml.safe_load_all(text) if found]
    named = {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}
    assert len(named) == len(objects)
    return named


def weir_check(path, *flags):
    assert ": OK" in run(WEIR, "check", "--strict", *flags, path)


def rules_in(document):
    return [rule for group in document["groups"] for rule in group["rules"]]
