import logging
import random
import time
from dataclasses import replace

import msgspec
import pytest

from admission.controller import Controller
from admission.policy import Policy, Pool, Route, Slo, Tenant
from admission.request import Outcome, Request, Usage
from admission.signals import BackendInfo
from gateway.telemetry.decisions import new_decision
from gateway.telemetry.histogram import Histogram, quantiles_s
from gateway.telemetry.history import KEPT_POINTS, STEP_S, Point
from gateway.telemetry.hub import Telemetry
from gateway.telemetry.recent import Decisions
from gateway.telemetry.status import Finding, Severity
from gateway.telemetry.watch import log_changes

CHAT = Route("chat", {"main": 1}, slo=Slo(ttft_s=1.0, tpot_s=0.05))
POLICY = Policy({"main": Pool("main", (), 64, 2048)}, (CHAT,), {"search": Tenant("search")})


class Bench:
    """Real admission and telemetry on a virtual clock."""

    def __init__(self, policy=POLICY):
        self.controller = Controller(policy, seed=0)
        self.telemetry = Telemetry(self.controller, access_log=False)
        self.now = time.monotonic()
        backend = self.controller.add_backend("b", "main", self.now)
        info = BackendInfo(frozenset({"m"}), 8192, 1_000_000)
        self.controller.describe(backend, info)

    def start(self, **fields):
        ticket = self.controller.submit(Request(100, max_tokens=11, **fields), self.now)
        self.controller.dispatch(self.now)
        assert ticket.lease
        return ticket

    def serve(self, ttft_s, **fields):
        ticket = self.start(**fields)
        self.controller.first_token(ticket, self.now + ttft_s)
        self.now += ttft_s + 0.2
        self.controller.finish(ticket, Outcome.COMPLETED, self.now, Usage(11, 100, 11))
        self.telemetry.record(ticket, "id", 200)

    def step(self):
        self.now += STEP_S
        self.telemetry.step(self.now)
        return self.telemetry.history.window


def test_percentiles_are_within_five_percent_of_the_exact_ones():
    rng = random.Random(1)
    values = sorted(rng.lognormvariate(-1.5, 1.2) for _ in range(20_000))
    histogram = Histogram()
    for value in values:
        histogram.add(value)

    found = quantiles_s(histogram.counts, [0.5, 0.9, 0.99])

    assert found == pytest.approx([values[10_000], values[18_000], values[19_800]], rel=0.05)
    assert dict(histogram.buckets(0.01, 100))["0.4"] == sum(value <= 0.4 for value in values)


def test_the_window_counts_arrivals_and_judges_answers_by_their_targets():
    bench = Bench()
    for ttft_s in [0.1] * 8 + [2.0] * 2:
        bench.serve(ttft_s, tenant="search")
    bench.start(tenant="search")

    window = bench.step()

    chat = window.routes["chat"].traffic
    assert (chat.offered, chat.completed, chat.in_target) == (11, 10, 8)
    assert window.tenant("search") == chat
    assert window.pools["main"].traffic.in_target == 8
    p50, _, p99 = window.routes["chat"].latencies.ttft_s
    assert (p50, p99) == pytest.approx((0.1, 2.0), rel=0.11)
    assert window.pools["main"].latencies.tpot_s[0] == pytest.approx(0.02, rel=0.11)


def test_a_busy_window_is_ten_seconds_and_a_quiet_one_stretches_to_a_minute():
    bench = Bench()
    bench.serve(0.1)
    assert [bench.step().total.completed for _ in range(32)] == [1] * 30 + [0] * 2

    for _ in range(40):
        bench.serve(0.1)
    bench.step()
    for _ in range(4):
        window = bench.step()
    assert window.total.completed == 40
    assert window.seconds == pytest.approx(5 * STEP_S + 40 * 0.3)


def test_the_history_has_a_fixed_size_and_can_be_read_from_any_point():
    bench = Bench()
    for _ in range(KEPT_POINTS + 50):
        bench.step()
    history = bench.telemetry.history

    ids = [msgspec.json.decode(point, type=Point).id for point in history.points_after(0)]

    assert ids == list(range(51, KEPT_POINTS + 51))
    assert len(history.points_after(ids[-3])) == 2
    assert history.points_after(ids[-1]) == history.points_after(10**9) == []


