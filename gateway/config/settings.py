"""Everything the gateway is told, as frozen values. The defaults here are the product's."""

import hashlib
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from admission.policy import Policy
from backends.health.state import HealthSettings
from backends.manager import PoolConnection
from backends.retries import Retries
from capacity.headroom import Headroom
from gateway.cluster.settings import RedisSettings

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["auto", "json", "text"]  # auto is text on a terminal, and JSON elsewhere


class Address(NamedTuple):
    host: str  # an IPv6 address has no brackets
    port: int  # 0 lets the system choose

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


DEFAULT_LISTEN = Address("127.0.0.1", 8080)
DEFAULT_ADMIN_LISTEN = Address("127.0.0.1", 8081)


@dataclass(frozen=True, slots=True)
class Tls:
    cert_file: str
    key_file: str


@dataclass(frozen=True, slots=True)
class Limits:
    max_body_bytes: int = 32 * 2**20
    max_header_bytes: int = 64 * 2**10
    max_upload_bytes: int = 512 * 2**20  # of bodies being read, or sent and not yet answered
    max_resume_bytes: int = 512 * 2**20  # of the requests and the text of running streams


@dataclass(frozen=True, slots=True)
class Timeouts:
    header_s: float = 10.0  # for a request's line and headers
    upload_s: float = 60.0  # for its whole body
    idle_s: float = 75.0  # between requests; above the 60 s of common load balancers
    connect_s: float = 2.0
    first_token_s: float = 300.0  # from sending a streaming request to its first output
    token_gap_s: float = 60.0
    response_s: float = 3600.0  # for a whole answer that does not stream
    stalled_client_s: float = 30.0


@dataclass(frozen=True, slots=True)
class Shutdown:
    delay_s: float = 0.0  # /ready fails, and new requests are still accepted
    grace_s: float = 120.0  # then the queue and running answers may finish


@dataclass(frozen=True, slots=True)
class Recording:
    directory: str
    max_file_bytes: int = 64 * 2**20
    max_files: int = 8
    salt: str | None = field(default=None, repr=False)  # None takes the fleet's, or draws one


@dataclass(frozen=True, slots=True)
class Logging:
    level: LogLevel = "info"
    format: LogFormat = "auto"
    access: bool = True  # one line for each request


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True, slots=True)
class Access:
    """How a request's tenant is found."""

    keys: Mapping[bytes, str] = field(default_factory=dict, repr=False)  # SHA-256 to tenant
    default_tenant: str | None = None
    cache_salts: Mapping[str, str] = field(default_factory=dict, repr=False)  # by tenant
    trusted_edge: bool = False  # whatever is in front sets or strips the headers that we trust
    tenant_header: str | None = None  # lower-case; only with a trusted edge


@dataclass(frozen=True, slots=True)
class Settings:
    policy: Policy
    connections: Mapping[str, PoolConnection]  # by pool name
    listen: Address = DEFAULT_LISTEN
    admin_listen: Address = DEFAULT_ADMIN_LISTEN
    admin_token: str | None = field(default=None, repr=False)
    admin_published_on_loopback: bool = False
    tls: Tls | None = None
    redis: RedisSettings | None = None
    access: Access = field(default_factory=Access)
    priority_pools: frozenset[str] = frozenset()  # these pass a route's priority on to vLLM
    tokenizers: Mapping[str, str] = field(default_factory=dict)  # model to a hub id or a file
    cors_origins: tuple[str, ...] = ()  # exact origins in lower case, or "*"
    extra_paths: tuple[str, ...] = ()
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    sse_keep_alive_s: float | None = None
    retries: Retries = field(default_factory=Retries)
    health: HealthSettings = field(default_factory=HealthSettings)
    shutdown: Shutdown = Shutdown()
    recording: Recording | None = None
    logging: Logging = Logging()
    autoscaling: Headroom = field(default_factory=Headroom)
    # What the reader found, rather than what it was told.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    mentions_tenants: bool = field(default=False, compare=False)  # even as `tenants: []`
    # Each file that was read, the configuration itself first, with its bytes.
    sources: Mapping[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    # Top-level settings that flags gave in place of the file's. A reload keeps them.
    overrides: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
