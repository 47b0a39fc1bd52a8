"""The process that `stoker serve` starts. It owns the port and the children, and is front end 0.

The engine's child starts first, so that its slow imports overlap everything here.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, EngineError
from stoker.engine.children import Child, describe_exit, on_exit, start_child, stop_children
from stoker.engine.process import start_engine_process
from stoker.engine.wire import Wiring, private_folder
from stoker.server.listener import allow_many_connections, listen, url_of

if TYPE_CHECKING:
    from stoker.server.frontend import Frontend
    from stoker.server.settings import ServerSettings
    from stoker.text.model_text import ModelText

logger = logging.getLogger(__name__)

_CHILD_EXIT_SECONDS = 3.0


def run_server(
    config: EngineConfig,
    *,
    host: str,
    port: int,
    served_model_name: str | None = None,
    tokenizer: str | None = None,
    chat_template: Path | None = None,
    num_frontends: int | None = None,
) -> None:
    """Serves until SIGTERM or Ctrl-C. Raises `StokerError` if it cannot start or go on."""
    if served_model_name is not None and not served_model_name.strip():
        raise ConfigError("--served-model-name is empty. Give a name, or leave the flag out.")
    for number in (signal.SIGINT, signal.SIGTERM):  # Until the event loop takes them over.
        signal.signal(number, lambda *_: sys.exit(0))
    allow_many_connections()
    children: list[Child] = []
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(host, port))
        folder = cleanup.enter_context(private_folder())
        cleanup.callback(stop_children, children, timeout=_CHILD_EXIT_SECONDS)
        wiring = Wiring(folder, num_frontends or _default_num_frontends(config))
        children.append(start_engine_process(config, wiring))

        import uvloop

        from stoker.server.metrics import create_counters
        from stoker.server.settings import ServerSettings
        from stoker.text.chat_template import read_custom_template
        from stoker.text.model_text import ModelText, TextSource

        template = None if chat_template is None else read_custom_template(chat_template)
        source = TextSource.resolve(
            config.model, config.revision, tokenizer=tokenizer, chat_template=template
        )
        text = ModelText(source)
        settings = ServerSettings(
            config=config,
            text=source,
            wiring=wiring,
            model_name=served_model_name or config.model,
            start_time=int(time.time()),
        )
        create_counters(wiring)
        path, fd = settings.save(), listener.fileno()
        for index in range(1, wiring.num_frontends):
            arguments = map(str, (path, index, fd))
            children.append(start_child("stoker.server.frontend", *arguments, pass_fds=[fd]))
        uvloop.run(_supervise(settings, text, listener, children))


async def _supervise(
    settings: "ServerSettings", text: "ModelText", listener: socket.socket, children: list[Child]
) -> None:
    from stoker.server.frontend import DRAIN_SECONDS, Frontend

    engine, *others = children
    loop = asyncio.get_running_loop()
    frontend = Frontend(settings, 0, text)

    def terminate() -> None:
        frontend.drain()
        for child in others:
            child.terminate()

    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGINT, frontend.stop)
    _fail_on_exit(engine, "The engine's process", frontend, is_engine=True)
    for child in others:
        _fail_on_exit(child, "A front-end process", frontend, is_engine=False)
    announcement = asyncio.create_task(_announce(frontend, settings.model_name, url_of(listener)))
    await frontend.serve(listener)
    announcement.cancel()
    if not frontend.was_asked_to_stop:
        raise frontend.client.failure.result()
    # The others may still be draining, and need the engine for that.
    deadline = loop.time() + DRAIN_SECONDS
    while frontend.is_draining and loop.time() < deadline and any(map(_is_running, others)):
        await asyncio.sleep(0.05)


async def _announce(frontend: "Frontend", model_name: str, url: str) -> None:
    with contextlib.suppress(EngineError):
        await frontend.client.wait_until_ready()
        logger.info("Ready: serving %s at %s/v1", model_name, url)


def _is_running(child: Child) -> bool:
    return child.returncode is None


def _fail_on_exit(child: Child, name: str, frontend: "Frontend", *, is_engine: bool) -> None:
    def report(status: int) -> None:
        if is_engine or not frontend.was_asked_to_stop:
            frontend.client.fail(f"{name} {describe_exit(status)}.")

    on_exit(child, report)


def _default_num_frontends(config: EngineConfig) -> int:
    """Decided before PyTorch has chosen the device, so the driver's node stands for a GPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    if config.device == "cpu" or is_hidden or not has_driver:
        return 1
    return max(1, min(4, len(os.sched_getaffinity(0)) // 4))
