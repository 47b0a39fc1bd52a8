"""Runs a batch from start to end. The engine is a child process, so no row's text can stall it."""

import asyncio
import contextlib
import hashlib
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from tqdm import tqdm

from stoker.api.client import EngineClient
from stoker.api.generation import Generation
from stoker.core.checks import quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, StokerError
from stoker.engine.children import Child, describe_exit, on_exit, stop_children
from stoker.engine.process import start_engine_process
from stoker.engine.wire import Wiring, private_folder
from stoker.protocols.job import Json, ServedModel
from stoker.text.model_text import ModelText, TextSource
from stoker.tools.batch.feeding import feed
from stoker.tools.batch.reading import InputFile
from stoker.tools.batch.requests import RowDefaults, RowTranslator
from stoker.tools.batch.results import Results

logger = logging.getLogger(__name__)

_MAX_ERRORS_LOGGED = 5
_ENGINE_EXIT_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Batch:
    config: EngineConfig
    source: InputFile
    output: Path
    defaults: RowDefaults
    tokenizer: str | None = None
    chat_template: str | None = None  # Its source.
    overwrite: bool = False

    def settings(self) -> Json:
        """What shapes the results. Limits such as the batch's size may change between runs."""
        config, template = self.config, self.chat_template
        return {
            "model": _identity(config.model),
            "revision": config.revision,
            "load_format": config.load_format,
            "dtype": config.dtype,
            "quantization": config.quantization,
            "tokenizer": self.tokenizer and _identity(self.tokenizer),
            "chat_template": template and _digest(template),
            "system": self.defaults.system and _digest(self.defaults.system),
            "raw": self.defaults.raw,
            "format": self.source.format,
            "encoding": self.source.encoding,
            "column": self.source.column,
            **self.defaults.options,
        }


def run_batch(batch: Batch) -> None:
    """Raises `StokerError` if it cannot start or go on, or if no row at all succeeds."""
    source, output = batch.source, batch.output.resolve()
    if output.exists() and output.samefile(source.path):
        raise ConfigError(f"{batch.output} is the input. Write the results to another file.")
    num_rows = last_line = 0
    for row in source.rows():
        num_rows, last_line = num_rows + 1, row.line
    if not num_rows:
        raise ConfigError(f"{source.path} has no rows.")
    text_source = TextSource.resolve(
        batch.config.model,
        batch.config.revision,
        tokenizer=batch.tokenizer,
        chat_template=batch.chat_template,
    )
    text = ModelText(text_source)
    try:
        with Results(output, last_line) as results:
            results.open(source.digest(), batch.settings(), overwrite=batch.overwrite)
            if results.num_done:
                logger.info("%d of %d rows are already done.", results.num_done, num_rows)
            if results.num_done < num_rows:
                _run_engine(batch, text, results, num_rows)
            results.put_in_order()
    except OSError as error:
        raise StokerError(
            f"Cannot write {batch.output}: {error.strerror}. "
            "Once that is mended, the same command goes on from here."
        ) from None
    if results.num_failed == num_rows:
        raise StokerError(f"Every row failed. {batch.output} has each one's error.")
    logger.info("%s has %d results, %d of them errors.", batch.output, num_rows, results.num_failed)


def _run_engine(batch: Batch, text: ModelText, results: Results, num_rows: int) -> None:
    with private_folder() as folder:
        wiring = Wiring(folder, 1)
        engine = start_engine_process(batch.config, wiring)
        try:
            asyncio.run(_run_rows(batch, text, results, num_rows, wiring, engine))
        finally:
            stop_children([engine], timeout=_ENGINE_EXIT_SECONDS)


async def _run_rows(
    batch: Batch, text: ModelText, results: Results, num_rows: int, wiring: Wiring, engine: Child
) -> None:
    num_tokens = 0

    def count_tokens(generation: Generation) -> None:
        nonlocal num_tokens
        num_tokens += len(generation.token_ids)

    def record(result: Json) -> None:
        if result["line"] > results.last_line:
            raise ConfigError(f"{batch.source.path} has changed since the batch began.")
        results.add(result)
        if result["error"] and results.num_failed <= _MAX_ERRORS_LOGGED:
            with tqdm.external_write_mode(sys.stderr):
                logger.warning(
                    "Line %d: %s", result["line"], _printable(result["error"]["message"])
                )
        rate = num_tokens / (perf_counter() - start)
        bar.set_postfix_str(f"{rate:,.0f} tokens/s, {results.num_failed} failed", refresh=False)
        bar.update()

    client = EngineClient(wiring, 0, batch.config, text, count_tokens)
    with contextlib.closing(client):
        on_exit(
            engine, lambda status: client.fail(f"The engine's process {describe_exit(status)}.")
        )
        model = ServedModel.of(batch.config.model, text, await client.wait_until_ready())
        rows = (row for row in batch.source.rows() if not results.has(row.line))
        start = perf_counter()
        interval = 0.25 if sys.stderr.isatty() else 30
        with tqdm(
            total=num_rows, initial=results.num_done, unit="row", smoothing=0, mininterval=interval
        ) as bar:
            await feed(rows, RowTranslator(model, batch.defaults), client, record)


def _identity(name_or_folder: str) -> str:
    path = Path(name_or_folder)
    return str(path.resolve()) if path.is_dir() else name_or_folder


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _printable(message: str) -> str:
    """A template's error can quote a row, which must not drive the terminal."""
    return message if message.isprintable() else quoted(message)
