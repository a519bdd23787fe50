"""Answers that outlive their backend: after a fault, and in a drain."""

import asyncio
import json

import openai
import pytest

from backends import manager
from capacity.replica.lengths import seed_for
from tests.harness import WEIR, Program, chat, wait_until
from tests.long_answers import APIS
from tests.pressure import press, takes_interval
from tests.scripted import ROLE, error, outcomes, token

TOKENS = 40


async def held_midway(weir, api="chat", tokens=100_000, **more):
    """Starts a stream and freezes its replica under it. Returns the reading, its task and that."""
    reading, task = weir.readers.start(api, tokens, **more)
    return reading, task, await freeze_after(weir, 5)


async def freeze_after(weir, tokens):
    """Each replica stops itself, so the stream cannot run to its end while the test is slow."""
    frozen = asyncio.get_running_loop().create_future()

    def watch(replica, add):
        def watched(prompt, salt, length, reason, choice, notify):
            def on_token(choice):
                notify(choice)
                if choice.output_tokens >= tokens and not frozen.done():
                    frozen.set_result(replica)
                    asyncio.get_running_loop().call_soon(replica.freeze)

            return add(prompt, salt, length, reason, choice, on_token)

        return watched

    for replica in weir.replicas:
        replica.driver.add = watch(replica, replica.driver.add)
    replica = await frozen
    backend = weir.controller.backends[replica.url]
    await wait_until(
        lambda: any(a.backend is backend and a.committed for a in weir.services.attempts)
    )
    return replica


@pytest.mark.parametrize("fault", ["kill", "stop", "freeze"])
async def test_each_apis_answer_is_that_of_an_unbroken_run(fleet, fault):
    async def run(api):
        weir = await fleet("health: {stall_timeout: 1s}\ntenants: [{name: t, default: true}]")
        reading, task, victim = await held_midway(weir, api, TOKENS)
        if fault != "freeze":
            await getattr(victim, fault)()
        await task
        assert reading == await weir.readers.read(api, TOKENS)
        assert reading.usage[1] == TOKENS
        assert await outcomes(weir, 2) == {"completed": 2}
        resumed, unbroken = weir.ended
        assert (resumed.resumes, unbroken.resumes) == (1, 0)
        assert resumed.charge[::2] == unbroken.charge[::2] == (*reading.usage, False)
        assert weir.controller.quotas["t"].tokens_total == 2 * sum(reading.usage)

    await asyncio.gather(*map(run, APIS))


async def test_an_answer_with_four_tokens_in_each_event_goes_on_from_all_of_them(fleet):
    weir = await fleet()
    press(weir, 4)
    await wait_until(lambda: takes_interval(weir))
    reading, task = weir.readers.start("chat", TOKENS)
    victim = await freeze_after(weir, 14)
    await wait_until(lambda: reading.events > 4)
    await victim.kill()
    await task
    assert await outcomes(weir, 1) == {"completed": 1}
    (ticket,), (survivor,) = weir.ended, set(weir.replicas) - {victim}
    continued = next(json.loads(r.body) for r in survivor.requests if b"kv_transfer" in r.body)
    assert "stream_interval" not in continued
    assert ticket.carried_tokens == TOKENS - continued["max_completion_tokens"] >= 13
    assert ticket.output_tokens == TOKENS
    assert reading == await weir.readers.read("chat", TOKENS)


async def test_a_client_that_asked_for_no_usage_sees_none_and_one_ending(fleet, http):
    weir = await fleet()
    body = chat(stream=True, max_tokens=TOKENS)
    asking = asyncio.ensure_future(http.post(f"{weir.url}/v1/chat/completions", json=body))
    await (await freeze_after(weir, 5)).stop()
    text = (await asking).text
    assert "usage" not in text and text.count("[DONE]") == text.count('"finish_reason":"') == 1
    assert text.count('"content":" ') == TOKENS


@pytest.mark.parametrize(
    ("config", "more", "reason"),
    [
        ("", {"n": 2}, "its kind of answer"),
        ("", {"response_format": {"type": "json_object"}}, "structured output"),
        ("retries: {max_resumes: 0}", {}, "max_resumes is 0"),
        ("limits: {max_resume_bytes: 1KiB}", {}, "max_resume_bytes"),
    ],
)
async def test_what_cannot_be_resumed_gets_the_error_event_and_a_reason(
    fleet, config, more, reason
):
    weir = await fleet(config)
    _, task, victim = await held_midway(weir, **more)
    await victim.kill()
    with pytest.raises(openai.APIError, match="stopped before it had answered"):
        await task
    assert await outcomes(weir, 1) == {"backend_failed": 1}
    assert reason in explanation(weir)


def explanation(weir):
    return next(iter(weir.telemetry.decisions._latest.by_number.values())).explanation


