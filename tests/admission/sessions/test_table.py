"""Which session a request is taken to be a turn of."""

from admission.request import Request
from admission.sessions import table as table_module
from admission.sessions.table import SessionTable
from tests.admission.driver import route

ROUTE = route()
SYSTEM = (1, 2, 3, 4)
BLOCK_TOKENS = 256


def blocks(start, count):
    return tuple(range(start, start + count))


class Turns:
    def __init__(self):
        self.table, self.now = SessionTable(), 0.0

    def begin(self, prefix, **fields):
        self.now += 1
        tokens = len(prefix) * BLOCK_TOKENS
        request = Request(
            tokens, body_bytes=4 * tokens, prefix=prefix, prefix_tokens=tokens, **fields
        )
        return self.table.begin_turn(request, ROUTE, lambda: len(SYSTEM), self.now)

    def answered(self, prefix, **fields):
        session = self.begin(prefix, **fields)
        session.end_turn(50, self.now)
        return session

    def history(self, start, turns, **fields):
        """Plays so many turns, and gives their session and the last prompt."""
        for turn in range(1, turns + 1):
            prefix = SYSTEM + blocks(start, 4 * turn)
            session = self.answered(prefix, **fields)
        return session, prefix


def test_sessions_that_share_a_system_prompt_are_told_apart_by_their_history():
    turns = Turns()
    first, second = (turns.answered(SYSTEM + blocks(start, 4)) for start in (100, 200))
    assert first is not second and first.kind is second.kind
    assert turns.begin(SYSTEM + blocks(200, 8)) is second
    assert turns.begin(SYSTEM + blocks(100, 8)) is first
    assert not turns.begin(SYSTEM + blocks(300, 8)).under_way


def test_a_client_may_rewrite_the_end_of_its_last_prompt():
    turns = Turns()
    session, prefix = turns.history(100, 2)
    assert turns.begin(prefix[:-2] + blocks(900, 6)) is session


def test_children_that_start_from_a_parents_history_are_sessions_of_their_own():
    turns = Turns()
    parent, prefix = turns.history(100, 3)
    children = [turns.begin(prefix + blocks(start, 4)) for start in (500, 600, 700)]
    assert len(set(children)) == 3 and all(child.under_way for child in children)
    for child in children:
        child.end_turn(50, turns.now)
    assert turns.begin(prefix + blocks(600, 8)) is children[1]
    assert parent.kind is children[1].kind


def test_a_retry_keeps_its_place_in_the_line_and_is_no_second_turn():
    turns = Turns()
    session = turns.begin(SYSTEM + blocks(100, 4))
    session.end_turn(None, turns.now)
    assert turns.begin(SYSTEM + blocks(100, 4)) is session
    assert not session.under_way and session.first_seen_at == 1


def test_a_name_alone_gains_nothing():
    turns = Turns()
    session, _ = turns.history(100, 4, session=7)
    claimant = turns.begin(SYSTEM + blocks(500, 20), session=7)
    assert claimant is not session and not claimant.under_way


def test_a_named_session_goes_on_after_its_history_is_summarised():
    turns = Turns()
    session, _ = turns.history(100, 4, session=7)
    assert turns.begin(SYSTEM + blocks(500, 3), session=7) is session and session.under_way


def test_no_tenant_can_enter_anothers_session():
    turns = Turns()
    _, prefix = turns.history(100, 4, session=7, tenant="a")
    assert not turns.begin(prefix + blocks(900, 4), session=7, tenant="b").under_way
    assert not turns.begin(SYSTEM + blocks(500, 3), session=7, tenant="b").under_way


def test_a_flood_of_one_off_requests_is_bounded_and_pushes_out_no_session(monkeypatch):
    monkeypatch.setattr(table_module, "_MOST_FIRST_MARKS", 50)
    turns = Turns()
    session, prefix = turns.history(100, 2)
    one_offs = [turns.answered(SYSTEM + blocks(start, 4)) for start in range(1000, 3000, 10)]
    assert turns.begin(SYSTEM + blocks(1000, 8)) is not one_offs[0]
    assert turns.begin(prefix + blocks(900, 4)) is session


def test_no_tenant_can_make_weir_forget_anothers_kinds(monkeypatch):
    monkeypatch.setattr(table_module, "_MOST_KINDS", 8)
    turns = Turns()
    kind = turns.answered(SYSTEM + blocks(100, 4), tenant="a").kind
    for start in range(1000, 2000, 10):
        turns.answered(blocks(start, 8), tenant="b")
    assert turns.begin(SYSTEM + blocks(200, 4), tenant="a").kind is kind


def test_the_kinds_of_tenants_that_have_gone_quiet_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(table_module, "_MOST_KINDS", 8)
    turns = Turns()
    for gone in range(8):
        turns.answered(blocks(100, 8), tenant=f"gone-{gone}")
    turns.now += 2 * 3600
    starts = range(1000, 1080, 10)
    kinds = [turns.answered(blocks(start, 8), tenant="live").kind for start in starts]
    again = [turns.begin(blocks(start, 4) + blocks(9, 4), tenant="live").kind for start in starts]
    assert all(kind is before for kind, before in zip(again, kinds, strict=True))


def test_the_table_grows_and_shrinks_with_the_fleet():
    turns, prefix = Turns(), SYSTEM + blocks(100, 4)
    turns.table.size_for(256)
    session = turns.answered(prefix)
    for number in range(1, 8200):  # two marks each, which is more than a small fleet keeps
        turns.begin(SYSTEM + blocks(1000 * number, 4))
    request = Request(2048, prefix=prefix, prefix_tokens=2048)
    assert turns.table.find(request)[0] is session
    turns.table.size_for(2)
    turns.begin(SYSTEM + blocks(200, 4))
    assert turns.table.find(request)[0] is None
