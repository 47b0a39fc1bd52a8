"""The flags of `stoker serve` for adapters, limits, keys and seeing what a server does."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from stoker.core.checks import Checks
from stoker.core.errors import ConfigError
from stoker.server.settings import AccessOptions, AdapterOptions, LimitOptions, ServerOptions, Tls

_check = Checks(lambda message, _name: ConfigError(message))

_LIMITS = LimitOptions()
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"\*|[a-z0-9_.-]+")


def _flag(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, **options)


def _file(text: str) -> Any:
    return _flag(text, metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class OperatorFlags:
    lora: Annotated[list[str] | None, _flag("Serve an adapter.", metavar="NAME=PATH")] = None
    lora_dir: Annotated[list[Path] | None, _flag("Serve each adapter in it.", metavar="DIR")] = None
    allow_lora_loading: Annotated[
        bool, _flag("Let admins load and unload adapters.", "--allow-lora-loading")
    ] = False
    allow_routing: Annotated[
        bool, _flag("Let admins' routers use this server as a worker.", "--allow-routing")
    ] = False
    max_queue_size: Annotated[int, _flag("Requests that may wait; 0 is any.", min=0)] = (
        _LIMITS.max_queue_size
    )
    max_queue_seconds: Annotated[float, _flag("How long one may wait; 0 is any.", min=0)] = 0
    max_image_bytes: Annotated[
        int, _flag("Of pixels, in a tenant's open requests; 0 is any.", min=0)
    ] = _LIMITS.max_image_bytes
    max_stall_seconds: Annotated[
        float, _flag("Drop a client that has not read for so long.", min=0.1)
    ] = _LIMITS.max_stall_seconds
    max_step_seconds: Annotated[
        float, _flag("Restart an engine after a step this long.", min=1)
    ] = _LIMITS.max_step_seconds
    max_restarts: Annotated[int, _flag("Of engines, in ten minutes.", min=0)] = _LIMITS.max_restarts
    api_key: Annotated[list[str] | None, _flag("Require this key.", metavar="KEY")] = None
    admin_key: Annotated[list[str] | None, _flag("For admin calls.", metavar="KEY")] = None
    tenants: Annotated[Path | None, _file("YAML: tenants, their keys and quotas.")] = None
    ssl_certfile: Annotated[Path | None, _file("PEM. Serve HTTP and gRPC over TLS.")] = None
    ssl_keyfile: Annotated[Path | None, _file("PEM.")] = None
    ssl_ca_certs: Annotated[Path | None, _file("PEM. It must have signed each client.")] = None
    allowed_origins: Annotated[list[str] | None, _flag("Web pages that may call; * is all.")] = None
    allowed_hosts: Annotated[list[str] | None, _flag("Names to answer to; * is all.")] = None
    log_format: Annotated[str, _flag("text, ISO8601 (text after the time) or json.")] = "text"
    log_requests: Annotated[bool, _flag("Log a line for each request.", "--log-requests")] = False
    otlp_traces_endpoint: Annotated[
        str | None, _flag("Send OpenTelemetry spans here, over HTTP.", metavar="URL")
    ] = None
    profile_dir: Annotated[Path | None, _flag("Let admins write profiles here.", metavar="DIR")] = (
        None
    )

    @property
    def wants_lora(self) -> bool:
        return bool(self.lora or self.lora_dir or self.allow_lora_loading)

    def apply(self, options: ServerOptions) -> ServerOptions:
        from stoker.server.adapters.named import list_adapters

        tls, access = self._tls(), self._access()
        for name in ("allow_lora_loading", "allow_routing"):
            if getattr(self, name) and access.tenants and not access.admin_digests:
                flag = name.replace("_", "-")
                raise ConfigError(f"With API keys, --{flag} needs an --admin-key.")
        grpc_tls = options.grpc_tls or tls
        if tls and grpc_tls and not grpc_tls.root:  # A certificate of its own lets no more in.
            grpc_tls = replace(grpc_tls, root=tls.root)
        limits = {name: getattr(self, name) for name in LimitOptions.__struct_fields__}
        return replace(
            options,
            http_tls=tls,
            grpc_tls=grpc_tls,
            access=access,
            limits=LimitOptions(**limits),
            adapters=AdapterOptions(
                folders=list_adapters(self.lora or [], self.lora_dir or []),
                allows_loading=self.allow_lora_loading,
            ),
            allows_routing=self.allow_routing,
            logs_requests=self.log_requests,
            otlp_endpoint=self._otlp_endpoint(),
            profile_folder=self._profile_folder(),
        )

    def _access(self) -> AccessOptions:
        from stoker.server.access.tenants_file import read_keys

        tenants, admins = read_keys(self.tenants, self.api_key or [], self.admin_key or [])
        origins = _listed("--allowed-origins", self.allowed_origins, _ORIGIN, "https://example.com")
        hosts = _listed("--allowed-hosts", self.allowed_hosts, _HOST, "llm.example.com")
        return AccessOptions(
            tenants=tenants, admin_digests=admins, allowed_origins=origins, allowed_hosts=hosts
        )

    def _tls(self) -> Tls | None:
        if self.ssl_certfile is None:
            if self.ssl_keyfile or self.ssl_ca_certs:
                raise ConfigError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")
            return None
        root = str(self.ssl_ca_certs) if self.ssl_ca_certs else None
        return Tls(str(self.ssl_certfile), str(self.ssl_keyfile or self.ssl_certfile), root)

    def _otlp_endpoint(self) -> str | None:
        if (url := self.otlp_traces_endpoint) is None:
            return None
        if not (match := re.fullmatch(r"(https?://[^/\s]+)(/\S+)?/?", url)):
            raise _check.refuse("--otlp-traces-endpoint", "like http://collector:4318", url)
        return match[1] + (match[2] or "/v1/traces")

    def _profile_folder(self) -> str | None:
        if self.profile_dir is None:
            return None
        folder = self.profile_dir.expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot make the folder {folder}: {error.strerror}.") from None
        return str(folder)


def _listed(flag: str, texts: list[str] | None, form: re.Pattern[str], example: str) -> list[str]:
    items = [x.rstrip("/") for text in texts or () for x in text.lower().replace(",", " ").split()]
    for item in items:
        if not form.fullmatch(item):
            raise _check.refuse(flag, f"* or like {example}", item)
    return items
