"""Fixtures that start replicas and gateways, and stop them when the test ends."""

import os
from contextlib import AsyncExitStack

import httpx
import pytest
import uvloop

from tests import harness


def pytest_configure():
    """No gateway that a test starts may send spans to the developer's own collector."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]


def pytest_collection_modifyitems(items):
    if os.environ.get("COMPILED"):
        items[:] = [item for item in items if not item.get_closest_marker("uncompiled")]


def pytest_asyncio_loop_factories():
    """Production's loop, whose transports differ from asyncio's in ways that matter."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """CI installs everything, so there a skip means that a test has silently stopped running."""
    if report.skipped and os.environ.get("WEIR_NO_SKIP") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"WEIR_NO_SKIP is set. {report.longrepr[2]}"
    return report


@pytest.fixture
async def cleanup():
    """One stack for all the fixtures, so that things stop in the reverse order of their start."""
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def http():
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(
        timeout=harness.PATIENCE_S, limits=limits, trust_env=False
    ) as client:
        yield client


@pytest.fixture
def start_replica(cleanup):
    """`await start_replica(max_num_seqs=8)` takes the fields of ReplicaSettings."""

    async def start(**settings):
        replica = harness.WatchedReplica(**settings)
        await replica.start()
        cleanup.push_async_callback(replica.kill)
        return replica

    return start


@pytest.fixture
def start_gateway(cleanup):
    """`await start_gateway(yaml_text)` gives a Gateway in this process, on free ports."""

    async def start(config, **options):
        return await cleanup.enter_async_context(harness.running_gateway(config, **options))

    return start


@pytest.fixture
def serve_gateway(cleanup, tmp_path_factory):
    """`await serve_gateway(yaml_text)` runs `weir serve` on free ports, and waits for /ready."""

    async def serve(config, **options):
        process = harness.GatewayProcess(config, tmp_path_factory.mktemp("weir"), **options)
        cleanup.push_async_callback(process.kill)
        await process.start()
        return process

    return serve
