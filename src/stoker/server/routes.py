"""OpenAI's and Anthropic's routes. Whatever can be refused is, before a stream begins."""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from time import perf_counter

from aiohttp import web

from stoker.core.checks import quoted
from stoker.core.errors import RequestError, StokerError
from stoker.protocols.anthropic.messages import CountTokensBody, MessagesBody
from stoker.protocols.body import GenerationBody
from stoker.protocols.fields import decode_object, read_body
from stoker.protocols.job import Json, ServedModel, UnknownModelError, encode_json
from stoker.protocols.openai.chat import ChatBody
from stoker.protocols.openai.choices import ChoicesBody
from stoker.protocols.openai.completions import CompletionBody
from stoker.protocols.openai.responses import InputTokensBody, ResponsesBody
from stoker.protocols.terms import take_terms
from stoker.protocols.tokens import DetokenizeBody, TokenizeBody
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.access.quotas import sender_for
from stoker.server.encoding import compute
from stoker.server.errors import is_from_anthropic_client, is_triton_route
from stoker.server.gate import caller_of
from stoker.server.metrics.counters import OUTCOMES
from stoker.server.models.directory import Directory
from stoker.server.models.loaded import Route
from stoker.server.models.queues import check_images
from stoker.server.settings import ServerSettings
from stoker.server.streaming import send_events

# These routes encode all that they get, which takes about a hundred times its size in memory.
_MAX_QUERY_BYTES = 8 * 2**20

_Query = TokenizeBody | DetokenizeBody | CountTokensBody | InputTokensBody


