"""A router's connection to one worker, and what it knows of that worker."""

import asyncio
import contextlib
import logging
import ssl
from collections import Counter
from typing import Protocol
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, EngineError
from stoker.scheduler.journal import PageEvents
from stoker.server.router import messages
from stoker.server.router.messages import FromWorker, Progress, Status, ToWorker
from stoker.server.settings import Pool, RouterOptions

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.5

_PING_SECONDS = 5  # A host that is silent for half as long again counts as dead.
_CONNECT_SECONDS = 5

_decode = msgspec.msgpack.Decoder(FromWorker).decode


class Listener(Protocol):
    def on_progress(self, worker: "Worker", progress: Progress) -> None: ...

    def on_change(self, worker: "Worker") -> None: ...


class Worker:
    def __init__(self, url: str, pool: Pool) -> None:
        self.url, self.pool = url, pool
        self.status: Status | None = None  # While it is connected.
        self.trouble: str | None = None  # Why it is not.
        self.is_leaving = False
        self.pages: set[bytes] = set()  # As its events have it.
        self.promised_pages = Counter[bytes]()  # Of prompts that it has just been sent.
        self.recent_adapters: dict[str, None] = {}  # Oldest first.
        self.request_ids: set[int] = set()
        self.num_prompt_tokens = 0  # That it has yet to compute for this router.
        self.total_requests = self.last_turn = 0
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()

    @property
    def role(self) -> str | None:
        return self.status.info.server_role if self.status else None

    @property
    def problem(self) -> str | None:
        """Why it gets no requests."""
        if self.status is None:
            return self.trouble or "Connecting."
        return "It is being drained." if self.is_leaving else self.status.problem

    def send(self, message: ToWorker) -> None:
        self._outbox.put_nowait(msgspec.msgpack.encode(message))

    async def stay_connected(self, options: RouterOptions, listener: Listener) -> None:
        """Runs until it is cancelled."""
        while True:
            try:
                await self._converse(options, listener)
                trouble = "It closed the connection."
            except (EngineError, msgspec.DecodeError) as error:
                trouble = str(error)
            except (aiohttp.ClientError, OSError) as error:
                trouble = str(error) or type(error).__name__
            if trouble != self.trouble:
                logger.warning("The worker %s is down. %s", self.url, trouble)
            self.status, self.trouble, self._outbox = None, trouble, asyncio.Queue()
            self.pages.clear()
            listener.on_change(self)
            await asyncio.sleep(RETRY_SECONDS)

    async def _converse(self, options: RouterOptions, listener: Listener) -> None:
        async with open_session(options) as session:
            try:
                socket = await session.ws_connect(
                    self.url + messages.LINK_PATH, heartbeat=_PING_SECONDS, max_msg_size=0
                )
            except aiohttp.WSServerHandshakeError:
                await fetch_text(session, self.url)  # Its answer has the reason.
                raise
            writing = asyncio.create_task(self._write(socket))
            try:
                async for frame in socket:
                    if frame.type is aiohttp.WSMsgType.BINARY:
                        self._take(_decode(frame.data), options.identity, listener)
            finally:
                writing.cancel()

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with contextlib.suppress(ConnectionError):  # The reader learns of it too.
            while True:
                await socket.send_bytes(await self._outbox.get())

    def _take(self, message: FromWorker, identity: str, listener: Listener) -> None:
        if isinstance(message, Progress):
            listener.on_progress(self, message)
        elif isinstance(message, PageEvents):
            if message.is_whole:
                self.pages.clear()
            self.pages.difference_update(message.removed)
            self.pages.update(message.added)
        elif message.identity != identity:
            raise EngineError("Its model's name, tokenizer or templates are not the others'.")
        else:
            if self.status is None:
                logger.info("The worker %s is up.", self.url)
            self.status, self.trouble = message, None
            listener.on_change(self)


class Refused(EngineError):
    """A worker has answered, and asking again will not help."""


def base_url(url: str) -> str:
    """As people write it: perhaps with no scheme, or with OpenAI's /v1."""
    plain = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        parts = urlsplit(plain)
        has_extras = parts.username or parts.query or parts.fragment or " " in plain
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_web and plain.isprintable() and not has_extras:
            return plain
    raise ConfigError(f"A worker's URL must be like http://host:8000, not {quoted(url)}.")


def open_session(options: RouterOptions) -> aiohttp.ClientSession:
    headers = {messages.VERSION_HEADER: messages.VERSION}
    headers |= {"Authorization": f"Bearer {options.key}"} if options.key else {}
    context: ssl.SSLContext | bool = True
    if options.root_certificates:
        context = ssl.create_default_context(cafile=options.root_certificates)
    timeout = aiohttp.ClientTimeout(total=60, connect=_CONNECT_SECONDS)
    connector = aiohttp.TCPConnector(ssl=context)
    return aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector)


async def fetch_text(session: aiohttp.ClientSession, url: str) -> bytes:
    async with session.get(url + messages.TEXT_PATH, allow_redirects=False) as reply:
        body = await reply.read()
    if reply.status == 200:
        return body
    try:
        reason = repr(msgspec.json.decode(body)["error"]["message"][:300])
    except (ValueError, KeyError, TypeError):
        reason = "which no server of Stoker's would"
    raise (EngineError if reply.status >= 500 else Refused)(f"It answers {reply.status}, {reason}")
