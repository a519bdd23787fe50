"""Controllers that share a backend and a tenant, on a virtual clock."""

from dataclasses import replace

import pytest

from admission.cluster.allotment import ROUND_S
from admission.cluster.sync import ClusterSync
from admission.controller import Controller
from admission.placement import gates
from admission.policy import Policy, Pool, Route, Slo, Tenant
from admission.request import Outcome, Request
from admission.signals import BackendInfo, EngineLoad

KV_TOKENS = 30_000


class Gateways:
    def __init__(self, count=3, slots=300, **limits):
        self.now = 0.0
        self.reports = {}
        self.members = []
        self.unreadable, self.cut_off = set(), set()
        tenants = {"app": Tenant("app", **limits)}
        route = Route("all", {"main": 1}, slo=Slo(tpot_s=0.05), queue_timeout_s=3600)
        self.policy = Policy({"main": Pool("main", (), slots)}, (route,), tenants)
        for _ in range(count):
            self.add()
        self.run(3)

    def add(self):
        controller = Controller(self.policy, seed=0)
        sharing = ClusterSync(controller, f"g{len(self.members)}", on_sent=lambda: None)
        backend = controller.add_backend("b", "main", self.now)
        controller.describe(backend, BackendInfo(kv_cache_tokens=KV_TOKENS))
        self.members.append((controller, sharing))

    def run(self, seconds, in_contact=True):
        for _ in range(round(seconds / ROUND_S)):
            self.now += ROUND_S
            for controller, sharing in self.members:
                name = sharing.rebalancer.name
                report = sharing.report(self.now)
                if name in self.unreadable:
                    report = replace(report, tenants={})
                if in_contact and name not in self.cut_off:
                    others = {key: value for key, value in self.reports.items() if key != name}
                    unreadable = len(self.unreadable - {name})
                    sharing.hear(others, name in self.reports, self.now, unreadable)
                    self.reports[name] = report
                else:
                    sharing.lose_contact(self.now)
                controller.dispatch(self.now)

    def submit(self, gateway, prompt_tokens=10, max_tokens=100):
        controller, sharing = self.members[gateway]
        request = Request(prompt_tokens, max_tokens=max_tokens, streaming=False, tenant="app")
        ticket = controller.submit(request, self.now)
        controller.dispatch(self.now)
        sent = sharing.take_sent()
        for _, peer in self.members:
            if peer is not sharing:
                peer.apply_sent(sent, self.now)
        return ticket

    def accepted(self, gateway, count):
        tickets = [self.submit(gateway) for _ in range(count)]
        return sum(ticket.outcome is not Outcome.RATE_LIMITED for ticket in tickets)


def test_a_new_backend_takes_nothing_until_a_share_is_agreed():
    gateways = Gateways(2)
    gateways.add()
    ticket = gateways.submit(2)
    assert ticket.waiting
    gateways.run(3)
    assert ticket.lease


@pytest.mark.parametrize("split", [(20, 20, 20), (48, 6, 6), (60, 0, 0)])
def test_kv_is_filled_but_not_overfilled_whatever_the_split(split):
    gateways = Gateways()
    tickets = [gateways.submit(g, 1000) for g, count in enumerate(split) for _ in range(count)]
    gateways.run(10)
    held_tokens = 1100 * sum(ticket.lease is not None for ticket in tickets)
    assert 0.7 * KV_TOKENS < held_tokens <= KV_TOKENS


def test_a_request_larger_than_a_share_waits_for_the_room_that_peers_use():
    gateways = Gateways()
    first = gateways.submit(0, 20_000)
    gateways.run(1)
    second = gateways.submit(1, 20_000)
    gateways.run(10)
    assert first.lease
    assert second.denial.gate is gates.KV
    gateways.members[0][0].finish(first, Outcome.COMPLETED, gateways.now)
    gateways.run(1)
    assert second.lease


def test_a_peers_long_prompt_holds_ours_back_until_it_is_prefilled():
    gateways = Gateways()
    gateways.submit(0, 8000)
    ticket = gateways.submit(1)
    assert ticket.denial.gate is gates.TOKEN_BUDGET
    gateways.run(1)
    assert ticket.lease


def test_a_quota_overspent_on_several_gateways_at_once_is_repaid():
    gateways = Gateways(requests_per_minute=10)
    assert [gateways.accepted(gateway, 20) for gateway in range(3)] == [10, 10, 10]
    gateways.run(120)
    assert [gateways.accepted(gateway, 1) for gateway in range(3)] == [0, 0, 0]
    gateways.run(60)
    assert gateways.accepted(0, 20) in (9, 10)


