"""The fields that every generating route shares, and their defaults."""

from typing import Any, ClassVar

from msgspec import Struct

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams
from stoker.protocols.job import Job, ServedModel

_check = Checks(RequestError)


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

    @classmethod
    def own_name(cls, param: str | None) -> str | None:
        return cls.own_names.get(param or "", param)

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        """Renders and encodes the prompt. What turns out to have no effect joins `unused`."""
        raise NotImplementedError

    def sampling_params(
        self, model: ServedModel, max_tokens: int | None, stop: str | list[str] | None = None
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
        )


def token_limit(name: str, value: int | None) -> int | None:
    """Checks another protocol's name for `max_tokens`."""
    return None if value is None else _check.integer(name, value, 1)
