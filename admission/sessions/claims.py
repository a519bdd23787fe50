"""Whose claim to room is better: by route, and then by each tenant's share for its weight."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from admission.quota import Quota
from admission.sessions.session import Session
from admission.sessions.working_set import WorkingSet

_UNFAIR = 1.25  # a tenant takes room only from one that would still hold this many times more


class Standing(NamedTuple):
    """Lower is better."""

    is_background: bool
    lowness: int  # of its route's priority
    share_tokens: float  # that its tenant holds, over that tenant's weight


class Claims:
    """In one pool, at one moment."""

    def __init__(self, working_sets: Iterable[WorkingSet], quotas: Mapping[str, Quota]) -> None:
        self._working_sets = list(working_sets)
        self._quotas = quotas
        self._worst: Standing | None = None
        self._shares: dict[str | None, float] = defaultdict(float)
        for held in self._working_sets if len(quotas) > 1 else ():
            for session in held.sessions:
                self._shares[session.tenant] += held.tokens_of(session) / self._weight(session)

    def standing(self, session: Session, adding: Session | None = None) -> Standing:
        """If its tenant also held `adding`. So a large claim cannot hold up modest tenants."""
        route, share_tokens = session.route, self._shares[session.tenant]
        if adding is not None and len(self._quotas) > 1:
            share_tokens += adding.tokens / self._weight(session)
        return Standing(route.background, -route.priority, share_tokens)

    def may_displace(self, session: Session, now: float) -> bool:
        """Whether one that has room has a clearly worse claim to it."""
        if all(held.excess_tokens(now) > 0 for held in self._working_sets):
            return False  # the last to be displaced has not yet made way
        own = self.standing(session, adding=session)
        own = own._replace(share_tokens=_UNFAIR * own.share_tokens)
        if self._worst is None:
            self._worst = max(self._standings(), default=own)
        # The worst may have left since, but mostly there is none worse and no need to look.
        return self._worst > own and any(other > own for other in self._standings())

    def _standings(self) -> Iterator[Standing]:
        return (self.standing(each) for held in self._working_sets for each in held.sessions)

    def must_make_way(self, session: Session, held: WorkingSet, excess_tokens: float) -> bool:
        """The worst claims go, and of them the smallest sessions, which are cheapest to rebuild.

        One that has already had to goes last, so that the waiting is shared.
        """

        def weakness(each: Session) -> tuple[Standing, float, int]:
            return self.standing(each), -each.got_room_at, -each.tokens

        own = weakness(session)
        weaker = (each for each in held.sessions if weakness(each) > own)
        return sum(map(held.tokens_of, weaker)) < excess_tokens

    def _weight(self, session: Session) -> float:
        quota = self._quotas.get(session.tenant or "")
        return quota.tenant.weight if quota else 1.0
