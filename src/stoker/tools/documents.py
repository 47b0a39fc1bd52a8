"""Text to calibrate on or to score, from a user's file to windows of token ids."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpoint.files import read_bytes, read_text
from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, ModelError, RequestError
from stoker.text.model_text import ModelText, TextSource
from stoker.tools.batch.reading import InputFile
from stoker.tools.batch.rows import InputError

# In order of preference. Case does not matter.
_KEYS = (
    *("input_ids", "prompt_token_ids", "messages"),
    *("text", "prompt", "article", "content", "question", "instruction", "input"),
)
_CHARACTERS_PER_TOKEN = 16  # More than any text has on average.


class Document(NamedTuple):
    place: str  # For messages.
    key: str
    value: Any


def document_of(row: dict[str, Any], place: str) -> Document:
    values = {key.strip().casefold(): value for key, value in row.items() if value is not None}
    for key in _KEYS:
        if values.get(key):
            return Document(place, key, values[key])
    if any(key.strip().casefold() in _KEYS for key in row):
        return Document(place, "text", "")
    raise ConfigError(f"{place} has none of the keys {', '.join(_KEYS)}: it has {quoted([*row])}.")


def read_documents(path: Path) -> Iterator[Document]:
    """One from each row of JSON Lines or CSV, or each item of a list. All else is one text."""
    try:
        file = InputFile.inspect(path)
        if file.format == "text":
            yield Document(str(path), "text", read_text(path).strip())
        elif file.format == "jsonl" and _is_list(file):
            yield from _read_list(path)
        else:
            yield from _read_rows(file)
    except InputError as error:
        raise ConfigError(error.problem) from None


def _is_list(file: InputFile) -> bool:
    return read_bytes(file.path, 64).decode(file.encoding, "ignore").lstrip().startswith("[")


def _read_rows(file: InputFile) -> Iterator[Document]:
    for row in file.rows():
        place = f"{file.path}, line {row.line}"
        # An object that has no prompt for a batch may still have one of the keys here.
        if not row.fields or (row.error and not row.is_typed):
            raise ConfigError(f"{place}: {row.error or 'This row is empty.'}")
        body = row.fields.get("body")  # Of a line of an OpenAI batch.
        yield document_of(body if isinstance(body, dict) else row.fields, place)


def _read_list(path: Path) -> Iterator[Document]:
    try:
        items = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not a JSON list: {error}.") from None
    for number, item in enumerate(items, 1):
        row = item if isinstance(item, dict) else {"text": item}
        yield document_of(row, f"{path}, item {number}")


class DocumentEncoder:
    def __init__(self, model_folder: Path, tokenizer: str | None, vocab_size: int) -> None:
        self._folder, self._tokenizer, self._vocab_size = model_folder, tokenizer, vocab_size
        self._text: ModelText | None = None

    @property
    def text(self) -> ModelText:
        """Loaded only for what is not token ids already."""
        if self._text is None:
            self._text = ModelText(TextSource.resolve(str(self._folder), tokenizer=self._tokenizer))
        return self._text

    def windows(
        self, documents: Iterable[Document], length: int, most_each: int | None = None
    ) -> Iterator[list[int]]:
        """Each document in pieces of 2 to `length` tokens, which all begin as a prompt would."""
        most_characters = most_each and most_each * length * _CHARACTERS_PER_TOKEN
        for document in documents:
            try:
                start, ids = self._encode(document, most_characters)
            except RequestError as error:
                raise ConfigError(f"{document.place}: {error}") from None
            if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
                raise ModelError(
                    f"{document.place} has token ids outside the model's {self._vocab_size:,}."
                )
            room = max(length - len(start), 1)
            pieces = (start + ids[first : first + room] for first in range(0, len(ids), room))
            yield from (piece for piece in pieces if len(piece) > 1)

    def _encode(self, document: Document, most: int | None) -> tuple[list[int], list[int]]:
        """What starts every window, such as BOS, and the rest."""
        _, key, value = document
        if key == "messages":
            return [], self.text.encode_chat(value, add_generation_prompt=False)[1]
        if isinstance(value, list) and all(type(token) is int for token in value):
            return [], value
        if not isinstance(value, str) or key.endswith("_ids"):
            raise RequestError(f"{key} must be text or a list of token ids, not {quoted(value)}.")
        tokenizer = self.text.require_tokenizer("Text", key)
        marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []
        return start, tokenizer.encode(value[:most], add_special_tokens=False)
