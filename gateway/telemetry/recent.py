"""The latest decisions, and the search of them."""

import itertools
from collections import deque
from collections.abc import Iterator

import msgspec

from gateway.telemetry.decisions import Decision
from gateway.telemetry.rows import facts_of, label_of
from gateway.telemetry.slices import in_slices

KEPT_DECISIONS = 5000  # of each kind; about 4 MB
# A trusted edge may name any number of tenants. With fewer than this each, the oldest goes.
_LEAST_SHARE = 4

# How well a decision matches, best first.
_ITS_ID, _A_WHOLE_VALUE, _EVERY_WORD = range(3)


class Matches(msgspec.Struct):
    decisions: list[Decision]
    total: int  # that match, of which `decisions` may be only the first


class _Latest:
    """When it is full, a tenant with more than the average loses its oldest: longest queue drop."""

    def __init__(self, kept: int) -> None:
        self.by_number: dict[int, Decision] = {}  # oldest first
        self._kept = kept
        self._numbers: dict[str | None, deque[int]] = {}  # by tenant, and never empty
        self._longest: str | None = None  # the tenant with the most, as last computed

    def add(self, number: int, decision: Decision) -> None:
        numbers = self._numbers
        self.by_number[number] = decision
        if decision.tenant not in numbers:
            numbers[decision.tenant] = deque()
        numbers[decision.tenant].append(number)
        if len(self.by_number) <= self._kept:
            return
        tenant = self._loser(decision.tenant)
        del self.by_number[numbers[tenant].popleft()]
        if not numbers[tenant]:
            del numbers[tenant]

    def _loser(self, newcomer: str | None) -> str | None:
        numbers = self._numbers
        average = self._kept / len(numbers)
        for tenant in newcomer, self._longest:
            if len(numbers.get(tenant, ())) > max(average, _LEAST_SHARE):
                return tenant
        if average < _LEAST_SHARE:
            return next(iter(self.by_number.values())).tenant
        self._longest = max(numbers, key=lambda name: len(numbers[name]))
        return self._longest


class Decisions:
    """The latest decisions. Problems are kept apart too, so that successes do not flush them."""

    def __init__(self, kept: int = KEPT_DECISIONS) -> None:
        self._latest, self._problems = _Latest(kept), _Latest(kept)
        self._numbers = itertools.count()

    def add(self, decision: Decision) -> None:
        number = next(self._numbers)
        self._latest.add(number, decision)
        if decision.is_problem:
            self._problems.add(number, decision)

    async def search(self, text: str, problems_only: bool, limit: int) -> Matches:
        """Those whose row has every word of `text`: the closest first, and then the newest."""
        kept = self._problems.by_number
        if not problems_only:
            kept = kept | self._latest.by_number
        found = [kept[number] for number in sorted(kept, reverse=True)]
        if text:
            ranks = await in_slices(_ranks(found, text))
            ranked = [(rank, index) for index, rank in enumerate(ranks) if rank is not None]
            found = [found[index] for _, index in sorted(ranked)]
        return Matches(found[:limit], len(found))


def _ranks(decisions: list[Decision], text: str) -> Iterator[int | None]:
    wanted = _fold(text)
    words = wanted.split()
    for each in decisions:
        facts = facts_of(each)
        values = [label_of(each), each.outcome, *facts.values()]
        row = _fold("\n".join(["", *values, each.explanation, *facts]))
        if each.request_id == text:
            yield _ITS_ID
        elif f"\n{wanted}\n" in row:
            yield _A_WHOLE_VALUE
        else:
            yield _EVERY_WORD if all(word in row for word in words) else None


def _fold(text: str) -> str:
    return text.casefold().replace("_", " ").replace("http://", "")
