"""Runs a batch from start to end."""

import asyncio
import contextlib
import hashlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter

from tqdm import tqdm

from stoker.core.checks import quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, StokerError
from stoker.core.extras import require_extra
from stoker.protocols.job import Json
from stoker.text.model_text import ModelText, TextSource
from stoker.tools.batch.local import running_engine
from stoker.tools.batch.reading import InputFile
from stoker.tools.batch.requests import RowDefaults
from stoker.tools.batch.results import Results
from stoker.tools.batch.rows import Row

logger = logging.getLogger(__name__)

_MAX_ERRORS_LOGGED = 5


@dataclass(frozen=True, kw_only=True)
class Batch:
    config: EngineConfig
    source: InputFile
    output: Path
    defaults: RowDefaults
    tokenizer: str | None = None
    chat_template: str | None = None  # Its source.
    overwrite: bool = False
    ray_address: str | None = None
    num_ray_workers: int | None = None

    def settings(self) -> Json:
        """What shapes the results. Limits such as the batch's size may change between runs."""
        config, template = self.config, self.chat_template
        cache = config.kv_cache_config
        return {
            "model": _identity(config.model),
            "revision": config.revision,
            "load_format": config.load_format,
            "dtype": config.dtype,
            "quantization": config.quantization,
            # None for each default, as in progress files that do not have these.
            "kv_cache_dtype": None if cache.dtype == "auto" else cache.dtype,
            "max_attention_window_size": list(cache.max_attention_window or ()) or None,
            "sink_token_length": cache.sink_token_length,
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
    if batch.ray_address:
        require_extra("--ray", "ray", "ray", "pyarrow", "pandas")
    source, output = batch.source, batch.output.resolve()
    if output.exists() and output.samefile(source.path):
        raise ConfigError(f"{batch.output} is the input. Write the results to another file.")
    num_rows = last_line = 0
    rows = partial(_unchanged_rows, source, _stamp(source.path))
    for row in rows():
        num_rows, last_line = num_rows + 1, row.line
    if not num_rows:
        raise ConfigError(f"{source.path} has no rows.")
    text_source = TextSource.resolve(
        batch.config.model,
        batch.config.revision,
        tokenizer=batch.tokenizer,
        chat_template=batch.chat_template,
        media=batch.config.media_access,
    )
    text = ModelText(text_source)
    try:
        with Results(output, last_line) as results:
            results.open(source.digest(), batch.settings(), overwrite=batch.overwrite)
            if results.num_done:
                logger.info("%d of %d rows are already done.", results.num_done, num_rows)
            left = (row for row in rows() if not results.has(row.line))
            if results.num_done < num_rows and batch.ray_address:
                _run_on_ray(batch, batch.ray_address, left, results, num_rows)
            elif results.num_done < num_rows:
                asyncio.run(_run_here(batch, text, left, results, num_rows))
            results.put_in_order()
    except OSError as error:
        raise StokerError(
            f"Cannot write {batch.output}: {error.strerror}. "
            "Once that is mended, the same command goes on from here."
        ) from None
    if results.num_failed == num_rows:
        raise StokerError(f"Every row failed. {batch.output} has each one's error.")
    logger.info("%s has %d results, %d of them errors.", batch.output, num_rows, results.num_failed)


def _stamp(path: Path) -> tuple[int, ...]:
    """Without ctime, since a backup or a chmod must not stop a batch."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def _unchanged_rows(source: InputFile, stamp: tuple[int, ...]) -> Iterator[Row]:
    """The input is read as the batch goes, and no row of another may reach the output."""
    for row in chain(source.rows(), [None]):
        if _stamp(source.path) != stamp:
            raise ConfigError(
                f"{source.path} has changed since the batch began. Put it back and repeat the "
                "command, or start again with --overwrite."
            )
        if row is not None:
            yield row


class _Progress:
    """Writes results, and shows how far the batch has come."""

    def __init__(self, results: Results, num_rows: int) -> None:
        self._results = results
        self._start, self._num_tokens = perf_counter(), 0
        interval = 0.25 if sys.stderr.isatty() else 30
        self._bar = tqdm(
            total=num_rows, initial=results.num_done, unit="row", smoothing=0, mininterval=interval
        )

    def record(self, result: Json) -> None:
        results = self._results
        if results.has(result["line"]):
            return
        results.add(result)
        if result["error"] and results.num_failed <= _MAX_ERRORS_LOGGED:
            with tqdm.external_write_mode(sys.stderr):
                logger.warning(
                    "Line %d: %s", result["line"], _printable(result["error"]["message"])
                )
        usage = result.get("response", {}).get("body", result).get("usage", {})
        self._num_tokens += usage.get("completion_tokens") or usage.get("output_tokens", 0)
        rate = self._num_tokens / (perf_counter() - self._start)
        status = f"{rate:,.0f} tokens/s, {results.num_failed} failed"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


async def _run_here(
    batch: Batch, text: ModelText, rows: Iterator[Row], results: Results, num_rows: int
) -> None:
    async with running_engine(batch.config, text, batch.defaults) as run_rows:
        with contextlib.closing(_Progress(results, num_rows)) as progress:
            await run_rows(rows, record=progress.record)


def _run_on_ray(
    batch: Batch, address: str, rows: Iterator[Row], results: Results, num_rows: int
) -> None:
    from stoker.tools.batch.cluster import Setup, run_on_ray

    # Ray's workers have another working folder.
    config = replace(batch.config, model=_identity(batch.config.model))
    tokenizer = batch.tokenizer and _identity(batch.tokenizer)
    setup = Setup(config, batch.defaults, tokenizer, batch.chat_template)
    with contextlib.closing(_Progress(results, num_rows)) as progress:
        num_left = num_rows - results.num_done
        run_on_ray(address, batch.num_ray_workers, setup, rows, num_left, progress.record)
    if results.num_done < num_rows:
        raise StokerError("Ray has not returned every row. The same command runs the rest.")


def _identity(name_or_folder: str) -> str:
    path = Path(name_or_folder)
    return str(path.resolve()) if path.is_dir() else name_or_folder


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _printable(message: str) -> str:
    """A template's error can quote a row, which must not drive the terminal."""
    return message if message.isprintable() else quoted(message)
