"""The file's shape: every setting, with its kind, its default and its meaning.

Nothing is required here, so that a file with mistakes can still be checked to its end. What must
be given is checked where the values are built.

To add a setting, declare it here, and give its dataclass (in `settings.py` or `admission.policy`)
a field of the same name. Then `make docs` updates the manual and the JSON Schema. A docstring's
last line, if it starts with "Default:", is the manual's wording of a default that is not a value.
"""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from admission.policy import Mode, Order, Policy, Pool, Route, Tenant
from backends.health.state import HealthSettings
from backends.retries import Retries
from capacity.headroom import Headroom
from gateway.cluster.settings import RedisSettings
from gateway.config import fields as f
from gateway.config import settings as s

# Each default is written once, in the value that it fills.
_POLICY = Policy(pools={}, routes=())
_POOL = Pool(name="", backends=())
_ROUTE = Route(name="", pools={})
_TENANT = Tenant(name="")
_LIMITS = s.Limits()
_TIMEOUTS = s.Timeouts()
_RETRIES = Retries()
_SHUTDOWN = s.Shutdown()
_RECORDING = s.Recording(directory="")
_LOGGING = s.Logging()


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)
    required: ClassVar[tuple[str, ...]] = ()
    shorthand: ClassVar[str | None] = None  # the setting that may stand for the whole section

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if value is None:
            return {}
        if isinstance(value, str) and value.lower() in f.TRUE_WORDS and cls.required:
            return {}  # `recording: true` lacks its directory, and does not name one
        if not isinstance(value, dict):
            return {cls.shorthand: value} if cls.shorthand else value
        return {
            name: item
            for name, item in value.items()
            if item is not None or name not in cls.model_fields
        }


class PoolSection(Section):
    required = ("backends",)
    shorthand = "backends"

    backends: f.Many[f.BackendUrl] = []
    """The replicas' base URLs, or `dns+http://NAME:PORT` or `k8s+http://SERVICE.NAMESPACE`."""
    max_num_seqs: f.Limit | None = None
    """The most sequences on one engine.
    Default: found out"""
    max_num_batched_tokens: f.Limit | None = None
    """As given to vLLM.
    Default: found out"""
    max_prefill_backlog_tokens: f.Limit | None = None
    """The most prompt tokens that await prefill on one backend.
    Default: two steps' worth"""
    models: f.Many[f.Text] = []
    """The models that the backends serve.
    Default: as reported"""
    max_model_len: f.Limit | None = None
    """The backends' context length.
    Default: as reported"""
    kv_cache_tokens: f.Limit | None = None
    """Each backend's KV cache size.
    Default: as reported"""
    prefix_affinity: f.Flag = _POOL.prefix_affinity
    """Prefer the backend that probably has a prompt's prefix in its cache."""
    hosted: f.Flag = _POOL.hosted
    """An OpenAI-compatible API, for `fallback` only. It needs `models` and `max_num_seqs`."""
    scale_to_zero: f.Flag = _POOL.scale_to_zero
    """Idle, it wants no replica. With none, requests wait for one. It needs `models`."""
    pass_priority: f.Flag = False
    """Pass a route's priority on to vLLM, which needs `--scheduling-policy priority`."""
    api_key: f.Secret | None = None
    """The backends' `--api-key`. Without it, a key that is no tenant's passes through."""
    ca_file: f.Text | None = None
    """A PEM file of the authorities to trust for HTTPS backends.
    Default: the system's"""


class MatchSection(Section):
    min_prompt_tokens: f.Count = 0
    """The prompt has at least this many tokens."""
    max_prompt_tokens: f.Count | None = None
    """The prompt has at most this many tokens."""
    min_uncached_tokens: f.Count = 0
    """The uncached prompt has at least this many."""
    max_uncached_tokens: f.Count | None = None
    """The uncached prompt has at most this many."""
    min_total_tokens: f.Count = 0
    """The prompt plus `max_tokens` is at least this many."""
    max_total_tokens: f.Count | None = None
    """The prompt plus `max_tokens` is at most this many."""
    models: f.Many[f.Text] | None = None
    """The request names one of these models or aliases."""
    paths: f.Many[f.ApiPath] | None = None
    """The request is for one of these API paths."""
    tenants: f.Many[f.Name] | None = None
    """The request is from one of these tenants."""
    headers: dict[f.HeaderName, f.ManyVerbatim[f.HeaderValue]] = {}
    """Each header has the given value, or one of a list. `"*"` asks only that it is present."""
    objectives: f.Many[f.Text] | None = None
    """A trusted edge named one of these in `x-llm-d-inference-objective`."""


