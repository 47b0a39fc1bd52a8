"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams
from stoker.guides.grammars import grammar_of
from stoker.protocols.body import with_grammar
from stoker.protocols.job import Job, Json, ServedModel, encode_json
from stoker.protocols.openai.choices import TEXT_MARK, ChoicesBody, ChoicesReply
from stoker.protocols.openai.logprobs import ChoiceLogprobs

MAX_PROMPTS = 2048

_check = Checks(RequestError)


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | bool | None = None
    add_special_tokens: bool = True

    def prepare(self, model: ServedModel, unused: list[str]) -> Job:
        limit = max(16, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens
        num_top = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        if num_top is not None:
            model.text.require_tokenizer("logprobs", "logprobs")  # They are keyed by text.
        params = self.choices_params(
            model,
            limit,
            unused,
            logprobs=num_top,
            prompt_logprobs=num_top if self.echo else None,
            exclude_input_from_output=not self.echo,
        )
        if answer := self.answer_format():
            params = with_grammar(params, grammar_of(*answer), unused)
        prompts = self._prompts()
        if (num_sequences := len(prompts) * (params.best_of or params.n)) > MAX_PROMPTS:
            raise _check.refuse(
                "n", f"such that {MAX_PROMPTS} sequences run at most", num_sequences
            )
        encoded = [
            model.encode(prompt, params, add_special_tokens=self.add_special_tokens)
            if isinstance(prompt, str)
            else prompt
            for prompt in prompts
        ]
        return Job(encoded, params, CompletionReply(model.name, self, params, prompts))

    def _prompts(self) -> list[str | list[Any]]:
        """Each is text, or what should be token ids."""
        prompt = self.prompt
        if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
            return [prompt]
        if len(prompt) > MAX_PROMPTS:
            raise _check.refuse("prompt", f"at most {MAX_PROMPTS} prompts", len(prompt))
        for each in prompt:
            if not isinstance(each, str | list):
                raise _check.refuse("prompt", "a list of texts or of lists of token ids", each)
        return prompt


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        model_name: str,
        body: CompletionBody,
        params: SamplingParams,
        prompts: Sequence[object],
    ) -> None:
        super().__init__(model_name, body, params, len(prompts))
        self._unopened: set[int] = set()
        self._echoed = prompts if body.echo else None
        if body.stream and self._is_uniform:
            self._before_text, self._after_text = self._around_text({"text": TEXT_MARK})

    def whole(self, texts: Sequence[str]) -> Json:
        openings = map(self._opening, range(len(texts)))
        pairs = zip(openings, texts, strict=True)
        return self._whole([opening | {"text": opening["text"] + text} for opening, text in pairs])

    def first_events(self, index: int) -> bytes:
        if self._echoed or self._has_ids:
            self._unopened.add(index)  # The prompt's logprobs come only with the first token.
        return b""

    def events(self, index: int, text: str) -> bytes:
        if index in self._unopened:
            self._unopened.remove(index)
            opening = self._opening(index)
            return self._chunk(index, opening | {"text": opening["text"] + text})
        if not text:
            return b""
        if self._is_uniform:
            return self._before_text + encode_json(text) + self._after_text
        return self._chunk(index, {"text": text})

    def last_events(self, index: int, text: str) -> bytes:
        return self.events(index, text) + self._chunk(index, {"text": ""}, is_last=True)

    def _new_logprobs(self, logprobs: ChoiceLogprobs) -> Json:
        return logprobs.for_completion(echo=self._echoed is not None)

    def _opening(self, index: int) -> Json:
        generation = self.generations[index]
        opening: Json = {"text": ""}
        if self._echoed:
            prompt = self._echoed[index // self._choices_per_prompt]
            is_as_sent = isinstance(prompt, str) and not generation.params.truncate_prompt_tokens
            opening["text"] = prompt if is_as_sent else generation.prompt_text()
        if self._has_ids:
            opening["prompt_token_ids"] = generation.request.prompt_ids
        return opening
