"""Tells the operator, once, and the client, every time, about request fields that had no effect."""

import logging
from collections.abc import Collection, Sequence
from urllib.parse import quote

logger = logging.getLogger(__name__)

HEADER = "X-Stoker-Ignored-Fields"

# Clients choose the names, so they must not be able to fill a header, the log or memory.
_MAX_NAME_LENGTH = 64
_MAX_NAMES_IN_HEADER = 32
_MAX_NAMES_LOGGED = 256


class UnusedFields:
    def __init__(self, harmless: Collection[str]) -> None:
        self._harmless = harmless
        self._logged: set[str] = set()

    def report(self, names: Sequence[str]) -> dict[str, str]:
        """Logs the names that are new, and returns the headers for the response."""
        safe_names = [
            quote(name[:_MAX_NAME_LENGTH], safe="")[:_MAX_NAME_LENGTH]
            for name in names[:_MAX_NAMES_IN_HEADER]
        ]
        for name in safe_names:
            if name not in self._logged and len(self._logged) < _MAX_NAMES_LOGGED:
                self._logged.add(name)
                if name in self._harmless:
                    logger.info("The request field '%s' makes no difference here.", name)
                else:
                    logger.warning("Ignoring the unknown request field '%s'.", name)
        return {HEADER: ", ".join(safe_names)} if safe_names else {}
