"""The one translation from a user's prompt and `SamplingParams` to the engine's `Request`."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from stoker.api.adapters import resolve_adapter
from stoker.api.rules import rules_for
from stoker.core.checks import quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import PromptTooLongError, RequestError
from stoker.core.images import ImagePrompt
from stoker.core.request import MAX_STOP_IDS, Beams, Request, Sampler
from stoker.core.sampling import SamplingParams
from stoker.core.scores import Detail
from stoker.core.status import EngineInfo
from stoker.text.model_text import ModelText

logger = logging.getLogger(__name__)

# Below this, dividing by the temperature only risks overflow.
_MIN_TEMPERATURE = 1e-5
# Between the seeds of one prompt's sequences, so that they differ from those of nearby seeds.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class Translator:
    """Checks requests against one model, and resolves their defaults. Safe across threads."""

    def __init__(
        self,
        text: ModelText,
        config: EngineConfig,
        info: EngineInfo,
        request_ids: Iterator[int] | None = None,
    ) -> None:
        self._text = text
        self._vocab_size = info.vocab_size
        self._capacity = info.capacity
        self._lora_config = config.lora_config
        self._is_chunked = config.enable_chunked_prefill
        self._eos_ids = [i for i in text.eos_ids if 0 <= i < info.vocab_size]
        self._request_ids = request_ids or itertools.count()
        self._has_reported_pad_id = False
        self._seeds = random.Random()  # Its own, so that the caller's random.seed() is unaffected.
        token_id = Annotated[int, msgspec.Meta(ge=0, lt=info.vocab_size)]
        # A struct, because msgspec works out a bare list type again on every call.
        fields = [("ids", list[token_id])]
        self._prompt_type: Any = msgspec.defstruct("Prompt", fields, array_like=True)

    def translate(
        self, prompts: Sequence[Sequence[int]], params: Sequence[SamplingParams]
    ) -> list[list[Request]]:
        """For each prompt, a request for each of its sequences. An error says which is invalid."""
        groups = []
        resolved = None
        for index, (prompt, wanted) in enumerate(zip(prompts, params, strict=True)):
            try:
                if wanted is not resolved:
                    model, resolved = self._model_request(wanted), wanted
                    num_kept = wanted.num_prompt_tokens_kept(self._capacity.max_seq_len)
                if num_kept and isinstance(prompt, ImagePrompt):
                    name = "truncate_prompt_tokens"
                    raise RequestError(f"{name} cannot cut a prompt that has images.", name)
                prompt_ids = self._prompt_ids(prompt[-num_kept:] if num_kept else prompt)
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise type(error)(f"Prompt {index}: {error}", error.param) from None
            own = replace(model, images=prompt.images) if isinstance(prompt, ImagePrompt) else model
            groups.append(self._requests(own, prompt_ids, wanted))
        return groups

    def adopt(self, requests: Sequence[Request]) -> list[Request]:
        """Another server's requests for one prompt, with this one's ids, files and limits."""
        prompt_ids, ids = self._prompt_ids(requests[0].prompt_ids), self._request_ids
        rules, own = requests[0].rules, [replace(each, id=next(ids)) for each in requests]
        if rules and rules.tokenizer_folder:
            rules.tokenizer_folder = self._text.tokenizer_folder
        if images := requests[0].images:
            if self._text.image_reader is None:
                raise RequestError(
                    "The request has images, but this model reads only text.", "prompt"
                )
            self._text.image_reader.check(images, len(prompt_ids))
        for request in own:
            request.images = images
            for token_id in (*request.output_ids, *request.stop_ids):
                self._token_id(token_id, "The request")
            request.prompt_ids, request.rules = prompt_ids, rules
            request.beams = request.beams and replace(request.beams, search_id=own[0].id)
            request.draft_ids = request.draft_ids if self._capacity.drafting else []
        return own

    def _model_request(self, params: SamplingParams) -> Request:
        """All that requests with these params have in common."""
        self._report_pad_id(params)
        request = Request(0, [], sampler=self._sampler(params), stop_ids=self._stop_ids(params))
        request.rules = rules_for(params, self._text, self._vocab_size, self._token_id)
        request.prompt_detail = self._detail(params.prompt_logprobs, params.return_context_logits)
        request.output_detail = self._detail(params.logprobs, params.return_generation_logits)
        if params.lora_request is not None:
            request.adapter = resolve_adapter(params.lora_request, self._lora_config)
        if params.draft_token_ids and self._capacity.drafting is None:
            raise RequestError(
                "Drafts need an engine that speculates. Start it with "
                "--speculative-decoding-mode draft_tokens_external.",
                "draft_token_ids",
            )
        request.draft_ids = [
            self._token_id(i, "draft_token_ids") for i in params.draft_token_ids or ()
        ]
        if _num_sequences(params) > params.n:  # The best are known by their logprobs.
            request.output_detail = request.output_detail or Detail()
        return request

    def _requests(
        self, model: Request, prompt_ids: list[int], params: SamplingParams
    ) -> list[Request]:
        room = self._capacity.max_seq_len - len(prompt_ids)
        # With no output wanted, one token is drawn all the same, and dropped on arrival.
        max_tokens = None if params.max_tokens is None else min(params.max_tokens or 1, room)
        sampler = model.sampler
        if sampler.min_tokens > room:
            sampler = replace(sampler, min_tokens=room)
        if sampler.temperature and params.seed is None:
            sampler = replace(sampler, seed=self._seeds.getrandbits(64))
        first_id = next(self._request_ids)
        first = replace(
            model, id=first_id, prompt_ids=prompt_ids, max_tokens=max_tokens, sampler=sampler
        )
        if params.use_beam_search:
            penalty = 1.0 if params.length_penalty is None else params.length_penalty
            width = params.best_of or params.n
            first.beams = Beams(first_id, width, penalty, params.early_stopping)
        requests = [first]
        for index in range(1, _num_sequences(params)):
            own = replace(sampler, seed=(sampler.seed + index * _SEED_STRIDE) % 2**64)
            requests.append(replace(first, id=next(self._request_ids), sampler=own))
        return requests

    def _detail(self, num_top: int | None, has_logits: bool) -> Detail | None:
        if num_top is None and not has_logits:
            return None
        return Detail(min(num_top or 0, self._vocab_size), has_logits)

    def _report_pad_id(self, params: SamplingParams) -> None:
        if params.pad_id is not None and not self._has_reported_pad_id:
            self._has_reported_pad_id = True
            logger.info("pad_id makes no difference: nothing is padded.")

    def _prompt_ids(self, prompt: Sequence[int]) -> list[int]:
        """A copy, since the engine reads it long after the call."""
        length, context = len(prompt), self._capacity.max_seq_len
        if length == 0:
            raise RequestError("The prompt is empty. It needs at least one token.", "prompt")
        if length >= context:
            raise PromptTooLongError(
                f"The prompt has {length} tokens, but this model's maximum context length is "
                f"{context} tokens, which must also hold the output. Shorten the prompt.",
                "prompt",
            )
        if not self._is_chunked and length > self._capacity.max_num_tokens:
            raise RequestError(
                f"The prompt has {length} tokens, but max_num_tokens is "
                f"{self._capacity.max_num_tokens} and chunked prefill is off. Turn it on, "
                "or shorten the prompt.",
                "prompt",
            )
        try:
            return msgspec.convert((prompt,), self._prompt_type).ids
        except msgspec.ValidationError:  # Either a bad id, or NumPy's integers.
            return [self._token_id(token_id, "prompt") for token_id in prompt]

    def _token_id(self, value: object, name: str) -> int:
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise RequestError(f"{name} holds {quoted(value)}, which is not a token id.", name)
        if not 0 <= int(value) < self._vocab_size:
            raise RequestError(
                f"{name} holds the token id {quoted(int(value))}, which is outside this model's "
                f"vocabulary (0 to {self._vocab_size - 1}).",
                name,
            )
        return int(value)

    def _stop_ids(self, params: SamplingParams) -> list[int]:
        if params.stop_strings:
            self._text.require_tokenizer("A stop string", "stop")
        eos_ids = self._eos_ids
        if params.end_id is not None:
            eos_ids = [self._token_id(params.end_id, "end_id")] if params.end_id >= 0 else []
        asked = [self._token_id(i, "stop_token_ids") for i in params.stop_token_ids or ()]
        is_endless = params.ignore_eos and not params.guided_decoding
        stop_ids = list(dict.fromkeys(asked if is_endless else asked + eos_ids))
        if params.guided_decoding and not stop_ids:
            raise RequestError(
                "Structured output ends with an EOS token, but there is none. Set end_id.", "end_id"
            )
        if len(stop_ids) > MAX_STOP_IDS:
            raise RequestError(
                f"stop_token_ids and the EOS ids may be {MAX_STOP_IDS} at most, "
                f"not {len(stop_ids)}.",
                "stop_token_ids",
            )
        return stop_ids

    def _sampler(self, params: SamplingParams) -> Sampler:
        penalized = Sampler(
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            seed=(params.seed or 0) % 2**64,
            min_tokens=params.min_tokens or 0,
        )
        if _is_greedy(params):
            return penalized
        top_k = params.top_k or 0
        return replace(
            penalized,
            temperature=params.temperature or 1.0,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
        )


def _num_sequences(params: SamplingParams) -> int:
    return params.n if params.use_beam_search else params.best_of or params.n


def _is_greedy(params: SamplingParams) -> bool:
    if params.use_beam_search or params.top_k == 1 or params.top_p == 0:
        return True
    if params.temperature is not None:
        return params.temperature < _MIN_TEMPERATURE
    return params.top_k is None and params.top_p is None and params.min_p is None
