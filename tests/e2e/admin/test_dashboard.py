"""The dashboard in real Chromium, against a live gateway."""

import asyncio
import math
import re

import pytest
from playwright.async_api import expect
from rich.console import Console

from admission.request import Event
from gateway.admin.terminal import render_status
from gateway.config.load import settings_from_text
from gateway.telemetry.snapshot import take_snapshot
from tests.browser import browser_page, cell, expect_agreement, tile
from tests.harness import chat, free_port, metric, wait_until, with_addresses
from tests.redis_server import RedisServer

MARKUP = "<img/src=x/onerror=alert(1)><b>bold</b>"
TOKEN = "a-long-enough-admin-token"
KEY = "a-long-enough-tenant-key"
QUICK_POLLS = """{
    const later = setTimeout;
    window.setTimeout = (call, ms) => later(call, Math.min(ms, 300));
}"""
LEGEND_AND_TOTAL_AGREE = """() => {
    const [legend, total] = ["#load-chart [data-key=offered] b", "#totals [data-key=offered] b"]
        .map((selector) => document.querySelector(selector).textContent);
    return legend === total && Number(total) > 0;
}"""
DRAIN_BUTTON_TOP = "document.querySelector('td.action').getBoundingClientRect().top + scrollY"


@pytest.fixture(autouse=True)
def patient_window(monkeypatch):
    """Steps come quickly, and no request leaves the window however slow the machine is."""
    monkeypatch.setattr("gateway.telemetry.hub.STEP_S", 0.25)
    monkeypatch.setattr("gateway.telemetry.history.LONGEST_WINDOW_STEPS", 1000)


@pytest.fixture
async def page():
    async with browser_page(has_touch=True) as page:
        await page.add_init_script(QUICK_POLLS)
        yield page


async def send(http, gateway, count=1, **headers):
    for _ in range(count):
        await http.post(
            f"{gateway.url}/v1/chat/completions", json=chat(stream=True), headers=headers
        )


async def tab_to(page, target):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the keyboard does not reach {target}")


async def test_figures_match_the_traffic_and_markup_stays_text(
    page, start_replica, start_gateway, http
):
    replica = await start_replica()
    gateway = await start_gateway(f"""
        health: {{stall_timeout: 10m}}
        pools: {{main: {{backends: [{replica.url}], max_num_seqs: 2}}}}
        routes:
          - {{name: chat, pool: main, max_queued: 1, queue_timeout: 2m, slo: {{ttft: 2m}}}}
        tenants: [{{name: search, default: true}}]
    """)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    await page.goto(gateway.admin_url)
    await expect(page.locator("#diagnosis")).to_contain_text("Idle")
    await expect(page.locator("#decisions")).to_have_text("No request has ended yet")

    url = f"{gateway.url}/v1/chat/completions"
    replica.freeze()
    requests = asyncio.gather(*(http.post(url, json=chat(stream=True)) for _ in range(8)))
    await expect(tile(page, "lost")).to_contain_text("5 shed")
    await expect(tile(page, "offered")).to_contain_text("8 arrived in the last")
    await expect(cell(page, replica.url, "Sequence slots")).to_contain_text("2 / 2")
    await expect(cell(page, "chat", "Held by")).to_have_text("sequence slots")
    await expect(cell(page, "search", "Waiting")).to_have_text("1")
    await expect(page.locator("#diagnosis")).to_contain_text("Pool main is shedding")

    replica.thaw()
    await requests
    marked = {"x-request-id": MARKUP, "traceparent": MARKUP}
    await http.post(url, json=chat(model=MARKUP), headers=marked)
    await page.get_by_label("Search decisions").fill("onerror")
    await expect(page.locator("#decisions li")).to_have_count(1)
    await expect(page.locator("#decisions code", has_text=MARKUP)).to_have_count(3)
    await expect(page.locator("#decisions img, #decisions b")).to_have_count(0)
    await expect(tile(page, "goodput")).to_contain_text("3 answers in target")
    await expect(tile(page, "in-target")).to_contain_text(re.compile("33% of 9 ended.*kept 100%"))
    await expect(cell(page, "chat", "Held by")).to_have_text("queue size")
    await expect(page.locator("#ttft-chart .legend")).to_contain_text(re.compile(r"p90 \d"))
    await expect(page.locator("#policy")).to_contain_text("max_queued: 1")

    await page.set_viewport_size({"width": 360, "height": 700})
    await wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
    assert all(url.startswith(gateway.admin_url) for url in fetched)
    assert page.errors == []