class SloSection(Section):
    ttft: f.Ttft | None = None
    """The target for the time to the first token, the wait in the queue included."""
    tpot: f.Tpot | None = None
    """The target for an answer's average time per output token."""
    itl: f.Tpot | None = None
    """The longest gap between tokens. The route borrows no backend whose full step is longer."""


class FallbackSection(Section):
    required = ("pool",)
    shorthand = "pool"

    pool: f.Name | None = None
    """The pool to fall back on."""
    model: f.Text | None = None
    """The model to ask it for.
    Default: the request's if the pool has it, or else the pool's own"""


class RouteSection(Section):
    name: f.RouteName | None = None
    """Shown in metrics, logs and the `x-weir-route` header.
    Default: its pool's, or route-N"""
    match: MatchSection = Field(default_factory=MatchSection)
    """Conditions that must all hold. A route without any takes everything."""
    pool: f.Name | None = None
    """The pool that serves the route.
    Default: the only pool"""
    split: dict[f.Name, f.Weight | None] = {}
    """In place of `pool`: pools and their weights, such as `{stable: 95, canary: 5}`."""
    borrow: f.Many[f.Name] = []
    """Pools whose spare room the route may use."""
    fallback: f.Many[FallbackSection] = []
    """Pools that may answer, with another model too, when the route's own are full or down."""
    fallback_after: f.Wait | None = None
    """How long a request waits for the route's own pools before a fallback may take it.
    Default: half of `slo.ttft`, or `1s`"""
    slo: SloSection = Field(default_factory=SloSection)
    """Latency targets. They govern order and pacing; without them only the gates apply."""
    priority: f.Priority = _ROUTE.priority
    """Waiting requests of a higher priority start first."""
    queue_timeout: f.Wait | None = None
    """How long a request may wait. If unset, an agent's turn may wait four minutes.
    Default: 30s; background 6h"""
    min_share: f.Share | None = None
    """The part of its pool's GPU time that the route is sure of when others compete.
    Default: `0.1`; background 0"""
    order: f.OrderName = Order.CHEAPEST
    """Which of the route's waiting requests starts first: `cheapest` or `fifo`."""
    background: f.Flag = _ROUTE.background
    """Use only spare capacity, as batch jobs should."""
    max_backend_share: f.PositiveShare | None = None
    """The part of each backend's slots and KV cache that the route may hold.
    Default: `1`; background 0.5, but all for work that can be paused"""
    max_concurrency: f.Limit | None = None
    """Running requests. More wait."""
    max_queued: f.Count | None = None
    """Waiting requests. More are shed."""
    mode: f.ModeName | None = None
    """`enforce` or `observe`, for this route alone.
    Default: the top-level mode"""


class TenantSection(Section):
    required = ("name",)

    name: f.Name | None = None
    """Shown in metrics and logs."""
    keys: f.ManyVerbatim[f.Secret] = []
    """The tenant's API keys. Each is a secret or `{sha256: HEX}`; a file may hold one a line."""
    default: f.Flag = False
    """This tenant takes the requests that have no known key."""
    weight: f.PositiveWeight = _TENANT.weight
    """Backlogged tenants share GPU time in proportion to their weights."""
    tokens_per_minute: f.Quota | None = None
    """Prompt and output tokens, settled against real usage."""
    requests_per_minute: f.Quota | None = None
    """Requests that were not refused."""
    max_concurrency: f.Limit | None = None
    """Waiting and running requests. More are rate limited."""
    fallback: f.Flag = _TENANT.fallback
    """`false` keeps the tenant's requests from every route's fallbacks."""
    routes: f.Many[f.Name] | None = None
    """The only routes that the tenant may use.
    Default: all"""
    models: f.Many[f.Text] | None = None
    """The only models that the tenant may use.
    Default: all"""
    cache_salt: f.Salt = False
    """`true` keeps the tenant's prefix cache apart. Tenants given one secret here share theirs."""


