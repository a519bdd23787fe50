from dataclasses import replace

import pytest

from admission.policy import Slo
from capacity.engine import Engine, EngineSettings, Sequence
from capacity.headroom import NO_HEADROOM, Headroom
from capacity.plan.check import check_pool
from capacity.plan.deployment import Deployment, EngineOptions, Layout
from capacity.plan.gpus import find_gpu
from capacity.plan.load import fixed_load, trace_load, workload_load
from capacity.plan.model_sources import load_model
from capacity.plan.pools import LongPoolOptions, recommend_pools
from capacity.plan.search import Question, search
from capacity.plan.shape import Shape
from capacity.plan.simulated import simulated_deployment, simulated_lane
from capacity.plan.steady_state import Limit, SteadyState
from capacity.step_model import StepModel
from capacity.traces import Trace
from capacity.workloads import Arrival, Schedule

LLAMA, H100 = load_model("llama-3.1-8b"), find_gpu("h100")
EXAMPLE = Question(LLAMA, H100, fixed_load(15, 2048, 256), Slo(tpot_s=0.05), NO_HEADROOM)
CHAT_SLO = Slo(ttft_s=0.4, tpot_s=0.04)


def capacity(shape, slo, model=LLAMA, gpu=H100, **options):
    deployment = Deployment(model, gpu, Layout(), EngineOptions(**options))
    return SteadyState(deployment, shape).capacity(slo)


def test_a_long_prompt_gets_what_the_decodes_leave_of_each_step():
    # A step takes as many seconds as it has prompt tokens.
    counter = StepModel(0, 1, 0, 0, 0, 0)
    engine = Engine(EngineSettings(async_scheduling=False), counter)
    for _ in range(100):
        engine.add(Sequence(1, 50))
    engine.start_step()
    engine.finish_step()
    engine.add(Sequence(5000, 10))
    chunks = []
    for _ in range(4):
        chunks.append(engine.start_step())
        engine.finish_step()
    assert chunks == [1948, 1948, 1104, 0]


def test_margins_take_8_to_6_4_and_then_4_8():
    headroom = Headroom()
    assert headroom.after_burst_margin(8) == pytest.approx(6.4)
    assert headroom.planned_rate(8, replicas=4) == pytest.approx(4.8)
    assert headroom.replicas_for(4 * 4.8, 8) == 4
    assert headroom.replicas_for(4 * 4.8 + 0.01, 8) == 5


def test_15_requests_a_second_need_two_h100s_without_margins():
    fleets = search(EXAMPLE).fleets
    best = fleets[0]
    assert (best.deployment.layout, best.replicas, best.gpus) == (Layout(), 2, 2)
    assert best.capacity.rate_rps == pytest.approx(10, rel=0.1)
    assert best.capacity.limited_by is Limit.TPOT
    assert [fleet.gpus for fleet in fleets] == sorted(fleet.gpus for fleet in fleets)


@pytest.mark.parametrize(
    ("lengths", "slo", "options", "limit"),
    [
        ((2048, 256), Slo(0.1, 0.05), {}, Limit.TTFT),
        ((2048, 256), Slo(1, 0.05), {"max_num_seqs": 16}, Limit.SLOTS),
        ((16000, 2000), Slo(), {}, Limit.KV),
        ((4000, 4), Slo(), {}, Limit.TOKEN_BUDGET),
    ],
)
def test_the_limit_that_binds_is_named(lengths, slo, options, limit):
    assert capacity(Shape.fixed(*lengths), slo, **options).limited_by is limit


def test_a_looser_target_never_lowers_capacity():
    found = [capacity(Shape.fixed(64, 64), Slo(tpot_s=ms / 1000)) for ms in (10, 20, 40, 80, 160)]
    rates = [round(each.rate_rps, 3) for each in found]
    assert rates == sorted(rates)
    assert found[-1].limited_by is Limit.THROUGHPUT


def test_the_engine_shows_the_tpot_that_the_formula_predicts():
    deployment, shape = Deployment(LLAMA, H100), Shape.fixed(1024, 128)
    point = SteadyState(deployment, shape).capacity(Slo(tpot_s=0.02)).point
    engine = Engine(*simulated_lane(deployment, point.sequences, shape.context_tokens))
    now, sent, first_at, tpots = 0.0, 0, {}, []
    while now < 30:
        while sent <= now * point.rate_rps:
            engine.add(Sequence(1024, 128))
            sent += 1
        now += engine.start_step()
        step = engine.finish_step()
        first_at.update(dict.fromkeys(step.first_tokens, now))
        tpots += [(now - first_at[sequence]) / 127 for sequence in step.finished]
    assert tpots[-1] == pytest.approx(0.02, rel=0.05)


def test_a_shared_prefix_saves_prefill_and_memory():
    plain, shared = Shape.fixed(8000, 200), Shape.fixed(8000, 200, prefix_tokens=7000)
    assert capacity(shared, CHAT_SLO).rate_rps > 2 * capacity(plain, CHAT_SLO).rate_rps
    assert capacity(shared, Slo()).point.sequences > 5 * capacity(plain, Slo()).point.sequences


