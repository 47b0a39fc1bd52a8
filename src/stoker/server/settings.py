"""How a server was asked to run, and what the supervisor tells every front end."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

ControlMode = Literal["none", "explicit", "poll"]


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


class ServerOptions(Struct, frozen=True, kw_only=True):
    """An address of None turns that service off."""

    http: Address | None
    grpc: Address | None = None
    metrics: Address | None = None
    num_frontends: int | None = None
    drain_seconds: float = 20.0  # Within the 30 that Kubernetes allows after SIGTERM.
    max_input_bytes: int = 64 * 2**20  # Of a request in Triton's protocol.
    grpc_tls: Tls | None = None
    http_restrictions: list[Restriction] = []
    grpc_restrictions: list[Restriction] = []
    metrics_options: MetricsOptions = MetricsOptions()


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

    def save(self) -> Path:
        path = Path(self.folder, "settings.json")
        path.write_bytes(msgspec.json.encode(self))
        return path

    @classmethod
    def load(cls, path: Path) -> "ServerSettings":
        return msgspec.json.decode(path.read_bytes(), type=cls)
