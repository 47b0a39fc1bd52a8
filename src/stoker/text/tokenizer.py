"""A model folder's tokenizer: text to ids, and each id's bytes."""

import filecmp
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from stoker.checkpoint.files import read_optional_json
from stoker.checkpoint.vocabulary import read_vocabulary, vocabulary_file
from stoker.core.errors import ModelError, PromptTooLongError, RequestError
from stoker.text.detokenizer import Detokenizer
from stoker.text.pieces import Pieces

# From here on, encoding lets go of the GIL. Below, handing over to a thread costs too much.
LONG_TEXT_LENGTH = 2000

_SURROGATE = re.compile("[\ud800-\udfff]")
_GPT2_END = "<|endoftext|>"


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str] | None = None
    ) -> None:
        # A tokenizer.json saved after training may still carry the trainer's settings.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.special_tokens = dict(special_tokens or {})  # By role, such as "bos_token".
        eos_token = self.special_tokens.get("eos_token")
        self.eos_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self.vocab_size: int = backend.get_vocab_size()
        added = backend.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {t.content: i for i, t in added.items() if t.special}
        self._all_pieces = Pieces(backend, skip_special_tokens=False)
        self._plain_pieces: dict[tuple[str, ...], Pieces] = {}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """Given `context`, a text far too long for it is refused without encoding all of it."""
        if len(text) >= LONG_TEXT_LENGTH:
            if context is not None:
                self._refuse_if_far_too_long(text, context)
            return self.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        _check_unicode(text)
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            _check_unicode(text)
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def tail(self, text: str, num_tokens: int) -> str:
        """An end of `text` that has the same last `num_tokens` tokens, and is cheap to encode."""
        length = 16 * num_tokens + LONG_TEXT_LENGTH
        while length < len(text) and len(self.encode(text[-length:])) <= 2 * num_tokens:
            length *= 2
        return text[-length:]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        detokenizer = Detokenizer(self.pieces(skip_special_tokens=skip_special_tokens), ())
        return detokenizer.push(token_ids) + detokenizer.flush()

    def spelling(self, token_id: int) -> str | None:
        """The token as the vocabulary writes it."""
        return self._backend.id_to_token(token_id)

    def pieces(self, *, skip_special_tokens: bool, markup: tuple[str, ...] = ()) -> Pieces:
        if not skip_special_tokens:
            return self._all_pieces
        if markup not in self._plain_pieces:
            pieces = Pieces(self._backend, skip_special_tokens=True, markup=markup)
            self._plain_pieces[markup] = pieces
        return self._plain_pieces[markup]

    def _refuse_if_far_too_long(self, text: str, context: int) -> None:
        # Encoding takes around a hundred times a text's size in memory, so try prefixes first.
        length = 16 * context
        while length < len(text):
            if len(self.encode(text[:length])) > 2 * context:
                raise PromptTooLongError(
                    f"The prompt has over {2 * context} tokens, but this model's maximum context "
                    f"length is {context} tokens. Shorten the prompt.",
                    "prompt",
                )
            length *= 2


def load_tokenizer(folder: Path) -> Tokenizer:
    config = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older folders keep the roles in a second file.
        config |= read_optional_json(folder / "special_tokens_map.json")
    path = vocabulary_file(folder)
    if path is None:
        raise ModelError(
            f"{folder} has no tokenizer.json. Name a model that has one with --tokenizer "
            "(tokenizer= in Python), or pass token ids to an LLM with skip_tokenizer_init=True."
        )
    backend = read_vocabulary(path)
    if path.name == "merges.txt":
        config.setdefault("eos_token", _GPT2_END)
    roles = {
        role: content
        for role, token in config.items()
        if role.endswith("_token") and (content := _content_of(token))
    }
    try:
        _add_configured_tokens(backend, config, roles)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(
            f"The added tokens in {folder / 'tokenizer_config.json'} are malformed. "
            "Correct the file or download it again."
        ) from None
    return Tokenizer(backend, roles)


def have_same_tokens(first: Path, second: Path) -> bool:
    """Of two folders' tokenizers. Tokens that a fine-tune has added do not count."""
    paths = [path for path in map(vocabulary_file, (first, second)) if path]
    if len(paths) < 2 or filecmp.cmp(paths[0], paths[1], shallow=False):
        return True
    one, other = (read_vocabulary(path).get_vocab(with_added_tokens=False) for path in paths)
    return one.items() <= other.items() or other.items() <= one.items()


def _add_configured_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], roles: dict[str, str]
) -> None:
    """Like transformers, honours tokens that only tokenizer_config.json adds or marks special."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    added = config.get("added_tokens_decoder") or {}
    settings = ("single_word", "lstrip", "rstrip", "normalized", "special")
    missing = [
        tokenizers.AddedToken(token["content"], **{k: token[k] for k in settings if k in token})
        for _, token in sorted(added.items(), key=lambda item: int(item[0]))
        if token["content"] not in known
    ]
    known.update(token.content for token in missing)
    extras = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    extras = extras.values() if isinstance(extras, dict) else extras
    missing += [
        tokenizers.AddedToken(content, special=True, normalized=False)
        for content in dict.fromkeys([*roles.values(), *map(_content_of, extras)])
        if content and content not in known
    ]
    if missing:
        backend.add_tokens(missing)


def _content_of(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _check_unicode(text: str) -> None:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise RequestError(
            f"The prompt is not valid Unicode: character {found.start()} is the lone surrogate "
            f"{found.group()!a}. Check the encoding of its source.",
            "prompt",
        )