async def test_other_weights_under_the_same_name_never_go_on_with_an_answer(fleet):
    weir = await fleet()
    _, task, victim = await held_midway(weir)
    (other,) = [replica for replica in weir.replicas if replica is not victim]
    card = {"id": "sim", "root": "another-checkpoint", "max_model_len": 65536}
    other.override("/v1/models", 200, json.dumps({"data": [card]}).encode())
    backend = weir.controller.backends[other.url]
    await wait_until(lambda: weir.fleet.weights(backend, "sim") == card["root"])
    await victim.kill()
    with pytest.raises(openai.APIError):
        await task
    assert not other.count("/v1/chat/completions")


@pytest.mark.parametrize(("replicas", "killed"), [(3, 2), (5, 3)])
async def test_a_request_that_kills_replicas_cannot_kill_them_all(fleet, replicas, killed):
    weir = await fleet(replicas=replicas)
    _, task, victim = await held_midway(weir)
    for _ in range(killed - 1):
        next_victim = asyncio.ensure_future(freeze_after(weir, 5))
        await asyncio.sleep(0)
        await victim.kill()
        victim = await next_victim
    await victim.kill()
    with pytest.raises(openai.APIError):
        await task
    assert sum(bool(each.count("/v1/chat/completions")) for each in weir.replicas) == killed


async def test_a_resumed_answer_waits_for_room_ahead_of_new_requests(fleet):
    weir = await fleet(pool="max_num_seqs: 1")
    _, resumed, victim = await held_midway(weir, tokens=TOKENS)
    _, occupant = weir.readers.start("chat", 100_000)
    await wait_until(lambda: all(each.requests for each in weir.controller.backends.values()))
    new = [weir.readers.start("chat", 1)[1] for _ in range(3)]
    await wait_until(lambda: weir.controller.pools["main"].waiting == 3)
    await victim.kill()
    await wait_until(lambda: weir.controller.pools["main"].waiting == 4)
    occupant.cancel()
    await asyncio.gather(resumed, *new)
    await outcomes(weir, 5)
    assert [ticket.resumes for ticket in weir.ended] == [0, 1, 0, 0, 0]


async def test_a_client_that_leaves_while_it_waits_is_charged_for_what_it_got(fleet):
    weir = await fleet(pool="max_num_seqs: 1")
    _, task, victim = await held_midway(weir)
    _, occupant = weir.readers.start("chat", 100_000)
    await wait_until(lambda: all(each.requests for each in weir.controller.backends.values()))
    await victim.kill()
    await wait_until(lambda: weir.controller.pools["main"].waiting)
    task.cancel()
    await wait_until(lambda: weir.ended)
    occupant.cancel()
    assert await outcomes(weir, 2) == {"cancelled": 2}
    assert weir.ended[0].charge.output_tokens >= 5 and weir.ended[0].charge.estimated


async def test_with_nowhere_to_go_the_backends_own_error_is_passed_on(stage):
    s = await stage()
    client = await s.ask(stream=True)
    call = await s.next()
    call.begin(ROLE + token("a"))
    await wait_until(lambda: client.body)
    call.end(error(500))
    await client.reply()
    assert client.body == ROLE + token("a") + error(500)


async def test_a_drain_with_a_deadline_moves_what_it_can_and_leaves_the_rest(fleet, http, tmp_path):
    weir = await fleet()
    first, second = weir.replicas
    weir.fleet.drain(second.url, True)
    streams = [weir.readers.start(api, 60_000) for api in APIS]
    _, structured = weir.readers.start("chat", 60_000, response_format={"type": "json_object"})
    whole = asyncio.ensure_future(
        http.post(f"{weir.url}/v1/chat/completions", json=chat(max_tokens=60_000))
    )
    await wait_until(lambda: first.sequences == 6 and all(each.events > 3 for each, _ in streams))
    weir.fleet.drain(second.url, False)

    words = [WEIR, "drain", first.url, "--within", "100ms", "--admin-url", weir.admin_url]
    command = Program(words, tmp_path / "log")
    await command.spawn()
    await wait_until(lambda: "1 request, which could not be moved" in command.output())
    await wait_until(lambda: (first.sequences, second.sequences) == (1, 5))
    structured.cancel()
    assert await command.wait() == 0
    seen = [reading.events for reading, _ in streams]
    await wait_until(lambda: all(r.events > n for (r, _), n in zip(streams, seen, strict=True)))
    for task in whole, *(task for _, task in streams):
        assert task.cancel()
    assert await outcomes(weir, 6) == {"cancelled": 6}


