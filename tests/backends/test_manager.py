import asyncio
import json
import ssl
import time

import pytest
import trustme

from admission.controller import Controller
from admission.policy import Policy, Pool, Route
from admission.request import Outcome, Request
from backends.health.state import HealthState
from backends.manager import BackendManager, PoolConnection
from tests.harness import wait_until

POLICY = Policy({"main": Pool("main", ())}, (Route("all", {"main": 1}),))


class Watched:
    def __init__(self):
        self.controller = Controller(POLICY)
        self.backends = self.controller.backends
        self.addresses = []
        self.fleet = BackendManager(
            self.controller, lambda: None, resolver=self.resolve, dns_interval_s=0.01
        )

    async def resolve(self, host):
        return self.addresses

    def apply(self, *urls, **connection):
        self.fleet.apply([PoolConnection("main", urls, **connection)])

    def lease(self):
        ticket = self.controller.submit(Request(10), time.monotonic())
        assert self.controller.dispatch(time.monotonic()) == [ticket]
        return ticket


@pytest.fixture
async def watched(monkeypatch):
    monkeypatch.setattr("backends.manager.TICK_S", 0.01)
    monkeypatch.setattr("backends.monitor.LIVENESS_INTERVAL_S", 0.05)
    monkeypatch.setattr("backends.monitor.MODELS_INTERVAL_S", 0.05)
    watched = Watched()
    yield watched
    await watched.fleet.close()


async def test_after_50_reloads_a_removed_backend_gets_no_checks_and_the_others_no_more(
    watched, start_replica
):
    kept, removed = await start_replica(), await start_replica()
    began = time.monotonic()
    for _ in range(50):
        watched.apply(kept.url, removed.url)
        await asyncio.sleep(0)
        watched.apply(kept.url)
    await wait_until(lambda: kept.count("/health") >= 3)
    seen, checks = len(removed.requests), kept.count("/health")
    await wait_until(lambda: kept.count("/health") >= checks + 5)
    assert len(removed.requests) == seen
    assert kept.count("/health") <= 2 + (time.monotonic() - began) / 0.05
    assert list(watched.backends) == [kept.url]


async def test_a_backend_removed_and_added_again_keeps_its_requests_and_its_drain(
    watched, start_replica
):
    replica = await start_replica()
    watched.apply(replica.url)
    await watched.fleet.wait_probed()
    backend = watched.lease().lease.backend
    assert watched.fleet.drain(replica.url, True)
    assert not watched.fleet.drain("http://127.0.0.1:1", True)

    watched.apply()
    assert watched.fleet.upstream(backend).url == replica.url
    watched.apply(replica.url)
    assert watched.backends[replica.url] is backend
    assert (backend.requests, backend.draining) == (1, True)


async def test_a_new_adapter_and_a_new_key_are_followed(watched, start_replica):
    replica = await start_replica(api_key="new")
    watched.apply(replica.url, api_key="old")
    await watched.fleet.wait_probed()
    backend = watched.backends[replica.url]
    assert backend.info.models == set()

    watched.apply(replica.url, api_key="new")
    await wait_until(lambda: backend.info.models == {"sim"})
    cards = [{"id": "sim", "max_model_len": 4096}, {"id": "tuned", "parent": "sim"}]
    replica.override("/v1/models", body=json.dumps({"data": cards}).encode())
    await wait_until(lambda: backend.info.models == {"sim", "tuned"})
    assert list(watched.fleet.model_cards().values()) == cards


async def test_an_address_that_disappears_is_drained_and_an_outage_removes_nothing(
    watched, start_replica
):
    replica = await start_replica()
    source = f"dns+http://chat.test:{replica.settings.port}"
    watched.addresses = ["127.0.0.1"]
    watched.apply(source)
    await watched.fleet.wait_probed()
    assert replica.requests[0].headers["host"] == f"chat.test:{replica.settings.port}"
    ticket = watched.lease()

    watched.addresses = []
    await wait_until(lambda: source in watched.fleet.discovery_errors())
    assert not ticket.lease.backend.draining

    other = await start_replica(host="127.0.0.2", port=replica.settings.port)
    watched.addresses = [other.settings.host]
    await wait_until(lambda: len(watched.backends) == 2)
    assert ticket.outcome is None
    watched.controller.finish(ticket, Outcome.COMPLETED, time.monotonic())
    assert replica.url not in watched.backends


async def test_discovery_logs_an_unforeseen_error_and_goes_on(
    watched, start_replica, monkeypatch, caplog
):
    monkeypatch.setattr("backends.background.RESTART_S", 0.01)
    replica = await start_replica()
    watched.addresses = None  # which no resolver should answer
    watched.apply(f"dns+http://chat:{replica.settings.port}")
    await wait_until(lambda: "discovery failed, and starts again" in caplog.text)
    watched.addresses = ["127.0.0.1"]
    await wait_until(lambda: replica.url in watched.backends)


async def test_a_change_from_dns_to_kubernetes_keeps_the_backends_until_that_answers(
    watched, start_replica, monkeypatch, tmp_path
):
    """As on a gateway whose pod has no token yet, which a rollout is about to replace."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    replica = await start_replica()
    watched.addresses = ["127.0.0.1"]
    watched.apply(f"dns+http://chat:{replica.settings.port}")
    await watched.fleet.wait_probed()
    backend = watched.backends[replica.url]
    watched.apply("k8s+http://chat")
    await wait_until(watched.fleet.discovery_errors)
    assert watched.lease().lease.backend is backend


@pytest.fixture
def serve_tls(cleanup):
    """Starts a server that answers 200 to anything, and gives its dns+ URL."""

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        writer.close()

    async def start(certificate):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate.configure_cert(context)
        server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context)
        cleanup.callback(server.close)
        return f"dns+https://chat.test:{server.sockets[0].getsockname()[1]}"

    return start


@pytest.mark.parametrize(
    ("certified", "state"),
    [("chat.test", HealthState.HEALTHY), ("other.test", HealthState.EJECTED)],
)
async def test_a_discovered_address_must_hold_a_certificate_for_the_name(
    watched, serve_tls, tmp_path, certified, state
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    watched.addresses = ["127.0.0.1"]
    watched.apply(await serve_tls(authority.issue_cert(certified)), ca_file=tmp_path / "ca.pem")
    await watched.fleet.wait_probed()
    (backend,) = watched.backends.values()
    assert watched.fleet.health(backend).state is state


async def test_a_ca_file_is_read_at_each_reload_and_is_not_needed_in_between(
    watched, serve_tls, tmp_path
):
    authority, ca_file = trustme.CA(), tmp_path / "ca.pem"
    source = await serve_tls(authority.issue_cert("chat.test"))
    trustme.CA().cert_pem.write_to_path(ca_file)
    watched.apply(source, ca_file=ca_file)
    ca_file.unlink()
    watched.addresses = ["127.0.0.1"]
    (backend,) = await wait_until(watched.backends.values)
    await wait_until(lambda: watched.fleet.health(backend).state is HealthState.EJECTED)

    authority.cert_pem.write_to_path(ca_file)
    watched.apply(source, ca_file=ca_file)

    await wait_until(lambda: backend.usable)
