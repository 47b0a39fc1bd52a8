"""The bodies of replies, whole and as server-sent events."""

import os
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from stoker.api.generation import Generation
from stoker.server.openai.errors import error_body

_encode = msgspec.json.Encoder().encode

_DONE = b"data: [DONE]\n\n"
_TEXT_MARK = "\0"


class Reply(ABC):
    """Renders one request's reply. The event for a piece of text is only a concatenation."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, *, include_usage: bool) -> None:
        self._head = {
            "id": self.id_prefix + os.urandom(16).hex(),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model_name,
        }
        self._include_usage = include_usage
        template = self._chunk(self._piece(_TEXT_MARK))
        self._before_text, _, self._after_text = template.rpartition(_encode(_TEXT_MARK))

    def whole(self, text: str, generation: Generation) -> bytes:
        choice = _choice(self._content(text), generation)
        rest = {"object": self.whole_object, "choices": [choice], "usage": _usage(generation)}
        return _encode(self._head | rest)

    def opening_events(self) -> bytes:
        return b""

    def text_event(self, text: str) -> bytes:
        return self._before_text + _encode(text) + self._after_text

    def closing_events(self, text: str, generation: Generation) -> bytes:
        events = self.text_event(text) if text else b""
        events += self._chunk(self._piece(""), generation)
        if self._include_usage:
            events += _event(self._head | {"choices": [], "usage": _usage(generation)})
        return events + _DONE

    def error_events(self, message: str) -> bytes:
        return _event(error_body(503, message)) + _DONE

    def _chunk(self, content: dict[str, Any], ended: Generation | None = None) -> bytes:
        usage = {"usage": None} if self._include_usage else {}
        return _event(self._head | {"choices": [_choice(content, ended)]} | usage)

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _piece(self, text: str) -> dict[str, Any]: ...


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _piece(self, text: str) -> dict[str, Any]:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_events(self) -> bytes:
        return self._chunk({"delta": {"role": "assistant", "content": ""}})

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}


def _choice(content: dict[str, Any], ended: Generation | None) -> dict[str, Any]:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": None}
    if ended is not None:
        choice |= {"finish_reason": ended.finish_reason, "stop_reason": ended.stop_reason}
    return choice


def _usage(generation: Generation) -> dict[str, Any]:
    num_prompt, num_output = len(generation.request.prompt_ids), len(generation.token_ids)
    return {
        "prompt_tokens": num_prompt,
        "completion_tokens": num_output,
        "total_tokens": num_prompt + num_output,
        "prompt_tokens_details": {"cached_tokens": generation.num_cached_tokens},
    }


def _event(payload: dict[str, Any]) -> bytes:
    return b"data: " + _encode(payload) + b"\n\n"
