"""The fields that every generating route shares, and their defaults."""

from dataclasses import replace
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import asdict

from stoker.core.checks import Checks
from stoker.core.constraints import Grammar
from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams
from stoker.protocols.job import Job, Json, ServedModel
from stoker.protocols.output_formats import (
    OutputFormat,
    StructuredOutputs,
    only_format,
    output_format,
)

_check = Checks(RequestError)

_OWN_NAMES = {"bad": "bad_words"}
_GUIDED_KINDS = ("json", "regex", "choice", "grammar")
_GRAMMAR_FIELDS = (
    *("structured_outputs", "response_format", "text", "output_config", "tools"),
    *(f"guided_{kind}" for kind in _GUIDED_KINDS),
)


class GenerationBody(Struct, kw_only=True):
    # This protocol's names for the fields that errors from lower layers name.
    own_names: ClassVar[dict[str, str]] = {}

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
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
    truncate_prompt_tokens: int | None = None
    logit_bias: dict[str, float] = {}
    bad_words: list[str] | None = None
    no_repeat_ngram_size: int | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    @classmethod
    def own_name(cls, param: str | None) -> str | None:
        return (_OWN_NAMES | cls.own_names).get(param or "", param)

    @property
    def may_have_grammar(self) -> bool:
        """If so, `prepare` can take long however short the body is."""
        return any(getattr(self, name, None) for name in _GRAMMAR_FIELDS)

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        """Renders and encodes the prompt. What turns out to have no effect joins `unused`."""
        raise NotImplementedError

    def output_format(self, own: OutputFormat | None) -> OutputFormat | None:
        """The one that the request asks for, by its protocol's `own` field or by an extension."""
        formats = [
            output_format(f"guided_{kind}", **{kind: value})
            for kind in _GUIDED_KINDS
            if (value := getattr(self, f"guided_{kind}")) is not None
        ]
        if self.structured_outputs is not None:
            formats.append(output_format("structured_outputs", **asdict(self.structured_outputs)))
        return only_format(own, *formats)

    def sampling_params(
        self, model: ServedModel, max_tokens: int | None, stop: str | list[str] | None, **more: Any
    ) -> SamplingParams:
        """What the request leaves unset comes from the model, or else is OpenAI's default."""
        if self.temperature is not None:
            _check.number("temperature", self.temperature, 0, 2)
        options: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }
        for name, default in ({"temperature": 1.0} | model.text.sampling_defaults).items():
            if options[name] is None:
                options[name] = default
        return SamplingParams(
            **options,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            seed=self.seed,
            stop=stop or None,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            logit_bias=dict(map(_bias_entry, self.logit_bias.items())) or None,
            bad=self.bad_words,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            **more,
        )


def with_grammar(params: SamplingParams, grammar: Grammar, unused: list[str]) -> SamplingParams:
    unused += [name for name in ("stop", "ignore_eos") if getattr(params, name)]
    return replace(params, guided_decoding=grammar)


def _bias_entry(entry: tuple[str, float]) -> tuple[int, float]:
    key, bias = entry
    if not (key.isascii() and key.isdecimal() and len(key) < 10):
        raise _check.refuse("logit_bias", "keyed by token ids", key)
    return int(key), bias


def token_limit(name: str, value: int | None) -> int | None:
    """Checks another protocol's name for `max_tokens`."""
    return None if value is None else _check.integer(name, value, 1)
