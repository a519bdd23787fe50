"""Engines that the gateway is told nothing of, and whose work is not what it seems."""

import random
from dataclasses import replace

import pytest

from admission.policy import Match, Pool, Slo, TokenRange
from admission.signals import EngineLoad
from capacity.engine import EngineSettings
from capacity.simulation import weir
from capacity.simulation.fleet import ReplicaSpec
from capacity.step_model import StepModel
from capacity.workloads import WORKLOADS, Arrival, Group, Lengths, Schedule
from tests.admission.driver import route
from tests.admission.simulated import REPLICA, simulate, traffic

SMALL_CHATS = Group("chat", Lengths(150, 0.5), Lengths(300, 0.4))
LOOSE = Slo(1.0, 0.1)  # which 1,024 sequences of these keep


def engine(slots, budget):
    return replace(REPLICA, settings=EngineSettings(slots, budget))


@pytest.mark.parametrize(
    ("slots", "budget", "rate_rps"), [(64, 512, 40), (256, 2048, 55), (1024, 8192, 60)]
)
def test_untold_limits_cost_nothing_after_a_minute(slots, budget, rate_rps):
    schedule = traffic(rate_rps, 125, group=SMALL_CHATS)
    (untold, controller, _), (told, _, _) = (
        simulate(schedule, [engine(slots, budget)], LOOSE, (60, 120), pool=pool)
        for pool in (Pool("main", ()), Pool("main", (), slots, budget))
    )
    assert told.total.shed > 0
    assert untold.total.kept > 0.97
    assert untold.total.goodput_rps > 0.97 * told.total.goodput_rps
    assert controller.backends["main-0"].whole_slots == pytest.approx(slots, rel=0.13)


def test_documents_do_not_fill_the_backlog_of_an_engine_with_a_small_untold_budget():
    chat = route("chat", match=Match(TokenRange(most=4096)), slo=Slo(0.4, 0.04))
    routes = [chat, route("documents", slo=Slo(5, 0.04))]
    schedule = WORKLOADS["mixed"](18, 130, 1)
    untold, told = (
        simulate(schedule, [engine(64, 512)], window_s=(60, 120), routes=routes, pool=pool)[0]
        for pool in (Pool("main", ()), Pool("main", (), 64, 512))
    )
    assert untold.total.goodput_rps > 0.85 * told.total.goodput_rps  # a minute is a noisy sample


@pytest.mark.parametrize("budget", [512, 2048, 8192])
def test_the_token_budget_is_found(budget):
    documents = Group("documents", Lengths(9000, 0.4, most=30_000), Lengths(200, 0.3))
    schedule = traffic(3, 65, group=documents)
    _, controller, _ = simulate(schedule, [engine(256, budget)], Slo(3, 0.1), (40, 60))
    assert controller.backends["main-0"].budget_tokens == pytest.approx(budget, rel=0.25)


@pytest.mark.parametrize(
    "announced",
    [{"max_tokens": 1000, "min_tokens": 1000}, {"max_tokens": 1000}],
    ids=["by min_tokens", "by an unusual max_tokens"],
)
def test_long_answers_that_announce_themselves_preempt_nothing(announced):
    assert short_answers_then_long({"max_tokens": 16}, announced).preemptions == 0


def test_min_tokens_is_heeded_under_the_usual_max_tokens():
    usual = {"max_tokens": 1000}
    assert short_answers_then_long(usual, usual | {"min_tokens": 1000}).preemptions == 0


def test_answers_that_grow_long_unannounced_are_followed_at_once():
    usual = {"max_tokens": 1000}
    assert short_answers_then_long(usual, usual, gap_s=0.05).preemptions == 0


def short_answers_then_long(first, then, gap_s=0.0):
    short = [Arrival(n / 50, 50, 10, **first) for n in range(600)]
    long = [Arrival(13 + n * gap_s, 50, 1000, **then) for n in range(80)]
    replica = replace(REPLICA, settings=EngineSettings(kv_cache_tokens=20_000))
    run, _, _ = simulate(Schedule(short + long), [replica], Slo(), (13, 60))
    assert run.total.served >= 50
    return run


def test_targets_hold_under_speculative_decoding():
    """Each step gives a stream three tokens in one event, so a token has a third of a step."""
    speed = StepModel()
    replica = replace(
        engine(256, 2048 // 3), tokens_per_event=3, speed=replace(speed, base_s=speed.base_s / 3)
    )

    def count_as_vllm_does(simulation, _):
        by_token = simulation.replicas[0].load

        def load():
            counts = by_token()
            drafted = counts.generated_tokens_total * 2 / 3
            return replace(
                counts, steps_total=counts.steps_total // 3, accepted_tokens_total=drafted
            )

        simulation.replicas[0].load = load

    run, _, _ = simulate(traffic(40), [replica], Slo(0.4, 0.02), before=count_as_vllm_does)
    assert run.total.kept > 0.95 and run.total.work > 0.9 * (1 - 6.65 / 3 / 20)


def test_targets_hold_with_gauges_and_no_counters():
    def report_as_sglang_does(simulation, _):
        whole = simulation.replicas[0].load

        def load():
            counts = whole()
            return EngineLoad(counts.running, counts.waiting, counts.kv_usage)

        simulation.replicas[0].load = load

    run, _, _ = simulate(traffic(), before=report_as_sglang_does)
    assert run.total.kept > 0.95 and run.total.work > 0.7


@pytest.fixture
def size_as(monkeypatch):
    """Makes the gateway's estimate of every prompt this many tokens."""
    true = weir._request
    return lambda tokens: monkeypatch.setattr(
        weir, "_request", lambda *given: replace(true(*given), prompt_tokens=tokens)
    )


def test_targets_hold_when_images_are_of_any_size(size_as):
    """An image counts for a fixed number of tokens, whatever the model makes of it."""
    rng = random.Random(1)
    schedule = traffic(group=Group("images", Lengths(100), Lengths(120, 0.5)))
    arrivals = [replace(each, prompt_tokens=rng.randint(300, 4000)) for each in schedule.arrivals]

    size_as(1100)
    run, _, _ = simulate(Schedule(arrivals), slo=Slo(0.6, 0.04))
    assert run.total.kept > 0.95 and run.total.work > 0.7


@pytest.mark.parametrize("gap_s", [0.003, 0.04])
@pytest.mark.parametrize("slowdown", [1, 3, 6])
@pytest.mark.parametrize("estimate", [230, 250])
def test_a_burst_of_prompts_that_are_all_underestimated_preempts_nothing(
    estimate, slowdown, gap_s, size_as
):
    size_as(estimate)
    burst = Schedule([Arrival(1 + n * gap_s, 280, 250, max_tokens=250) for n in range(30)])
    replica = ReplicaSpec("main", EngineSettings(32, 2048, 8192), StepModel().scaled(slowdown))
    run, _, _ = simulate(burst, [replica], Slo(), (0, 60))
    assert run.total.served == 30 and run.preemptions == 0
