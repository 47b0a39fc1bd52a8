"""The handlers of every protocol's routes. Whatever can be refused is, before a stream begins."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import TypeVar

from aiohttp import web

from stoker.api.client import EngineClient
from stoker.core.errors import RequestError
from stoker.protocols.anthropic.messages import CountTokensBody, MessagesBody
from stoker.protocols.body import GenerationBody
from stoker.protocols.fields import decode_object, read_body
from stoker.protocols.job import Json, ServedModel, encode_json
from stoker.protocols.openai.chat import ChatBody
from stoker.protocols.openai.completions import CompletionBody
from stoker.protocols.openai.responses import InputTokensBody, ResponsesBody
from stoker.protocols.tokens import DetokenizeBody, TokenizeBody
from stoker.protocols.unused_fields import UnusedFields
from stoker.server.settings import ServerSettings
from stoker.server.streaming import send_events
from stoker.text.tokenizer import LONG_TEXT_LENGTH

# These routes encode all that they get, which takes about a hundred times its size in memory.
_MAX_QUERY_BYTES = 8 * 2**20

_Query = TokenizeBody | DetokenizeBody | CountTokensBody | InputTokensBody
_T = TypeVar("_T")


class Routes:
    def __init__(self, settings: ServerSettings, client: EngineClient) -> None:
        self._settings = settings
        self._client = client
        self._model: ServedModel | None = None
        self._unused_fields = UnusedFields()
        self._encoders = ThreadPoolExecutor(max_workers=4, thread_name_prefix="stoker-encode")

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._get_model),
            web.post("/v1/completions", partial(self._generate, CompletionBody)),
            web.post("/v1/chat/completions", partial(self._generate, ChatBody)),
            web.post("/v1/responses", partial(self._generate, ResponsesBody)),
            web.post("/v1/responses/input_tokens", partial(self._query, InputTokensBody)),
            web.post("/v1/messages", partial(self._generate, MessagesBody)),
            web.post("/v1/messages/count_tokens", partial(self._query, CountTokensBody)),
            web.post("/tokenize", partial(self._query, TokenizeBody)),
            web.post("/detokenize", partial(self._query, DetokenizeBody)),
        ]

    async def _list_models(self, request: web.Request) -> web.Response:
        card = self._model_card(await self._served_model())
        return _json_response({"object": "list", "data": [card]}, {})

    async def _get_model(self, request: web.Request) -> web.Response:
        model = await self._served_model()
        model.check_name(request.match_info["name"])
        return _json_response(self._model_card(model), {})

    async def _generate(
        self, kind: type[GenerationBody], request: web.Request
    ) -> web.StreamResponse:
        arrival_time = perf_counter()
        data = await request.read()
        body, unused = read_body(decode_object(data), kind)
        model = await self._served_model()
        model.check_name(body.model)
        try:
            prepare = partial(body.prepare, model, unused)
            job = await self._compute(prepare, len(data), is_slow=body.may_have_grammar)
            streams = job.start(self._client, arrival_time, streaming=body.stream)
        except RequestError as error:
            error.param = kind.own_name(error.param)
            raise
        try:
            headers = self._unused_fields.report(unused)
            if body.stream:
                return await send_events(request, streams, job.reply, headers)
            return _json_response(job.reply.whole([await each.read() for each in streams]), headers)
        finally:
            for stream in streams:
                stream.close()

    async def _query(self, kind: type[_Query], request: web.Request) -> web.Response:
        data = await request.read()
        if len(data) > _MAX_QUERY_BYTES:
            raise RequestError(f"This route takes a body of up to {_MAX_QUERY_BYTES >> 20} MiB.")
        body, unused = read_body(decode_object(data), kind)
        model = await self._served_model()
        model.check_name(body.model)
        answer = await self._compute(partial(body.answer, model, unused), len(data))
        return _json_response(answer, self._unused_fields.report(unused))

    async def _compute(self, work: Callable[[], _T], size_bytes: int, is_slow: bool = False) -> _T:
        """A long request goes to a thread, so that other streams go on meanwhile."""
        if size_bytes < LONG_TEXT_LENGTH and not is_slow:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._encoders, work)

    async def _served_model(self) -> ServedModel:
        info = await self._client.wait_until_ready()
        if self._model is None:
            self._model = ServedModel.of(self._settings.model_name, self._client.text, info)
        return self._model

    def _model_card(self, model: ServedModel) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": self._settings.start_time,
            "owned_by": "stoker",
            "max_model_len": model.context,
        }


def _json_response(body: Json, headers: dict[str, str]) -> web.Response:
    return web.Response(body=encode_json(body), content_type="application/json", headers=headers)
