"""What completions and chat share: their options, and a reply made of choices and usage."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct

from stoker.core.sampling import SamplingParams
from stoker.protocols.body import GenerationBody
from stoker.protocols.job import Json, Reply, ServedModel, count_acceptance, encode_json, new_id
from stoker.protocols.openai.disaggregation import DisaggregatedParams, hand_over_of
from stoker.protocols.openai.errors import error_body
from stoker.protocols.openai.logprobs import ChoiceLogprobs
from stoker.protocols.output_formats import OutputFormat, typed_format

TEXT_MARK = "\0"

_DONE = b"data: [DONE]\n\n"
_ENCODED_MARK = encode_json(TEXT_MARK)
# Each with a value that asks for nothing.
_IDLE_WITH_BEAMS = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": None}
_IDLE_WITHOUT_BEAMS = {"length_penalty": 1, "early_stopping": False}


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody, kw_only=True):
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    return_token_ids: bool = False
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] = False
    response_format: Json | None = None
    disaggregated_params: DisaggregatedParams | None = None

    def choices_params(
        self, model: ServedModel, limit: int | None, unused: list[str], **more: Any
    ) -> SamplingParams:
        idle = _IDLE_WITH_BEAMS if self.use_beam_search else _IDLE_WITHOUT_BEAMS
        unused += [name for name, usual in idle.items() if getattr(self, name) not in (None, usual)]
        return self.sampling_params(
            model,
            limit,
            self.stop,
            n=self.n,
            best_of=self.best_of,
            use_beam_search=self.use_beam_search,
            length_penalty=self.length_penalty,
            early_stopping=self.early_stopping,
            **more,
        )

    def answer_format(self) -> OutputFormat | None:
        return self.output_format(typed_format(self.response_format, "response_format"))


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model_name: str, body: ChoicesBody, params: SamplingParams, num_prompts: int
    ) -> None:
        num_choices = num_prompts * params.n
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
        self._choices_per_prompt = params.n
        self._has_logprobs = params.logprobs is not None
        self._logprobs: dict[int, ChoiceLogprobs] = {}
        # When events differ only in their text, each is just a concatenation.
        has_extras = self._has_ids or self._has_logprobs or self._has_running_usage
        self._is_uniform = num_choices == 1 and not has_extras

    def closing_events(self) -> bytes:
        last = ({"usage": self._usage()} if self._has_usage else {}) | self._timings()
        return _event(self._head | {"choices": []} | last) + _DONE if last else _DONE

    def error_events(self, message: str) -> bytes:
        return _event(error_body(503, message)) + _DONE

    def _whole(self, contents: Sequence[Json]) -> Json:
        choices = [self._choice(i, content, is_last=True) for i, content in enumerate(contents)]
        last = {"usage": self._usage()} | self._timings()
        return self._head | {"object": self.whole_object, "choices": choices} | last

    def _timings(self) -> Json:
        return {"perf_metrics": self.timings()} if self.timings else {}

    def _chunk(self, index: int, content: Json, *, is_last: bool = False, **extra: object) -> bytes:
        chunk = self._head | {"choices": [self._choice(index, content, is_last=is_last)]} | extra
        if self._has_usage:
            chunk["usage"] = self._token_counts() if self._has_running_usage else None
        return _event(chunk)

    def _around_text(self, content: Json, num_marks: int = 1) -> list[bytes]:
        """A uniform event, split where `content` has `TEXT_MARK`."""
        return self._chunk(0, content).rsplit(_ENCODED_MARK, num_marks)

    def _choice(self, index: int, content: Json, *, is_last: bool) -> Json:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": None}
        if self._has_logprobs and "logprobs" not in content:
            if index not in self._logprobs:
                self._logprobs[index] = ChoiceLogprobs(self.generations[index])
            choice["logprobs"] = self._new_logprobs(self._logprobs[index])
        if self._has_ids:
            token_ids = self.generations[index].token_ids
            choice["token_ids"] = token_ids[self._num_ids_sent[index] :]
            self._num_ids_sent[index] = len(token_ids)
        if is_last:
            choice["finish_reason"] = self._finish_reason(index)
            choice["stop_reason"] = self.generations[index].stop_reason
            if self.generations[index].request.makes_offer:
                choice["disaggregated_params"] = hand_over_of(self.generations[index])
        return choice

    @abstractmethod
    def _new_logprobs(self, logprobs: ChoiceLogprobs) -> Json: ...

    def _finish_reason(self, index: int) -> str | None:
        return self.generations[index].finish_reason

    def _token_counts(self) -> Json:
        firsts = self.generations[:: self._choices_per_prompt]
        num_prompt = sum(len(first.request.prompt_ids) for first in firsts)
        num_output = sum(len(each.token_ids) for first in firsts for each in first.running)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
        }

    def _usage(self) -> Json:
        firsts = self.generations[:: self._choices_per_prompt]
        num_cached = sum(min(each.num_cached_tokens for each in first.running) for first in firsts)
        running = [each for first in firsts for each in first.running]
        return self._token_counts() | {
            "prompt_tokens_details": {"cached_tokens": num_cached},
            "completion_tokens_details": count_acceptance(running),
        }


def _event(payload: Json) -> bytes:
    return b"data: " + encode_json(payload) + b"\n\n"
