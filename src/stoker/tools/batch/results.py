"""A batch's output file, and the progress file that ties it to one input and its settings.

The output itself is the record of which rows are done. Each result is appended as one line, so a
kill can leave at most half a line, which the next run cuts off. At the end the lines are put in
the input's order.
"""

import fcntl
import logging
import os
from array import array
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec

from stoker.core.errors import ConfigError

logger = logging.getLogger(__name__)

PROGRESS_VERSION = 1

_ABSENT = -1
_START_OVER = "Write to another file, or start again with --overwrite."


class _Progress(msgspec.Struct):
    version: int
    input_sha256: str = ""
    settings: dict[str, Any] = {}


class _Versioned(msgspec.Struct):
    version: int


class _Result(msgspec.Struct):
    line: int
    error: dict[str, Any] | None


class Results:
    def __init__(self, path: Path, last_line: int) -> None:
        self.num_done = 0
        self.num_failed = 0
        self._path = path
        self._progress_path = path.with_name(path.name + ".progress")
        self._offsets = array("q", [_ABSENT]) * (last_line + 1)  # By the input's line.
        self._files: list[BinaryIO] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for file in self._files:
            file.close()

    def open(self, input_sha256: str, settings: dict[str, Any], *, overwrite: bool) -> None:
        """Resumes if the output holds results for the same input and settings."""
        path = self._path
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file. A batch needs one, to resume.")
        has_results = path.exists() and path.stat().st_size > 0 and not overwrite
        if has_results and not self._progress_path.exists():
            raise ConfigError(f"{path} exists, and has no progress file beside it. {_START_OVER}")
        progress = self._open(self._progress_path)
        try:
            fcntl.flock(progress, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another batch is writing {path}. Wait for it to end.") from None
        self._output = self._open(path)
        wanted = _Progress(PROGRESS_VERSION, input_sha256, settings)
        if has_results:
            progress.seek(0)
            self._check_same_batch(progress.read(), wanted)
            self._read_results()
        else:
            self._output.truncate(0)  # First, so that old results never get the new settings.
            progress.truncate(0)
            progress.write(msgspec.json.encode(wanted) + b"\n")
            os.fsync(progress.fileno())
        self._size = self._output.seek(0, os.SEEK_END)

    def has(self, line: int) -> bool:
        return line < len(self._offsets) and self._offsets[line] != _ABSENT

    def add(self, result: dict[str, Any]) -> None:
        data = msgspec.json.encode(result) + b"\n"
        rest = memoryview(data)
        while rest:
            rest = rest[self._output.write(rest) :]
        self._count(result["line"], self._size, result["error"] is not None)
        self._size += len(data)

    def put_in_order(self) -> None:
        ordered_path = self._path.with_name(self._path.name + ".sorting")
        try:
            with self._path.open("rb") as source, ordered_path.open("wb") as ordered:
                os.fchmod(ordered.fileno(), os.fstat(source.fileno()).st_mode)
                for offset in self._offsets:
                    if offset != _ABSENT:
                        source.seek(offset)
                        ordered.write(source.readline())
                ordered.flush()
                os.fsync(ordered.fileno())
            ordered_path.replace(self._path)
        finally:
            ordered_path.unlink(missing_ok=True)

    def _open(self, path: Path) -> BinaryIO:
        self._files.append(path.open("a+b", buffering=0))
        return self._files[-1]

    def _check_same_batch(self, stored: bytes, wanted: _Progress) -> None:
        try:
            version = msgspec.json.decode(stored, type=_Versioned).version
            if version != PROGRESS_VERSION:
                raise ConfigError(
                    f"{self._progress_path} has version {version}, and this Stoker reads version "
                    f"{PROGRESS_VERSION}. Finish the batch with the Stoker that began it. "
                    f"{_START_OVER}"
                )
            earlier = msgspec.json.decode(stored, type=_Progress)
        except msgspec.DecodeError:
            raise ConfigError(f"{self._progress_path} is damaged. {_START_OVER}") from None
        if earlier.input_sha256 != wanted.input_sha256:
            raise ConfigError(
                f"{self._path} holds results for another input, or the input has changed. "
                f"{_START_OVER}"
            )
        names = earlier.settings.keys() | wanted.settings.keys()
        if changed := sorted(n for n in names if earlier.settings.get(n) != wanted.settings.get(n)):
            raise ConfigError(
                f"{self._path} holds results made with another {', '.join(changed)}. "
                f"Use the same settings to resume. {_START_OVER}"
            )

    def _read_results(self) -> None:
        decode = msgspec.json.Decoder(_Result).decode
        offset = num_damaged = 0
        with self._path.open("rb") as file:
            for text in file:
                if not text.endswith(b"\n"):
                    self._output.truncate(offset)
                    break
                try:
                    result = decode(text)
                    if 0 < result.line < len(self._offsets) and not self.has(result.line):
                        self._count(result.line, offset, result.error is not None)
                except (ValueError, RecursionError):
                    num_damaged += bool(text.strip())
                offset += len(text)
        if num_damaged:
            logger.warning("Running %d damaged results in %s again.", num_damaged, self._path)

    def _count(self, line: int, offset: int, has_failed: bool) -> None:
        self._offsets[line] = offset
        self.num_done += 1
        self.num_failed += has_failed
