"""Streams on each API outlive a real vLLM, and the real SDKs cannot tell."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from admission.request import Event, Outcome
from capacity.replica.lengths import seed_for
from tests.contract.real_vllm import MODEL, RIG, RealVllm, contract, gateway_config
from tests.harness import wait_until
from tests.long_answers import APIS, Readers

pytestmark = contract
FATAL_SIGNALS = signal.SIGTERM, signal.SIGKILL

STREAMS = 8  # on each API
TOKENS = 180  # so many streams of this length just fit in the cache
THINKING_TOKENS = 60
NEVER = ["seven seven"]  # a stop string that makes vLLM's text lag its tokens, and is never met


async def start_on(survivor, weir, http, cleanup, kinds):
    """Puts a stream of each kind on the other server. Returns them, with the readers."""
    readers = Readers(weir.url, MODEL)
    cleanup.push_async_callback(readers.close)
    await http.post(f"{weir.admin_url}/api/drain", json={"backend": survivor.url})
    streams = [readers.start(api, TOKENS, **more) for api, more in kinds]
    await wait_until(lambda: all(reading.events > 8 for reading, _ in streams))
    await http.post(f"{weir.admin_url}/api/undrain", json={"backend": survivor.url})
    return readers, streams


async def compare(readers, kinds, streams, weir):
    await asyncio.gather(*(task for _, task in streams))
    await wait_until(lambda: weir.output().count('"duration_ms"') >= len(streams))
    lines = [json.loads(line) for line in weir.output().splitlines() if '"duration_ms"' in line]
    unbroken = await asyncio.gather(*(readers.read(api, TOKENS, **more) for api, more in kinds))
    for (reading, _), expected in zip(streams, unbroken, strict=True):
        assert reading == expected
    assert all(reading.usage[1] == TOKENS for reading in unbroken)
    return dict(Counter(line["path"] for line in lines if line.get("resumes")))


async def test_a_response_that_ends_by_itself_is_believed(vllms, start_gateway, http):
    weir, tickets = await start_gateway(gateway_config(vllms)), []
    weir.controller.subscribe(Event.END, tickets.append)
    asked = {"model": MODEL, "input": "Count.", "seed": seed_for(5)}
    for stream in True, False:
        reply = await http.post(f"{weir.url}/v1/responses", json=asked | {"stream": stream})
        assert ("response.completed" if stream else '"completed"') in reply.text
    await wait_until(lambda: len(tickets) == 2)
    assert [(each.outcome, each.attempts) for each in tickets] == [(Outcome.COMPLETED, 1)] * 2


@pytest.mark.parametrize(
    "fault",
    [signal.SIGSTOP, *(pytest.param(each, marks=pytest.mark.slow) for each in FATAL_SIGNALS)],
)
async def test_no_stream_is_lost_with_its_replica(
    vllms, serve_gateway, http, cleanup, report, fault
):
    victim, survivor = vllms
    weir = await serve_gateway(gateway_config(vllms) + "\n        health: {stall_timeout: 4s}")
    kinds = [(api, variant(api, number)) for api in APIS for number in range(STREAMS)]
    readers, streams = await start_on(survivor, weir, http, cleanup, kinds)
    group = victim.process.pid
    if fault is signal.SIGTERM:
        victim.send_signal(fault)
    else:
        os.killpg(group, fault)
    try:
        resumed = await compare(readers, kinds, streams, weir)
    finally:
        if fault is signal.SIGSTOP:
            os.killpg(group, signal.SIGCONT)
        else:
            await victim.kill()
    report(f"{fault.name} under {len(kinds)} streams: {resumed} resumed, and all are as unbroken")
    assert len(resumed) == len(APIS)


def variant(api, number):
    as_agent = {"as_agent": True} if api == "messages" and number < STREAMS / 2 else {}
    return {"stop": NEVER * (number % 2)} | as_agent


@pytest.fixture
async def thinkers(tmp_path, cleanup):
    """Two servers with Qwen3's parsers, whose tokenizer has two spare tokens renamed as marks."""
    home = Path(subprocess.check_output([RIG / "install.sh"], text=True).strip())
    tokenizer = Path(shutil.copytree(home / "model", tmp_path / "tokenizer"))
    for file in tokenizer.glob("*token*.json"):
        text = file.read_text().replace("<jupyter_text>", "<think>")
        file.write_text(text.replace("<jupyter_code>", "</think>"))
    flags = ["--tokenizer", tokenizer, "--reasoning-parser", "qwen3"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"]
    servers = []
    for name in "ab":
        (tmp_path / name).mkdir()
        servers.append(RealVllm(tmp_path / name, flags, {"NOGPU_THINKING": str(THINKING_TOKENS)}))
        cleanup.push_async_callback(servers[-1].kill)
    await asyncio.gather(*(server.start() for server in servers))
    return servers


@pytest.mark.slow
async def test_reasoning_goes_on_and_so_does_the_text_after_it(
    thinkers, serve_gateway, http, cleanup, report
):
    """Streams are moved in their reasoning by a drain, and moved back in their text by SIGTERM."""
    first, second = thinkers
    weir = await serve_gateway(gateway_config(thinkers))
    tool = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}
    kinds = [
        (api, {"stop": stop}) for api in ("chat", "messages", "responses") for stop in ([], NEVER)
    ]
    kinds.append(("messages", {"as_agent": True, "tools": [tool]}))
    readers, streams = await start_on(second, weir, http, cleanup, kinds)
    await http.post(f"{weir.admin_url}/api/drain", json={"backend": first.url, "within_s": 0})
    await wait_until(lambda: all(reading.events > THINKING_TOKENS + 20 for reading, _ in streams))
    await http.post(f"{weir.admin_url}/api/undrain", json={"backend": first.url})
    second.send_signal(signal.SIGTERM)

    resumed = await compare(readers, kinds, streams, weir)
    report(f"a drain and SIGTERM under {len(kinds)} streams that reason: {resumed} resumed")
    assert all(len(reading.reasoning.split()) == THINKING_TOKENS for reading, _ in streams)
    assert resumed
