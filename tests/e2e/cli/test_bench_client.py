"""The load generator over real sockets."""

import asyncio
import time

import pytest

from admission.policy import Slo
from admission.request import Outcome
from capacity.bench.bodies import Endpoint, OutputLength, Wording
from capacity.bench.player import Player
from capacity.bench.server import BenchClient, Server, meet
from capacity.bench.targets import Targets
from capacity.simulation.rivals import Rival
from capacity.traffic import Traffic
from capacity.workloads import Arrival, Schedule
from testbed.haproxy import haproxy_process
from tests.harness import PATIENCE_S, require_program, wait_until
from tests.scripted import DONE, ROLE, error, event, token

TARGETS = Targets(Slo(100, 100), Slo(), None)


async def player_for(url, arrivals, start_s=0, cold=False, probe=True, **options):
    client = BenchClient(url, **options)
    server = await meet(client) if probe else Server(url, Wording("sim"))
    return Player(client, server, Traffic(Schedule(arrivals), start_s, 100), TARGETS, cold)


async def play_script(start_scripted, script, arrival=None, **options):
    backend = await start_scripted(takes_all=True)
    backend.script = lambda call: call.reply(404) if call.target == "/metrics" else script(call)
    player = await player_for(backend.url, [arrival or Arrival(0, 10, 2)], probe=False, **options)
    measurement = await player.play(1)
    return player.answers[0], " ".join(measurement.warnings)


@pytest.mark.parametrize("endpoint", Endpoint)
@pytest.mark.parametrize("output_length", [OutputLength.EXACT, OutputLength.HIDDEN])
async def test_the_server_counts_the_tokens_that_were_asked_for(
    start_replica, endpoint, output_length
):
    replica = await start_replica(stream_interval=4)
    arrivals = [Arrival(0, 64, 9, max_tokens=50), Arrival(0, 3000, 21, max_tokens=50)]
    arrivals.append(Arrival(0, 700, 5, max_tokens=50, streaming=False, prefix=(1, 2)))
    player = await player_for(replica.url, arrivals, endpoint=endpoint, output_length=output_length)
    await player.play(1)
    counted = {(answer.prompt_tokens, answer.output_tokens) for answer in player.answers}
    assert counted == {(64, 9), (3000, 21), (700, 5)}


async def test_lengths_are_hidden_from_a_gateway_if_the_engine_obeys_the_seed(
    start_replica, start_gateway, monkeypatch
):
    gateway = await start_gateway(f"pools: {{main: {(await start_replica()).url}}}")
    client = BenchClient(gateway.url, output_length=None)
    assert (await meet(client)).wording.output_length is OutputLength.HIDDEN
    monkeypatch.setattr("capacity.prompts.seed_for", lambda _: 1)  # as a real model takes it
    assert (await meet(client)).wording.output_length is OutputLength.EXACT


@pytest.mark.parametrize("endpoint", Endpoint)
async def test_every_prompt_of_a_list_is_prefilled(start_replica, endpoint):
    replica = await start_replica()
    arrival = Arrival(0, 900, 5, prompts=3, sequences=6)
    player = await player_for(replica.url, [arrival], endpoint=endpoint)
    measurement = await player.play(1)
    assert [(each.prompt_tokens, each.output_tokens) for each in player.answers] == [(900, 5)]
    assert "schedule asked for" not in " ".join(measurement.warnings)


async def test_requests_keep_leaving_while_the_server_answers_none(start_replica):
    replica = await start_replica()
    player = await player_for(replica.url, [Arrival(n / 1000, 50, 2) for n in range(150)])
    replica.freeze()
    run = asyncio.create_task(player.play(1))
    await wait_until(lambda: replica.count("/v1/chat/completions") == 152)
    replica.thaw()
    assert (await run).total.served == 150


async def test_a_late_client_says_so_and_times_from_the_schedule(start_replica):
    replica = await start_replica()
    client = BenchClient(replica.url)
    traffic = Traffic(Schedule([Arrival(0.01, 50, 2)]), 0, 1)
    player = Player(client, await meet(client), traffic, Targets(Slo(0.4), Slo(), None))
    stalls_s = iter([0.3])
    measurement = await player.play(1, on_progress=lambda _: time.sleep(next(stalls_s, 0)))
    assert player.answers[0].ttft_s > 0.2
    assert "fell behind" in measurement.warnings[0]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda call: call.stream(ROLE + token() + error(500) + DONE), "from the backend"),
        (lambda call: call.stream(error(503) + DONE), "from the backend"),
        (lambda call: call.stream(token() + token("", "abort") + DONE), "cut short"),
        (lambda call: call.stream(token()), "cut short"),
        (lambda call: call.stream(DONE), "no output"),
        (lambda call: call.reply(200, b'{"error": {"message": "no"}}'), "inside a 200: no"),
        (lambda call: call.reply(200, b"<html>"), "not a completion"),
        (lambda call: call.reset(), "closed the connection"),
        (lambda call: call.reply(503, b"\x1b[2J", b"x-weir-reason: no_backend\r\n"), "503: ?[2J"),
    ],
)
async def test_a_broken_answer_is_a_failure_with_its_cause(start_scripted, script, cause):
    answer, warnings = await play_script(start_scripted, script)
    assert answer.outcome is Outcome.BACKEND_FAILED
    assert cause in warnings


