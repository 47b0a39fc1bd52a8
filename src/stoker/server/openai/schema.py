"""The bodies of completion and chat requests, and how each field is treated.

A field is honoured (it is in a struct here), known to make no difference, refused by name, or
unknown. Unknown fields are reported but accepted, so that newer clients keep working.
"""

import codecs
import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams

_check = Checks(RequestError)

NO_EFFECT = frozenset(
    {
        "user",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prediction",
        "parallel_tool_calls",
    }
)

# Fields that cannot be honoured, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "store": (False,),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "use_beam_search": (False,),
    "length_penalty": (1, 1.0),
    "early_stopping": (False,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "no_repeat_ngram_size": (0,),
    "truncate_prompt_tokens": (),
    "continue_final_message": (False,),
    "return_token_ids": (False,),
    "chat_template": (),
    "documents": ([],),
    "prompt_embeds": (),
    "cache_salt": (),
    "priority": (0,),
    "lora_request": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}


class StreamOptions(Struct):
    include_usage: bool = False


class GenerationBody(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    # The extensions that vLLM and TensorRT-LLM share.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def token_limit(self) -> int | None:
        return self.max_tokens

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.token_limit(),
            min_tokens=self.min_tokens,
            temperature=_check.number("temperature", self.temperature, 0, 2),
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            stop=self.stop or None,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
        )


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True

    def token_limit(self) -> int:
        return max(16, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens

    def single_prompt(self) -> str | list[Any]:
        """Text, or what should be token ids."""
        prompt = self.prompt
        if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
            return prompt
        if len(prompt) > 1:
            raise RequestError(
                "A list of several prompts is not supported. Send one request for each.", "prompt"
            )
        return prompt[0]


class ChatBody(GenerationBody, kw_only=True):
    messages: list[Any]
    max_completion_tokens: int | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def token_limit(self) -> int | None:
        if self.max_completion_tokens is None:
            return self.max_tokens
        return _check.integer("max_completion_tokens", self.max_completion_tokens, 1)


Body = TypeVar("Body", bound=GenerationBody)


def parse_body(data: bytes, kind: type[Body]) -> tuple[Body, list[str]]:
    """The request, and the names of the fields in it that will not be used."""
    fields = _without_nulls(_decode_object(data))
    unused = []
    for name, value in fields.items():
        if name in _UNSUPPORTED:
            _refuse_unless_neutral(name, value)
        elif name not in kind.__struct_fields__:
            unused.append(name)
    if isinstance(options := fields.get("stream_options"), dict):
        fields["stream_options"] = options = _without_nulls(options)
        known = StreamOptions.__struct_fields__
        unused += [f"stream_options.{name}" for name in options if name not in known]
    try:
        return msgspec.convert(fields, kind), unused
    except msgspec.ValidationError as error:
        raise _explain(error) from None


def _decode_object(data: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except UnicodeDecodeError:
        raise RequestError("The request's body is not UTF-8.") from None
    except RecursionError:
        raise RequestError("The request's body is nested too deeply.") from None
    except msgspec.DecodeError as error:
        raise RequestError(f"The request's body is not valid JSON. {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object.")
    return fields


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_unless_neutral(name: str, value: object) -> None:
    neutral = _UNSUPPORTED[name]
    # Types count: `logprobs: 0` asks for logprobs, although 0 == False.
    if not any(type(value) is type(other) and value == other for other in neutral):
        instead = f", or send {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
        raise RequestError(f"{name} is not supported. Leave it out{instead}.", name)


def _explain(error: msgspec.ValidationError) -> RequestError:
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", str(error)):
        return RequestError(f"{missing[1]} is required.", missing[1])
    problem, _, path = str(error).partition(" - at `$.")
    name = path.removesuffix("`") or None
    return RequestError(f"{name or 'The request'} is invalid. {problem}.", name)
