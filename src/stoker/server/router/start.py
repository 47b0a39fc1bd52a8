"""Starts a router, with the text files of the first worker that answers."""

import asyncio
import dataclasses
import logging
import ssl
import tempfile
from pathlib import Path

import aiohttp
import msgspec
from msgspec.structs import replace

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, EngineError
from stoker.server.router.text_files import TextFiles
from stoker.server.router.workers import RETRY_SECONDS, Refused, fetch_text, open_session
from stoker.server.settings import RouterOptions, ServerOptions
from stoker.server.supervisor import serve_model

logger = logging.getLogger(__name__)


def serve_router(options: ServerOptions, router: RouterOptions, defaults: EngineConfig) -> None:
    """Serves until SIGTERM or Ctrl-C. Raises `StokerError` if it cannot start or go on.

    Of `defaults`, only what concerns a request's images is used.
    """
    try:
        ssl.create_default_context(cafile=router.root_certificates)
    except OSError as error:
        raise ConfigError(f"TLS cannot use {router.root_certificates}: {error}") from None
    text = asyncio.run(_first_text(router))
    options = replace(options, router=replace(router, identity=text.identity()))
    with tempfile.TemporaryDirectory(prefix="stoker-") as name:
        folder, template = Path(name, "model"), None
        text.write(folder)
        if text.chat_template is not None:
            template = Path(name, "template.jinja")
            template.write_text(text.chat_template, encoding="utf-8")
        config = dataclasses.replace(defaults, model=str(folder), device="cpu")
        serve_model(config, options, served_model_name=text.served_name, chat_template=template)


async def _first_text(options: RouterOptions) -> TextFiles:
    troubles: dict[str, str] = {}
    async with open_session(options) as session:
        while True:
            refusals = []
            for url in options.workers:
                try:
                    return msgspec.msgpack.decode(await fetch_text(session, url), type=TextFiles)
                except (Refused, msgspec.DecodeError, aiohttp.ClientSSLError) as error:
                    refusals.append(f"The worker {url} cannot be used. {error}")
                except (EngineError, aiohttp.ClientError, OSError) as error:
                    if troubles.get(url) != str(error):
                        logger.info("Waiting for the worker %s. %s", url, error)
                    troubles[url] = str(error)
            if len(refusals) == len(options.workers):
                raise ConfigError(refusals[0])
            await asyncio.sleep(RETRY_SECONDS)
