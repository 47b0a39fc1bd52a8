"""Everything about a model that concerns text, loaded without its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.checkpoint.hub import resolve_model
from stoker.core.checks import quoted
from stoker.core.errors import ModelError, RequestError
from stoker.text.chat_template import ChatTemplates, read_model_templates
from stoker.text.tokenizer import Tokenizer, load_tokenizer, read_optional_json


@dataclass(frozen=True)
class TextSource:
    """Where a model's text files are, so that several processes can load the same."""

    model_folder: str
    tokenizer_folder: str | None  # None when only token ids are used.
    chat_template: str | None = None  # The source of a template that replaces the model's.

    @classmethod
    def resolve(
        cls,
        model: str,
        revision: str | None = None,
        *,
        tokenizer: str | Path | None = None,
        skip_tokenizer: bool = False,
        chat_template: str | None = None,
    ) -> "TextSource":
        folder = resolve_model(model, revision, weights=False)
        if not (folder / "config.json").exists():
            raise ModelError(f"{folder} has no config.json. Give the folder that holds the model.")
        if skip_tokenizer:
            return cls(str(folder), None)
        other = folder if tokenizer is None else resolve_model(str(tokenizer), weights=False)
        return cls(str(folder), str(other), chat_template)


class ModelText:
    def __init__(self, source: TextSource) -> None:
        eos_ids = _read_eos_ids(Path(source.model_folder))
        self.tokenizer: Tokenizer | None = None
        self.templates = ChatTemplates({}, {})
        if source.tokenizer_folder is not None:
            folder = Path(source.tokenizer_folder)
            self.tokenizer = load_tokenizer(folder)
            custom = source.chat_template
            sources = read_model_templates(folder) if custom is None else {"default": custom}
            self.templates = ChatTemplates(sources, self.tokenizer.special_tokens)
            # Chat fine-tunes often change the tokenizer's EOS and leave the configs as they were.
            if self.tokenizer.eos_id is not None:
                eos_ids.append(self.tokenizer.eos_id)
        self.eos_ids = tuple(dict.fromkeys(eos_ids))

    def require_tokenizer(self, purpose: str, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, but skip_tokenizer_init is set.", param
            )
        return self.tokenizer

    def encode_chat(
        self,
        messages: object,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        context: int | None = None,
    ) -> tuple[str, list[int]]:
        """A conversation's prompt, as text and as ids."""
        tokenizer = self.require_tokenizer("Chat", "messages")
        prompt = self.templates.render(
            messages, tools=tools, add_generation_prompt=add_generation_prompt, variables=variables
        )
        # The template writes BOS itself.
        return prompt, tokenizer.encode(prompt, add_special_tokens=False, context=context)


def _read_eos_ids(folder: Path) -> list[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        stored = read_optional_json(path).get("eos_token_id")
        if stored is None:
            continue
        ids = stored if isinstance(stored, list) else [stored]
        if not all(type(token_id) is int for token_id in ids):
            raise ModelError(
                f"eos_token_id in {path} must be a token id or a list of them, "
                f"not {quoted(stored)}."
            )
        return ids
    return []
