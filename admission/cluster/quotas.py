"""Tenant quotas across several gateways.

Quotas are not divided. Each gateway keeps whole buckets and drains them by what the others report
spending, so a tenant may use any split of gateways. What it overspends between two reports becomes
a debt. A gateway whose reports do not come, or cannot be read, is taken to spend as much as we do.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from admission.quota import Bucket, Quota


class Spent(NamedTuple):
    total: float  # through this gateway since it started, net of refunds
    used: float  # of the minute's allowance, through all gateways


class Spending(NamedTuple):
    """One tenant, as one gateway reports it."""

    open_requests: int
    requests: Spent
    tokens: Spent


Spendings = Mapping[str, Spending]  # by tenant
_NO_SPENDING = Spending(0, Spent(0.0, 0.0), Spent(0.0, 0.0))


def spendings(quotas: Mapping[str, Quota], now: float) -> Spendings:
    """Of the tenants that have something to their name."""
    found = {}
    for name, quota in quotas.items():
        requests, tokens = quota.requests, quota.tokens
        open_requests = quota.waiting + quota.running if quota.tenant.max_concurrency else 0
        requests_used, tokens_used = requests.used(now), tokens.used(now)
        if open_requests or requests_used or tokens_used:
            found[name] = Spending(
                open_requests,
                Spent(requests.spent_total, requests_used),
                Spent(tokens.spent_total, tokens_used),
            )
    return found


class SharedQuotas:
    def __init__(self) -> None:
        self._applied: dict[str, dict[str, Spending]] = {}  # by peer, then tenant
        self._own_totals: dict[Bucket, float] = {}  # kept only while some peer is unheard

    def apply(
        self,
        quotas: Mapping[str, Quota],
        peers: Mapping[str, Spendings],
        gone: Collection[str],
        in_step: bool,
        now: float,
    ) -> None:
        """`peers` holds their latest reports, and for the last time those that are `gone`.

        Until we are `in_step`, after a start or an outage, the fullest bucket is taken for all.
        """
        for each in quotas.values():
            each.elsewhere = 0
        for peer, tenants in peers.items():
            applied = self._applied.setdefault(peer, {})
            for name, spending in tenants.items():
                if (quota := quotas.get(name)) is None:
                    continue
                quota.elsewhere += 0 if peer in gone else spending.open_requests
                before = applied.get(name, _NO_SPENDING)
                if spending != before:
                    _drain(quota.requests, before.requests, spending.requests, in_step, now)
                    _drain(quota.tokens, before.tokens, spending.tokens, in_step, now)
                    applied[name] = spending
        for peer in gone:
            self._applied.pop(peer, None)

    def carry_on(self, quotas: Mapping[str, Quota], gateways: int, now: float) -> None:
        """With no word from the others, allow each tenant an equal part of its quota here."""
        for quota in quotas.values():
            quota.elsewhere = 0
        self.allow_for(quotas, gateways - 1, gateways, now)

    def allow_for(
        self, quotas: Mapping[str, Quota], unheard: int, gateways: int, now: float
    ) -> None:
        """Leave an equal part of each quota to each `unheard` gateway. Call after `apply`."""
        before, self._own_totals = self._own_totals, {}
        for quota in quotas.values() if unheard else ():
            if limit := quota.tenant.max_concurrency:
                quota.elsewhere += limit - max(1, limit * (gateways - unheard) // gateways)
            for bucket in (quota.requests, quota.tokens):
                spent = bucket.spent_total - before.get(bucket, bucket.spent_total)
                bucket.drain(spent * unheard, now)
                self._own_totals[bucket] = bucket.spent_total


def _drain(bucket: Bucket, before: Spent, spent: Spent, in_step: bool, now: float) -> None:
    if not in_step:
        bucket.drain(max(0.0, spent.used - bucket.used(now)), now)
    elif spent.total != before.total:
        # A total first seen may be hours old, but no more of it counts than the peer holds.
        bucket.drain(min(spent.total - before.total, spent.used), now)
