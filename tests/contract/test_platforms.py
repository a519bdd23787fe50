"""Tracing, adapters that load on first use, and batched chat, on one real vLLM."""

import asyncio
import json

import pytest

from tests.contract.real_vllm import MAX_NUM_SEQS, MODEL, RealVllm, contract, gateway_config
from tests.harness import chat, wait_until
from tests.otlp import Receiver

pytestmark = [*contract, pytest.mark.slow]

ADAPTER = {
    "peft_type": "LORA",
    "r": 8,
    "lora_alpha": 16,
    "target_modules": ["q_proj"],
    "base_model_name_or_path": "model",
}
QUICK_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "50", "no_proxy": "127.0.0.1"}


@pytest.fixture(scope="module")
def receiver():
    receiver = Receiver()
    receiver.grpc_url = receiver.start_grpc()
    yield receiver
    receiver.close()


@pytest.fixture(scope="module")
def server(receiver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    (folder / "sql").mkdir()
    (folder / "sql/adapter_config.json").write_text(json.dumps(ADAPTER))
    resolver = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder),
    }
    flags = ["--enable-lora", "--otlp-traces-endpoint", receiver.grpc_url]
    server = RealVllm(tmp_path_factory.mktemp("vllm"), flags, resolver | QUICK_EXPORT)
    yield server
    asyncio.run(server.kill())


@pytest.fixture
async def weir(server, receiver, serve_gateway):
    if server.process is None:
        await server.start()
    tracing = QUICK_EXPORT | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    return await serve_gateway(gateway_config([server]), env=tracing)


async def test_vllms_span_and_weirs_arrive_as_one_trace(weir, receiver, http):
    text = "A private question."
    for path, body in {
        "/v1/chat/completions": chat(text),
        "/v1/messages": chat(text),
        "/v1/completions": {"prompt": text},
        "/v1/responses": {"input": text, "max_output_tokens": 4},
    }.items():
        reply = await http.post(weir.url + path, json=body | {"model": MODEL, "stream": True})
        assert reply.status_code == 200, reply.text
        request = await receiver.request(reply.headers["x-request-id"])
        _, attempt = receiver.children(request)
        [engine] = await wait_until(lambda attempt=attempt: receiver.children(attempt))
        assert (engine.name, engine.trace) == ("llm_request", request.trace), path
        assert engine.service != request.service == "weir"
    assert b"private" not in receiver.bytes


async def test_an_adapter_is_loaded_by_its_first_request(weir, http):
    url = f"{weir.url}/v1/chat/completions"
    assert (await http.get(f"{weir.url}/v1/models/sql")).status_code == 404
    assert (await http.post(url, json=chat(model="sql"))).json()["model"] == "sql"
    assert (await http.get(f"{weir.url}/v1/models/sql")).json()["parent"]
    assert (await http.post(url, json=chat(model="sq"))).headers["x-weir-reason"] == "unknown_model"


async def test_batches_wait_in_the_gateway_and_not_in_the_engine(weir, server, http):
    batch = chat(model=MODEL, messages=[chat()["messages"]] * 20, max_tokens=30)
    url = f"{weir.url}/v1/chat/completions/batch"
    asking = asyncio.gather(*(http.post(url, json=batch) for _ in range(3)))
    replies, running = await server.sample_during(asking, "num_requests_running", 0.1)
    assert [len(reply.json()["choices"]) for reply in replies] == [20] * 3
    assert max(running) < MAX_NUM_SEQS