def test_a_newcomer_counts_what_was_spent_once_and_not_once_for_each_peer():
    gateways = Gateways(requests_per_minute=20)
    gateways.accepted(0, 5)
    gateways.accepted(1, 5)
    gateways.run(0.4)
    gateways.add()
    gateways.run(0.4)
    assert gateways.accepted(3, 20) == 10


def test_out_of_contact_a_quota_is_divided_and_is_not_charged_again_on_return():
    gateways = Gateways(requests_per_minute=60)
    accepted = 0
    for _ in range(300):
        gateways.run(ROUND_S, in_contact=False)
        accepted += sum(gateways.accepted(gateway, 1) for gateway in range(3))
    assert accepted == pytest.approx(60 + 60, abs=9)  # a full bucket and a minute's refill
    gateways.run(5)
    assert gateways.accepted(0, 1) == 1


def test_out_of_contact_concurrency_is_divided():
    gateways = Gateways(max_concurrency=9)
    gateways.run(ROUND_S, in_contact=False)
    assert [gateways.accepted(gateway, 9) for gateway in range(3)] == [3, 3, 3]


def test_a_pool_is_full_by_the_demand_of_all_gateways_together():
    gateways = Gateways()
    pools = [controller.pools["main"] for controller, _ in gateways.members]
    for _ in range(round(20 / ROUND_S)):
        for gateway in range(3):
            gateways.submit(gateway, prompt_tokens=3000)
        gateways.run(ROUND_S)
    for controller, _ in gateways.members:
        backend = controller.backends["b"]  # with no size, judged by arrivals and not by KV held
        controller.describe(backend, replace(backend.info, kv_cache_tokens=None))
    gateways.run(1)
    assert all(pool.demand.replicas(gateways.now) < 0.6 for pool in pools)
    assert all(pool.demand.fills_pool(gateways.now) for pool in pools)


def test_a_peers_kv_use_is_not_taken_for_a_surcharge_on_our_own():
    """The gauges lag, so they can show the memory of requests that they no longer count."""
    gateways = Gateways(2)
    controller, _ = gateways.members[0]
    backend = controller.backends["b"]
    gateways.submit(0, prompt_tokens=2000, max_tokens=2000)
    for step in range(1, 6):
        gateways.run(1)
        load = EngineLoad(1, 0, 0.6, steps_total=100 * step)
        controller.observe_load(backend, load, gateways.now)
    assert backend.foreign_kv_tokens > 10_000 and not backend.calibration.surcharge


def test_gateways_that_cannot_read_each_other_divide_a_quota():
    gateways = Gateways(2, requests_per_minute=60)
    gateways.unreadable = {"g0", "g1"}
    accepted = 0
    for _ in range(300):
        gateways.run(ROUND_S)
        accepted += gateways.accepted(0, 1) + gateways.accepted(1, 1)
    assert accepted == pytest.approx(60 + 60, abs=6)

    gateways = Gateways(2, max_concurrency=8)
    gateways.unreadable = {"g0", "g1"}
    gateways.run(ROUND_S)
    assert [gateways.accepted(gateway, 8) for gateway in range(2)] == [4, 4]


@pytest.mark.parametrize("fault", ["cut off", "starts without Redis", "never has Redis"])
def test_gateways_that_cannot_hear_each_other_keep_to_the_slots_by_the_engines_gauges(fault):
    slots = 40
    gateways = Gateways(1 if fault == "never has Redis" else 2, slots)
    tickets, totals = [], []

    def saturate(seconds):
        """Each answer takes 4 s. Returns how many the engine held in each round."""
        for _ in range(round(seconds / ROUND_S)):
            now = gateways.now
            for index, (controller, _) in enumerate(gateways.members):
                if controller.pools["main"].waiting < 20:
                    tickets.extend((controller, gateways.submit(index)) for _ in range(3))
            for controller, ticket in tickets:
                if ticket.running and now - ticket.arrived_at - ticket.queue_s > 4:
                    controller.finish(ticket, Outcome.COMPLETED, now)
            tickets[:] = [each for each in tickets if each[1].outcome is None]
            gateways.run(ROUND_S)
            totals.append(sum(ticket.running for _, ticket in tickets))
            running = min(totals[-1], slots)
            load = EngineLoad(running, totals[-1] - running, 0.1, steps_total=10 * len(totals))
            for controller, _ in gateways.members:
                controller.observe_load(controller.backends["b"], load, gateways.now)
        return totals[-round(seconds / ROUND_S) :]

    assert max(saturate(10)) == slots
    if fault != "cut off":
        gateways.add()
    gateways.cut_off = {"g0"} if fault == "cut off" else {"g0", "g1", "g2"}
    held = saturate(20)
    assert max(held) <= slots + 1 and sum(held) / len(held) > 0.95 * slots
