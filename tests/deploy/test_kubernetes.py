"""The chart, installed into a real Kubernetes API server. There is no node, so no pod runs."""

import contextlib
import secrets
import ssl

import httpx
import pytest
import trustme
import yaml

from tests.deploy.tools import CHART, PRODUCTION, helm, render, tool
from tests.harness import Program, free_port, wait_until

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(400)]

CUSTOM_KINDS = {"PrometheusRule", "ScaledObject", "ServiceMonitor"}
STRICT_DRY_RUN = {"fieldValidation": "Strict", "dryRun": "All", "fieldManager": "test"}
# The longest that Helm allows.
LONG_RELEASE = "a" * 53


@pytest.fixture
async def api(cleanup, tmp_path):
    """A client of a server on loopback. Its kubeconfig is in `tmp_path`."""
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, authority = free_port(), secrets.token_hex(), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    (tmp_path / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    flags = {
        "etcd": [
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={clients}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
        ],
    }
    servers = [Program([tool(name), *flags[name]], tmp_path / f"{name}.log") for name in flags]
    for server in servers:
        cleanup.push_async_callback(server.kill)
        await server.spawn()

    url = f"https://127.0.0.1:{port}"
    kubeconfig = {
        "clusters": [{"name": "t", "cluster": {"server": url, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "t", "user": {"token": token}}],
        "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
        "current-context": "t",
    }
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    client = httpx.AsyncClient(
        base_url=url,
        headers={"authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=tmp_path / "ca.pem"),
        timeout=60,
        trust_env=False,
    )
    await cleanup.enter_async_context(client)

    async def is_ready():
        for server in servers:
            assert server.process.poll() is None, server.output()[-4000:]
        with contextlib.suppress(httpx.TransportError):
            return (await client.get("/readyz")).is_success

    await wait_until(is_ready, timeout_s=240, interval_s=0.5)
    return client


async def submit(api, manifest):
    group, kind = manifest["apiVersion"], manifest["kind"]
    base = "/api/v1" if group == "v1" else f"/apis/{group}"
    resources = (await api.get(base)).json()["resources"]
    plural = next(each["name"] for each in resources if each["kind"] == kind)
    return await api.post(f"{base}/namespaces/llm/{plural}", json=manifest, params=STRICT_DRY_RUN)


async def test_the_api_server_accepts_the_chart_under_the_restricted_pod_standard(api, tmp_path):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"metadata": {"name": "llm", "labels": labels}}
    (await api.post("/api/v1/namespaces", json=namespace)).raise_for_status()
    extras = {
        "secret": {"values": {"admin-token": "token"}},
        "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
        "podDisruptionBudget": {"maxUnavailable": "25%"},
        "networkPolicy": {"enabled": True, "clientsFrom": [{"podSelector": {}}]},
        "env": [{"name": "HF_TOKEN", "value": "token"}],
        "envFrom": [{"secretRef": {"name": "more"}}],
        "extraVolumes": [{"name": "traces", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "traces", "mountPath": "/traces"}],
        "imagePullSecrets": [{"name": "pull"}],
        "podLabels": {"a": "b"},
        "podAnnotations": {"a": "b"},
        "nodeSelector": {"a": "b"},
        "tolerations": [{"operator": "Exists"}],
    }
    releases = [render(), render("--values", PRODUCTION), render(release=LONG_RELEASE, **extras)]
    manifests = [each for objects in releases for each in objects.values()]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "weir"}, "spec": template["spec"]}
        for template in (
            each["spec"]["template"] for each in manifests if each["kind"] == "Deployment"
        )
    ]
    for manifest in manifests + pods:
        if manifest["kind"] not in CUSTOM_KINDS:
            reply = await submit(api, manifest)
            assert reply.status_code == 201, reply.text
            assert "warning" not in reply.headers, reply.headers["warning"]

    misspelt = pods[0] | {"spec": pods[0]["spec"] | {"terminationGracePeriod": 1}}
    assert "unknown field" in (await submit(api, misspelt)).text
    unconfined = pods[0] | {"spec": pods[0]["spec"] | {"securityContext": {}}}
    assert "violates PodSecurity" in (await submit(api, unconfined)).text

    command = ["upgrade", "--install", "weir", CHART, "--namespace", "llm"]
    assert "no admin token" in helm(*command, kubeconfig=tmp_path / "kubeconfig")
    assert "no admin token" not in helm(*command, values=extras, kubeconfig=tmp_path / "kubeconfig")
