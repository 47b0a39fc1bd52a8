"""The calls that change a running server or look inside it. Each is off until a flag allows it."""

import asyncio
import logging
import os
import time
from pathlib import Path

from aiohttp import web
from msgspec import Struct

from stoker.core.checks import Checks, quoted
from stoker.core.errors import RequestError
from stoker.engine import wire
from stoker.protocols.fields import decode_object, read_body
from stoker.protocols.job import UnknownModelError
from stoker.protocols.refusals import ForbiddenError
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.adapters.named import resolve_named
from stoker.server.models.control import SetAdapters
from stoker.server.models.directory import Directory
from stoker.server.settings import ServerSettings

logger = logging.getLogger(__name__)

_MAX_PROFILE_SECONDS = 60

_check = Checks(RequestError)


class _UnloadBody(Struct):
    lora_name: str


class _LoadBody(Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class _ProfileBody(Struct):
    seconds: float = 2.0
    model: str | None = None


class AdminRoutes:
    def __init__(
        self, settings: ServerSettings, directory: Directory, unused: UnusedFields
    ) -> None:
        self._settings, self._directory, self._unused_fields = settings, directory, unused

    def table(self) -> list[tuple[str, web.RouteDef]]:
        return [
            ("admin", web.post("/v1/load_lora_adapter", self._load_adapter)),
            ("admin", web.post("/v1/unload_lora_adapter", self._unload_adapter)),
            ("admin", web.post("/admin/profile", self._profile)),
        ]

    async def _load_adapter(self, request: web.Request) -> web.Response:
        await self._require_loading()
        body, unused = read_body(decode_object(await request.read()), _LoadBody)
        name, base = body.lora_name, self._settings.served_name or ""
        if name in self._directory.adapters and not body.load_inplace:
            raise RequestError(
                f"The adapter {quoted(name)} is loaded already. Unload it, or set load_inplace.",
                "lora_name",
            )
        config = self._directory.find("tensorrt_llm").model.spec.replicas[0].lora_config
        adapter = await asyncio.to_thread(resolve_named, name, body.lora_path, base, config)
        await self._directory.check_adapter(name, adapter)
        await self._directory.supervisor.call(SetAdapters({name: adapter.folder}))
        logger.info("Loaded the adapter %s.", quoted(name))
        text = f"Success: LoRA adapter '{name}' added successfully."  # vLLM's words.
        return web.Response(text=text, headers=self._unused_fields.report(unused))

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        await self._require_loading()
        body, unused = read_body(decode_object(await request.read()), _UnloadBody)
        if (name := body.lora_name) not in self._directory.adapters:
            raise UnknownModelError(f"No adapter is called {quoted(name)}.", "lora_name")
        await self._directory.supervisor.call(SetAdapters({name: None}))
        logger.info("Unloaded the adapter %s.", quoted(name))
        text = f"Success: LoRA adapter '{name}' removed successfully."
        return web.Response(text=text, headers=self._unused_fields.report(unused))

    async def _require_loading(self) -> None:
        if not self._settings.options.adapters.allows_loading:
            raise ForbiddenError("This call needs a server started with --allow-lora-loading.")
        await self._directory.wait_until_started()

    async def _profile(self, request: web.Request) -> web.Response:
        if (folder := self._settings.options.profile_folder) is None:
            raise ForbiddenError("This call needs a server started with --profile-dir.")
        body, unused = read_body(
            decode_object((await request.read()).strip() or b"{}"), _ProfileBody
        )
        seconds = _check.number("seconds", body.seconds, 0.01, _MAX_PROFILE_SECONDS)
        await self._directory.wait_until_started()
        name = None if body.model == self._settings.served_name else body.model
        models = [x for x in self._directory.every_model() if name in (None, x.spec.name)]
        if not (replicas := [replica for model in models for replica in model.replicas]):
            raise UnknownModelError(f"No engine is running for {quoted(body.model)}.", "model")
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        paths = {each: str(Path(folder, f"{stamp}-engine{each.id}.json.gz")) for each in replicas}
        await asyncio.gather(*(x.client.ask(wire.Profile(seconds, paths[x])) for x in replicas))
        headers = self._unused_fields.report(unused)
        return web.json_response({"traces": list(paths.values())}, headers=headers)