def test_a_route_that_is_removed_and_added_again_starts_from_zero():
    bench = Bench()
    for _ in range(3):
        bench.serve(0.1)
    for _ in range(31):
        bench.step()
    bench.controller.set_policy(replace(POLICY, routes=(replace(CHAT, name="new"),)), bench.now)
    assert list(bench.step().routes) == ["new"]

    bench.controller.set_policy(POLICY, bench.now)
    bench.serve(0.1)

    assert bench.step().routes["chat"].traffic.completed == 1


def test_a_tenant_that_the_policy_does_not_name_gets_no_tally():
    bench = Bench()
    bench.telemetry.record_unadmitted(Outcome.FORBIDDEN, "id", 403, None, None, "/", "made-up")
    assert "made-up" not in bench.telemetry.tally.tenants


def test_a_notice_is_logged_when_it_appears_and_not_again(caplog):
    bench = Bench()
    with caplog.at_level(logging.WARNING):
        for _ in range(10):
            for _ in range(10):
                bench.now += 0.2
                bench.controller.limiter.limiting = True
            bench.telemetry.step(bench.now)

    assert [record.notice for record in caplog.records] == ["gateway_lag"]


def decision(request_id, outcome=Outcome.COMPLETED):
    return new_decision(outcome, request_id, 200, None, None, "/", None, "")


async def ids(decisions, text, problems_only=False, limit=100):
    matches = await decisions.search(text, problems_only, limit)
    return [each.request_id for each in matches.decisions]


async def test_a_problem_can_be_found_after_a_flood_of_successes():
    decisions = Decisions(kept=10)
    decisions.add(decision("old-shed", Outcome.OVERLOADED))
    for number in range(100):
        decisions.add(decision(f"ok-{number}"))
    decisions.add(decision("new-shed", Outcome.QUEUE_FULL))

    assert (
        await ids(decisions, "shed") == await ids(decisions, "", True) == ["new-shed", "old-shed"]
    )
    assert await ids(decisions, "overloaded") == ["old-shed"]
    assert await ids(decisions, "", limit=2) == ["new-shed", "ok-99"]
    assert len(await ids(decisions, "")) == 11


async def test_a_tenants_flood_of_refusals_pushes_out_only_its_own_decisions():
    decisions = Decisions(kept=30)
    for tenant, count in [("loud", 100), ("quiet", 5), (None, 100), ("loud", 100)]:
        for number in range(count):
            refusal = new_decision(
                Outcome.RATE_LIMITED, f"{number}", 429, None, None, "/", tenant, ""
            )
            decisions.add(refusal)

    assert await ids(decisions, "quiet", True) == list("43210")
    assert await ids(decisions, "", limit=1) == ["99"]
    assert len(await ids(decisions, "")) == 30


async def test_the_latest_decisions_are_kept_when_an_edge_names_more_tenants_than_fit():
    decisions = Decisions(kept=10)
    for number in map(str, range(30)):
        decisions.add(new_decision(Outcome.COMPLETED, number, 200, None, None, "/", number, ""))
    assert await ids(decisions, "") == [str(number) for number in range(29, 19, -1)]


@pytest.mark.parametrize(
    "text",
    [
        *("rate limited", "Rate_Limited", "127.0.0.1:8000", "http://127.0.0.1:8000", "429"),
        *("SEARCH", "tenant search", "llama", "retry-after 3 s", "1,471", "limited search", "why"),
    ],
)
async def test_search_finds_a_row_by_any_words_that_it_shows(text):
    decisions = Decisions()
    row = new_decision(Outcome.RATE_LIMITED, "it", 429, None, None, "/", "search", "This is why.")
    row.backend, row.model = "http://127.0.0.1:8000", "Llama-3"
    row.retry_after_ms, row.prompt_tokens = 2100.0, 1471
    decisions.add(row)
    decisions.add(decision("other"))
    assert await ids(decisions, text) == ["it"]


