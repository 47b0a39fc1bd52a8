"""`LLM.tokenizer`: the few methods of transformers' tokenizers that an `LLM`'s callers use."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.errors import RequestError
from stoker.text.model_text import ModelText


class LlmTokenizer:
    def __init__(self, text: ModelText) -> None:
        self._text, self._tokenizer = text, text.require_tokenizer("This", "tokenizer")

    @property
    def eos_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"encode takes one string, not {type(text).__name__}.", "text")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = list(map(int, token_ids))
        if ids and min(ids) < 0:
            raise RequestError(f"{min(ids)} is not a token id.", "token_ids")
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        """The prompt's token ids, or its text. Other arguments go to the template."""
        if "return_tensors" in variables or variables.pop("return_dict", False):
            raise RequestError("apply_chat_template returns only a list or a string.", "tokenize")
        prompt, token_ids = self._text.encode_chat(
            conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        return token_ids if tokenize else prompt
