"""Agents that name no session, with three times more of them than one replica's cache holds."""

from dataclasses import replace
from functools import cache

import pytest

from admission import reporting
from admission.policy import Match, Slo, Tenant, TokenRange
from admission.request import Event, Outcome
from capacity.engine import EngineSettings
from capacity.sessions import dealt_to_agents
from capacity.simulation.fleet import ReplicaSpec
from capacity.simulation.rivals import Rival, run_rival
from capacity.simulation.run import Scenario, Simulation
from capacity.simulation.weir import Weir, judge_by_route
from capacity.workloads import WORKLOADS, Arrival, Schedule, sessions
from tests.admission.driver import policy, route
from tests.admission.simulated import NO_LIMITS

KV_TOKENS = 160_000
ENGINE = EngineSettings(kv_cache_tokens=KV_TOKENS)
AGENTS = 24
WINDOW_S = (40, 140)
CHAT_ROUTE = route("chat", match=Match(TokenRange(most=4096)), slo=Slo(0.4, 0.04))


def agents(count=AGENTS, seed=1, **fields):
    return dealt_to_agents(sessions(count, 120, seed), count, 10).with_all(**fields)


def play(schedule, routes=None, tenants=(), window_s=WINDOW_S, watch=None, count=1, **engine):
    """`watch` is given the controller and the time, every second of the window."""
    rules = policy([NO_LIMITS], routes, tenants)
    replicas = (ReplicaSpec("main", replace(ENGINE, **engine)),) * count
    scenario = Scenario(replicas, schedule, judge_by_route(rules, replicas), *window_s, 1)
    simulation = Simulation(scenario)
    weir = Weir(simulation, rules)
    for at_s in range(*window_s) if watch else ():
        simulation.clock.at(at_s, watch, weir.controller, at_s)
    return simulation.run(weir)


@cache
def overloaded():
    seen = []

    def watch(controller, now):
        (held,), (pool,) = (
            read(controller, now)
            for read in (reporting.working_set_statuses, reporting.pool_statuses)
        )
        seen.append((held, pool, list(reporting.backlogs(controller, now))))

    return play(agents(), watch=watch), seen


def turns_per_s(scenario, cap):
    return run_rival(scenario, Rival(sticky=True, max_sessions=cap)).total.served_rps


def test_the_cache_does_not_thrash_and_no_session_is_lost():
    run, _ = overloaded()
    assert run.cache_hit_rate > 0.85 and run.total.sessions.lost == 0
    assert run.total.served_rps > 2 * turns_per_s(run.scenario, None)
    assert run.total.served_rps > 0.95 * max(turns_per_s(run.scenario, n) for n in (7, 8, 9))


def test_it_is_new_sessions_that_wait():
    card = overloaded()[0].total.sessions
    assert card.returning_waits.p50_s < 0.2 and card.new_waits.p50_s > 10


def test_the_statuses_show_held_and_waiting_sessions_and_ask_for_replicas():
    for held, pool, (backlog,) in overloaded()[1][::10]:
        assert 5 <= held.running + held.idle <= 12
        assert 0.5 * KV_TOKENS < held.tokens < 1.1 * held.cache_tokens
        assert held.recomputed_share < 0.2
        assert backlog.waiting >= pool.sessions_waiting >= 8
        assert backlog.denial.gate.name == "sessions"
        assert 1.8 < pool.demand_replicas < 4


def test_agents_that_fit_do_not_wait():
    card = play(agents(5), window_s=(0, 60)).total.sessions
    assert card.new_waits.longest_s < 1.5 and card.returning_waits.longest_s < 1


def test_an_offload_tier_holds_the_sessions_whose_tools_are_slow():
    def slower(first):
        turns = [replace(turn, pause_s=6 * turn.pause_s) for turn in first.later_turns]
        return replace(first, later_turns=tuple(turns))

    schedule = replace(agents(), arrivals=list(map(slower, agents().arrivals)))
    run = play(schedule, offload_tokens=3 * KV_TOKENS, window_s=(40, 100))
    assert run.cache_hit_rate > 0.85 and run.total.sessions.lost == 0
    assert run.total.served_rps > 1.4 * turns_per_s(run.scenario, 8)  # which the GPU's would hold


def test_chat_keeps_its_targets_beside_agents():
    chat = WORKLOADS["chat"](2.5, 170, 1)  # a fifth of the requests
    routes = [CHAT_ROUTE, route("agents")]
    run = play(agents(2 * AGENTS).merged(chat), routes, window_s=(40, 110), count=2)
    assert run.groups["chat"].attainment >= 0.97
    assert run.total.sessions.lost == 0 and run.cache_hit_rate > 0.75


