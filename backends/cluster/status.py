"""A read-only picture of the gateways that share this fleet."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GatewaySummary:
    name: str
    own: bool
    running: int
    waiting: int
    share: float  # of the fleet, 0 to 1
    age_s: float  # since it was last heard from
    demand_replicas: Mapping[str, float]  # by pool, of this gateway's own traffic


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    connected: bool
    error: str | None  # why Redis cannot be used; it never holds the URL or the password
    gateways: list[GatewaySummary]  # while Redis is lost, the last known membership