class ModelSection(Section):
    tokenizer: f.Text | None = None
    """A Hugging Face id or a `tokenizer.json` file. Without one, prompt sizes are estimated."""
    aliases: f.Many[f.Text] = []
    """Other names by which clients may ask for the model. Several may share one, for a split."""


class TlsSection(Section):
    required = ("cert_file", "key_file")

    cert_file: f.Text | None = None
    """The certificate and its chain, in PEM form."""
    key_file: f.Text | None = None
    """Its private key, in PEM form, with no passphrase."""


class RedisSection(Section):
    required = ("url",)
    shorthand = "url"

    url: f.RedisUrl | None = None
    """A `redis://`, `rediss://` (TLS), `valkey://`, `valkeys://` or `unix://` URL."""
    password: f.Secret | None = None
    """In place of a password in the URL."""
    ca_file: f.Text | None = None
    """A PEM file of the authorities to trust for TLS.
    Default: the system's"""
    namespace: f.Name = RedisSettings(url="").namespace
    """Gateways with the same namespace share one fleet."""


class LimitsSection(Section):
    max_body_bytes: f.Bytes = _LIMITS.max_body_bytes
    """A larger request body gets a 413."""
    max_header_bytes: f.Bytes = _LIMITS.max_header_bytes
    """For a request's line and headers together."""
    max_upload_bytes: f.Bytes = _LIMITS.max_upload_bytes
    """For all the bodies being read, or sent to a backend that has yet to answer. More are shed."""
    max_resume_bytes: f.Bytes = _LIMITS.max_resume_bytes
    """For the requests and the text of running streams. More run, but cannot be resumed."""
    max_queued: f.Count = _POLICY.max_queued
    """Waiting requests, over all routes. More are shed."""
    max_queued_bytes: f.Bytes = _POLICY.max_queued_bytes
    """For the bodies of all waiting requests. More are shed."""


class TimeoutsSection(Section):
    header: f.Timeout = _TIMEOUTS.header_s
    """For a client to send a request's line and headers."""
    upload: f.Timeout = _TIMEOUTS.upload_s
    """For a client to send a request's body."""
    idle: f.Timeout = _TIMEOUTS.idle_s
    """For a client's connection between requests. Keep it above your load balancer's."""
    connect: f.Timeout = _TIMEOUTS.connect_s
    """For connecting to a backend."""
    first_token: f.Timeout = _TIMEOUTS.first_token_s
    """From sending a streaming request to a backend until its first output."""
    token_gap: f.Timeout = _TIMEOUTS.token_gap_s
    """For silence in the middle of a stream, unless the engine is at work on it."""
    response: f.Timeout = _TIMEOUTS.response_s
    """For the whole of an answer that does not stream."""
    stalled_client: f.Timeout = _TIMEOUTS.stalled_client_s
    """For a client that has stopped reading its answer."""


class RetriesSection(Section):
    max_attempts: f.Limit = _RETRIES.max_attempts
    """Backends tried for one request. 1 turns retries off."""
    max_resumes: f.Count = _RETRIES.max_resumes
    """Backend faults after which one stream still goes on elsewhere. 0 turns resuming off."""
    budget: f.Share = _RETRIES.budget
    """Retries, as a share of a tenant's recent requests."""
    min_per_second: f.Count = _RETRIES.min_per_second
    """Retries that are allowed whatever the budget."""


class HealthSection(Section):
    stall_timeout: f.Timeout = HealthSettings().stall_timeout_s
    """A backend that has work and makes no progress for this long is ejected."""


class ShutdownSection(Section):
    delay: f.Wait = _SHUTDOWN.delay_s
    """After SIGTERM, how long new requests are still accepted while `/ready` fails."""
    grace: f.Wait = _SHUTDOWN.grace_s
    """After that, how long waiting and running requests have to finish."""