async def test_a_drain_cuts_no_stream_where_the_servers_cannot_resume(fleet):
    weir = await fleet()
    reading, task = weir.readers.start("chat", 60_000)
    await wait_until(lambda: reading.events > 3)
    for replica in weir.replicas:
        replica.override("/tokenize", 404)
    (busy,) = [replica for replica in weir.replicas if replica.sequences]
    (idle,) = [replica for replica in weir.replicas if replica is not busy]
    weir.fleet.drain(busy.url, True, 0)
    await wait_until(lambda: idle.count("/tokenize"))
    seen = reading.events
    await wait_until(lambda: reading.events > seen + 60)
    assert busy.sequences == 1 and task.cancel()


async def test_a_pod_that_leaves_dns_has_its_answers_moved(start_replica, fleet, monkeypatch):
    monkeypatch.setattr(manager, "TERMINATION_S", 0)
    pod, weir = await start_replica(slowdown=1), await fleet(replicas=1)
    addresses = ["127.0.0.1"]

    async def resolve(host):
        return addresses

    (stays,) = weir.replicas
    weir.fleet._resolver, weir.fleet._dns_interval_s = resolve, 0.01
    name = f"dns+http://pods.test:{pod.settings.port}"
    weir.fleet.apply([manager.PoolConnection("main", (name,))])
    await wait_until(lambda: pod.url in weir.controller.backends)
    await wait_until(lambda: weir.controller.backends[pod.url].usable)
    reading, task = weir.readers.start("chat", 60_000)
    await wait_until(lambda: reading.events > 3)
    weir.fleet.apply([manager.PoolConnection("main", (stays.url,))])
    await wait_until(lambda: weir.controller.backends.keys() == {stays.url})
    seen = reading.events
    await wait_until(lambda: reading.events > seen + 3)
    assert not pod.sequences and task.cancel()


async def test_a_response_that_vllm_aborts_and_calls_completed_is_never_taken_for_whole(
    fleet, http
):
    weir = await fleet(replicas=3)
    body = {"model": "sim", "input": "Count.", "max_output_tokens": TOKENS}
    asking = asyncio.ensure_future(http.post(f"{weir.url}/v1/responses", json=body))
    busy = await wait_until(lambda: [each for each in weir.replicas if each.sequences], 10, 0)
    await busy[0].stop()
    assert (await asking).json()["usage"]["output_tokens"] == TOKENS

    _, task, victim = await held_midway(weir, "responses", text={"format": {"type": "json_object"}})
    await victim.stop()
    with pytest.raises((AssertionError, openai.APIError), match="stopped before it had answered"):
        await task


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, b""), (404, b""), (503, b'{"reason":"probe_failed"}'), (503, b"Server shutting down")],
)
async def test_a_response_that_ended_by_itself_is_believed(fleet, http, status, body):
    """Also from a release that has no such check, and in a shutdown that lets answers end."""
    weir = await fleet(replicas=1)
    (replica,) = weir.replicas
    replica.override("/health_generate", status, body)
    other, task = weir.readers.start("chat", 60_000)
    await wait_until(lambda: other.events)
    asked = {"model": "sim", "input": "Count.", "seed": seed_for(5)}
    for stream in True, False:
        reply = await http.post(f"{weir.url}/v1/responses", json=asked | {"stream": stream})
        assert ("response.completed" if stream else '"completed"') in reply.text
    task.cancel()
    assert await outcomes(weir, 3) == {"completed": 2, "cancelled": 1}
    assert (replica.count("/v1/responses"), replica.count("/health_generate")) == (2, 2)


@pytest.mark.parametrize("key", [None, "only-the-clients"])
async def test_an_aborted_response_is_found_out_without_health_generate_or_a_key(fleet, http, key):
    weir = await fleet(replicas=1, api_key=key)
    (replica,) = weir.replicas
    body, headers = {"model": "sim", "input": "Count."}, {"authorization": f"Bearer {key}"}
    body["seed"] = seed_for(100_000)
    asking = asyncio.ensure_future(
        http.post(f"{weir.url}/v1/responses", json=body, headers=headers)
    )
    await wait_until(lambda: replica.sequences)
    replica.override("/health_generate", *((503, b"shutting down") if key else (404,)))
    replica.override("/v1/completions", 200, b'{"choices":[{"finish_reason":"abort"}]}')
    replica.driver.cut_short()
    assert (await asking).status_code == 502


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
async def test_a_drain_leaves_an_answer_whose_penalty_would_start_again(fleet, penalty):
    weir = await fleet()
    first, second = weir.replicas
    weir.fleet.drain(second.url, True)
    streams = [weir.readers.start("chat", 60_000, **{penalty: value}) for value in (0.5, 0)]
    await wait_until(lambda: all(reading.events > 3 for reading, _ in streams))
    weir.fleet.drain(second.url, False)
    weir.fleet.drain(first.url, True, 0)
    await wait_until(lambda: weir.controller.backends[second.url].events > 20)
    assert (first.sequences, second.sequences) == (1, 1)
    assert all(task.cancel() for _, task in streams)
