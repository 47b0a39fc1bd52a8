"""Rows of token ids to calibrate on: from the built-in text, a file, or a Hub data set."""

import itertools
import logging
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stoker.core.errors import ConfigError, StokerError
from stoker.core.extras import needs_extra
from stoker.tools.documents import Document, DocumentEncoder, document_of, read_documents
from stoker.tools.quantize.recipe import CalibrationText
from stoker.worker.blueprint import Blueprint

logger = logging.getLogger(__name__)

_BUILT_IN = Path(__file__).with_name("calibration.txt")
_POOL = 4  # Rows are drawn from this many times as many, from the start of the text.
_DATASET_NAME = re.compile(r"(?:([\w-][\w.-]*)/)?([\w.-]+)(?::([\w.-]+))?")
_FILE_SUFFIX = re.compile(r"\.(txt|md|jsonl?|ndjson|csv|tsv|parquet|gz|zip)$", re.IGNORECASE)
# The names that TensorRT-LLM's scripts know.
_ALIASES = {
    "cnn_dailymail": "abisee/cnn_dailymail:3.0.0",
    "ccdv/cnn_dailymail": "abisee/cnn_dailymail:3.0.0",
    "wikitext": "Salesforce/wikitext:wikitext-2-raw-v1",
    "pileval": "mit-han-lab/pile-val-backup",
}


def calibration_rows(text: CalibrationText, blueprint: Blueprint) -> list[list[int]]:
    family = blueprint.family
    length = min(text.row_length, family.max_seq_len)
    encoder = DocumentEncoder(blueprint.stored.folder, text.tokenizer, family.vocab_size)
    wanted = _POOL * text.num_rows
    windows = encoder.windows(_documents(text.dataset), length, most_each=wanted)
    rows = list(itertools.islice(windows, wanted))
    if not rows:
        raise ConfigError(f"{text.dataset} holds no text to calibrate on.")
    full = [row for row in rows if len(row) == length]
    rows = full if len(full) >= text.num_rows else rows
    rows = random.Random(text.seed).sample(rows, min(text.num_rows, len(rows)))
    source = text.dataset or "the built-in text"
    count = sum(map(len, rows))
    logger.info("Calibrating on %d rows of %s, with %s tokens.", len(rows), source, f"{count:,}")
    if len(rows) < text.num_rows:
        logger.info(
            "That is all of it, and fewer than --calib-size. More text of the kind that the model "
            "will see, as --calib-dataset, usually gives a better model."
        )
    return rows


def _documents(dataset: str | None) -> Iterable[Document]:
    path = _BUILT_IN if dataset is None else Path(dataset).expanduser()
    if dataset is None or path.is_file():
        return read_documents(path)
    if path.is_dir():
        return _stream_dataset(str(path), None)
    found = _DATASET_NAME.fullmatch(_ALIASES.get(dataset, dataset))
    if not found or not found[1] or _FILE_SUFFIX.search(dataset):
        raise ConfigError(
            f"{dataset} is neither a file nor a Hub data set of the form owner/name or "
            "owner/name:subset."
        )
    return _stream_dataset(f"{found[1]}/{found[2]}", found[3])


def _stream_dataset(name: str, subset: str | None) -> Iterator[Document]:
    try:
        import datasets
    except ModuleNotFoundError:
        feature = f"The data set {name}, unlike a text or JSON Lines file,"
        raise ConfigError(needs_extra(feature, "datasets")) from None
    try:
        splits: Any = datasets.load_dataset(name, subset, streaming=True)
        split = next((key for key in splits if key.startswith("train")), next(iter(splits)))
        for number, row in enumerate(splits[split], 1):
            yield document_of(row, f"{name}, row {number}")
    except StokerError:
        raise
    except Exception as error:  # The library passes on its transports' and parsers' own types.
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise ConfigError(f"Cannot read the data set {name}: {cause}") from None
