"""Everything about a model that concerns text, loaded without its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.checkpoint.hub import advice_for, resolve_model
from stoker.core.errors import ModelError, RequestError
from stoker.core.images import MediaAccess
from stoker.text.answers import harmony
from stoker.text.chat import ChatTemplates
from stoker.text.chat_template import read_model_templates
from stoker.text.generation_config import read_eos_ids, read_sampling_defaults
from stoker.text.images import Attached, read_image_reader
from stoker.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class TextSource:
    """Where a model's text files are, so that several processes can load the same."""

    model_folder: str
    tokenizer_folder: str | None  # None when only token ids are used.
    chat_template: str | None = None  # The source of a template that replaces the model's.
    media: MediaAccess | None = None

    @classmethod
    def resolve(
        cls,
        model: str,
        revision: str | None = None,
        *,
        tokenizer: str | Path | None = None,
        skip_tokenizer: bool = False,
        chat_template: str | None = None,
        media: MediaAccess | None = None,
    ) -> "TextSource":
        folder = resolve_model(model, revision, weights=False)
        if not (folder / "config.json").exists():
            raise ModelError(f"{folder} has no config.json. {advice_for(folder)}")
        if skip_tokenizer:
            return cls(str(folder), None, media=media)
        other = folder if tokenizer is None else resolve_model(str(tokenizer), weights=False)
        return cls(str(folder), str(other), chat_template, media)


class ModelText:
    def __init__(self, source: TextSource) -> None:
        eos_ids = read_eos_ids(Path(source.model_folder))
        self.sampling_defaults = read_sampling_defaults(Path(source.model_folder))
        self.image_reader = read_image_reader(Path(source.model_folder))
        if self.image_reader and source.media:
            self.image_reader.access = source.media
        self.tokenizer: Tokenizer | None = None
        self.tokenizer_folder = source.tokenizer_folder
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
            # gpt-oss's first configs left out the token that ends a call.
            if (specials := self.tokenizer.special_ids).keys() >= set(harmony.LAST_ENDS):
                eos_ids += map(specials.__getitem__, harmony.LAST_ENDS)
        self.eos_ids = tuple(dict.fromkeys(eos_ids))

    def require_tokenizer(self, purpose: str, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, but skip_tokenizer_init is set.", param
            )
        return self.tokenizer

    def inline_images(self, value: Any, name: str, attached: Attached) -> Any:
        """Moves the images of messages or content to `attached`, if the model reads any."""
        if self.image_reader is None or self.tokenizer is None:
            return value
        return self.image_reader.inline(value, name, self.tokenizer, attached)

    def with_images(self, token_ids: Sequence[int], attached: Attached, context: int) -> Any:
        if not attached:
            return token_ids
        if self.image_reader is None:
            raise RequestError("The prompt has images, but this model reads only text.", "prompt")
        return self.image_reader.attach(token_ids, attached, context)

    def encode_chat(
        self, messages: object, context: int = 2**31, **options: Any
    ) -> tuple[str, list[int]]:
        """A conversation's prompt, as text and as ids. Options are `ChatTemplates.render`'s."""
        tokenizer = self.require_tokenizer("Chat", "messages")
        attached: Attached = []
        prompt = self.templates.render(
            self.inline_images(messages, "messages", attached), **options
        )
        token_ids = tokenizer.encode(prompt, add_special_tokens=self.adds_bos_to(prompt))
        return prompt, self.with_images(token_ids, attached, context)

    def adds_bos_to(self, prompt: str) -> bool:
        """A template writes its own BOS, but a processor's leaves that to the tokenizer."""
        bos = self.tokenizer and self.tokenizer.special_tokens.get("bos_token")
        return bool(self.image_reader and bos and not prompt.startswith(bos))