def test_tenants_share_the_cache_by_weight_however_many_agents_each_brings():
    schedule = agents(10, tenant="few").merged(agents(24, seed=2, tenant="many"))
    run = play(schedule, tenants=[Tenant("few", 3), Tenant("many")])
    served = [each.arrival.tenant for each in run.results if each.output_tokens]
    assert served.count("few") / len(served) == pytest.approx(3 / 4, abs=0.12)
    assert run.total.sessions.lost == 0


def test_a_large_session_does_not_starve():
    def larger(turn):
        prefix = (*range(1, 60_000 // schedule.hash_tokens + 1), *turn.prefix)
        return replace(turn, prompt_tokens=turn.prompt_tokens + 60_000, prefix=prefix)

    schedule = agents()
    large = replace(sessions(14, 5, 3).arrivals[0].with_each_turn(larger), at_s=45)
    run = play(schedule.merged(Schedule([large])))
    turns = [each for each in run.results if each.arrival.prompt_tokens > 60_000]
    assert len(turns) >= 3 and all(each.output_tokens for each in turns)


def test_room_held_for_the_departed_lapses():
    """The first agents stop without a word, each after its last session. Others are waiting."""
    first = dealt_to_agents(sessions(14, 16, 1), 8, 1)
    results = play(first, window_s=(0, 200)).results
    gone_s = round(max(each.arrival.at_s + each.total_s for each in results))
    others = Schedule([replace(each, at_s=gone_s) for each in agents(seed=2).arrivals])
    window_s = gone_s, gone_s + 30
    after, on_an_empty_fleet = (play(s, window_s=window_s) for s in (first.merged(others), others))
    assert after.total.served > 0.9 * on_an_empty_fleet.total.served


def test_one_off_requests_hold_nothing():
    """They share a system prompt, as the turns of a session do."""
    system = tuple(range(1, 9))
    arrivals = [
        Arrival(n / 4, 6000, 20, prefix=(*system, *range(100 * n + 100, 100 * n + 103)))
        for n in range(160)
    ]
    held = []
    run = play(
        Schedule(arrivals, hash_tokens=512),
        window_s=(1, 40),
        watch=lambda controller, now: held.extend(reporting.working_set_statuses(controller, now)),
    )
    assert run.total.served == run.total.offered
    assert {(each.tokens, each.idle) for each in held} == {(0, 0)}


def test_a_resumed_turn_goes_ahead_of_the_sessions_that_wait():
    rules = policy([NO_LIMITS])
    replicas = (ReplicaSpec("main", EngineSettings(kv_cache_tokens=KV_TOKENS)),) * 2
    scenario = Scenario(replicas, agents(2 * AGENTS), judge_by_route(rules, replicas), 40, 70, 1)
    simulation = Simulation(scenario)
    weir = Weir(simulation, rules)
    controller, moved, granted = weir.controller, [], []

    def cut():
        call = next(c for c in simulation.replicas[0].calls if c.opened)
        assert controller.sessions.waiting_in("main")
        avoid = frozenset({call.replica.name})
        assert controller.move(call.ticket, 50, call.ticket.work.pause(), avoid)
        moved.append(call.ticket)
        controller.subscribe(Event.GRANT, lambda each: granted.append((each, each.lease.backend)))
        weir.dispatch()

    simulation.clock.at(50, cut)
    simulation.run(weir)
    (ticket,) = moved
    assert next(each for each, backend in granted if backend.name == "main-1") is ticket
    assert ticket.outcome is Outcome.COMPLETED and ticket.lease.granted_at < 52


def test_turns_stay_in_target_when_it_is_compute_that_is_short():
    """A replayed trace sends each turn whatever became of the last, so nothing slows it down."""
    routes = [CHAT_ROUTE, route("agents", slo=Slo(5, 0.04))]
    schedule = WORKLOADS["agents"](12, 70, 2)
    run = play(schedule, routes, window_s=(20, 60), kv_cache_tokens=440_000)
    assert run.total.shed and run.total.kept > 0.93 and run.total.goodput_rps > 8


def test_evicted_histories_are_not_taken_for_a_speed_that_wanders():
    aims = []

    def watch(controller, now):
        aims.append(controller.backends["main-0"].latency.steadiness.aim)

    play(agents(seed=3), window_s=(20, 80), watch=watch)
    assert min(aims) == 1
