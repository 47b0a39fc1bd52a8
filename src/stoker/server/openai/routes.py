"""The handlers under /v1. Whatever can be refused is refused before a stream begins."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from aiohttp import web

from stoker.api.client import EngineClient, TextStream
from stoker.core.checks import quoted
from stoker.core.errors import EngineError, RequestError
from stoker.server.openai.errors import UnknownModelError
from stoker.server.openai.replies import ChatReply, CompletionReply, Reply
from stoker.server.openai.schema import NO_EFFECT, Body, ChatBody, CompletionBody, parse_body
from stoker.server.settings import ServerSettings
from stoker.server.unused_fields import UnusedFields
from stoker.text.tokenizer import LONG_TEXT_LENGTH

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would hold the events back.
}


class OpenAIRoutes:
    def __init__(self, settings: ServerSettings, client: EngineClient) -> None:
        self._model_name = settings.model_name
        self._start_time = settings.start_time
        self._client = client
        self._unused_fields = UnusedFields(NO_EFFECT)
        self._encoders = ThreadPoolExecutor(max_workers=4, thread_name_prefix="stoker-encode")

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._get_model),
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._chat),
        ]

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [await self._model_card()]})

    async def _get_model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return web.json_response(await self._model_card())

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, self._encode_prompt, CompletionReply)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        try:
            return await self._answer(request, ChatBody, self._encode_messages, ChatReply)
        except RequestError as error:
            if error.param == "prompt":
                error.param = "messages"
            raise

    def _encode_prompt(self, body: CompletionBody, context: int) -> Sequence[int]:
        prompt = body.single_prompt()
        if not isinstance(prompt, str):
            return prompt
        tokenizer = self._client.text.require_tokenizer("A text prompt", "prompt")
        return tokenizer.encode(prompt, add_special_tokens=body.add_special_tokens, context=context)

    def _encode_messages(self, body: ChatBody, context: int) -> Sequence[int]:
        _, prompt_ids = self._client.text.encode_chat(
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            variables=body.chat_template_kwargs,
            context=context,
        )
        return prompt_ids

    async def _answer(
        self,
        request: web.Request,
        body_type: type[Body],
        encode: Callable[[Body, int], Sequence[int]],
        reply_type: type[Reply],
    ) -> web.StreamResponse:
        arrival_time = perf_counter()
        data = await request.read()
        body, unused = parse_body(data, body_type)
        self._check_model(body.model)
        params = body.sampling_params()
        context = (await self._client.wait_until_ready()).capacity.max_seq_len
        if len(data) < LONG_TEXT_LENGTH:
            prompt_ids = encode(body, context)
        else:  # Other streams go on meanwhile.
            loop = asyncio.get_running_loop()
            prompt_ids = await loop.run_in_executor(self._encoders, encode, body, context)
        with await self._client.start(
            prompt_ids, params, arrival_time=arrival_time, streaming=body.stream
        ) as stream:
            headers = self._unused_fields.report(unused)
            include_usage = body.stream_options is not None and body.stream_options.include_usage
            reply = reply_type(self._model_name, include_usage=include_usage)
            if body.stream:
                return await _send_events(request, stream, reply, headers)
            whole = reply.whole(await stream.read(), stream.generation)
            return web.Response(body=whole, content_type="application/json", headers=headers)

    def _check_model(self, name: str | None) -> None:
        if name and name != self._model_name:
            raise UnknownModelError(
                f"The model {quoted(name)} is not served here. Ask for {self._model_name!r}."
            )

    async def _model_card(self) -> dict[str, Any]:
        info = await self._client.wait_until_ready()
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "stoker",
            "max_model_len": info.capacity.max_seq_len,
        }


async def _send_events(
    request: web.Request, stream: TextStream, reply: Reply, headers: dict[str, str]
) -> web.StreamResponse:
    """One write for each wake-up: tokens that arrive while a client is behind share an event."""
    response = web.StreamResponse(headers=_STREAM_HEADERS | headers)
    # Held for the first token, or load generators would time the role instead.
    pending = reply.opening_events()
    try:
        await response.prepare(request)
        try:
            text = await stream.read()
            while not stream.ended:
                if text:
                    await response.write(pending + reply.text_event(text))
                    pending = b""
                text = await stream.read()
            pending += reply.closing_events(text, stream.generation)
        except EngineError as error:
            pending = reply.error_events(str(error))
        await response.write_eof(pending)
    except ConnectionError:
        pass  # The client has left, and leaving the stream cancels its request.
    return response