async def test_an_answer_with_no_usage_is_counted_by_events_with_a_warning(start_scripted):
    answer, warnings = await play_script(start_scripted, lambda call: call.stream())
    assert (answer.outcome, answer.output_tokens) == (Outcome.COMPLETED, 2)
    assert "no usage" in warnings


async def test_answers_of_the_wrong_length_are_warned_of(start_scripted):
    usage = event({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 1}})
    stream = token("", "stop") + usage + DONE
    _, warnings = await play_script(start_scripted, lambda call: call.stream(stream))
    assert "Answers had 50%" in warnings


async def test_a_shed_is_retried_only_as_often_as_the_client_would(start_scripted):
    calls = []

    def shed(call):
        calls.append(call)
        call.reply(429, headers=b"x-weir-reason: queue_full\r\nretry-after-ms: 1\r\n")

    answer, _ = await play_script(start_scripted, shed, Arrival(0, 10, 2, retries=2))
    assert (answer.outcome, len(calls)) == (Outcome.QUEUE_FULL, 3)


async def test_a_cancellation_and_a_timeout_are_told_apart(start_scripted):
    leaving = Arrival(0, 10, 2, cancel_after_s=0.02)
    answer, _ = await play_script(start_scripted, lambda call: call.begin(), leaving)
    assert answer.outcome is Outcome.CANCELLED
    answer, _ = await play_script(start_scripted, lambda call: call.begin(), timeout_s=0.02)
    assert answer.outcome is Outcome.BACKEND_TIMEOUT


async def test_a_server_that_refuses_ignore_eos_is_asked_without_it(start_scripted):
    backend = await start_scripted(takes_all=True)
    backend.script = lambda call: call.reply(400) if b"ignore_eos" in call.body else call.stream()
    server = await meet(BenchClient(backend.url, model="m"))
    assert server.wording.output_length is OutputLength.CAPPED


@pytest.mark.parametrize("cold", [False, True])
async def test_only_a_warm_run_shares_text_with_its_warm_up(start_replica, cold):
    replica = await start_replica()
    arrivals = [Arrival(at_s, 600, 2, prefix=(1, 2)) for at_s in (0, 0.02)]
    await (await player_for(replica.url, arrivals, start_s=0.01, cold=cold)).play(1)
    bodies = [request.body for request in replica.requests if len(request.body) > 2500]
    assert (bodies[0][:2000] == bodies[1][:2000]) is not cold


async def test_preemptions_and_queue_time_are_read_behind_a_gateway(start_replica, start_gateway):
    replica = await start_replica(kv_cache_tokens=1024, max_model_len=1024)
    gateway = await start_gateway(
        f"mode: observe\npools: {{main: {{backends: [{replica.url}], kv_cache_tokens: 100000}}}}"
    )
    arrivals = [Arrival(0, 200, 300)] * 4
    player = await player_for(gateway.url, arrivals, metrics_urls=(replica.url,))
    replica.freeze()
    run = asyncio.create_task(player.play(1))
    await wait_until(lambda: player._tally.replicas and replica.sequences == 4)
    replica.thaw()
    measurement = await run
    assert measurement.engine.preemptions > 0
    assert measurement.total.queue_s is not None


async def test_stopping_keeps_what_ended_and_aborts_the_rest(start_replica):
    replica = await start_replica()
    player = await player_for(replica.url, [Arrival(0, 50, 60_000), Arrival(0, 50, 2)])
    stop = asyncio.Event()
    run = asyncio.create_task(player.play(1, stop))
    await wait_until(lambda: player.answers)
    stop.set()
    measurement = await run
    assert (measurement.interrupted, measurement.total.served) == (True, 1)
    assert any("1 requests in flight" in warning for warning in measurement.warnings)
    await wait_until(lambda: replica.sequences == 0)


async def test_the_races_haproxy_keeps_to_its_cap_and_sheds_the_rest(start_replica, tmp_path):
    require_program("haproxy", "apt-get install haproxy")
    replica = await start_replica()
    rival = Rival(max_connections=2, queue_timeout_s=0.05)
    async with haproxy_process(rival, [replica.url], tmp_path) as haproxy:
        await haproxy.wait_ready(PATIENCE_S, "/ready")
        replica.freeze()
        arrivals = [Arrival(0, 50, 2)] * 5
        player = await player_for(haproxy.url, arrivals, probe=False, metrics_urls=(replica.url,))
        run = asyncio.create_task(player.play(1))
        await wait_until(lambda: len(player.answers) == 3)
        replica.thaw()
        card = (await run).total
    assert (card.served, card.shed, replica.peak_sequences) == (2, 3, 2)
