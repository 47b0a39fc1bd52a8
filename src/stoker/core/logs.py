"""Shows Stoker's log on stderr in programs that have not set up logging themselves."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from stoker.core.errors import ConfigError

FORMAT_VARIABLE = "STOKER_LOG_FORMAT"  # Children inherit it.


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Decided for each record, since a program may configure logging or swap stderr later.
        if logging.getLogger().handlers:
            return
        try:
            sys.stderr.write(self._line(record) + "\n")  # One write, since processes share it.
            sys.stderr.flush()
        except (OSError, ValueError):
            self.handleError(record)

    def _line(self, record: logging.LogRecord) -> str:
        fields, level = getattr(record, "fields", {}), record.levelname.lower()
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if is_json_log():
            head = {"time": time, "level": level, "pid": record.process}
            return json.dumps(head | {"message": self.format(record)} | fields)
        label = f"{level}: " if record.levelno > logging.INFO else ""
        tail = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        start = f"{time} " if os.environ.get(FORMAT_VARIABLE) == "ISO8601" else ""
        return f"{start}stoker: {label}{self.format(record)}{tail}"


def is_json_log() -> bool:
    return os.environ.get(FORMAT_VARIABLE) == "json"


def set_log_format(wanted: str) -> None:
    if wanted not in ("text", "ISO8601", "json"):
        raise ConfigError(f"--log-format must be one of text, ISO8601, json, not {wanted!r}.")
    # Left alone if it can be, since it would outrank the settings file of a later server.
    if wanted != os.environ.get(FORMAT_VARIABLE, "text"):
        os.environ[FORMAT_VARIABLE] = wanted


def show_logs(level: int | None = None) -> None:
    """Without `level`, a level that the program chose stands, and otherwise it is INFO."""
    logger = logging.getLogger("stoker")
    if level is not None:
        logger.setLevel(level)
    elif logger.level == logging.NOTSET and not logging.getLogger().handlers:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_FallbackHandler())
