"""The search for engine limits, in virtual time."""

import contextlib
from dataclasses import replace

import pytest

from admission.policy import Slo
from capacity.bench.sweep import Ladder
from capacity.bench.targets import Targets
from capacity.engine import EngineSettings
from capacity.step_model import StepModel
from capacity.traffic import Traffic, from_lengths
from capacity.tune.search import EngineError, EngineLimits, Findings, Search, grid, ranked
from capacity.tune.simulated import SimulatedEngine
from capacity.workloads import Arrival, Schedule
from gateway.cli.commands.capacity_flags import HardwareFlags
from gateway.cli.commands.tune import simulated_engine

ENGINE = SimulatedEngine(EngineSettings(), StepModel(), Targets(Slo(0.3, 0.025), Slo(5), 4096))
SOURCE = replace(from_lengths(1024, 24, 0), duration_s=6, warm_up_s=1)


def search_with(start=ENGINE.start, findings=None):
    return Search(SOURCE, Ladder(20, 1), start, findings or Findings(), burst_requests=200)


@pytest.mark.parametrize("hardware", [HardwareFlags(), HardwareFlags("llama-3.1-8b", "l4")])
async def test_a_larger_budget_leaves_less_for_the_kv_cache(hardware):
    engine = simulated_engine(hardware, SOURCE, ENGINE.targets)
    small, large = (engine.settings_at(EngineLimits(64, budget)) for budget in (512, 8192))
    assert small.kv_cache_tokens - large.kv_cache_tokens > 4000
    trial = await search_with(engine.start).run(EngineLimits(64, 1_000_000))
    assert "no memory for the KV cache" in trial.error


async def test_slo_capacity_picks_another_winner_than_raw_throughput():
    search = search_with()
    few, small, large = [
        await search.run(EngineLimits(*pair)) for pair in [(2, 2048), (64, 512), (64, 8192)]
    ]
    assert few.capacity.broke_first.target == "ttft"
    assert large.capacity.broke_first.target == "tpot"
    assert large.raw_rps > small.raw_rps > few.raw_rps
    assert ranked(search.findings.trials)[0] is small
    assert all(trial.at(search.findings.reference_rps) for trial in (few, small, large))


async def test_raw_throughput_is_that_of_a_full_engine():
    trial = await search_with().run(EngineLimits(1, 2048))
    speed = StepModel()
    one_request_s = speed.gpu_time_s(1024, 24) + 24 * speed.base_s
    assert trial.raw_rps == pytest.approx(1 / one_request_s, rel=0.06)


def test_a_larger_budget_trades_token_gaps_for_a_long_prompts_ttft():
    traffic = Traffic(Schedule([Arrival(0, 100, 200), Arrival(0.1, 16_000, 5)]), 0, 1)
    small, large = (
        ENGINE.play(EngineLimits(64, budget), 1, traffic)[0].groups for budget in (512, 8192)
    )
    assert large["long"].ttft_s.p50 < small["long"].ttft_s.p50
    assert small["short"].max_itl_s.p50 < 0.03
    assert large["short"].max_itl_s.p50 > StepModel().step_s(8000, 1, 0, 0)


async def test_a_search_that_is_cut_off_repeats_no_run_and_ends_the_same():
    played = []

    @contextlib.asynccontextmanager
    async def dies_once(limits):
        async def play(rate_rps, traffic):
            played.append(rate_rps)
            if len(played) == 3:
                raise EngineError("out of memory")
            return ENGINE.play(limits, rate_rps, traffic)

        yield play

    search, limits = search_with(dies_once), EngineLimits(64, 2048)
    assert (await search.run(limits)).error == "out of memory"
    assert not ranked(search.findings.trials)
    resumed = await search.run(limits)
    assert resumed == await search_with().run(limits)
    assert len(played) == len(set(played)) + 1


async def test_a_pair_that_vllm_refuses_is_rejected_without_a_start():
    trial = await search_with(start=None).run(EngineLimits(512, 256))
    assert "at least max_num_seqs" in trial.error


def test_the_grid_starts_in_its_middle_and_holds_every_pair_once():
    pairs = grid([1, 2, 3], [10, 20, 30])
    assert (pairs[0], len(pairs), len(set(pairs))) == ((2, 20), 9, 9)