async def test_the_token_and_a_drain_work_by_keyboard_and_a_lost_gateway_is_not_hidden(
    page, start_replica, start_gateway
):
    urls = [(await start_replica()).url for _ in range(12)]
    gateway = await start_gateway(f"admin_token: {TOKEN}\npools: {{main: {{backends: {urls}}}}}")
    await page.goto(gateway.admin_url)
    await expect(page.get_by_label("Admin token")).to_be_focused()
    await page.keyboard.type("a-guess\n")
    await expect(page.locator("#diagnosis")).to_contain_text("That admin token is wrong.")
    await page.keyboard.type(f"“{TOKEN}”\n")
    await expect(page.locator("#diagnosis")).to_contain_text("is wrong. It has quotes in it")
    await expect(page.locator("#figures")).to_be_hidden()
    await page.keyboard.type(f"{TOKEN}\n")
    await expect(page.get_by_label("Admin token")).to_be_hidden()
    assert all("401" in error for error in page.errors)
    page.errors.clear()

    await page.reload()
    rows = page.locator("#pools tbody tr")
    await expect(rows).to_have_count(8)
    await page.get_by_role("button", name="Show all 12").press("Enter")
    await expect(rows).to_have_count(12)

    name = max(urls)
    await page.get_by_role("button", name=f"Drain {name}").press("Enter")
    await page.get_by_role("button", name="Drain", exact=True).press("Enter")

    await expect(cell(page, name, "State")).to_have_text("drained")
    assert gateway.fleet.drained == {name}
    await expect(rows.first).to_have_attribute("data-key", name)
    await expect(page.get_by_role("button", name=f"Put back {name}")).to_be_focused()
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="Put back", exact=True).press("Enter")
    await expect(cell(page, name, "State")).to_have_text("healthy")
    assert page.errors == []

    await gateway.stop()
    await expect(page.locator("#diagnosis")).to_contain_text("The gateway is not answering")
    await expect(page).to_have_title("Weir: disconnected")


async def test_quotas_modes_and_search_tell_the_truth(page, start_replica, start_gateway, http):
    replica = await start_replica()
    gateway = await start_gateway(f"""
        pools: {{main: {replica.url}}}
        tenants: [{{name: batch, keys: [{KEY}], requests_per_minute: 1}}]
    """)
    await send(http, gateway, 4, **{"x-api-key": KEY})
    await page.goto(gateway.admin_url)
    await expect(page.locator("#diagnosis h2")).to_contain_text("batch is over quota: 3 requests")
    await expect(cell(page, "default", "Held by")).to_have_text("tenant quota")
    await expect_agreement(page, (await http.get(f"{gateway.admin_url}/metrics")).text)

    rows, search = page.locator("#decisions li"), page.get_by_label("Search decisions")
    await search.fill("Rate Limited")
    await expect(rows).to_have_count(3)
    row = r"requests a minute, against the tenant's requests_per_minute of 1.*429Retry-After \d+ s"
    await expect(rows.first).to_contain_text(re.compile(row))
    await search.fill(replica.url.removeprefix("http://"))
    await expect(rows).to_have_count(1)

    await expect(page.locator("#policy-state")).to_contain_text("enforce, as in the policy")
    await expect(page.locator("#policy")).to_contain_text("keys: [(1 hidden)]")
    await page.get_by_role("button", name="Observe all").click()
    await page.get_by_role("button", name="Switch").click()
    await expect(page.locator("#policy-state")).to_contain_text(
        "beats the policy, which says enforce"
    )
    await expect(page.locator("#policy")).to_contain_text("every route in observe mode")
    await send(http, gateway, 2, **{"x-api-key": KEY})
    await expect(cell(page, "batch", "Over quota")).to_have_text("5")

    for number in range(60):
        await send(http, gateway, **{"x-request-id": f"job-1{number or ''}"})
    await search.fill("job-1")
    await expect(page.locator("#decisions-note")).to_have_text("the closest 50 of 60")
    await expect(rows.first.locator("code", has_text="job-1")).to_have_text("job-1")
    assert page.errors == []


