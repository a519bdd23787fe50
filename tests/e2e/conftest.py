"""Fixtures for tests that steer the backend themselves."""

import textwrap

import pytest

from tests.scripted import ScriptedBackend, Stage


@pytest.fixture
def start_scripted(cleanup):
    """`await start_scripted()` takes the arguments of ScriptedBackend."""

    async def start(ssl=None, **options):
        backend = await ScriptedBackend(**options).start(ssl)
        cleanup.callback(backend.close)
        return backend

    return start


@pytest.fixture
def stage(cleanup, start_scripted, start_gateway, caplog):
    """`await stage(more_yaml, backends=2, pool="api_key: k")`: a gateway on scripted backends."""

    async def set_up(config="", backends=1, pool=""):
        first = await start_scripted()
        others = [await start_scripted(queue=first.queue) for _ in range(backends - 1)]
        urls = ", ".join(backend.url for backend in [first, *others])
        pools = f"pools:\n  main: {{backends: [{urls}], {pool}}}\n"
        stage = Stage(await start_gateway(pools + textwrap.dedent(config)), [first, *others])
        cleanup.callback(stage.close)
        return stage

    yield set_up
    # An exception in a socket's callback is only logged, and may leave the test itself passing.
    assert not [record.getMessage() for record in caplog.get_records("call") if record.exc_info]
