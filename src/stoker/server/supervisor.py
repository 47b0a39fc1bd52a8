"""The process that `stoker serve` starts. It owns the ports and the children, and is front end 0.

A lone model's engine starts first, so that its slow imports overlap everything here.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, StokerError
from stoker.core.extras import require_extra, require_triton_extra
from stoker.core.lora import Adapter
from stoker.engine.children import Child, describe_exit, on_exit, start_child, stop_children
from stoker.engine.wire import Batching, private_folder
from stoker.server.listener import (
    allow_many_connections,
    check_distinct,
    is_on_loopback,
    listen,
    reserve,
    target_of,
    tls_context,
)
from stoker.server.models.engines import EXIT_SECONDS, EnginePool
from stoker.server.settings import RepositoryOptions, ServerOptions, ServerSettings

if TYPE_CHECKING:
    from stoker.server.frontend import Frontend
    from stoker.server.models.specs import Source

logger = logging.getLogger(__name__)


def serve_model(
    config: EngineConfig,
    options: ServerOptions,
    *,
    served_model_name: str | None = None,
    tokenizer: str | None = None,
    chat_template: Path | None = None,
) -> None:
    """Serves until SIGTERM or Ctrl-C. Raises `StokerError` if it cannot start or go on."""
    if served_model_name is not None and not served_model_name.strip():
        raise ConfigError("--served-model-name is empty. Give a name, or leave the flag out.")
    served_name = served_model_name or config.model
    with _Supervisor.open(config, options, served_name) as supervisor:
        supervisor.pool.start(config, Batching())
        from stoker.server.adapters.named import resolve_named
        from stoker.server.repository.lone_model import LoneModel

        for name, path in options.adapters.folders.items():
            supervisor.adapters[name] = resolve_named(name, path, served_name, config.lora_config)
        supervisor.run(LoneModel(config, tokenizer, chat_template), RepositoryOptions(folders=[]))


def serve_repository(
    defaults: EngineConfig, options: ServerOptions, repository: RepositoryOptions
) -> None:
    """As `serve_model`. What a model's config leaves unset comes from `defaults`."""
    require_triton_extra("--model-repository")
    if options.allows_routing:
        raise ConfigError("--allow-routing is for one MODEL, not a repository.")
    with _Supervisor.open(defaults, options, None) as supervisor:
        from stoker.server.repository.folders import Repository

        supervisor.run(Repository(repository, defaults), repository)


