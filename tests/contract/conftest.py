"""Two real vLLM servers, shared by all the tests because each takes half a minute to start."""

import asyncio

import pytest

from tests.contract.real_vllm import RealVllm


@pytest.fixture(scope="package")
def vllm_pair(tmp_path_factory):
    servers = [RealVllm(tmp_path_factory.mktemp("vllm")) for _ in range(2)]
    yield servers
    for server in servers:
        asyncio.run(server.kill())


@pytest.fixture
async def vllms(vllm_pair):
    """Both servers, running and idle, whatever an earlier test did to them."""
    await asyncio.gather(*(server.start() for server in vllm_pair if server.process is None))
    for server in vllm_pair:
        await server.wait_idle()
    return vllm_pair


@pytest.fixture
def report(capsys):
    """Prints a measured figure, whether or not the test passes."""

    def write(text):
        with capsys.disabled():
            print(f"\n    real vLLM, modelled GPU: {text}")

    return write
