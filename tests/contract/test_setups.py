"""Told only its targets, Weir keeps them at about twice capacity, however vLLM is set up."""

import asyncio
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest

from admission.policy import Slo
from capacity.bench.bodies import OutputLength
from capacity.bench.player import Player
from capacity.bench.server import BenchClient, meet
from capacity.bench.targets import Targets
from capacity.traffic import Traffic
from capacity.workloads import Group, Lengths, blend
from tests.contract.real_vllm import MODEL, RealVllm, contract

pytestmark = [*contract, pytest.mark.slow]

LONG_FROM_TOKENS = 4096
QUIET_S = 3  # at the start, for the requests beside the load
ROOMY = "--max-num-seqs 256 --max-model-len 32768"
H100_KV_BLOCKS = 27_688
ADAPTER = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}

PROMPTS = Group("prompts", Lengths(1500, 0.3, most=3000), Lengths(100, 0.3))
SMALL_CHAT = Group("small", Lengths(100, 0.3), Lengths(60, 0.3))
ANSWERS = Group("answers", Lengths(400), Lengths(300))
CHAT = Group("chat", Lengths(500, 0.7, most=3000), Lengths(100, 0.5))
DOCUMENTS = Group("documents", Lengths(9000, 0.3, 5500, 20_000), Lengths(150, 0.4))


def two_adapters(http, url):
    """A batch takes one adapter, so the second must wait for the first."""
    for model in "a", "b":
        yield http.post(f"{url}/v1/completions", json=long_stream(model, prompt="Hi"))


def hidden_thinking(http, url):
    """Until these end, the gateway sees no token of them."""
    for word in " red", " green":
        body = long_stream(MODEL, input=word * 2600, include_reasoning=False)
        yield http.post(f"{url}/v1/responses", json=body | {"max_output_tokens": 400})


def nothing(http, url):
    return ()


def long_stream(model, **fields):
    return {"model": model, "stream": True, "max_tokens": 60, **fields}


@dataclass(frozen=True)
class Setup:
    """Times and rates are real, on a GPU that is so many times slower than an H100."""

    name: str
    flags: str = ""
    env: dict = field(default_factory=dict)
    slowdown: float = 4
    traffic: dict = field(default_factory=lambda: {PROMPTS: 1})
    rate_rps: float = 8
    slo: Slo = Slo(2, 0.07)  # noqa: RUF009 (a tuple)
    least_rps: float = 2.5  # about two thirds of the goodput, so that shedding all is no way out
    least_running: int = 0
    warm_up_s: float = 20
    window_s: float = 35
    beside: Callable = nothing  # requests that are sent first, and must be answered


SETUPS = [
    Setup("four API servers", "--api-server-count 4"),
    Setup("a long-prefill threshold", "--long-prefill-token-threshold 512"),
    Setup("a prefill interval", "--prefill-schedule-interval 4"),
    Setup(
        "speculative decoding",
        '--speculative-config {"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}',
        slo=Slo(2, 0.04),
    ),
    Setup("two adapters", "--enable-lora --lora-modules a=ADAPTER b=ADAPTER", beside=two_adapters),
    Setup("hidden thinking", "--reasoning-parser olmo3", beside=hidden_thinking),
    Setup(
        "sliding windows",
        env={"NOGPU_WINDOW": "1024", "NOGPU_KV_BLOCKS": "6000"},
        traffic={ANSWERS: 1},
        rate_rps=5,
        slo=Slo(2, 0.16),
        least_rps=1.3,
    ),
    Setup(
        "16 slots and a budget of 512",
        "--max-num-seqs 16 --max-num-batched-tokens 512",
        traffic={SMALL_CHAT: 1},
        rate_rps=16,
        slo=Slo(1, 0.16),
        least_rps=5,
    ),
    Setup(
        "1,024 slots and a budget of 8,192",
        "--max-num-seqs 1024 --max-num-batched-tokens 8192",
        slowdown=16,
        traffic={SMALL_CHAT: 1},
        rate_rps=20,
        slo=Slo(4, 0.64),
        least_rps=6,
        least_running=280,
        warm_up_s=30,
        window_s=20,
    ),
    Setup(
        "chat and documents",
        traffic={CHAT: 0.85, DOCUMENTS: 0.15},
        rate_rps=6,
        slo=Slo(2, 0.16),
        least_rps=2.8,
    ),
]


def config(url, targets):
    def slo(of):
        return f"{{ttft: {of.ttft_s}s, tpot: {of.tpot_s}s}}"

    long = f"{{min_prompt_tokens: {LONG_FROM_TOKENS}}}"
    return f"""
        pools: {{main: {url}}}
        routes:
          - {{name: long, match: {long}, slo: {slo(targets.long)}}}
          - {{name: short, slo: {slo(targets.short)}}}
    """


@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup.name)
async def test_targets_are_kept(setup, serve_gateway, http, cleanup, tmp_path, report):
    (tmp_path / "adapter_config.json").write_text(json.dumps(ADAPTER))
    flags = f"{ROOMY} {setup.flags}".replace("ADAPTER", str(tmp_path)).split()
    gpu = {"NOGPU_SLOWDOWN": str(setup.slowdown), "NOGPU_KV_BLOCKS": str(H100_KV_BLOCKS)}
    server = RealVllm(tmp_path, flags, gpu | setup.env)
    cleanup.push_async_callback(server.kill)
    await server.start()
    direct = BenchClient(server.url, MODEL, output_length=OutputLength.HIDDEN)
    wording = await meet(direct)  # not through the gateway, which starts having learned nothing

    documents_slo = Slo(12 * setup.slo.ttft_s, setup.slo.tpot_s)
    targets = Targets(setup.slo, documents_slo, LONG_FROM_TOKENS)
    weir = await serve_gateway(config(server.url, targets))
    end_s = setup.warm_up_s + setup.window_s
    schedule = blend(setup.traffic, setup.rate_rps, end_s + 10, seed=1).between(QUIET_S, math.inf)
    player = Player(
        replace(direct, url=weir.url), wording, Traffic(schedule, setup.warm_up_s, end_s), targets
    )
    http.timeout = 300
    beside = [asyncio.create_task(call) for call in setup.beside(http, weir.url)]
    measurement, running = await server.sample_during(
        player.play(setup.rate_rps), "num_requests_running", interval_s=2
    )

    total, preemptions = measurement.total, await server.read("num_preemptions_total")
    report(
        f"{total.kept:.1%} of {total.served} answers in target, {total.goodput_rps:.1f} of "
        f"{setup.rate_rps:g} req/s, {max(running):.0f} at once, {preemptions:.0f} preemptions"
    )
    assert total.kept >= 0.95 and preemptions == 0 and total.failed == 0
    assert total.goodput_rps >= setup.least_rps and max(running) >= setup.least_running
    assert all(reply.status_code == 200 for reply in await asyncio.gather(*beside))