class Routes:
    def __init__(
        self, settings: ServerSettings, directory: Directory, unused: UnusedFields
    ) -> None:
        self._settings = settings
        self._directory = directory
        self._unused_fields = unused

    def table(self) -> list[tuple[str, web.RouteDef]]:
        """Each route with the group of calls that it belongs to."""
        posts = [
            web.post("/v1/completions", partial(self._generate, CompletionBody)),
            web.post("/v1/chat/completions", partial(self._generate, ChatBody)),
            web.post("/v1/responses", partial(self._generate, ResponsesBody)),
            web.post("/v1/responses/input_tokens", partial(self._query, InputTokensBody)),
            web.post("/v1/messages", partial(self._generate, MessagesBody)),
            web.post("/v1/messages/count_tokens", partial(self._query, CountTokensBody)),
            web.post("/tokenize", partial(self._query, TokenizeBody)),
            web.post("/detokenize", partial(self._query, DetokenizeBody)),
        ]
        return [
            ("metadata", web.get("/v1/models", self._list_models)),
            ("metadata", web.get("/v1/models/{name:.+}", self._get_model)),
            *(("inference", route) for route in posts),
        ]

    def count_rejection(self, request: web.Request) -> None:
        """Only where one model is served, since a bad request may not say which it means."""
        with contextlib.suppress(StokerError):
            if not is_triton_route(request):
                route = self._find(None)
                assert route.engine is not None
                route.engine.counters.add(OUTCOMES["rejected"])

    async def _list_models(self, request: web.Request) -> web.Response:
        await self._directory.wait_until_started()
        routes = [*self._offered().values(), *map(self._directory.find, self._directory.adapters)]
        cards = [self._model_card(route, request) for route in routes]
        listing: Json = {"object": "list", "data": cards}
        if is_from_anthropic_client(request):
            ids = [card["id"] for card in cards] or [None]
            listing |= {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        return _json_response(listing, {})

    async def _get_model(self, request: web.Request) -> web.Response:
        await self._directory.wait_until_started()
        return _json_response(self._model_card(self._find(request.match_info["name"]), request), {})

    async def _generate(
        self, kind: type[GenerationBody], request: web.Request
    ) -> web.StreamResponse:
        arrival_time = perf_counter()
        data = await request.read()
        fields, caller = decode_object(data), caller_of(request)
        terms = take_terms(fields, has_timings=issubclass(kind, ChoicesBody))
        body, unused = read_body(fields, kind)
        find, seconds = partial(self._find, body.model), terms.deadline_seconds
        admission = self._directory.admit(find, caller, arrival_time, deadline_seconds=seconds)
        with await admission as ticket:
            model = self._served_model(ticket.route)
            try:
                prepare = partial(body.prepare, model, unused)
                is_slow = body.may_have_grammar or model.text.image_reader is not None
                job = await compute(prepare, len(data), is_slow=is_slow)
                if adapter := ticket.route.adapter:
                    job.params = replace(job.params, lora_request=adapter)
                if isinstance(body, ChoicesBody) and (handing := body.disaggregated_params):
                    info = ticket.client.info
                    handing.apply(job, info.server_role if info else None, is_streamed=body.stream)
                sender = sender_for(caller.tenant, terms.priority, terms.cache_salt)
                image_bytes = self._settings.options.limits.max_image_bytes
                check_images(ticket.client, job.prompts, sender.tenant, image_bytes)
                streams = job.start(
                    ticket.client, arrival_time, streaming=body.stream, sender=sender
                )
            except RequestError as error:
                error.param = kind.own_name(error.param)
                raise
            ticket.follow(streams)
            if terms.return_perf_metrics:
                job.reply.timings = lambda: ticket.timeline().summary()
            headers = self._unused_fields.report(unused)
            if body.stream:
                is_unsure = ticket.may_time_out or job.params.guided_decoding is not None
                return await send_events(
                    request, streams, job.reply, headers, may_be_refused=is_unsure
                )
            return _json_response(job.reply.whole([await each.read() for each in streams]), headers)

    async def _query(self, kind: type[_Query], request: web.Request) -> web.Response:
        data = await request.read()
        if len(data) > _MAX_QUERY_BYTES:
            raise RequestError(f"This route takes a body of up to {_MAX_QUERY_BYTES >> 20} MiB.")
        body, unused = read_body(decode_object(data), kind)
        await self._directory.wait_until_started()
        model = self._served_model(self._find(body.model))
        is_slow = model.text.image_reader is not None
        answer = await compute(partial(body.answer, model, unused), len(data), is_slow=is_slow)
        return _json_response(answer, self._unused_fields.report(unused))

    def _offered(self) -> dict[str, Route]:
        """Every model that generates, except through hooks, which only Triton's calls run."""
        if self._settings.served_name is not None:
            return {self._settings.served_name: self._directory.find("tensorrt_llm")}
        routes = {}
        for name in self._directory.published:
            with contextlib.suppress(StokerError):
                route = self._directory.find(name)
                if route.engine and not route.pipeline.has_hook:
                    routes[name] = route
        return routes

    def _find(self, name: str | None) -> Route:
        if name and (adapter := self._directory.adapters.get(name)):
            return Route(self._directory.find("tensorrt_llm").chain, adapter)
        offered = self._offered()
        if name in offered:
            return offered[name]
        engines = [route for route in offered.values() if route.model is route.engine]
        if not name and len(engines) == 1:
            return engines[0]
        problem = f"The model {quoted(name)} is not served here." if name else "Name a model."
        advice = f"Ask for {' or '.join(map(repr, offered))}." if offered else "None is loaded."
        if self._directory.adapters:
            advice += " /v1/models lists the adapters."
        raise UnknownModelError(f"{problem} {advice}", "model")

    def _served_model(self, route: Route) -> ServedModel:
        assert route.engine and route.engine.text and route.engine.info
        name = self._settings.served_name or route.model.spec.name
        name = route.adapter.lora_name if route.adapter else name
        return ServedModel.of(name, route.engine.text, route.engine.info)

    def _model_card(self, route: Route, request: web.Request) -> Json:
        model = self._served_model(route)
        if is_from_anthropic_client(request):
            return {
                "id": model.name,
                "type": "model",
                "lifecycle": "active",
                "display_name": model.name,
                "created_at": datetime.fromtimestamp(self._settings.start_time, UTC),
                "max_input_tokens": model.context,
            }
        return {
            "id": model.name,
            "object": "model",
            "created": self._settings.start_time,
            "owned_by": "stoker",
            "max_model_len": model.context,
        } | ({"parent": self._settings.served_name} if route.adapter else {})


def _json_response(body: Json, headers: dict[str, str]) -> web.Response:
    return web.Response(body=encode_json(body), content_type="application/json", headers=headers)
