"""Reads CSV. The header, which names the prompt's column, also gives the delimiter away."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stoker.core.checks import quoted
from stoker.tools.batch.rows import PROMPT_NAMES, InputError, Row, prompt_keys

Line = tuple[int, str]

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a file of one column, commas are part of the prompt.
_MAX_LINES_ABOVE_HEADER = 30
_MAX_CELL_LENGTH = 2**24


@dataclass(frozen=True)
class _Header:
    position: int
    delimiter: str
    cells: list[str]


class _Records:
    """Lines for the csv module, which can be given back when a quote turns out never to close."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.taken: list[Line] = []
        self._lines = lines
        self._returned: deque[Line] = deque()

    def __iter__(self) -> "_Records":
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._lines))
        text = self.taken[-1][1]
        trimmed = text.rstrip(" \n")  # The csv module allows no space after a closing quote.
        return trimmed + "\n" if trimmed.endswith('"') else text

    def give_back_all_but_first(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))


def read_table(lines: Iterator[Line], path: Path, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(_MAX_CELL_LENGTH)
    filled = itertools.dropwhile(lambda line: not line[1].strip(), lines)
    top = list(itertools.islice(filled, _MAX_LINES_ABOVE_HEADER))
    if not top:
        return
    header = _find_header(top, path, column)
    names = _column_names(header.cells)
    keys = prompt_keys(header.cells, column)
    if len(keys) > 1:
        raise InputError(
            f"In {path}, each of the columns {quoted(keys)} could be the prompt.",
            "Choose one with --column, or rename the others.",
        )
    records = _Records(itertools.chain(top[header.position + 1 :], lines))
    reader = csv.reader(records, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        records.taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            records.give_back_all_but_first()
            number, text = records.taken[0]
            if header.delimiter != _NO_DELIMITER:
                problem = f"This row's quotes do not match ({error}). Double any inside a cell."
                yield Row(number, len(text), error=problem)
                continue
            cells = [text]
        if cells is None:
            return
        cells = [cell.strip() for cell in cells]
        if any(cells) and cells != header.cells:  # Files that were joined repeat the header.
            yield _row(records.taken[0][0], cells, names, keys[0], len(header.cells))


def _row(line: int, cells: list[str], names: list[str], prompt_key: str, width: int) -> Row:
    pairs = zip(names, cells + [""] * width, strict=False)
    fields = {name: cell for name, cell in pairs if cell or not name.startswith("(")}
    row = Row(line, sum(map(len, cells)), fields, prompt_key, is_typed=False)
    if any(cells[width:]):
        row.error = (
            f"This row has {len(cells)} cells, but the header has {width}. "
            "Put quotes around a cell that holds the delimiter."
        )
    return row


def _column_names(cells: list[str]) -> list[str]:
    """Empty and repeated names get their position, so that no cell is lost."""
    return [
        cell if cell and cell not in cells[:index] else f"({index + 1}) {cell}".strip()
        for index, cell in enumerate(cells)
    ]


def _find_header(top: list[Line], path: Path, column: str | None) -> _Header:
    found = (_as_header(position, text, column) for position, (_, text) in enumerate(top))
    headers = [header for header in found if header]
    if not headers:
        wanted = quoted(column) if column else " or ".join(PROMPT_NAMES)
        raise InputError(
            f"{path} has no column named {wanted}: it begins {quoted(top[0][1].strip())}.",
            "Name the prompt's column with --column, or use --format text for one prompt a line.",
        )
    first = headers[0]
    if len(first.cells) == 1 and len(headers) > 1 and len(headers[1].cells) > 1:
        between = top[first.position + 1 : headers[1].position]
        if not any(text.strip() for _, text in between):  # The first was a title.
            return headers[1]
    return first


def _as_header(position: int, text: str, column: str | None) -> _Header | None:
    candidates = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells]
        if prompt_keys(cells, column):
            candidates.append(_Header(position, delimiter, cells))
    return max(candidates, key=lambda header: len(header.cells), default=None)
