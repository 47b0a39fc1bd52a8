"""Shows Stoker's log on stderr in programs that have not set up logging themselves."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Decided for each record, since a program may configure logging or swap stderr later.
        if logging.getLogger().handlers:
            return
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            print(f"stoker: {label}{self.format(record)}", file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


def show_logs(level: int | None = None) -> None:
    """Without `level`, a level that the program chose stands, and otherwise it is INFO."""
    logger = logging.getLogger("stoker")
    if level is not None:
        logger.setLevel(level)
    elif logger.level == logging.NOTSET and not logging.getLogger().handlers:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_FallbackHandler())
