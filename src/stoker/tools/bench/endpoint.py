"""The server under load: where requests go, and what they say."""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, StokerError
from stoker.core.extras import require_triton_extra
from stoker.tools.bench.client import error_message
from stoker.tools.bench.workload import BenchRequest

_SCHEMES = ("http", "https", "grpc")


class ServerError(StokerError):
    """The server cannot be measured."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A server of OpenAI's API or Triton's gRPC service, and the settings of every request."""

    url: str  # With or without /v1, or grpc://host:port.
    model: str | None = None
    chat: bool = False
    api_key: str | None = field(default=None, repr=False)
    temperature: float = 0.0
    top_p: float | None = None
    ignore_eos: bool = True
    extra_body: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = 600.0

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or parts.query or parts.fragment:
            raise ConfigError(f"The URL must look like http://host:8000, not {quoted(self.url)}.")
        if "@" in parts.netloc:
            raise ConfigError("Reports show the URL, so it may hold no password. Use --api-key.")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ConfigError("The API key must be printable ASCII, on one line.")
        if self.is_grpc:
            require_triton_extra("A grpc:// URL")
            if self.chat or self.api_key or self.extra_body:
                raise ConfigError("--chat, --api-key and --extra-body are for HTTP, not gRPC.")
            if not parts.port or parts.path.strip("/"):
                raise ConfigError(
                    f"The URL must look like grpc://host:8001, not {quoted(self.url)}."
                )

    @property
    def is_grpc(self) -> bool:
        return self.url.startswith("grpc://")

    @property
    def base_url(self) -> str:
        url = self.url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        return url if "/v1" in urlsplit(url).path else f"{url}/v1"

    @property
    def request_url(self) -> str:
        if self.is_grpc:
            return self.url.rstrip("/")
        is_chat = self.chat or self.url.rstrip("/").endswith("/chat/completions")
        return self.base_url + ("/chat/completions" if is_chat else "/completions")

    @property
    def headers(self) -> dict[str, str]:
        # A compressed stream would be buffered, and hide when tokens were made.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        return headers | ({"Authorization": f"Bearer {self.api_key}"} if self.api_key else {})

    def bodies(self, requests: list[BenchRequest]) -> list[bytes]:
        if self.is_grpc:
            return self._grpc_bodies(requests)
        shared: dict[str, Any] = {
            "model": self.model,
            "temperature": self.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.top_p is not None:
            shared["top_p"] = self.top_p
        if self.ignore_eos:
            shared["ignore_eos"] = True
        shared |= self.extra_body
        is_chat = self.request_url.endswith("/chat/completions")
        if is_chat and not all(isinstance(request.prompt, str) for request in requests):
            raise ConfigError("Chat takes text, and the dataset holds token ids. Leave out --chat.")

        def body(request: BenchRequest) -> bytes:
            messages = [{"role": "user", "content": request.prompt}]
            prompt = {"messages": messages} if is_chat else {"prompt": request.prompt}
            return msgspec.json.encode({**shared, **prompt, "max_tokens": request.output_len})

        return [body(request) for request in requests]

    def with_model(self) -> Self:
        """This endpoint, asking for the server's first model unless it names one."""
        if self.model:
            return self
        return replace(self, model="ensemble" if self.is_grpc else asyncio.run(self._first_model()))

    def _grpc_bodies(self, requests: list[BenchRequest]) -> list[bytes]:
        from stoker.tools.bench.grpc_client import request_body

        if not all(isinstance(request.prompt, str) for request in requests):
            raise ConfigError("The ensemble takes text, and the dataset holds token ids.")
        shared: dict[str, object] = {"end_id": -1} if self.ignore_eos else {}
        if self.temperature:
            shared |= {"temperature": self.temperature, "top_p": self.top_p or 1.0}
        return [
            request_body(
                str(self.model), shared | {"text_input": r.prompt, "max_tokens": r.output_len}
            )
            for r in requests
        ]

    async def _first_model(self) -> str:
        url = f"{self.base_url}/models"
        timeout = aiohttp.ClientTimeout(total=min(self.timeout_s, 30))
        try:
            async with (
                aiohttp.ClientSession(headers=self.headers, timeout=timeout) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "no answer"
            raise ServerError(f"Cannot reach {url} ({cause}). Is the server running?") from None
        if response.status != 200:
            raise ServerError(f"{url} answered HTTP {response.status}: {error_message(body)}")
        try:
            return str(msgspec.json.decode(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise ServerError(f"{url} lists no model. Name one with --model.") from None
