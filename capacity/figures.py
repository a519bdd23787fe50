"""How the capacity reports write their figures. A dash is one that is not known."""

from admission.policy import Slo
from capacity.scoring import Percentiles
from capacity.units import format_duration

UNKNOWN = "-"


def ms(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f}"


def share(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1%}"


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def p90(values: Percentiles | None) -> float | None:
    return values.p90 if values else None


def describe_slo(slo: Slo, e2e_s: float | None = None) -> str:
    named = {"TTFT": slo.ttft_s, "TPOT": slo.tpot_s, "max ITL": slo.itl_s, "end to end": e2e_s}
    given = [f"{name} {format_duration(limit_s)}" for name, limit_s in named.items() if limit_s]
    return ", ".join(given) or "no latency targets"
