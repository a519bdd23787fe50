"""The work for one event does not grow with the fleet, the queue or the number of tenants."""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from admission import reporting
from admission.policy import Match, Tenant
from admission.request import Outcome, Request
from tests.admission.driver import Driver, info, policy, pool, route

pytestmark = pytest.mark.uncompiled


def fleet(size, **settings):
    return Driver(policy([pool(**settings)]), {f"main/{n}": info() for n in range(size)})


def calls_by_name(action):
    events = Counter()
    sys.setprofile(lambda frame, event, _: events.update([(event, frame.f_code.co_qualname)]))
    try:
        action()
    finally:
        sys.setprofile(None)
    return Counter({name: count for (event, name), count in events.items() if event == "call"})


def calls_in(action):
    """The Python calls that it makes: a measure of work that needs no clock."""
    return calls_by_name(action).total()


def lines_in(action):
    """The lines that it runs, which also counts each turn of a loop that calls nothing."""
    events, before = Counter(), sys.gettrace()

    def trace(frame, event, argument):
        events[event] += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return events["line"]


def test_an_arrival_costs_as_much_with_400_backends_as_with_40():
    counts = []
    for size in 40, 400:
        driver = fleet(size)
        assert driver.send().lease  # the first works out what is then kept
        counts.append(calls_in(driver.send))
    assert counts[1] < 1.2 * counts[0]


def test_a_round_costs_as_much_with_400_backends_as_with_40():
    counts = []
    for size in 40, 400:
        driver = fleet(size, slots=1)
        for _ in range(size + 1):
            driver.run()
        driver.wait(1)
        assert len(driver.running) == size
        driver.now += 1  # so that nothing cached still stands
        counts.append(calls_in(driver.dispatch))
    assert counts[1] < 1.2 * counts[0]


def nearly_full(size, tenants=()):
    """Each backend has room for a small request and none for a large one."""
    backends = {f"main/{n}": info(kv=20_000) for n in range(size)}
    driver = Driver(policy(tenants=tenants), backends)
    for name in backends:
        driver.run(13_000, backend=name, tenant=tenants[0].name if tenants else None)
        driver.wait(0.3)
    assert len(driver.running) == size
    return driver


def test_a_large_pool_judges_no_request_like_one_that_it_has_just_denied():
    driver = nearly_full(48)

    def pass_by():
        for number in range(30):
            ticket = driver.send(10_000 + number)
            assert ticket.waiting and ticket.denial.gate.name == "kv"
            driver.finish(ticket, Outcome.CANCELLED)

    assert calls_by_name(pass_by)["check_request"] == 48
    assert driver.send(500).lease


def test_a_large_pool_that_denies_a_tenant_over_its_share_still_takes_anothers_request():
    driver = nearly_full(17, [Tenant("heavy"), Tenant("light")])
    assert all(driver.send(2000, tenant="heavy").waiting for _ in range(3))
    assert driver.send(2000, tenant="light").lease


def test_an_event_at_one_backend_of_a_large_pool_looks_at_that_one_alone():
    driver = fleet(100, slots=1)
    tickets = [driver.send() for _ in range(110)]
    driver.wait(1)
    driver.dispatch()
    driver.controller.first_token(tickets[0], driver.now)
    assert calls_by_name(driver.dispatch)["closed"] == 1


def full_with_a_queue():
    """A hundred backends run one request each, and twenty more wait."""
    driver = fleet(100, slots=1)
    for _ in range(120):
        driver.run()
    driver.wait(1)
    return driver


def test_slots_freed_between_two_rounds_of_a_large_pool_are_all_filled_at_once():
    driver = full_with_a_queue()
    for ticket in driver.running[:5]:
        driver.controller.finish(ticket, Outcome.CANCELLED, driver.now)
    driver.dispatch()
    assert len(driver.started) == 105


def test_a_backend_of_a_large_fleet_remembers_as_much_as_its_cache_holds():
    prefixes, blocks = fleet(200).backend().prefixes, tuple(range(5000))
    prefixes.remember(blocks, 256 * len(blocks))
    assert prefixes.cached_blocks(blocks) == 1_000_000 // 256


