"""What a user can ask of one request, checked as far as it can be without a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stoker.core.checks import Checks
from stoker.core.constraints import Grammar, GuidedDecodingParams, ThinkingParams
from stoker.core.errors import RequestError
from stoker.core.lora import LoRARequest

MAX_STOP_STRINGS = 64
MAX_STRING_LENGTH = 1024
MAX_BAD_WORDS = 4096
MAX_TOTAL_LENGTH = 2**16  # Of a list's strings together.
MAX_SEQUENCES = 128
MAX_LOGPROBS = 100

_check = Checks(RequestError)

_INTEGER_RANGES: dict[str, tuple[int, int | None]] = {
    "max_tokens": (0, None),
    "best_of": (1, MAX_SEQUENCES),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "no_repeat_ngram_size": (0, MAX_STRING_LENGTH),
    "min_tokens": (0, None),
    "top_k": (-1, None),
    "seed": (-(2**63), 2**64 - 1),
    "end_id": (-1, None),
    "pad_id": (-1, None),
    "truncate_prompt_tokens": (-1, None),
}
# The open-ended ones are bounded so that logits stay finite in float32.
_NUMBER_RANGES = {
    "temperature": (0.0, 1000.0),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.001, 1000.0),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
    "length_penalty": (-10.0, 10.0),
}
_FLAGS = (
    "ignore_eos",
    "include_stop_str_in_output",
    "detokenize",
    "add_special_tokens",
    "skip_special_tokens",
    "exclude_input_from_output",
    "use_beam_search",
    "return_context_logits",
    "return_generation_logits",
)


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """How to continue a prompt. Decoding is greedy until a sampling option is set.

    Use `dataclasses.replace` to make a variation. `docs/python.md` describes every field.
    """

    max_tokens: int | None = 32  # None runs to the end of the context.
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token.
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    end_id: int | None = None  # Replaces the model's EOS ids; -1 leaves none.
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # Keeps the last so many; -1 keeps what fits.
    exclude_input_from_output: bool = True
    pad_id: int | None = None  # Makes no difference: nothing is padded.

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] = False

    logprobs: int | None = None  # How many of the likeliest tokens to report beside each.
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False

    logit_bias: Mapping[int, float] | None = None
    embedding_bias: Any = None  # A bias for each token, as a tensor, an array or a list.
    bad: str | Sequence[str] | None = None
    bad_token_ids: Sequence[int | Sequence[int]] | None = None
    no_repeat_ngram_size: int | None = None
    guided_decoding: GuidedDecodingParams | Grammar | None = None
    thinking: ThinkingParams | None = None
    logits_processor: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None

    draft_token_ids: Sequence[int] | None = None  # A guess at the output, for speculation.
    lora_request: LoRARequest | None = None

    def __post_init__(self) -> None:
        store = object.__setattr__
        if isinstance(self.logprobs, bool):  # TensorRT-LLM's older spelling.
            store(self, "logprobs", 0 if self.logprobs else None)
        store(self, "n", _check.integer("n", self.n, 1, MAX_SEQUENCES))
        for name, (least, most) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                store(self, name, _check.integer(name, value, least, most))
        for name, (low, high) in _NUMBER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                store(self, name, _check.number(name, value, low, high))
        for name in _FLAGS:
            _check.flag(name, getattr(self, name))
        if self.truncate_prompt_tokens == 0:
            raise _check.refuse("truncate_prompt_tokens", "at least 1, or -1 for what fits", 0)
        for name, checked in _COLLECTIONS.items():
            if (value := getattr(self, name)) is not None:
                store(self, name, checked(name, value))
        store(self, "early_stopping", _checked_early_stopping(self.early_stopping))
        if not isinstance(self.guided_decoding, GuidedDecodingParams | Grammar | None):
            raise _check.refuse("guided_decoding", "a GuidedDecodingParams", self.guided_decoding)
        if not isinstance(self.thinking, ThinkingParams | None):
            raise _check.refuse("thinking", "a ThinkingParams", self.thinking)
        if not isinstance(self.lora_request, LoRARequest | None):
            raise _check.refuse("lora_request", "a LoRARequest", self.lora_request)
        if self.best_of is not None and self.best_of < self.n:
            raise _check.refuse("best_of", f"at least n ({self.n})", self.best_of)
        scores_prompt = self.prompt_logprobs is not None or self.return_context_logits
        if self.max_tokens == 0 and not scores_prompt and self.exclude_input_from_output:
            raise _check.refuse("max_tokens", "at least 1 unless the prompt is scored or echoed", 0)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            expected = f"at most max_tokens ({self.max_tokens})"
            raise _check.refuse("min_tokens", expected, self.min_tokens)

    @property
    def stop_strings(self) -> Sequence[str]:
        """None apply under a grammar, whose output they could only cut short."""
        return () if self.guided_decoding else self.stop or ()

    def num_prompt_tokens_kept(self, context: int) -> int | None:
        """How many tokens at the prompt's end are used, or None for all."""
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        has_room = self.max_tokens is not None and self.max_tokens < context
        return context - (self.max_tokens or 1) if has_room else context - 1


