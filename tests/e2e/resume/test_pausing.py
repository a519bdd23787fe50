"""Background work fills idle replicas, and gives way to the pool's own requests."""

import asyncio

from tests.harness import chat, wait_until
from tests.long_answers import APIS
from tests.scripted import outcomes

ROUTES = """
routes:
  - {name: batch, match: {headers: {x-batch: "*"}}, background: true, %s}
  - {name: chat}
"""
BATCH = {"extra_headers": {"x-batch": "1"}}


async def test_a_paused_answer_has_only_a_gap(fleet):
    weir = await fleet(ROUTES % "", replicas=1, pool="max_num_seqs: 4")
    (replica,) = weir.replicas
    kinds = {api: BATCH | ({"store": False} if api == "responses" else {}) for api in APIS}
    expected = [await weir.readers.read(api, 5, **kinds[api]) for api in APIS]  # each is rehearsed
    await wait_until(lambda: len(weir.services.rehearsals._verdicts) == 4)
    streams = [weir.readers.start(api, 60_000, **kinds[api]) for api in APIS]
    await wait_until(lambda: all(reading.events > 5 for reading, _ in streams))

    chats = [weir.readers.start("chat", 60_000) for _ in range(4)]
    await wait_until(lambda: all(reading.events for reading, _ in chats))
    await wait_until(lambda: replica.sequences == 4)
    seen = [reading.events for reading, _ in streams]
    for _, task in chats:
        task.cancel()
    await wait_until(lambda: all(r.events > n + 5 for (r, _), n in zip(streams, seen, strict=True)))

    for (reading, task), start in zip(streams[:2], expected, strict=False):
        words = " one two three four five six seven eight nine ten"
        assert (words * 6000).startswith(reading.text) and reading.text.startswith(start.text)
        assert not task.done()
    for _, task in streams:
        task.cancel()
    assert await outcomes(weir, 12) == {"completed": 4, "cancelled": 8}
    assert [ticket.pauses for ticket in weir.ended[-4:]] == [1] * 4


async def test_what_cannot_be_paused_keeps_to_half_and_so_does_a_route_that_says_so(fleet, http):
    for setting, fields in (
        ("", {"stream": True, "n": 1, "echo": True}),
        ("", {"stream": True, "frequency_penalty": 1}),
        ("max_backend_share: 0.5", {}),
    ):
        weir = await fleet(ROUTES % setting, replicas=1, pool="max_num_seqs: 4")
        await weir.readers.read("chat", 5, **BATCH)
        await wait_until(lambda weir=weir: weir.services.rehearsals._verdicts)
        body, url = chat(max_tokens=60_000, **fields), f"{weir.url}/v1/chat/completions"
        tasks = [
            asyncio.ensure_future(http.post(url, json=body, headers={"x-batch": "1"}))
            for _ in range(4)
        ]
        await wait_until(lambda weir=weir: len(weir.controller._intake.jobs) == 4)
        await weir.readers.read("chat", 20)
        assert weir.controller.pools["main"].waiting == 2
        for task in tasks:
            task.cancel()


async def test_a_request_that_does_not_stream_starts_again_and_is_charged_once(fleet, http):
    weir = await fleet(ROUTES % "", replicas=1, pool="max_num_seqs: 1")
    (replica,) = weir.replicas
    replica.freeze()
    url, body = f"{weir.url}/v1/chat/completions", chat(max_tokens=9)
    batch = asyncio.ensure_future(http.post(url, json=body, headers={"x-batch": "1"}))
    await wait_until(lambda: replica.sequences)
    _, urgent = weir.readers.start("chat", 3)
    await wait_until(lambda: replica.count("/v1/chat/completions") == 2)
    replica.thaw()
    await urgent
    assert (await batch).json()["usage"]["completion_tokens"] == 9
    assert [(each.pauses, each.charge.output_tokens) for each in weir.ended] == [(0, 3), (1, 9)]


async def test_a_response_that_may_be_stored_is_not_paused(fleet):
    weir = await fleet(ROUTES % "", replicas=1, pool="max_num_seqs: 1")
    await weir.readers.read("responses", 5, store=False, **BATCH)
    await wait_until(lambda: weir.services.rehearsals._verdicts)
    reading, stored = weir.readers.start("responses", 60_000, **BATCH)
    await wait_until(lambda: reading.events > 5)
    _, urgent = weir.readers.start("chat", 3)
    await wait_until(lambda: weir.controller.pools["main"].waiting)
    seen = reading.events
    await wait_until(lambda: reading.events > seen + 10)
    stored.cancel()
    await urgent
    assert not any(ticket.pauses for ticket in weir.ended)