def test_finding_a_prefix_costs_as_much_with_200_backends_as_with_40():
    counts, system = [], (1, 2, 3, 4)
    for size in 40, 200:
        driver = fleet(size)
        for backend in driver.controller.backends.values():
            backend.prefixes.remember(system, 1024)
        driver.backend("main/7").prefixes.remember((*system, 5), 1280)
        warmest = driver.controller.registry.pools["main"].whole.warmest
        request = Request(2048, prefix=(*system, 5, 6, 7, 8), prefix_tokens=2048)
        assert warmest(request) is driver.backend("main/7")
        counts.append(lines_in(partial(warmest, request)))
    assert counts[1] < 1.2 * counts[0]


def test_a_prefix_is_found_as_a_pool_grows_large_and_not_once_its_backend_has_left():
    driver = Driver(policy([pool(), pool("other")]))
    home, request = driver.backend(), Request(512, prefix=(1, 2), prefix_tokens=512)
    home.prefixes.remember(request.prefix, 512)
    pools = driver.controller.registry.pools
    for number in range(1, 20):
        driver.add(f"main/{number}", info())
        driver.add(f"other/{number}", info())
    assert pools["main"].whole.warmest(request) is home
    driver.controller.add_backend(home.name, "other", driver.now)
    assert pools["main"].whole.warmest(request) is None
    assert pools["other"].whole.warmest(request) is home


def test_load_is_level_across_a_large_fleet():
    driver = fleet(100)
    loads = Counter(driver.run().lease.backend for _ in range(1000))
    assert len(loads) == 100 and max(loads.values()) - min(loads.values()) <= 4


def test_a_slot_freed_anywhere_in_a_large_fleet_is_filled_at_once():
    driver = full_with_a_queue()
    for ticket in driver.running[:20]:
        driver.finish(ticket)
        assert driver.started[-1].lease.backend is ticket.lease.backend
    assert len(driver.started) == 120


def test_a_conversation_finds_its_backend_in_a_large_fleet():
    driver = fleet(300)
    homes = []
    for turn in range(1, 6):
        blocks = 16 * turn
        ticket = driver.run(256 * blocks, prefix=tuple(range(blocks)), prefix_tokens=256 * blocks)
        homes.append(ticket.lease.backend)
        driver.wait(1)
        driver.finish(ticket)
    assert len(set(homes)) == 1


def blocked_tenants(count, backends=None):
    """Each has a request waiting that is too large for the KV cache that is left."""
    tenants = [Tenant(f"t{n}") for n in range(count)]
    driver = Driver(policy(tenants=tenants), backends or {"main/0": info(kv=20_000)})
    assert driver.run(15_000, model="m").lease
    for tenant in tenants:
        assert driver.send(10_000, tenant=tenant.name, model="m").waiting
    return driver


def test_a_round_costs_as_much_with_1000_tenants_waiting_as_with_100():
    few, many = (calls_in(blocked_tenants(tenants).dispatch) for tenants in (100, 1000))
    assert many < 1.2 * few


def test_many_blocked_tenants_do_not_keep_a_request_from_another_models_backend():
    backends = {"main/0": info(kv=20_000), "main/1": info(models=["other"])}
    driver = blocked_tenants(100, backends)
    assert driver.send(20_000, tenant="t99", model="other").lease


def test_a_reload_routes_a_long_queue_again_in_slices_and_loses_nobody():
    driver = fleet(1, slots=1)
    tickets = [driver.run() for _ in range(500)]
    renamed = replace(driver.controller.policy, routes=(route("renamed"),))
    driver.controller.set_policy(renamed, driver.now)
    driver.dispatch()
    assert 0 < sum(ticket.route.name == "renamed" for ticket in tickets) <= 50
    assert driver.controller.wake_at == driver.now
    driver.finish(tickets.pop(), Outcome.CANCELLED)  # before its turn to be routed
    driver.wait(0)
    assert reporting.route_statuses(driver.controller, driver.now)[0].waiting == 498
    assert [driver.serve_one(0.01) for _ in tickets] == tickets


def test_a_long_queue_moves_to_a_standby_pool_in_slices():
    routes = [replace(route(), pools={"main": 1, "standby": 0})]
    driver = Driver(
        policy([pool(slots=1), pool("standby", slots=1)], routes),
        {"main/0": info(), "standby/0": info()},
    )
    tickets = [driver.run() for _ in range(200)]
    driver.controller.set_available(driver.backend(), False, driver.now)
    driver.dispatch()
    assert 0 < sum(ticket.pool == "standby" for ticket in tickets) <= 50
    driver.wait(0)
    assert {ticket.pool for ticket in tickets[1:]} == {"standby"}


