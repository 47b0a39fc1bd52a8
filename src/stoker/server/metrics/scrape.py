"""Answers `GET /metrics`, with the same page on every port and in every front end."""

import asyncio

from aiohttp import web

from stoker.server.metrics.devices import DeviceMetrics
from stoker.server.metrics.engines import add_adapter_family, add_engine_families
from stoker.server.metrics.page import CONTENT_TYPE, Page
from stoker.server.metrics.requests import add_request_families
from stoker.server.models.control import AdaptersInUse
from stoker.server.models.directory import Directory
from stoker.server.settings import ServerSettings


class Scraper:
    def __init__(self, settings: ServerSettings, directory: Directory) -> None:
        self._options = settings.options.metrics_options
        self._served_name = settings.served_name
        self._directory = directory
        self._devices = DeviceMetrics(self._options)

    def table(self) -> list[tuple[str, web.RouteDef]]:
        """The second path is trtllm-serve's."""
        return [
            ("metrics", web.get(path, self._scrape)) for path in ("/metrics", "/prometheus/metrics")
        ]

    async def _scrape(self, request: web.Request) -> web.Response:
        devices = await asyncio.to_thread(self._devices.render)
        page, in_use = Page(), await self._adapters_in_use()
        for model in self._directory.every_model():
            add_request_families(page, model, self._options)
            if model.spec.kind == "engine":
                labels = {"model_name": self._served_name or model.spec.name}
                if self._served_name is None:
                    labels["version"] = str(model.spec.version)
                add_engine_families(page, model, labels)
                add_adapter_family(page, model, labels, in_use)
        return web.Response(body=page.render() + devices, headers={"Content-Type": CONTENT_TYPE})

    async def _adapters_in_use(self) -> list[tuple[str, str, bool]]:
        """Only the front end that has a request knows its adapter's name."""
        configs = (each for model in self._directory.every_model() for each in model.spec.replicas)
        if not any(config.lora_config for config in configs):
            return []
        return [
            use for uses in await self._directory.supervisor.call(AdaptersInUse()) for use in uses
        ]
