"""What a user can ask of one request, checked as far as it can be without a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.core.checks import Checks
from stoker.core.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024

_check = Checks(RequestError)

_INTEGER_RANGES: dict[str, tuple[int, int | None]] = {
    "max_tokens": (1, None),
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
}
_FLAGS = (
    "ignore_eos",
    "include_stop_str_in_output",
    "detokenize",
    "add_special_tokens",
    "skip_special_tokens",
    "exclude_input_from_output",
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

    def __post_init__(self) -> None:
        store = object.__setattr__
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
        if self.stop is not None:
            store(self, "stop", _checked_stop_strings(self.stop))
        if self.stop_token_ids is not None:
            store(self, "stop_token_ids", _checked_stop_ids(self.stop_token_ids))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            expected = f"at most max_tokens ({self.max_tokens})"
            raise _check.refuse("min_tokens", expected, self.min_tokens)

    def num_prompt_tokens_kept(self, context: int) -> int | None:
        """How many tokens at the prompt's end are used, or None for all."""
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        has_room = self.max_tokens is not None and self.max_tokens < context
        return context - (self.max_tokens or 1) if has_room else context - 1


def _checked_stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
        raise _check.refuse("stop", "a string or a list of strings", stop)
    if len(strings) > MAX_STOP_STRINGS:
        raise _check.refuse("stop", f"at most {MAX_STOP_STRINGS} strings", len(strings))
    for string in strings:
        if not 0 < len(string) <= MAX_STOP_STRING_LENGTH:
            expected = f"strings of 1 to {MAX_STOP_STRING_LENGTH} characters"
            raise _check.refuse("stop", expected, string)
    return tuple(strings)


def _checked_stop_ids(ids: object) -> tuple[int, ...]:
    if not isinstance(ids, list | tuple | set | range):
        raise _check.refuse("stop_token_ids", "a list of token ids", ids)
    return tuple(_check.integer("stop_token_ids", token_id, 0) for token_id in ids)
