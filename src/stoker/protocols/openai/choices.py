"""What completions and chat share: their options, and a reply made of choices and usage."""

import time
from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct

from stoker.protocols.body import GenerationBody
from stoker.protocols.job import Json, Reply, encode_json, new_id
from stoker.protocols.openai.errors import error_body

TEXT_MARK = "\0"

_DONE = b"data: [DONE]\n\n"
_ENCODED_MARK = encode_json(TEXT_MARK)


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody, kw_only=True):
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    return_token_ids: bool = False


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, body: ChoicesBody, num_choices: int) -> None:
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model_name,
        }
        options = body.stream_options or StreamOptions()
        self._has_running_usage = options.continuous_usage_stats
        self._has_usage = options.include_usage or options.continuous_usage_stats
        self._has_ids = body.return_token_ids
        self._num_ids_sent = [0] * num_choices
        # When events differ only in their text, each is just a concatenation.
        self._is_uniform = num_choices == 1 and not self._has_ids and not self._has_running_usage

    def closing_events(self) -> bytes:
        if not self._has_usage:
            return _DONE
        return _event(self._head | {"choices": [], "usage": self._usage()}) + _DONE

    def error_events(self, message: str) -> bytes:
        return _event(error_body(503, message)) + _DONE

    def _whole(self, contents: Sequence[Json]) -> Json:
        choices = [self._choice(i, content, is_last=True) for i, content in enumerate(contents)]
        usage = self._usage()
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def _chunk(self, index: int, content: Json, *, is_last: bool = False, **extra: object) -> bytes:
        chunk = self._head | {"choices": [self._choice(index, content, is_last=is_last)]} | extra
        if self._has_usage:
            chunk["usage"] = self._token_counts() if self._has_running_usage else None
        return _event(chunk)

    def _around_text(self, content: Json, num_marks: int = 1) -> list[bytes]:
        """A uniform event, split where `content` has `TEXT_MARK`."""
        return self._chunk(0, content).rsplit(_ENCODED_MARK, num_marks)

    def _choice(self, index: int, content: Json, *, is_last: bool) -> Json:
        choice = {"index": index, **content, "logprobs": None, "finish_reason": None}
        if self._has_ids:
            token_ids = self.generations[index].token_ids
            choice["token_ids"] = token_ids[self._num_ids_sent[index] :]
            self._num_ids_sent[index] = len(token_ids)
        if is_last:
            choice["finish_reason"] = self._finish_reason(index)
            choice["stop_reason"] = self.generations[index].stop_reason
        return choice

    def _finish_reason(self, index: int) -> str | None:
        return self.generations[index].finish_reason

    def _token_counts(self) -> Json:
        num_prompt = sum(len(each.request.prompt_ids) for each in self.generations)
        num_output = sum(len(each.token_ids) for each in self.generations)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
        }

    def _usage(self) -> Json:
        num_cached = sum(each.num_cached_tokens for each in self.generations)
        return self._token_counts() | {"prompt_tokens_details": {"cached_tokens": num_cached}}


def _event(payload: Json) -> bytes:
    return b"data: " + encode_json(payload) + b"\n\n"