async def test_an_exact_id_comes_before_newer_near_ones_and_a_cut_list_says_so():
    decisions = Decisions()
    for number in range(200):
        decisions.add(decision(f"req-{number}"))
    matches = await decisions.search("req-1", False, 50)
    assert [each.request_id for each in matches.decisions[:2]] == ["req-1", "req-199"]
    assert (len(matches.decisions), matches.total) == (50, 111)


@pytest.mark.parametrize(
    ("queue_s", "ttft_s", "leaves_s", "abandoned"),
    [
        (None, None, 4.0, True),  # in the queue
        (0.0, None, 4.0, True),  # before any output
        (0.0, 2.0, 9.0, True),  # after output that was late
        (0.8, 0.9, 1.0, True),  # its timeout was all but spent in the queue
        (0.0, 0.1, 0.15, False),
        (0.3, 0.5, 4.0, False),
    ],
)
def test_a_client_that_was_kept_waiting_is_lost_and_one_that_read_enough_is_not(
    queue_s, ttft_s, leaves_s, abandoned
):
    bench = Bench()
    controller, began = bench.controller, bench.now
    ticket = controller.submit(Request(100, max_tokens=11), began)
    if queue_s is not None:
        controller.dispatch(began + queue_s)
    if ttft_s is not None:
        controller.first_token(ticket, began + ttft_s)
    controller.finish(ticket, Outcome.CANCELLED, began + leaves_s)
    bench.telemetry.record(ticket, "id", 499)

    traffic = bench.step().total
    assert (traffic.abandoned, traffic.lost, traffic.wanted) == (abandoned,) * 3


def test_a_call_that_needs_no_gpu_misses_no_target():
    bench = Bench()
    bench.telemetry.record_unadmitted(Outcome.COMPLETED, "id", 200, None, None, "/tokenize")
    assert bench.step().total.in_target == 1


def test_a_point_keeps_the_target_of_its_time_and_shows_a_quiet_routes_outage():
    bench = Bench()
    bench.serve(0.1)
    bench.step()
    bench.controller.set_policy(replace(POLICY, routes=(replace(CHAT, slo=Slo(3.0)),)), bench.now)
    for _ in range(5):
        window = bench.step()

    points = [
        msgspec.json.decode(each, type=Point) for each in bench.telemetry.history.points_after(0)
    ]
    first, last = points[0].routes["chat"], points[-1].routes["chat"]
    assert (first.slo.ttft_s, last.slo.ttft_s) == (1.0, 3.0)
    assert first.latencies and window.routes["chat"].latencies.ttft_s
    assert (last.latencies, last.in_target, points[-1].seconds) == (None, 0, 5 * STEP_S)


def test_tokens_are_counted_by_the_model_that_answered_and_no_client_names_one():
    bench = Bench()
    bench.controller.describe(bench.controller.backends["b"], BackendInfo(frozenset(), 8192, 10**6))
    bench.serve(0.1, tenant="search", model="made-up")
    bench.controller.describe(
        bench.controller.backends["b"], BackendInfo(frozenset("m"), 8192, 10**6)
    )
    bench.serve(0.1, tenant="search", model="m")
    bench.serve(0.1, tenant="search")

    tokens = bench.telemetry.tally.tenants["search"].tokens
    assert {model: (t.input, t.output) for model, t in tokens.items()} == {
        "": (100, 11),
        "m": (200, 22),
    }


def test_a_finding_is_logged_when_it_appears_or_worsens_and_when_it_is_over(caplog):
    def shedding(severity, percent):
        return [Finding(severity, f"Shedding {percent}%.", "Add replicas.", subject="pool chat")]

    logged = {}
    with caplog.at_level(logging.INFO):
        for findings in (
            shedding(Severity.WARNING, 3),
            shedding(Severity.WARNING, 7),
            shedding(Severity.CRITICAL, 40),
            [Finding(Severity.OK, "Fine.")],
        ):
            logged = log_changes(findings, logged)

    assert [(record.getMessage(), record.about) for record in caplog.records] == [
        ("Shedding 3%. Add replicas.", "pool chat"),
        ("Shedding 40%. Add replicas.", "pool chat"),
        ("no longer in the diagnosis", "pool chat"),
    ]


def test_client_text_is_clipped_and_always_encodable():
    assert len(msgspec.json.encode(decision("\ud800" + "x" * 100_000))) < 1000
