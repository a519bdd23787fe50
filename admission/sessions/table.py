"""Tells which session a request is a turn of.

A turn resends its session's history, so it has the last blocks of the turn before: that turn's
marks. Only history makes a session one that is under way. A name tells sessions apart, and follows
one whose history was summarised, but gains nothing by itself.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

from admission.policy import Route
from admission.request import Request
from admission.sessions.session import Session, SessionKind

# First turns have a table of their own, so that one-off requests push out no session. With about
# 580 bytes a mark, sessions included, both together come to about 67 MB. That is for a fleet of
# up to `_BACKENDS`, and a larger one has as much for each backend.
_BACKENDS = 128
_MOST_FIRST_MARKS, _MOST_MARKS = 16_384, 98_304
_MOST_NAMES, _MOST_KINDS = 32_768, 1024
_QUIET_S = 3600.0  # a tenant that has begun no session for this long is taken to have left
_TAIL_BLOCKS = 2  # a client may rewrite this much of the end of its last prompt
_MOST_BRANCHES = 16  # with more, the block is the end of a shared prompt and not of a history
# A named session of at least so many turns may replace its history with one this much smaller.
_TURNS_TO_SUMMARISE, _SUMMARY = 3, 2 / 3

Key = TypeVar("Key")
Value = TypeVar("Value")


class SessionTable:
    def __init__(self) -> None:
        # Each key is mixed with the tenant, so no tenant can reach another's sessions.
        self._first_marks: OrderedDict[int, Session] = OrderedDict()
        self._marks: OrderedDict[int, Session] = OrderedDict()
        self._names: OrderedDict[int, Session | None] = OrderedDict()  # None: several use it
        self._kinds: dict[str | None, OrderedDict[Hashable, SessionKind]] = {}  # by tenant
        self._kind_count = 0
        self._began_at: dict[str | None, float] = {}  # the latest session of each of those
        self._scale = 1.0

    def size_for(self, backends: int) -> None:
        self._scale = max(backends / _BACKENDS, 1.0)

    def begin_turn(
        self, request: Request, route: Route, shared_blocks: Callable[[], int], now: float
    ) -> Session:
        """`shared_blocks` tells how much of the prompt other requests have had too."""
        scope = hash(request.tenant or "")
        known, blocks = self.find(request)
        history_tokens = request.prefix_tokens * blocks // len(request.prefix) if blocks else 0
        if known and _is_retry(known, request, blocks, now):
            session, history_tokens = known, 0
        elif known and _continues(known, request, blocks):
            session = known
        elif known and _branches(known, request, blocks):
            known.branches += 1
            session = Session(request.tenant, known.kind, route, now, answered=known.answered)
        elif summarised := self._summarised(request, scope, now):
            session, blocks, history_tokens = summarised, shared_blocks(), 0
        else:
            blocks, history_tokens = shared_blocks(), 0
            session = Session(request.tenant, self._kind(request, route, blocks, now), route, now)
        # The first to use a system prompt was not yet known to share it.
        kinds, key = self._kinds.get(request.tenant), (route.name, request.prefix[0])
        if kinds and key in kinds:
            kinds.move_to_end(key)
            session.join(kinds[key])
        session.begin_turn(request, route, history_tokens, now)
        self._mark(session, request.prefix, blocks, scope)
        if request.session is not None:
            self._name(session, request.session ^ scope, is_known=session is known)
        return session

    def find(self, request: Request) -> tuple[Session | None, int]:
        """The session with the deepest mark in this prompt, and that mark's depth in blocks."""
        scope, prefix = hash(request.tenant or ""), request.prefix
        first_marks, marks = self._first_marks, self._marks
        for depth in range(len(prefix), 0, -1):
            key = prefix[depth - 1] ^ scope
            if key in marks or key in first_marks:
                return marks.get(key) or first_marks[key], depth
        return None, 0

    def _mark(self, session: Session, prefix: tuple[int, ...], old_blocks: int, scope: int) -> None:
        """Only new blocks become marks. Earlier ones stay, for a branch or a parent's return."""
        depths = [d for d in (len(prefix), len(prefix) - _TAIL_BLOCKS) if d > old_blocks]
        new = tuple([prefix[depth - 1] for depth in depths])
        for block in session.marks if new else ():
            if self._first_marks.get(block ^ scope) is session:
                del self._first_marks[block ^ scope]
        for block in new:
            if session.under_way:
                _keep(self._marks, block ^ scope, session, self._scale * _MOST_MARKS)
            else:
                _keep(self._first_marks, block ^ scope, session, self._scale * _MOST_FIRST_MARKS)
        if len(new) == 1 and session.marks and prefix[old_blocks - 1] in session.marks:
            new += (prefix[old_blocks - 1],)
        session.marks = new or session.marks

    def _summarised(self, request: Request, scope: int, now: float) -> Session | None:
        named = None if request.session is None else self._names.get(request.session ^ scope)
        if named is None or named.is_busy(now) or named.answered < _TURNS_TO_SUMMARISE:
            return None
        if request.prompt_tokens > _SUMMARY * named.tokens:
            return None
        named.start_again()
        return named

    def _name(self, session: Session, key: int, *, is_known: bool) -> None:
        """A name is of no use once two sessions have both gone on under it."""
        holder = self._names.get(key, session)
        is_shared = holder is None or (is_known and holder is not session and holder.answered > 1)
        _keep(self._names, key, None if is_shared else session, self._scale * _MOST_NAMES)

    def _kind(self, request: Request, route: Route, shared_blocks: int, now: float) -> SessionKind:
        family = request.prefix[0] if shared_blocks else request.prompt_tokens.bit_length() // 2
        kinds, key = self._kinds.setdefault(request.tenant, OrderedDict()), (route.name, family)
        kind = kinds.pop(key, None)
        self._kind_count += kind is None
        kinds[key] = kind = kind or SessionKind()
        self._began_at[request.tenant] = now
        if self._kind_count > _MOST_KINDS:
            self._forget_a_kind(now)
        return kind

    def _forget_a_kind(self, now: float) -> None:
        """Of a tenant that has left, or else that has most, so none can push out another's."""
        tenant = min(self._began_at, key=self._began_at.__getitem__)
        if now - self._began_at[tenant] < _QUIET_S:
            tenant = max(self._kinds, key=lambda each: len(self._kinds[each]))
        self._kinds[tenant].popitem(last=False)
        self._kind_count -= 1
        if not self._kinds[tenant]:
            del self._kinds[tenant], self._began_at[tenant]


def _is_latest(known: Session, request: Request, blocks: int) -> bool:
    names = {known.name, request.session} - {None}
    return len(names) < 2 and not known.is_busy_here and request.prefix[blocks - 1] in known.marks


def _has_grown(known: Session, request: Request) -> bool:
    return len(request.prefix) > known.blocks or request.body_bytes > known.body_bytes


def _is_retry(known: Session, request: Request, blocks: int, now: float) -> bool:
    """Of a turn that had no answer, perhaps with more added."""
    return known.pause is None and not known.is_busy(now) and _is_latest(known, request, blocks)


def _continues(known: Session, request: Request, blocks: int) -> bool:
    return _has_grown(known, request) and _is_latest(known, request, blocks)


def _branches(known: Session, request: Request, blocks: int) -> bool:
    """A child that starts from its parent's history, or a parent that its child has overtaken."""
    return known.answered > 1 and known.branches < _MOST_BRANCHES and len(request.prefix) > blocks


def _keep(table: OrderedDict[Key, Value], key: Key, value: Value, most: float) -> None:
    table[key] = value
    table.move_to_end(key)
    for _ in range(2):  # so that it shrinks with the fleet, though not all at once
        if len(table) > most:
            table.popitem(last=False)