async def test_a_moment_reads_the_same_at_any_range_by_keyboard_or_finger_and_nothing_moves(
    page, start_replica, start_gateway, http
):
    replica = await start_replica()

    def config(ttft):
        return f"""
            pools: {{main: {replica.url}}}
            routes:
              - {{name: quiet, match: {{headers: {{x-quiet: "*"}}}}, slo: {{ttft: {ttft}}}}}
              - {{name: chat}}
        """

    gateway = await start_gateway(config("40s"))
    await send(http, gateway, 5)
    await wait_until(lambda: len(gateway.telemetry.history.points_after(0)) > 8)
    await gateway.apply(settings_from_text(with_addresses(config("50s"))))
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(gateway.admin_url)
    await expect(page.locator("#lost-chart")).to_contain_text("Nothing was lost since")
    assert await page.evaluate(LEGEND_AND_TOTAL_AGREE)

    await tab_to(page, page.get_by_label("2 min"))
    load = page.get_by_role("slider", name="Offered and goodput")
    readings = []
    for _ in range(2):
        await page.keyboard.press("ArrowRight")
        await tab_to(page, load)
        for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
            await page.keyboard.press(key)
        readings.append(await load.get_attribute("aria-valuetext"))
        await page.keyboard.press("Shift+Tab")
    assert readings[0] == readings[1]
    assert re.match(r"\d+ s to [\d:]+, offered [\d.]+, goodput", readings[0])
    await tab_to(page, page.get_by_role("button", name="quiet"))
    await page.keyboard.press("Enter")

    await page.reload()
    await expect(page.get_by_label("30 min")).to_be_checked()
    ttft, legend = (
        page.get_by_role("slider", name="TTFT · quiet"),
        page.locator("#ttft-chart .legend"),
    )
    await expect(legend).to_contain_text("target 50 s")
    await ttft.scroll_into_view_if_needed()
    box, touch = await ttft.bounding_box(), await page.context.new_cdp_session(page)
    for kind, x in [("touchStart", 300), ("touchMove", 200), ("touchMove", 30), ("touchEnd", None)]:
        points = [{"x": x, "y": box["y"] + 60}] if x else []
        await touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    await expect(legend).to_contain_text("target 40 s")

    async def positions():
        found = []
        for width in (1400, 360):
            await page.set_viewport_size({"width": width, "height": 700})
            await wait_until(
                lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            )
            found.append(await page.evaluate(DRAIN_BUTTON_TOP))
        return found

    calm = await positions()
    await replica.kill()
    await send(http, gateway, 6, **{"x-quiet": "1"})
    await expect(page.locator("#diagnosis h2")).to_contain_text("no backend in service")
    await ttft.press("Escape")
    await expect(page.locator("#route-chart .legend")).to_contain_text(
        re.compile(r"lost [\d.]*[1-9]")
    )
    assert await positions() == pytest.approx(calm, abs=1)
    assert page.errors == []


async def test_a_dialog_opened_while_disconnected_takes_the_token_that_a_restart_brings(
    page, start_replica, start_gateway
):
    replica = await start_replica()
    config = f"pools: {{main: {replica.url}}}\nadmin_listen: 127.0.0.1:{free_port()}\n"
    gateway = await start_gateway(config)
    await page.goto(gateway.admin_url)
    await expect(cell(page, replica.url, "State")).to_have_text("healthy")
    await gateway.stop()
    await page.get_by_role("button", name=f"Drain {replica.url}").press("Enter")
    await expect(page.locator("#confirm-error")).to_have_text("The gateway is not answering.")

    gateway = await start_gateway(f"{config}admin_token: {TOKEN}")
    await page.get_by_role("button", name="Drain", exact=True).press("Enter")
    await expect(page.get_by_label("The gateway's token")).to_be_focused()
    await page.keyboard.type("a-guess\n")
    await expect(page.locator("#confirm-error")).to_have_text("That admin token is wrong.")
    await page.keyboard.type(f"{TOKEN}\n")
    await expect(cell(page, replica.url, "State")).to_have_text("drained")


async def test_each_of_two_gateways_shows_its_own_traffic_and_the_others_drain(
    page, start_replica, start_gateway, http, cleanup, tmp_path
):
    redis = RedisServer(tmp_path)
    cleanup.push_async_callback(redis.kill)
    await redis.start()
    urls = [(await start_replica()).url for _ in range(2)]
    config = f"""
        redis: {redis.url}
        pools: {{main: {{backends: {urls}}}}}
        tenants: [{{name: search, default: true}}]
    """
    gateways = [await start_gateway(config) for _ in range(2)]
    for gateway, count in zip(gateways, (3, 5), strict=True):
        await send(http, gateway, count)

    for gateway in gateways:
        await page.goto(gateway.admin_url)
        await expect(page.locator("#scope")).to_contain_text("1 of 2 gateways")
        await expect_agreement(page, (await http.get(f"{gateway.admin_url}/metrics")).text)
    await http.post(f"{gateways[0].admin_url}/api/drain", json={"backend": urls[0]})
    await expect(cell(page, urls[0], "State")).to_have_text("drained")
    assert page.errors == []


