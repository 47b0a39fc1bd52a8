"""/tokenize and /detokenize, in vLLM's form."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from stoker.core.errors import RequestError
from stoker.protocols.conversation import Conversation
from stoker.protocols.job import Json, ServedModel
from stoker.protocols.openai.tools import read_toolbox


class TokenizeBody(Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None  # By default, as the route for this input would.
    return_token_strs: bool = False
    tools: list[Any] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None

    def answer(self, model: ServedModel, unused: list[str]) -> Json:
        if self.prompt is not None and self.messages is None:
            text, add_special_tokens = self.prompt, self.add_special_tokens is not False
        elif self.messages is not None and self.prompt is None:
            conversation = Conversation(
                messages=self.messages,
                toolbox=read_toolbox(self.tools, "auto", unused, is_parallel=True, is_nested=True),
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
            )
            conversation.set_variables(model, self.chat_template_kwargs, unused)
            text, add_special_tokens = conversation.render(model), bool(self.add_special_tokens)
        else:
            raise RequestError("Send either prompt or messages.", "prompt")
        tokenizer = model.text.require_tokenizer("Tokenizing", "prompt")
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return {
            "count": len(ids),
            "max_model_len": model.context,
            "tokens": ids,
            "token_strs": list(map(tokenizer.spelling, ids)) if self.return_token_strs else None,
        }


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[Annotated[int, Meta(ge=0)]]
    skip_special_tokens: bool = False

    def answer(self, model: ServedModel, unused: list[str]) -> Json:
        tokenizer = model.text.require_tokenizer("Detokenizing", "tokens")
        size = max(model.vocab_size, tokenizer.vocab_size)
        if max(self.tokens, default=0) >= size:
            raise RequestError(
                f"tokens holds an id outside this model's vocabulary (0 to {size - 1}).", "tokens"
            )
        skip = self.skip_special_tokens
        return {"prompt": tokenizer.decode(self.tokens, skip_special_tokens=skip)}