class _Supervisor:
    def __init__(self, settings: ServerSettings, addresses: list[str]) -> None:
        self.pool = EnginePool(settings)
        self.adapters: dict[str, Adapter] = {}
        self._settings = settings
        self._addresses = addresses
        self._others: list[Child] = []

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, config: EngineConfig, options: ServerOptions, served_name: str | None
    ) -> Iterator["_Supervisor"]:
        if options.grpc:
            require_triton_extra("gRPC")
        if options.otlp_endpoint:
            modules = ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")
            require_extra("--otlp-traces-endpoint", "otel", *modules)
        if options.http_tls:
            tls_context(options.http_tls)
        check_distinct(
            {"--port": options.http, "--grpc-port": options.grpc, "--metrics-port": options.metrics}
        )
        for number in (signal.SIGINT, signal.SIGTERM):  # Until the event loop takes them over.
            signal.signal(number, lambda *_: sys.exit(0))
        allow_many_connections()
        with contextlib.ExitStack() as cleanup:
            http = options.http and cleanup.enter_context(listen(options.http, "--port"))
            metrics = options.metrics and cleanup.enter_context(
                listen(options.metrics, "--metrics-port")
            )
            grpc = options.grpc and cleanup.enter_context(reserve(options.grpc, "--grpc-port"))
            _warn_if_open(options, http or None, grpc or None)
            main = "https://{}/v1" if options.http_tls else "http://{}/v1"
            forms = ((http, main), (grpc, "grpc://{}"), (metrics, "http://{}/metrics"))
            addresses = [form.format(target_of(bound)) for bound, form in forms if bound]
            settings = ServerSettings(
                options=options,
                folder=cleanup.enter_context(private_folder()),
                num_frontends=options.num_frontends or _default_num_frontends(config),
                served_name=served_name,
                start_time=int(time.time()),
                # Front end 0 takes these over, and closes them when it stops listening.
                http_fd=http.detach() if http else None,
                metrics_fd=metrics.detach() if metrics else None,
                grpc_target=target_of(grpc) if grpc else None,
            )
            settings.save()
            supervisor = cls(settings, addresses)
            cleanup.callback(supervisor._close)
            yield supervisor

    def run(self, source: "Source", repository: RepositoryOptions) -> None:
        import uvloop

        settings = self._settings
        if not settings.options.router:
            logger.info("Loading %s.", settings.served_name or ", ".join(repository.folders))
        listeners = [fd for fd in (settings.http_fd, settings.metrics_fd) if fd is not None]
        pairs = [socket.socketpair() for _ in range(settings.num_frontends)]
        for index, (_, theirs) in enumerate(pairs[1:], start=1):
            with theirs:
                arguments = map(str, (settings.path, index, theirs.fileno()))
                fds = [*listeners, theirs.fileno()]
                self._others.append(start_child("stoker.server.frontend", *arguments, pass_fds=fds))
        uvloop.run(self._supervise(source, repository, [ours for ours, _ in pairs], pairs[0][1]))

    async def _supervise(
        self,
        source: "Source",
        repository: RepositoryOptions,
        ends: list[socket.socket],
        own_end: socket.socket,
    ) -> None:
        from stoker.server.frontend import Frontend
        from stoker.server.models.control import Link, SetAdapters
        from stoker.server.models.deployment import Deployment
        from stoker.server.models.hangs import kill_hung_engines
        from stoker.server.models.registry import Registry

        frontend = Frontend(self._settings, 0)
        deployment = Deployment(self._settings, self.pool)
        registry = Registry(source, deployment, repository)
        self._watch(frontend)
        await frontend.open(own_end)
        for end in ends:
            deployment.links.append(Link(registry.handle))
            await deployment.links[-1].open(end)

        async def add_adapters() -> None:
            for name, adapter in self.adapters.items():
                await frontend.directory.check_adapter(name, adapter)
            await deployment.broadcast(SetAdapters({k: v.folder for k, v in self.adapters.items()}))

        async def manage_models() -> None:
            try:
                await registry.start(add_adapters)
                served = self._settings.served_name or registry.describe()
                logger.info("Ready: serving %s at %s", served, ", ".join(self._addresses))
                limits = self._settings.options.limits
                await asyncio.gather(
                    registry.poll(),
                    registry.restart_engines(
                        limits.max_restarts, lambda: frontend.was_asked_to_stop
                    ),
                    kill_hung_engines(frontend.directory, self.pool, limits.max_step_seconds),
                )
            except StokerError as error:
                frontend.directory.fail(str(error))
            except Exception as error:
                logger.exception("Loading has failed.")
                frontend.directory.fail(f"Loading failed with {type(error).__name__}.")

        managing = asyncio.create_task(manage_models())
        await frontend.serve()
        if not frontend.was_asked_to_stop:
            managing.cancel()
            raise frontend.directory.failure.result()
        # The others may still be draining, and need the engines for that.
        deadline = time.monotonic() + self._settings.options.drain_seconds
        while frontend.is_draining and time.monotonic() < deadline and self._has_others():
            await asyncio.sleep(0.05)
        managing.cancel()

    def _watch(self, frontend: "Frontend") -> None:
        def terminate() -> None:
            seconds = self._settings.options.drain_seconds
            logger.info("Stopping. Open requests get up to %g seconds.", seconds)
            frontend.drain()
            for child in self._others:
                child.terminate()

        def report(status: int) -> None:
            if not frontend.was_asked_to_stop:
                frontend.directory.fail(f"A front-end process {describe_exit(status)}.")

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, terminate)
        loop.add_signal_handler(signal.SIGINT, frontend.stop)
        for child in self._others:
            on_exit(child, report)

    def _has_others(self) -> bool:
        return any(child.returncode is None for child in self._others)

    def _close(self) -> None:
        engines = [engine.child for engine in self.pool.engines]
        stop_children([*engines, *self._others], timeout=EXIT_SECONDS)


def _warn_if_open(
    options: ServerOptions, http: socket.socket | None, grpc: socket.socket | None
) -> None:
    for bound, tls in ((http, options.http_tls), (grpc, options.grpc_tls)):
        is_guarded = options.access.tenants or (tls and tls.root)
        if bound and not is_guarded and not is_on_loopback(bound):
            logger.warning("Whoever reaches %s may use it. Consider --api-key.", target_of(bound))


def _default_num_frontends(config: EngineConfig) -> int:
    """Decided before PyTorch has chosen the device, so the driver's node stands for a GPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    if config.device == "cpu" or is_hidden or not has_driver:
        return 1
    return max(1, min(4, len(os.sched_getaffinity(0)) // 4))