class RecordingSection(Section):
    required = ("directory",)
    shorthand = "directory"

    directory: f.Text | None = None
    """Where trace files are written."""
    max_file_bytes: f.Bytes = _RECORDING.max_file_bytes
    """The size at which a new file is started."""
    max_files: f.Limit = _RECORDING.max_files
    """Older files are deleted."""
    salt: f.Secret | None = None
    """For the prefix hashes, which match only under one salt.
    Default: shared through Redis, or else random at each start"""


class LoggingSection(Section):
    level: f.LevelName = _LOGGING.level
    """`debug`, `info`, `warning` or `error`."""
    format: f.FormatName = _LOGGING.format
    """`json`, `text`, or `auto` for text on a terminal and JSON elsewhere."""
    access: f.Flag = _LOGGING.access
    """Write one JSON line for each request."""


class AutoscalingSection(Section):
    burst_margin: f.Share = Headroom().burst_margin
    """The share of capacity to keep free for bursts."""
    spare: f.Count = Headroom().spare
    """Replicas of each pool that may be down while the targets still hold."""


class ConfigFile(Section):
    required = ("pools",)

    version: f.Version = 1  # not the latest: a file that names none must keep its meaning
    """The version of this file's format."""
    listen: f.Listen = s.DEFAULT_LISTEN
    """The address for clients."""
    admin_listen: f.Listen = s.DEFAULT_ADMIN_LISTEN
    """The address of the dashboard, `/metrics` and the admin API."""
    admin_token: f.Secret | None = None
    """Needed for the dashboard and the admin API. Without one, they work only on loopback."""
    admin_published_on_loopback: f.Flag = False
    """A container publishes the admin port on loopback only, so reading it needs no token."""
    mode: f.ModeName = Mode.ENFORCE
    """`observe` forwards everything at once, and records what `enforce` would have done."""
    trusted_edge: f.Flag = False
    """A proxy in front sets or strips `tenant_header` and the llm-d headers, so they are obeyed."""
    tenant_header: f.HeaderName | None = None
    """The header in which a trusted edge names the tenant."""
    cors_origins: f.Many[f.Origin] = []
    """Origins whose web pages may call the client port, or `"*"` for all."""
    extra_paths: f.Many[f.ApiPath] = []
    """More POST paths to admit and forward."""
    sse_keep_alive: f.KeepAlive = None
    """Send a comment on a stream that has been silent this long, for proxies that would cut it.
    Default: `off`"""
    pools: dict[f.Name, PoolSection] = {}
    """Groups of like replicas, by name."""
    routes: list[RouteSection] = []
    """Which pool serves a request, and how. The first match wins."""
    tenants: list[TenantSection] | None = None
    """Who may call. Once there are tenants, a key is required unless one is the default."""
    models: dict[f.Text, ModelSection] = {}
    """Tokenizers and aliases, by the name that the backends serve."""
    tls: TlsSection | None = None
    """Serve the client port over HTTPS."""
    redis: RedisSection | None = None
    """Only for several gateways on one fleet."""
    limits: LimitsSection = Field(default_factory=LimitsSection)
    """Bounds on requests and on the queue."""
    timeouts: TimeoutsSection = Field(default_factory=TimeoutsSection)
    """Bounds on waiting for clients and backends."""
    retries: RetriesSection = Field(default_factory=RetriesSection)
    """Trying another backend, and resuming a stream on one."""
    health: HealthSection = Field(default_factory=HealthSection)
    """When a backend is taken out."""
    shutdown: ShutdownSection = Field(default_factory=ShutdownSection)
    """What happens on SIGTERM."""
    recording: RecordingSection | None = None
    """Record traffic as a trace for `weir simulate`: times, sizes and routes, never text."""
    logging: LoggingSection = Field(default_factory=LoggingSection)
    """What is logged."""
    autoscaling: AutoscalingSection = Field(default_factory=AutoscalingSection)
    """The margins in the gauge of replicas wanted."""

    @field_validator("tls", "redis", "recording", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value.lower() in f.FALSE_WORDS else value
