"""The simulated replica's behaviour. tests/contract compares its bytes with real vLLM's."""

import asyncio
import json
import signal

import httpx
import openai
import pytest

from capacity.replica.lengths import seed_for
from capacity.replica.process import ReplicaProcess
from capacity.replica.settings import ReplicaSettings
from tests.harness import WEIR, Program, chat, free_port, metric, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = 60_000


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


async def scrape(http, replica, name):
    return metric((await http.get(f"{replica.url}/metrics")).text, name)


@pytest.mark.parametrize(
    ("fields", "tokens", "reason"),
    [
        ({"seed": seed_for(5)}, 5, "stop"),
        ({"seed": seed_for(50)}, 20, "length"),
        ({"seed": seed_for(5), "ignore_eos": True}, 20, "length"),
        ({"seed": 5}, 20, "length"),
    ],
)
async def test_an_answer_ends_where_its_seed_says(start_replica, http, fields, tokens, reason):
    replica = await start_replica()
    reply = (await http.post(replica.url + CHAT, json=chat(max_tokens=20, **fields))).json()
    assert reply["usage"]["completion_tokens"] == tokens
    assert reply["choices"][0]["finish_reason"] == reason


async def test_output_is_clamped_to_the_context_and_a_longer_prompt_is_refused(start_replica, http):
    replica = await start_replica(max_model_len=48)
    clamped = await http.post(replica.url + CHAT, json=chat(max_tokens=1000))
    assert clamped.json()["usage"]["total_tokens"] == 48
    refused = await http.post(replica.url + CHAT, json=chat(" word" * 48))
    assert refused.status_code == 400
    assert "maximum context length is 48" in refused.text


async def test_the_cache_is_hit_by_the_same_text_with_the_same_salt(start_replica, http):
    replica = await start_replica()

    async def cached_tokens(text, salt):
        body = {"input": text, "max_output_tokens": 1, "cache_salt": salt}
        reply = await http.post(f"{replica.url}/v1/responses", json=body)
        return reply.json()["usage"]["input_tokens_details"]["cached_tokens"]

    assert await cached_tokens(" alpha" * 300, "a") == 0
    assert await cached_tokens(" alpha" * 300 + " and more", "a") == 320
    assert await cached_tokens(" alpha" * 300, "b") == 0
    assert await cached_tokens(" omega" * 300, "a") == 16  # the default system text
    assert await scrape(http, replica, "vllm:prefix_cache_hits_total") == 336


async def test_preempted_answers_still_arrive_whole(start_replica, http):
    replica = await start_replica(kv_cache_tokens=512, slowdown=0.01)
    replica.freeze()
    bodies = [chat(f"{n} word" * 20, max_tokens=200, stream=True) for n in range(4)]
    replies = asyncio.gather(*(http.post(replica.url + CHAT, json=body) for body in bodies))
    await wait_until(lambda: replica.sequences == 4)
    replica.thaw()
    for reply in await replies:
        text = "".join(event["choices"][0]["delta"]["content"] for event in events(reply.text))
        assert text == " one two three four five six seven eight nine ten" * 20
    assert await scrape(http, replica, "vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_aborts_its_request(start_replica, http, stream):
    replica = await start_replica()
    body = chat(max_tokens=ENDLESS, stream=stream, n=2)
    call = asyncio.create_task(http.post(replica.url + CHAT, json=body))
    await wait_until(lambda: replica.driver.load.running == 2)
    call.cancel()
    await wait_until(lambda: replica.driver.load.running == 0)
    assert await scrape(http, replica, "vllm:kv_cache_usage_perc") == 0
    assert await scrape(http, replica, "vllm:generation_tokens_total") < ENDLESS


async def test_a_frozen_engine_looks_healthy_and_idle(start_replica, http):
    replica = await start_replica(max_num_queued_reqs=1)
    replica.freeze()
    call = asyncio.create_task(http.post(replica.url + CHAT, json=chat()))
    await wait_until(lambda: replica.sequences)
    assert (await http.get(f"{replica.url}/health")).status_code == 200
    assert (await http.get(f"{replica.url}/health_generate?timeout_s=0")).status_code == 503
    assert await scrape(http, replica, "vllm:num_requests_waiting") == 0
    assert (await http.post(replica.url + CHAT, json=chat())).status_code == 503
    replica.thaw()
    assert (await call).status_code == 200


async def test_the_key_guards_only_what_it_guards_in_vllm(start_replica, http):
    replica = await start_replica(api_key="secret")
    url = f"{replica.url}/v1/models"
    assert (await http.get(url, headers={"x-api-key": "secret"})).status_code == 401
    assert (await http.get(url, headers={"authorization": "Bearer secret"})).status_code == 200
    assert (await http.get(f"{replica.url}/metrics")).status_code == 200


async def test_it_embeds_ranks_and_decodes_its_own_tokens(start_replica, http):
    replica = await start_replica(generates=False)
    assert (await http.post(replica.url + CHAT, json=chat())).status_code == 404
    async with openai.AsyncOpenAI(base_url=f"{replica.url}/v1", api_key="none") as client:
        vectors = (await client.embeddings.create(model="sim", input=["a", "b", "a"])).data
    assert vectors[0].embedding == vectors[2].embedding != vectors[1].embedding

    ranking = {"query": "red apple", "documents": ["blue sky", "red apple pie"]}
    ranked = (await http.post(f"{replica.url}/v1/rerank", json=ranking)).json()
    assert [result["index"] for result in ranked["results"]] == [1, 0]
    scored = await http.post(f"{replica.url}/score", json={"text_1": "a", "text_2": ["a", "b"]})
    assert [item["score"] for item in scored.json()["data"]] == [1, 0]

    tokens = (await http.post(f"{replica.url}/tokenize", json={"prompt": "Привет, world"})).json()
    text = await http.post(f"{replica.url}/detokenize", json={"tokens": tokens["tokens"]})
    assert text.json() == {"prompt": "Привет, world"}


async def test_a_killed_process_cuts_its_streams_and_restarts_on_its_port(http):
    async with ReplicaProcess(ReplicaSettings()) as replica:
        url = replica.url + CHAT
        async with http.stream("POST", url, json=chat(max_tokens=ENDLESS, stream=True)) as reply:
            await replica.kill()
            with pytest.raises(httpx.TransportError):
                await reply.aread()
        await replica.start()
        assert (await http.post(url, json=chat())).status_code == 200


async def test_on_sigterm_the_command_ends_answers_as_aborted(cleanup, http, tmp_path):
    port = free_port()
    address = f"127.0.0.1:{port}"
    program = Program([WEIR, "replica", "--port", port, "--model", "tiny"], tmp_path / "log")
    cleanup.push_async_callback(program.kill)
    await program.spawn()
    await program.wait_for_http(f"http://{address}/health")
    body = chat(model="tiny", max_tokens=ENDLESS, stream=True)
    async with http.stream("POST", f"http://{address}{CHAT}", json=body) as reply:
        program.send_signal(signal.SIGTERM)
        await reply.aread()
    assert events(reply.text)[-1]["choices"][0]["finish_reason"] == "abort"
    assert await program.wait() == 0
