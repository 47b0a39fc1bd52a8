"""Streams the rows of JSON Lines, CSV or text, as editors and spreadsheets save them.

A row that cannot be read becomes a row with an error. Only a file that is wrong as a whole raises.
"""

import codecs
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stoker.checkpoint.files import encoding_of
from stoker.core.checks import Checks, quoted
from stoker.core.errors import ConfigError
from stoker.tools.batch.rows import PROMPT_NAMES, InputError, Row, prompt_keys
from stoker.tools.batch.table import Line, read_table

FORMATS = ("jsonl", "csv", "text")

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"%PDF")
_UNDECODED = "\udc80"  # Stands for bytes that are not in the file's encoding.

_check = Checks(lambda message, _name: ConfigError(message))
codecs.register_error("stoker.mark", lambda error: (_UNDECODED, error.end))


@dataclass(frozen=True)
class InputFile:
    path: Path
    format: str
    encoding: str
    column: str | None

    @classmethod
    def inspect(
        cls,
        path: Path,
        format: str | None = None,
        encoding: str | None = None,
        column: str | None = None,
    ) -> "InputFile":
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file.", "A batch needs one, to resume.")
            with path.open("rb") as file:
                head = file.read(4096)
            encoding = encoding or encoding_of(head)
            "".encode(encoding)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except LookupError:
            raise _check.refuse("--encoding", "a name such as utf-8 or cp1252", encoding) from None
        if head.startswith(_BINARY_STARTS):
            raise ConfigError(f"{path} is not text. Unpack it, or save it as CSV or JSON Lines.")
        format = format or _FORMAT_BY_SUFFIX.get(path.suffix.lower())
        if format is None:
            is_json = re.match(r'\ufeff?\s*\{\s*"', head.decode(encoding, "replace"))
            format = "jsonl" if is_json else "text"
        if column is not None and format == "text":
            raise ConfigError(f"{path} is read as text, which has no columns. Add --format csv.")
        return cls(path, _check.choice("--format", format, FORMATS), encoding, column)

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def rows(self) -> Iterator[Row]:
        lines = self._lines()
        if self.format == "jsonl":
            yield from self._json_rows(lines)
            return
        rows = read_table(lines, self.path, self.column) if self.format == "csv" else _texts(lines)
        for row in rows:
            if any(_UNDECODED in key + str(value) for key, value in row.fields.items()):
                row = self._undecodable(row.line, row.size)
            yield row

    def _lines(self) -> Iterator[Line]:
        try:
            with self.path.open(encoding=self.encoding, errors="stoker.mark") as file:
                for number, text in enumerate(file, 1):
                    # Files that were joined have a byte order mark in the middle.
                    yield number, text.lstrip("\ufeff").removesuffix("\x1a")
        except UnicodeError as error:
            raise ConfigError(f"{self.path} is not {self.encoding} text: {error}.") from None

    def _json_rows(self, lines: Iterator[Line]) -> Iterator[Row]:
        filled = ((number, stripped) for number, text in lines if (stripped := text.strip()))
        first = list(itertools.islice(filled, 1))
        if first and (first[0][1] == "{" or first[0][1].startswith("[")):
            raise InputError(
                f"{self.path} is one JSON document, and not one object on each line.",
                "For a list, `jq -c '.[]'` converts it.",
            )
        for number, text in itertools.chain(first, filled):
            yield self._json_row(number, text)

    def _json_row(self, number: int, text: str) -> Row:
        if _UNDECODED in text:
            return self._undecodable(number, len(text))
        try:
            value = _decode(text.removesuffix(","))
        except (ValueError, RecursionError) as error:
            return Row(number, len(text), error=f"This line is not valid JSON. {error}.")
        if isinstance(value, str):
            return Row(number, len(text), {"prompt": value}, "prompt")
        if not isinstance(value, dict):
            error_text = f"A line must hold an object or a string, not {quoted(value)}."
            return Row(number, len(text), error=error_text)
        row = Row(number, len(text), value)
        keys = prompt_keys(list(value), self.column)
        if "body" in value and ("url" in value or "custom_id" in value):
            return row
        if "messages" in value and self.column is None:
            row.prompt_key = "messages"
        elif len(keys) == 1:
            row.prompt_key = keys[0]
        elif keys:
            row.error = f"Each of {quoted(keys)} could be the prompt."
            row.advice = "Choose one with --column."
        else:
            names = self.column or ", ".join(("messages", *PROMPT_NAMES))
            row.error = f"This row has no prompt ({names})."
            row.advice = "Name its key with --column."
        return row

    def _undecodable(self, line: int, size: int) -> Row:
        name = self.encoding.removesuffix("-sig")
        error = f"This row is not {name} text. Save the file as UTF-8."
        return Row(line, size, error=error, advice="Or give its --encoding, such as cp1252.")


def _decode(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        if "NaN" not in text:
            raise
    # Python writes a table's missing values as NaN, which JSON does not have.
    return msgspec.json.decode(msgspec.json.encode(json.loads(text)))


def _texts(lines: Iterator[Line]) -> Iterator[Row]:
    for number, text in lines:
        if prompt := text.strip():
            yield Row(number, len(text), {"prompt": prompt}, "prompt")
