"""Admission's special rules, each with a way to turn it off, and its numbers in groups."""

import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import NamedTuple
from unittest.mock import patch

from admission.placement import gates

Changes = Mapping[str, object]  # by name under `admission`


class Rule(NamedTuple):
    off: Changes
    promise: str = ""  # that it guards, whatever it is worth in goodput


def _never(*args: object, **kwargs: object) -> None:
    return None


def _always(*args: object) -> bool:
    return True


def _without(check: str) -> Changes:
    tables = "CAPACITY_CHECKS", "ALWAYS_CHECKS", "REQUEST_CHECKS"
    gone = getattr(gates, check)
    return {
        f"placement.gates.{table}": tuple(each for each in getattr(gates, table) if each != gone)
        for table in tables
    }


_KEPT = "97% of the answers served are in target"
RULES = {
    "pacing": Rule(_without("_pacing")),
    "pacing: a lower aim after misses": Rule({"ledger.pacing._AIM_PER_MISS": 0}, _KEPT),
    "pacing: a margin for a wandering speed": Rule(
        {"estimators.steadiness.Steadiness.observe": _never}, _KEPT
    ),
    "pacing: short prompts pass a debt": Rule({"ledger.pacing._LONG": math.inf}),
    "pacing: less credit for short answers": Rule({"ledger.pacing._LEAST_CREDIT": 3}, _KEPT),
    "pacing: more for long answers": Rule({"ledger.pacing._LONG_TOKENS": math.inf}),
    "the TPOT gate": Rule(_without("_tpot")),
    "the TTFT gate": Rule(_without("_ttft")),
    "the learned TTFT margin": Rule(
        {"estimators.latency.LatencyModel.note_ttft_error": _never}, _KEPT
    ),
    "the head-of-line gate": Rule(_without("_head_of_line"), "a lender keeps its targets"),
    "a short backlog for patient routes": Rule(
        _without("_patient_backlog"), "limits need not be told"
    ),
    "best-effort prefill": Rule(_without("_best_effort_prefill"), "a lender keeps its targets"),
    "the tenant reserve": Rule(_without("_tenant_reserve"), "tenants are isolated"),
    "a margin for prompts not yet gauged": Rule(
        {"ledger.kv_use._COMMON_ERROR": 0}, "no preemptions"
    ),
    "the denial cache": Rule({"ledger.denial_cache.DenialCache.put": _never}),
    "keeping a backend clear": Rule(
        {"scheduling.scheduler._Hold.keep_from": _never}, "no size or priority starves"
    ),
    "backfilling": Rule(
        {"placement.backfill.Backfill.delayed_by": _always}, "a large request holds up nobody"
    ),
    "a share for neglected sizes": Rule(
        {"queueing.fair_queue._OLDEST_SHARE": 0}, "no size starves"
    ),
    "late requests yield": Rule({"pools.pool.PoolState.must_yield": _never}),
    "late ones under their share do not": Rule(
        {"queueing.fair_queue.PoolQueue.is_under_share": _never}, "tenants are isolated"
    ),
    "clearing late requests": Rule(
        {"scheduling.shedding._OLDEST_JUDGED": 0}, "a caller hears early"
    ),
    "refusing the hopeless": Rule(
        {"queueing.drain_rate.DrainRate.hopeless": _never}, "a caller hears early"
    ),
    "waiting for a cached prefix": Rule(
        {"placement.cost._WAIT_PER_SAVING": 0, "placement.cost._WAIT_PER_SAVING_WHEN_FULL": 0}
    ),
    "noticing longer answers": Rule(
        {"estimators.output_length._ALARM": math.inf}, "no preemptions"
    ),
    "finding the token budget": Rule(
        {"estimators.budget.BudgetFinder.observe": _never}, "limits need not be told"
    ),
    "finding the slots": Rule(
        {"estimators.slots.SlotFinder.observe": _never}, "limits need not be told"
    ),
}

NUMBERS = {
    "pacing credit": (
        "ledger.pacing._MOST_CREDIT",
        "ledger.pacing._LEAST_CREDIT",
        "ledger.pacing._LONG_CREDIT",
        "ledger.pacing._MOST_DEBT",
    ),
    "TPOT misses": ("placement.gates._MOST_MISSES", "placement.gates._MOST_MISSES_AT_LAST"),
    "KV margins": ("ledger.kv_forecast.KV_SIGMAS", "ledger.kv_forecast._SIZE_ERROR"),
    "TTFT margins": ("ledger.sampler.SIZE_MARGIN", "placement.cost._MOST_MARGIN"),
    "standing overload": (
        "queueing.overload._STANDING_S",
        "queueing.overload._BURST_S",
        "queueing.overload._LEAST_LOSS",
    ),
    "queueing": (
        "queueing.fair_queue._BURST_S",
        "queueing.fair_queue._MOST_CREDIT_S",
        "queueing.fair_queue._OLDEST_SHARE",
        "scheduling.scheduler._MOST_SKIPPED",
        "scheduling.scheduler._MOST_DENIED",
    ),
    "placement": (
        "placement.cost._WAIT_PER_SAVING",
        "placement.cost._WAIT_PER_SAVING_WHEN_FULL",
        "placement.scoring._KV_TOKENS_PER_SEQUENCE",
    ),
    "learning": (
        "estimators.output_length._MEMORY",
        "estimators.output_length._ENOUGH",
        "estimators.speed_filter._SURPRISE",
        "estimators.route_demand.WINDOW_S",
    ),
}


def changes_of(variant: str) -> Changes:
    """A rule's name turns it off. A group's, with " x2" or " x0.5", scales its numbers."""
    if variant in RULES:
        return RULES[variant].off
    group, _, factor = variant.rpartition(" x")
    return {name: resolve_name(f"admission.{name}") * float(factor) for name in NUMBERS[group]}


def variants() -> list[str]:
    return [*RULES, *(f"{group} x{factor}" for group in NUMBERS for factor in (0.5, 2))]


@contextmanager
def applied(changes: Changes) -> Iterator[None]:
    """Also in the modules that imported a changed name."""
    if not inspect.isfunction(resolve_name("admission.controller.Controller.submit")):
        raise SystemExit("Compiled code cannot be patched. Run this without COMPILED=1.")
    modules = [module for name, module in sys.modules.items() if name.startswith("admission.")]
    with ExitStack() as stack:
        for name, value in changes.items():
            old, last = resolve_name(f"admission.{name}"), name.rpartition(".")[2]
            importers = [m for m in modules if last[0] != "_" and vars(m).get(last) is old]
            stack.enter_context(patch(f"admission.{name}", value))
            for module in importers:
                stack.enter_context(patch.object(module, last, value))
        yield
