import random

import pytest

from capacity.engine import Engine, EngineSettings, QueueCap, Sequence
from capacity.step_model import StepModel

# A step's duration then reads as its count of one kind of work.
PROMPT_TOKENS = StepModel(0, 1, 0, 0, 0, 0)
KV_TOKENS = StepModel(0, 0, 0, 1, 0, 0)


def start(*sequences, model=PROMPT_TOKENS, **settings):
    engine = Engine(EngineSettings(**settings), model)
    for sequence in sequences:
        engine.add(sequence)
    return engine


def run(engine, most=100_000):
    steps = []
    while len(steps) < most and engine.start_step() is not None:
        steps.append(engine.finish_step())
    return steps


def test_decodes_go_first_and_a_long_prompt_fills_the_rest_of_the_budget():
    engine = start(*(Sequence(10, 50) for _ in range(100)), async_scheduling=False)
    run(engine, 1)
    engine.add(Sequence(5000, 1))
    assert [step.duration_s for step in run(engine, 4)] == [1948, 1948, 1104, 0]


def test_a_decode_reads_its_whole_context():
    engine = start(Sequence(100, 4), model=KV_TOKENS, async_scheduling=False)
    assert [step.duration_s for step in run(engine)] == [0, 101, 102, 103]


@pytest.mark.parametrize(("async_scheduling", "steps_missed"), [(True, 2), (False, 1)])
def test_an_arrival_misses_the_steps_already_planned(async_scheduling, steps_missed):
    engine = start(Sequence(10, 50), async_scheduling=async_scheduling)
    engine.start_step()
    late = Sequence(10, 1)
    engine.add(late)
    assert [late in step.first_tokens for step in run(engine)].index(True) == steps_missed


def test_a_prompt_that_does_not_fit_blocks_a_small_one_behind_it():
    engine = start(Sequence(1500, 50), Sequence(1500, 5), Sequence(8, 5), kv_cache_tokens=2560)
    run(engine, 10)
    assert (engine.load().running, engine.load().waiting) == (1, 2)


def test_output_is_not_reserved_so_the_newest_are_preempted_as_in_real_vllm():
    sequences = [Sequence(400, 500) for _ in range(4)]
    engine = start(*sequences, kv_cache_tokens=2560, block_tokens=64)
    run(engine)
    assert [sequence.preemptions for sequence in sequences] == [0, 0, 1, 1]
    assert engine.load().generated_tokens_total == 2000


def test_a_prompt_is_booked_whole_at_its_first_token():
    engine = start(Sequence(5000, 2))
    run(engine, 2)
    load = engine.load()
    assert (load.steps_total, load.prompt_tokens_total) == (0, 0) and load.kv_usage > 0
    run(engine, 1)
    assert (engine.load().steps_total, engine.load().prompt_tokens_total) == (1, 5000)


def test_a_shared_prefix_is_computed_and_held_once():
    prefix = tuple(range(100))
    engine = start(*(Sequence(1601, 9, prefix) for _ in range(8)), kv_cache_tokens=16_000)
    assert run(engine, 1)[0].duration_s == 1601 + 7
    assert engine.load().kv_usage == (100 + 8) / 1000
    assert engine.load().prefix_hits_total == 7 * 1600


def test_the_cache_forgets_the_end_of_the_least_recently_used_prompt_first():
    engine = start(kv_cache_tokens=320)
    prefix = tuple(range(10))
    again = Sequence(161, 1, prefix)
    for sequence in Sequence(161, 1, prefix), Sequence(223, 1), again:
        engine.add(sequence)
        run(engine)
    assert again.cached_tokens == 6 * 16


def test_priority_orders_the_queue_only_when_it_is_switched_on():
    for priority_scheduling, first in (True, -9), (False, 9):
        sequences = Sequence(9, 2, priority=9), Sequence(9, 2, priority=-9)
        engine = start(*sequences, max_num_seqs=1, priority_scheduling=priority_scheduling)
        assert run(engine)[0].first_tokens[0].priority == first


def test_queue_caps_count_what_vllm_counts():
    assert start(max_num_queued_reqs=4).refusal(6) is QueueCap.REQUESTS
    engine = start(Sequence(100, 9), max_num_queued_tokens=100)
    assert engine.refusal() is QueueCap.TOKENS
    run(engine, 1)
    assert engine.refusal() is None


@pytest.mark.parametrize("seed", range(24))
def test_every_block_and_token_is_accounted_for_under_preemption_and_aborts(seed):
    rng = random.Random(seed)
    engine = start(
        max_num_seqs=8,
        max_num_batched_tokens=64,
        kv_cache_tokens=400,
        hash_tokens=32,
        priority_scheduling=seed % 2,
        async_scheduling=seed % 3,
        prefix_caching=seed % 5,
    )
    sequences, aborted, finished = [], set(), []
    for _ in range(1500):
        busy = engine.start_step() is not None
        if rng.random() < 0.05:
            prefix = tuple(range(100 * rng.randrange(3), 1000))[: rng.randrange(9)]
            sequences.append(
                Sequence(rng.randint(1, 300), rng.randint(1, 150), prefix, rng.randrange(3))
            )
            engine.add(sequences[-1])
        live = [sequence for sequence in sequences if not sequence.ended]
        if live and rng.random() < 0.02:
            aborted.add(victim := rng.choice(live))
            engine.abort(victim)
        if busy:
            finished += engine.finish_step().finished
        load = engine.load()
        assert 0 <= load.kv_usage <= 1
        assert load.generated_tokens_total == sum(map(engine.generated, sequences))
    for step in run(engine):
        finished += step.finished
    assert len(finished) == len(set(finished)) and set(finished) == set(sequences) - aborted
    assert all(engine.generated(sequence) == sequence.output_tokens for sequence in finished)
    load = engine.load()
    assert (load.running, load.waiting, load.kv_usage) == (0, 0, 0)
