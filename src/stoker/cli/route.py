"""`stoker route`: one endpoint over several servers of a model."""

import contextlib
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from stoker.cli.flag_groups import with_flags
from stoker.cli.operator_flags import OperatorFlags
from stoker.cli.options import NO_MODEL
from stoker.cli.settings_file import SettingsFlag
from stoker.core.checks import Checks
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.server.settings import Address, Pool, RouterOptions, ServerOptions

_check = Checks(lambda message, _name: ConfigError(message))
_USUAL = RouterOptions(workers={})
_WORKERS_OWN = ("lora", "lora_dir", "allow_lora_loading", "profile_dir", "allow_routing")


def _port(text: str) -> Any:
    return typer.Option(min=0, max=65535, help=text)


def _urls(text: str) -> Any:
    return typer.Option(metavar="URL", help=text)


@with_flags("operator", OperatorFlags, without=_WORKERS_OWN)
def route(
    *,
    worker: Annotated[list[str] | None, _urls("A server with --allow-routing. Repeatable.")] = None,
    long_worker: Annotated[list[str] | None, _urls("One that takes the long prompts.")] = None,
    long_prompt_tokens: Annotated[
        int, typer.Option(min=1, help="From so many tokens, a prompt is long.")
    ] = _USUAL.long_prompt_tokens,
    min_context_tokens: Annotated[
        int,
        typer.Option(min=1, help="From so many uncached tokens, context workers take a prompt."),
    ] = _USUAL.min_context_tokens,
    policy: Annotated[str, typer.Option(help="cache or round-robin.")] = _USUAL.policy,
    max_seq_len: Annotated[
        int | None, typer.Option(min=2, help="The context.", show_default="the workers' longest")
    ] = None,
    max_worker_wait_seconds: Annotated[
        float, typer.Option(min=0, help="How long a request waits while no worker can take it.")
    ] = _USUAL.max_wait_seconds,
    worker_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="An admin key of the workers'.")
    ] = None,
    worker_ca_certs: Annotated[
        str | None, typer.Option(metavar="FILE", help="PEM. It has signed the workers' TLS.")
    ] = None,
    allow_joining: Annotated[
        bool, typer.Option("--allow-joining", help="Let admins add and drain workers.")
    ] = False,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(help="A HOST or HOST:PORT that images may be fetched from.")
    ] = None,
    allowed_local_media_path: Annotated[
        str | None, typer.Option(help="A folder whose images requests may name by file: URLs.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _port("0 picks a free port.")] = 8000,
    grpc_port: Annotated[int | None, _port("For Triton's protocol over gRPC.")] = None,
    metrics_port: Annotated[int | None, _port("For metrics and probes, with no key.")] = None,
    num_frontends: Annotated[
        int, typer.Option(min=1, max=64, help="Processes that answer requests.")
    ] = 1,
    exit_timeout_secs: Annotated[
        float, typer.Option(min=0, help="How long open requests get after SIGTERM.")
    ] = 20,
    operator: OperatorFlags,
    settings_file: SettingsFlag = None,
) -> None:
    """Serve one endpoint over several servers. It chooses by cached prefix, load and adapter."""
    from stoker.checkpoint.pem import plain_pem_file
    from stoker.server.router.start import serve_router
    from stoker.server.router.workers import base_url

    pools: dict[Pool, list[str] | None] = {"main": worker, "long": long_worker}
    workers = {base_url(url): pool for pool, urls in pools.items() for url in urls or ()}
    if not workers:
        raise ConfigError("Give at least one --worker URL.")
    if len(workers) < sum(len(urls or ()) for urls in pools.values()):
        raise ConfigError("A worker is given twice. Each belongs to one pool.")
    options = operator.apply(
        ServerOptions(
            http=Address(host, port),
            grpc=None if grpc_port is None else Address(host, grpc_port),
            metrics=None if metrics_port is None else Address(host, metrics_port),
            num_frontends=num_frontends,
            drain_seconds=exit_timeout_secs,
        )
    )
    if (
        allow_joining
        and (options.access.tenants or worker_key)
        and not options.access.admin_digests
    ):
        raise ConfigError("With API keys or --worker-key, --allow-joining needs an --admin-key.")
    router = RouterOptions(
        workers=workers,
        policy=_check.choice("--policy", policy, ("cache", "round-robin")),
        long_prompt_tokens=long_prompt_tokens,
        min_context_tokens=min_context_tokens,
        max_seq_len=max_seq_len,
        max_wait_seconds=max_worker_wait_seconds,
        key=worker_key,
        allows_joining=allow_joining,
    )
    defaults = EngineConfig(
        model=NO_MODEL,
        allowed_media_domains=allowed_media_domains or (),
        allowed_local_media_path=allowed_local_media_path,
    )
    with plain_pem_file(worker_ca_certs) if worker_ca_certs else contextlib.nullcontext() as root:
        serve_router(options, replace(router, root_certificates=root), defaults)
