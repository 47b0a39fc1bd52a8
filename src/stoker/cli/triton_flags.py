"""tritonserver's flags, as `stoker serve` takes them. Its switches are written --flag=true."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.core.checks import Checks, quoted
from stoker.core.errors import ConfigError
from stoker.server.settings import Address, MetricsOptions, RepositoryOptions, ServerOptions, Tls

logger = logging.getLogger(__name__)

_check = Checks(lambda message, _name: ConfigError(message))

_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_REPOSITORY_ONLY = (
    *("model_control_mode", "load_model", "repository_poll_secs"),
    *("exit_on_error", "strict_readiness", "allow_hooks", "target_model"),
)
_GRPC_ARGUMENTS = {
    "grpc_keepalive_time": "grpc.keepalive_time_ms",
    "grpc_keepalive_timeout": "grpc.keepalive_timeout_ms",
    "grpc_keepalive_permit_without_calls": "grpc.keepalive_permit_without_calls",
    "grpc_http2_max_pings_without_data": "grpc.http2.max_pings_without_data",
    "grpc_http2_min_recv_ping_interval_without_data": (
        "grpc.http2.min_ping_interval_without_data_ms"
    ),
    "grpc_http2_max_ping_strikes": "grpc.http2.max_ping_strikes",
    "grpc_max_connection_age": "grpc.max_connection_age_ms",
    "grpc_max_connection_age_grace": "grpc.max_connection_age_grace_ms",
}


def _flag(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, **options)


def _truth(text: str, default: str = "true") -> Any:
    return _flag(text, metavar="BOOL", show_default=default)


def _port(text: str, default: int) -> Any:
    return _flag(text, min=0, max=65535, show_default=f"{default} with a repository, else off")


def _count(text: str, low: int = 0) -> Any:
    return _flag(text, min=low, max=2**31 - 1)


@dataclass(frozen=True, kw_only=True)
class TritonFlags:
    model_repository: Annotated[
        list[str] | None,
        _flag(
            "Serve these models in place of MODEL.",
            "--model-repository",
            "--model-store",
            metavar="DIR",
        ),
    ] = None
    model_control_mode: Annotated[
        str | None, _flag("none, explicit or poll.", show_default="none")
    ] = None
    load_model: Annotated[list[str] | None, _flag("In explicit mode, load at start; * is all.")] = (
        None
    )
    repository_poll_secs: Annotated[
        float | None, _flag("Between polls.", min=0.01, show_default="15")
    ] = None
    exit_on_error: Annotated[str | None, _truth("Exit if a model fails to load at start.")] = None
    strict_readiness: Annotated[str | None, _truth("Be ready only if every model is.")] = None
    allow_hooks: Annotated[bool, _flag("Run the repository's hooks.py files.", "--allow-hooks")] = (
        False
    )
    grpc_port: Annotated[int | None, _port("For Triton's gRPC service.", 8001)] = None
    metrics_port: Annotated[int | None, _port("A port that serves only /metrics.", 8002)] = None
    http_address: Annotated[str | None, _flag("Overrides --host for HTTP.")] = None
    grpc_address: Annotated[str | None, _flag("Overrides --host for gRPC.")] = None
    metrics_address: Annotated[str | None, _flag("Overrides --host for metrics.")] = None
    allow_http: Annotated[str | None, _truth("Open the HTTP port.")] = None
    allow_grpc: Annotated[str | None, _truth("Open the gRPC port.", "by --grpc-port")] = None
    allow_metrics: Annotated[str | None, _truth("Open the metrics port.", "by --metrics-port")] = (
        None
    )
    allow_gpu_metrics: Annotated[str | None, _truth("Report the GPUs' series.")] = None
    allow_cpu_metrics: Annotated[str | None, _truth("Report the host's series.")] = None
    metrics_interval_ms: Annotated[float, _flag("How long device series are kept.", min=0)] = 2000
    metrics_config: Annotated[list[str] | None, _flag("Such as summary_latencies=true.")] = None
    exit_timeout_secs: Annotated[
        float | None,
        _flag(
            "For open requests after SIGTERM.", min=0, show_default="20, or 30 with a repository"
        ),
    ] = None
    http_max_input_size: Annotated[int, _flag("Most bytes in a Triton request.", min=1)] = 2**26
    grpc_use_ssl: Annotated[str | None, _truth("Serve gRPC over TLS.", "false")] = None
    grpc_use_ssl_mutual: Annotated[str | None, _truth("Also check clients.", "false")] = None
    grpc_server_cert: Annotated[Path | None, _flag("PEM.", metavar="FILE")] = None
    grpc_server_key: Annotated[Path | None, _flag("PEM.", metavar="FILE")] = None
    grpc_root_cert: Annotated[Path | None, _flag("PEM; it signs clients.", metavar="FILE")] = None
    grpc_keepalive_time: Annotated[int | None, _count("Milliseconds between pings.", 1)] = None
    grpc_keepalive_timeout: Annotated[int | None, _count("Milliseconds to answer one.")] = None
    grpc_keepalive_permit_without_calls: Annotated[
        str | None, _truth("Allow pings on an idle connection.", "false")
    ] = None
    grpc_http2_max_pings_without_data: Annotated[int | None, _count("In a row; 0 is any.")] = None
    grpc_http2_min_recv_ping_interval_without_data: Annotated[
        int | None, _count("Milliseconds. A client's ping that comes sooner is a strike.")
    ] = None
    grpc_http2_max_ping_strikes: Annotated[
        int | None, _count("More close a connection; 0 is any.")
    ] = None
    grpc_max_connection_age: Annotated[
        int | None, _count("Milliseconds until a client must connect again.", 1)
    ] = None
    grpc_max_connection_age_grace: Annotated[
        int | None, _count("Milliseconds that its open calls then get.")
    ] = None
    http_restricted_api: Annotated[list[str] | None, _flag("API[,API]:HEADER=VALUE.")] = None
    grpc_restricted_protocol: Annotated[list[str] | None, _flag("API[,API]:KEY=VALUE.")] = None
    log_file: Annotated[Path | None, _flag("Append the log here.", metavar="FILE")] = None
    target_model: Annotated[str | None, _flag("The model that --draft-model drafts for.")] = None

    @property
    def drain_seconds(self) -> float:
        usual = 30 if self.model_repository else 20
        return usual if self.exit_timeout_secs is None else self.exit_timeout_secs

    def server_options(self, host: str, port: int, num_frontends: int | None) -> ServerOptions:
        from stoker.server.access.restrictions import read_restrictions

        http = Address(self.http_address or host, port) if self._is_on("allow_http", True) else None
        grpc = self._address("grpc", host, 8001)
        if not http and not grpc:
            raise ConfigError("With neither HTTP nor gRPC allowed, nothing could be served.")
        tls, grpc_rules = self._tls(), self.grpc_restricted_protocol or []
        if not grpc and (tls or grpc_rules):
            raise ConfigError("gRPC's security flags need gRPC to be on. Give --grpc-port.")
        if (grpc_arguments := self._grpc_arguments()) and not grpc:
            logger.info("gRPC is off, so the flags for its connections make no difference.")
        return ServerOptions(
            http=http,
            grpc=grpc,
            metrics=self._address("metrics", self.http_address or host, 8002),
            num_frontends=num_frontends,
            drain_seconds=self.drain_seconds,
            max_input_bytes=self.http_max_input_size,
            grpc_tls=tls,
            grpc_arguments=grpc_arguments,
            http_restrictions=read_restrictions(
                "--http-restricted-api", self.http_restricted_api or []
            ),
            grpc_restrictions=read_restrictions(
                "--grpc-restricted-protocol", grpc_rules, "triton-grpc-protocol-"
            ),
            metrics_options=self._metrics_options(),
        )

    def repository_options(self) -> RepositoryOptions | None:
        if not self.model_repository:
            for name in _REPOSITORY_ONLY:
                if getattr(self, name):
                    raise ConfigError(f"{_spelt(name)} needs --model-repository.")
            return None
        modes = ("none", "explicit", "poll")
        mode: Any = _check.choice(
            "--model-control-mode", (self.model_control_mode or "none").lower(), modes
        )
        if self.load_model and mode != "explicit":
            raise ConfigError("--load-model needs --model-control-mode explicit.")
        if self.repository_poll_secs and mode != "poll":
            logger.info("--repository-poll-secs makes no difference unless the mode is poll.")
        return RepositoryOptions(
            folders=self.model_repository,
            control_mode=mode,
            first_models=self.load_model or [],
            poll_seconds=self.repository_poll_secs or 15,
            exits_on_error=self._is_on("exit_on_error", True),
            has_strict_readiness=self._is_on("strict_readiness", True),
            allows_hooks=self.allow_hooks,
        )

    def _is_on(self, name: str, default: bool) -> bool:
        text = getattr(self, name)
        return default if text is None else _read_truth(_spelt(name), text)

    def _address(self, service: str, host: str, default_port: int) -> Address | None:
        own_host, port = getattr(self, f"{service}_address"), getattr(self, f"{service}_port")
        is_wanted = bool(self.model_repository or own_host) or port is not None
        if not self._is_on(f"allow_{service}", is_wanted):
            return None
        return Address(own_host or host, default_port if port is None else port)

    def _grpc_arguments(self) -> dict[str, int]:
        return {
            argument: value if isinstance(value, int) else int(_read_truth(_spelt(name), value))
            for name, argument in _GRPC_ARGUMENTS.items()
            if (value := getattr(self, name)) is not None
        }

    def _tls(self) -> Tls | None:
        is_mutual = self._is_on("grpc_use_ssl_mutual", False)
        files = [self.grpc_server_cert, self.grpc_server_key]
        if not is_mutual and not self._is_on("grpc_use_ssl", False):
            if any(files) or self.grpc_root_cert:
                raise ConfigError("gRPC's certificates need --grpc-use-ssl=true.")
            return None
        if not all(files) or (is_mutual and not self.grpc_root_cert):
            raise ConfigError(
                "TLS needs --grpc-server-cert and --grpc-server-key, and mutual TLS needs "
                "--grpc-root-cert as well."
            )
        if self.grpc_root_cert and not is_mutual:
            logger.info("--grpc-root-cert makes no difference without --grpc-use-ssl-mutual.")
        return Tls(str(files[0]), str(files[1]), str(self.grpc_root_cert) if is_mutual else None)

    def _metrics_options(self) -> MetricsOptions:
        options: dict[str, Any] = {}
        for setting in self.metrics_config or ():
            name, _, value = setting.partition("=")
            if name == "summary_latencies":
                options["has_summaries"] = _read_truth(name, value)
            elif name == "summary_quantiles":
                options["quantiles"] = _read_quantiles(value)
            elif name in ("histogram_latencies", "counter_latencies"):
                logger.info("%s makes no difference: those series are always there.", name)
            else:
                raise ConfigError(f"--metrics-config has no setting {quoted(name)}.")
        return MetricsOptions(
            has_gpu=self._is_on("allow_gpu_metrics", True),
            has_cpu=self._is_on("allow_cpu_metrics", True),
            device_interval_seconds=self.metrics_interval_ms / 1e3,
            **options,
        )


def _spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_truth(name: str, text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise _check.refuse(name, "true or false", text)
    return _TRUTHS[text.lower()]


def _read_quantiles(text: str) -> tuple[float, ...]:
    """Triton pairs each with an allowed error. These are exact."""
    try:
        quantiles = [float(pair.partition(":")[0]) for pair in text.split(",")]
    except ValueError:
        raise _check.refuse("summary_quantiles", "like 0.5:0.05,0.9:0.01", text) from None
    return tuple(_check.number("A quantile", each, 0, 1) for each in dict.fromkeys(quantiles))
