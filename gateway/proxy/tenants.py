"""Who sent a request, and what its headers may ask of admission."""

import functools
from collections.abc import Collection, Mapping

from admission.policy import Slo
from admission.request import Outcome, Request
from backends.protocol.errors import Refusal
from capacity.units import parse_duration
from gateway.config.settings import Settings, key_digest

TTL_HEADER = "x-llm-d-inference-ttl"  # a Go duration, such as 1m30s
READ_TIMEOUT_HEADER = "x-stainless-read-timeout"  # seconds, from the Python SDKs
TIMEOUT_HEADER = "x-stainless-timeout"  # seconds, rounded down, from the Node SDKs
OBJECTIVE_HEADER = "x-llm-d-inference-objective"
FAIRNESS_HEADER = "x-llm-d-inference-fairness-id"
TTFT_HEADER = "x-llm-d-slo-ttft-ms"
TPOT_HEADER = "x-llm-d-slo-tpot-ms"

# Shed a little before the client gives up, so that it gets the 429 and its Retry-After.
TIMEOUT_SHARE = 0.9
# Node SDKs round a timeout under a second down to 0. This is the timeout assumed for that.
SUBSECOND_TIMEOUT_S = 0.25
MAX_NAME_CHARS = 253  # Kubernetes' limit on the name of an object, which an objective is
MAX_HEADER_DURATION_S = 7 * 86400.0
MAX_DURATION_CHARS = 64  # Go writes its longest duration in 25


class Unauthorized(Refusal):
    """The request has no valid key. The message never quotes one."""

    def __init__(self, message: str) -> None:
        super().__init__(Outcome.UNAUTHORIZED, message)


class Tenants:
    """Headers are a mapping from lower-case names, decoded as Latin-1."""

    def __init__(self, settings: Settings) -> None:
        self._access = settings.access
        self._names = settings.policy.tenants.keys()
        self._matched_headers = {
            name for route in settings.policy.routes for name in route.match.headers
        }

    def identify(self, headers: Mapping[str, str]) -> str | None:
        """The tenant's name, or None if the policy has no tenants."""
        return self.authenticate(headers)[0]

    def authenticate(self, headers: Mapping[str, str]) -> tuple[str | None, Collection[bytes]]:
        """The tenant, and the names of the headers that hold any tenant's key."""
        if not self._names:
            return None, ()
        access = self._access
        keys, owners = _offered_keys(headers), {}
        for header, key in keys:
            # Only digests are compared, so the time taken says nothing of how near a guess was.
            if owner := access.keys.get(key_digest(key.encode("latin-1", "replace"))):
                owners[header] = owner
        named = headers.get(access.tenant_header, "").strip() if access.tenant_header else ""
        if named in self._names:
            return named, owners
        if owners:
            return next(iter(owners.values())), owners
        # The SDKs send some key even when they have none, so an unknown key counts as none.
        if access.default_tenant is not None:
            return access.default_tenant, ()
        if named:
            raise Unauthorized(f"The {access.tenant_header} header names no known tenant.")
        if keys:
            raise Unauthorized("The API key is not valid.")
        raise Unauthorized(
            "An API key is required. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def cache_salt(self, tenant: str | None) -> str | None:
        return None if tenant is None else self._access.cache_salts.get(tenant)

    def annotate(
        self, request: Request, tenant: str | None, headers: Mapping[str, str], spent_s: float = 0.0
    ) -> None:
        """Fill in what admission may know from the headers. A value that is junk is ignored.

        `spent_s` is how long the request has taken to be read and sized.
        """
        request.tenant = tenant
        # A ticket outlives its request, so it keeps only the headers that a route looks at.
        request.headers = {name: headers[name] for name in self._matched_headers if name in headers}
        request.max_wait_s = _max_wait_s(headers, spent_s)
        if not self._access.trusted_edge:
            return
        request.objective = _name(headers.get(OBJECTIVE_HEADER))
        request.fairness_id = _name(headers.get(FAIRNESS_HEADER))
        ttft_s = _seconds(headers.get(TTFT_HEADER), unit="ms")
        tpot_s = _seconds(headers.get(TPOT_HEADER), unit="ms")
        if ttft_s or tpot_s:
            request.slo = Slo(ttft_s=ttft_s, tpot_s=tpot_s)


def _offered_keys(headers: Mapping[str, str]) -> list[tuple[bytes, str]]:
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else ""
    offers = (b"authorization", bearer), (b"x-api-key", headers.get("x-api-key", "").strip())
    return [offer for offer in offers if offer[1]]


def _max_wait_s(headers: Mapping[str, str], spent_s: float) -> float | None:
    ttl_s = _seconds(headers.get(TTL_HEADER))
    timeout_s = _seconds(headers.get(READ_TIMEOUT_HEADER))
    if timeout_s is None and (rounded := headers.get(TIMEOUT_HEADER)):
        timeout_s = SUBSECOND_TIMEOUT_S if rounded == "0" else _seconds(rounded)
    if timeout_s is None:
        return ttl_s
    patience_s = max(timeout_s * TIMEOUT_SHARE - spent_s, 0.0)
    return patience_s if ttl_s is None else min(ttl_s, patience_s)


def _seconds(value: str | None, unit: str = "") -> float | None:
    return _parse_seconds(value + unit) if value and len(value) <= MAX_DURATION_CHARS else None


@functools.lru_cache(maxsize=256)  # an SDK sends the same timeout with every request
def _parse_seconds(text: str) -> float | None:
    try:
        seconds = parse_duration(text)
    except ValueError:
        return None
    return seconds if 0 < seconds <= MAX_HEADER_DURATION_S else None  # to llm-d, 0 means unset


def _name(value: str | None) -> str | None:
    name = (value or "").strip()
    return name if 0 < len(name) <= MAX_NAME_CHARS and name.isprintable() else None
