from admission.estimators.prefix_directory import PrefixDirectory
from admission.estimators.prefix_index import PrefixIndex
from admission.request import Request


def prompt(*blocks):
    return Request(100 * len(blocks) + 1, prefix=blocks, prefix_tokens=100 * len(blocks))


def test_the_oldest_tail_is_forgotten_first():
    index = PrefixIndex()
    index.set_capacity(500)
    index.remember((1, 2, 3, 4), 400)
    index.remember((5, 6), 200)
    assert index.cached_tokens(prompt(1, 2, 3, 4)) == 300


def test_tiny_ends_of_contexts_do_not_make_the_index_outgrow_its_cache():
    index, request = PrefixIndex(), prompt(1)
    index.set_capacity(320_000)
    for _ in range(6000):
        index.hold(request)
        index.release(request, 0)
    assert len(index.blocks) == 320_000 // 64


def test_the_directory_has_what_the_indexes_have_and_no_more():
    directory, first, second = PrefixDirectory(), PrefixIndex(), PrefixIndex()
    first.set_capacity(300)
    for index in first, second:
        index.remember((1, 2), 200)
        index.list_in(directory)
    first.remember((3, 4), 200)
    assert directory.holders == {1: (first, second), 2: (second,), 3: (first,), 4: (first,)}
    first.hold(prompt(5))
    first.release(prompt(5), 250)
    assert directory.holders == {1: (second,), 2: (second,), 5: (first,)}
    first.forget()
    second.list_in(None)
    assert not directory.holders


def test_a_prefix_that_running_requests_share_counts_once():
    index, requests = PrefixIndex(), [prompt(1, 2, 3), prompt(1, 2, 4)]
    for request in requests:
        index.hold(request)
    assert index.shared_tokens == 200
    index.release(requests[0], 0)
    assert index.shared_tokens == 0


def test_hits_that_the_engine_does_not_confirm_are_doubted():
    index, request = PrefixIndex(), prompt(*range(50))
    for _ in range(20):
        index.hold(request)
        index.correct(queried_tokens=5000, hit_tokens=0)
    assert index.cached_tokens(request) < 500