def _listed(name: str, value: Any, what: str, most: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple | set | range):
        raise _check.refuse(name, f"a list of {what}", value)
    if len(value) > most:
        raise _check.refuse(name, f"at most {most} {what}", len(value))
    return tuple(value)


def _checked_strings(name: str, value: object) -> tuple[str, ...]:
    most = MAX_STOP_STRINGS if name == "stop" else MAX_BAD_WORDS
    strings = _listed(name, [value] if isinstance(value, str) else value, "strings", most)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STRING_LENGTH:
            raise _check.refuse(name, f"strings of 1 to {MAX_STRING_LENGTH} characters", string)
    if (total := sum(map(len, strings))) > MAX_TOTAL_LENGTH:
        raise _check.refuse(name, f"at most {MAX_TOTAL_LENGTH} characters in all", total)
    return tuple(strings)


def _checked_ids(name: str, value: object) -> tuple[int, ...]:
    ids = _listed(name, value, "token ids", MAX_STRING_LENGTH)
    return tuple(_check.integer(name, token_id, 0) for token_id in ids)


def _checked_runs(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    """Each item is one id, or a run of them."""
    items = _listed(name, value, "token ids or runs of them", MAX_BAD_WORDS)
    runs = (item if isinstance(item, list | tuple) else [item] for item in items)
    return tuple(_checked_ids(name, run) for run in runs if run)


def _checked_logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _check.refuse(name, "a mapping from token ids to numbers", value)
    return {
        _check.integer(name, token_id, 0): _check.number(name, bias, -100, 100)
        for token_id, bias in value.items()
    }


def _checked_embedding_bias(name: str, value: Any) -> tuple[float, ...]:
    values = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    # NaN is the one number that differs from itself.
    if not all(type(x) in (int, float) and x == x for x in _listed(name, values, "numbers", 2**24)):
        raise _check.refuse(name, "one number for each token", value)
    return tuple(values)


def _checked_processors(name: str, value: Any) -> tuple[Callable[..., Any], ...]:
    processors = [value] if callable(value) else value
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise _check.refuse(name, "a function or a list of functions", value)
    return tuple(processors)


def _checked_early_stopping(value: object) -> bool | str:
    """TensorRT-LLM writes the three as 0, 1 and 2."""
    if value in ("never", 2):
        return "never"
    if value is not None and value not in (False, True):
        raise _check.refuse("early_stopping", 'true, false or "never"', value)
    return bool(value)


_COLLECTIONS: dict[str, Callable[[str, Any], object]] = {
    "stop": _checked_strings,
    "bad": _checked_strings,
    "stop_token_ids": _checked_ids,
    "draft_token_ids": _checked_ids,
    "bad_token_ids": _checked_runs,
    "logit_bias": _checked_logit_bias,
    "embedding_bias": _checked_embedding_bias,
    "logits_processor": _checked_processors,
}
