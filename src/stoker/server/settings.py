"""How a server was asked to run, and what the supervisor tells every front end."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

ControlMode = Literal["none", "explicit", "poll"]
Pool = Literal["main", "long"]


class Address(Struct, frozen=True):
    host: str
    port: int


class Tls(Struct, frozen=True):
    """Paths of PEM files. With `root`, a client must show a certificate that it has signed."""

    certificate: str
    key: str
    root: str | None = None


class Restriction(Struct, frozen=True):
    """A group of Triton's calls that needs a header with this value."""

    api: str
    header: str
    value: str


class Tenant(Struct, frozen=True, kw_only=True):
    """A quota of 0 is no limit."""

    name: str = ""  # Empty for whoever has no key of a tenant's.
    key_digests: list[bytes] = []
    weight: float = 1.0
    cache_group: str | None = None  # Tenants of one group share prefix pages.
    max_concurrent_requests: int = 0
    requests_per_minute: int = 0
    tokens_per_minute: int = 0


class AccessOptions(Struct, frozen=True, kw_only=True):
    tenants: list[Tenant] = []
    admin_digests: list[bytes] = []
    allowed_origins: list[str] = []
    allowed_hosts: list[str] = []


class LimitOptions(Struct, frozen=True, kw_only=True):
    max_queue_size: int = 4096  # Where a model's config sets none. 0 is no limit, as in the next.
    max_queue_seconds: float = 0.0
    max_image_bytes: int = 2**31
    max_stall_seconds: float = 60.0
    max_step_seconds: float = 300.0
    max_restarts: int = 3


class AdapterOptions(Struct, frozen=True, kw_only=True):
    folders: dict[str, str] = {}  # By name.
    allows_loading: bool = False


class MetricsOptions(Struct, frozen=True, kw_only=True):
    has_gpu: bool = True
    has_cpu: bool = True
    has_summaries: bool = False
    quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
    device_interval_seconds: float = 2.0


class RepositoryOptions(Struct, frozen=True, kw_only=True):
    folders: list[str]
    control_mode: ControlMode = "none"
    first_models: list[str] = []  # To load at start-up in explicit mode. "*" is all.
    poll_seconds: float = 15.0
    exits_on_error: bool = True
    has_strict_readiness: bool = True
    allows_hooks: bool = False
    drafts: dict[str, str] = {}  # The name of each model's draft model.


class RouterOptions(Struct, frozen=True, kw_only=True):
    workers: dict[str, Pool]  # By URL.
    policy: str = "cache"
    long_prompt_tokens: int = 4096
    min_context_tokens: int = 256
    max_seq_len: int | None = None
    max_wait_seconds: float = 30.0
    key: str | None = None
    root_certificates: str | None = None
    allows_joining: bool = False
    identity: str = ""  # That every worker must have.


class ServerOptions(Struct, frozen=True, kw_only=True):
    """An address of None turns that service off."""

    http: Address | None
    grpc: Address | None = None
    metrics: Address | None = None
    num_frontends: int | None = None
    drain_seconds: float = 20.0  # Within the 30 that Kubernetes allows after SIGTERM.
    max_input_bytes: int = 64 * 2**20  # Of a request in Triton's protocol.
    http_tls: Tls | None = None
    grpc_tls: Tls | None = None
    grpc_arguments: dict[str, int] = {}  # gRPC's own, for keeping connections alive.
    http_restrictions: list[Restriction] = []
    grpc_restrictions: list[Restriction] = []
    metrics_options: MetricsOptions = MetricsOptions()
    access: AccessOptions = AccessOptions()
    limits: LimitOptions = LimitOptions()
    adapters: AdapterOptions = AdapterOptions()
    logs_requests: bool = False
    otlp_endpoint: str | None = None
    profile_folder: str | None = None
    allows_routing: bool = False
    router: RouterOptions | None = None  # With it, a hub stands in for the engine.


class ServerSettings(Struct, frozen=True, kw_only=True):
    options: ServerOptions
    folder: str
    num_frontends: int
    served_name: str | None  # Of the only model. None with a repository.
    start_time: int  # In seconds since the epoch.
    # The sockets that every front end inherits, and the port that each binds for itself.
    http_fd: int | None
    metrics_fd: int | None
    grpc_target: str | None

    @property
    def path(self) -> Path:
        return Path(self.folder, "settings.json")

    def save(self) -> None:
        self.path.write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, path: Path) -> "ServerSettings":
        return msgspec.json.decode(path.read_bytes(), type=cls)