def test_a_huge_request_that_the_backend_rejects_calls_for_no_replicas():
    demands = []
    for rejected in False, True:
        driver = fleet(1)
        driver.finish(driver.run())
        if rejected:
            driver.finish(driver.send(sequences=1_000_000), Outcome.REJECTED, output_tokens=0)
        driver.wait(1)
        demands.append(reporting.pool_statuses(driver.controller, driver.now)[0].demand_replicas)
    assert demands[1] == pytest.approx(demands[0], rel=0.01)


@pytest.mark.parametrize("max_wait_s", [0.0, None])
def test_a_rare_models_idle_backend_is_found_at_once_while_others_wait(max_wait_s):
    driver = fleet(100, slots=1)
    driver.add("main/rare", info(models=["rare"]))
    for _ in range(110):
        driver.run(model="m")
    driver.wait(1)
    for _ in range(10):
        ticket = driver.run(model="rare", max_wait_s=max_wait_s)
        assert ticket.lease
        driver.finish(ticket)


def test_a_conversation_finds_the_backend_that_it_borrowed_in_a_large_pool():
    driver = Driver(
        policy([pool(slots=1), pool("lender")], [route(borrow=("lender",))]),
        {"main/0": info()} | {f"lender/{n}": info() for n in range(100)},
    )
    driver.run()
    homes = set()
    for turn in range(1, 6):
        blocks = 16 * turn
        ticket = driver.run(256 * blocks, prefix=tuple(range(blocks)), prefix_tokens=256 * blocks)
        assert ticket.lease
        homes.add(ticket.lease.backend)
        driver.wait(1)
        driver.finish(ticket)
        driver.finish(driver.run())  # so that its own is not the backend last freed
    assert len(homes) == 1


def test_a_second_reload_between_slices_keeps_the_oldest_first():
    driver = fleet(1, slots=1)
    tickets = []
    for _ in range(120):
        tickets.append(driver.run())
        driver.wait(0.001)
    for name in "second", "third":
        driver.controller.set_policy(policy([pool(slots=1)], [route(name)]), driver.now)
        driver.dispatch()
    driver.finish(tickets[0])
    assert tickets[1].lease
    (status,) = reporting.route_statuses(driver.controller, driver.now)
    assert status.oldest_wait_s == driver.now - tickets[2].arrived_at


def test_a_reload_that_leaves_a_long_queue_no_route_ends_it_in_slices():
    driver = fleet(1, slots=1)
    tickets = [driver.run() for _ in range(200)]
    narrow = route(match=Match(paths=frozenset({"/other"})))
    driver.controller.set_policy(policy([pool(slots=1)], [narrow]), driver.now)
    driver.dispatch()
    assert 0 < sum(ticket.outcome is not None for ticket in tickets) <= 50
    driver.wait(0)
    assert {ticket.outcome for ticket in tickets[1:]} == {Outcome.NO_ROUTE}


def test_a_request_rejected_after_it_moved_hides_no_demand_in_the_pool_that_it_moved_to():
    demands = []
    for rejected in False, True:
        routes = [replace(route(), pools={"main": 1, "standby": 0})]
        driver = Driver(
            policy([pool(), pool("standby")], routes), {"main/0": info(), "standby/0": info()}
        )
        huge = driver.send(sequences=1_000_000) if rejected else None
        driver.controller.set_available(driver.backend(), False, driver.now)
        driver.finish(driver.run())
        if huge:
            assert driver.controller.retry(huge, driver.now)
            driver.dispatch()
            driver.finish(huge, Outcome.REJECTED, output_tokens=0)
        driver.wait(1)
        statuses = reporting.pool_statuses(driver.controller, driver.now)
        demands.append(statuses[1].demand_replicas)
    assert demands[1] == pytest.approx(demands[0], rel=0.01) and demands[0] > 0


def test_a_burst_for_a_rare_model_starts_as_fast_in_a_large_idle_pool_as_in_a_small_one():
    waits_s = []
    for size in 3, 400:
        driver = fleet(size)
        driver.add("main/rare", info(models=["rare"]))
        tickets = [driver.send(2000, 1000, model="rare", streaming=False) for _ in range(30)]
        driver.wait(5)
        assert all(ticket.lease for ticket in tickets)
        waits_s.append(max(ticket.queue_s for ticket in tickets))
    assert waits_s[1] == pytest.approx(waits_s[0], rel=0.05)