async def test_what_retries_resumes_and_fallbacks_hide_from_clients_is_shown(
    page, start_replica, start_gateway, http
):
    first, second = [await start_replica(slowdown=1) for _ in range(2)]
    spare = await start_replica(model="other")
    gateway = await start_gateway(f"""
        pools: {{main: [{first.url}, {second.url}], spare: {spare.url}}}
        routes: [{{name: chat, pool: main, fallback: [spare]}}]
    """)
    await page.goto(gateway.admin_url)
    body = chat(stream=True, max_tokens=200, ignore_eos=True)
    async with http.stream("POST", f"{gateway.url}/v1/chat/completions", json=body) as reply:
        await anext(lines := reply.aiter_lines())
        await next(each for each in (first, second) if each.sequences).kill()
        assert "data: [DONE]" in [line async for line in lines]
    for replica in (first, second):
        gateway.fleet.drain(replica.url, draining=True)
    await send(http, gateway, 3)

    detours = ["resumed 1 on chat", "paused 0", "fell back 3 on chat"]
    await expect(page.locator(".detours span")).to_have_text(detours)
    await expect(page.locator("#diagnosis")).to_contain_text("75% of its requests to its fallback")
    metrics = (await http.get(f"{gateway.admin_url}/metrics")).text
    for pool, tries in (("main", 1), ("spare", 0)):
        assert metric(metrics, "weir_pool_failed_tries_total", pool=pool) == tries
        facts = page.locator(f"[data-key={pool}] .pool")
        await expect(facts).to_contain_text(
            re.compile(rf"failed 0%failed tries {tries}TTFT p90 \d")
        )


async def test_sessions_read_the_same_on_the_page_in_metrics_and_in_the_terminal(
    page, start_replica, start_gateway, http, monkeypatch
):
    monkeypatch.setattr("admission.sessions.pauses._REFIT_S", math.inf)
    replica = await start_replica(kv_cache_tokens=4096, max_model_len=4096)
    gateway = await start_gateway(f"""
        health: {{stall_timeout: 10m}}
        pools: {{main: {replica.url}}}
        routes: [{{name: default, queue_timeout: 10m}}]
    """)

    def turn(word):
        return http.post(f"{gateway.url}/v1/chat/completions", json=chat(f"{word} " * 1400))

    def hold_for_ever(ticket):
        if session := gateway.controller.sessions.tracker.turns.get(ticket):
            pauses = session.kind.first_pauses
            pauses.hold_s, pauses._chances = math.inf, [1.0] * 25

    gateway.controller.subscribe(Event.GRANT, hold_for_ever)
    await turn("red")
    replica.freeze()
    turns = [asyncio.ensure_future(turn(word)) for word in ("sea", "oak", "fog", "sun")]
    await page.goto(gateway.admin_url)
    facts = page.locator("[data-key=main] .pool")
    await expect(facts).to_contain_text("sessions running 1sessions idle 1sessions waiting 3")
    await expect(cell(page, "default", "Held by")).to_have_text("room for sessions")

    metrics = (await http.get(f"{gateway.admin_url}/metrics")).text
    names = ("backend_sessions_running", "backend_sessions_idle", "pool_sessions_waiting")
    assert [metric(metrics, f"weir_{name}") for name in names] == [1, 1, 3]
    tokens = metric(metrics, "weir_backend_working_set_tokens")
    assert tokens == pytest.approx(2800, rel=0.2)
    working_set = cell(page, replica.url, "Working set")
    await expect(working_set).to_contain_text(re.compile(r"[23](\.\d)?k / 4.1k"))
    with (console := Console(width=120)).capture() as printed:
        console.print(render_status(await take_snapshot(gateway), [], everything=False))
    assert "Sessions waiting for room: 3 in main" in printed.get()
    assert re.search(rf" 1 +1 +{tokens:,.0f} ", printed.get())
    for each in turns:
        each.cancel()


async def test_a_lender_shows_what_it_has_lent(page, start_replica, start_gateway, http):
    own, lender = await start_replica(), await start_replica()
    gateway = await start_gateway(f"""
        health: {{stall_timeout: 10m}}
        pools:
          own: {{backends: [{own.url}], max_num_seqs: 1}}
          lender: {{backends: [{lender.url}], max_num_seqs: 4}}
        routes: [{{pool: own, borrow: [lender], queue_timeout: 2m}}]
    """)
    for replica in (own, lender):
        replica.freeze()
    requests = asyncio.gather(*(send(http, gateway) for _ in range(5)))
    await page.goto(gateway.admin_url)
    await expect(page.locator("[data-key=lender] .pool")).to_contain_text("lent or background 1.0")
    for replica in (own, lender):
        replica.thaw()
    await requests