def test_fp8_speeds_up_prefill_only_on_a_gpu_that_has_it():
    def speed_up(gpu):
        rates = [
            capacity(Shape.fixed(4000, 2), Slo(), model, find_gpu(gpu)).rate_rps
            for model in (load_model("llama-3.1-8b", "fp8"), LLAMA)
        ]
        return rates[0] / rates[1]

    assert speed_up("h100") > 1.4
    assert speed_up("a100") < 1.1


def test_a_mixture_of_experts_reads_more_of_its_weights_as_the_batch_grows():
    deployment = Deployment(load_model("qwen3-30b-a3b"), H100)
    state = SteadyState(deployment, Shape.fixed(16, 256))
    all_weights_s = deployment.weight_bytes / (H100.bandwidth_gb_s * 1e9)
    assert state.at_sequences(1).tpot_s < all_weights_s / 2
    assert state.at_sequences(128).tpot_s > all_weights_s


def test_a_model_too_large_for_a_node_gets_the_fewest_nodes_that_hold_it():
    answer = search(replace(EXAMPLE, model=load_model("deepseek-v3")))
    layouts = {fleet.deployment.layout for fleet in answer.fleets}
    assert {layout.gpus for layout in layouts} == {16}
    assert {Layout(tp=8, pp=2), Layout(ep=16)} <= layouts


def test_a_layout_must_hold_the_context_that_was_asked_for():
    small = replace(EXAMPLE, gpu=find_gpu("rtx-4090"), only=Layout())
    assert search(small).fleets
    answer = search(replace(small, options=EngineOptions(max_model_len=131_072)))
    assert not answer.fleets
    assert "cannot hold one request of 131,072" in answer.rejections[0].reason


def test_the_simulator_gets_the_fewest_gpus_that_can_batch():
    settings, speed = simulated_lane(simulated_deployment("llama-3.1-8b", "h100"), 64, 2048)
    batch = (512, 64, 64 * 2048, 512 * 256)
    assert speed.step_s(*batch) == pytest.approx(StepModel().step_s(*batch), rel=0.1)
    assert (settings.max_num_seqs, settings.max_num_batched_tokens) == (1024, 8192)
    assert simulated_deployment("llama-3.1-70b", "h100").layout == Layout(tp=4)


def test_a_trace_is_sized_for_its_busiest_60_seconds_wherever_they_fall():
    times = sorted([*range(0, 600, 10), *(95.05 + n / 10 for n in range(594))])
    trace = Trace(Schedule([Arrival(at_s, 100, 10) for at_s in times]), timed=True)
    assert trace_load(trace).rate_rps == pytest.approx(10)


def test_a_traces_prefix_is_cached_until_other_traffic_pushes_it_out():
    def cached_tokens(between):
        repeat = Arrival(0, 1024, 1, prefix=(1, 2))
        trace = Trace(Schedule([repeat, Arrival(0, between, 1), repeat], 256), timed=False)
        return trace_load(trace, rate_rps=1).shape.cached_tokens * 3

    assert cached_tokens(between=1000) == pytest.approx(512)
    assert cached_tokens(between=1_000_000) == 0


def pools_for(load, **changes):
    return recommend_pools(search(replace(EXAMPLE, load=load, **changes)), LongPoolOptions())


def test_only_mixed_traffic_gets_two_pools():
    short, long = pools_for(workload_load("mixed", 40), slo=CHAT_SLO)
    assert long.min_prompt_tokens == 4096
    assert long.answer.question.slo == Slo(5.0, 0.04)
    assert short.answer.question.load.rate_rps == pytest.approx(36, rel=0.05)
    assert len(pools_for(workload_load("chat", 40), slo=CHAT_SLO)) == 1


def test_the_simulator_fails_a_pick_with_no_margin_and_passes_a_roomy_one():
    slo = Slo(ttft_s=1.0, tpot_s=0.04)
    full_rps = capacity(Shape.fixed(4096, 128), slo).rate_rps
    (tight,) = pools_for(fixed_load(0.99 * full_rps, 4096, 128), slo=slo)
    check = check_pool(tight)
    assert not check.passed
    assert check.replicas_needed > tight.fleet.replicas

    (roomy,) = pools_for(fixed_load(0.2 * full_rps, 4096, 128), slo=slo)
    assert check_pool(roomy).passed


def test_a_recorded_request_costs_as_much_as_all_its_prompts_and_sequences():
    def capacity_rps(prompts, n):
        request = Arrival(0, 1000 * prompts, 200, prompts=prompts, sequences=prompts * n)
        load = trace_load(Trace(Schedule([request]), timed=False), rate_rps=1)
        return capacity(load.shape, Slo(tpot_s=0.04)).rate_rps

    single = capacity_rps(1, 1)
    assert capacity_rps(8, 1) == pytest.approx(single / 8)
    assert single / 8 < capacity_rps(1, 8) < single / 2  # their prompt is read only once
