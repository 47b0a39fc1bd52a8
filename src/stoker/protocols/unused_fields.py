"""Tells the operator, once, and the client, every time, about request fields that had no effect."""

import logging
from collections.abc import Sequence
from urllib.parse import quote

logger = logging.getLogger(__name__)

HEADER = "X-Stoker-Ignored-Fields"

# Clients choose the names, so they must not be able to fill a header, the log or memory.
_MAX_NAME_LENGTH = 64
_MAX_NAMES_IN_HEADER = 32
_MAX_NAMES_LOGGED = 256

_NO_EFFECT = frozenset(
    {
        "user",
        "metadata",
        "service_tier",
        "speed",
        "inference_geo",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "cache_control",
        "prediction",
        "verbosity",
        "text.verbosity",
        "include",
        "max_tool_calls",
        "stream_options",
        "stream_options.include_obfuscation",
        "reasoning.summary",
        "thinking.display",
        "messages.redacted_thinking",
        # Only when the chat template has no switch for them.
        "reasoning_effort",
        "reasoning.effort",
        "output_config.effort",
        "thinking",
        "thinking_token_budget",
        # Only under a grammar.
        "stop",
        "ignore_eos",
        # Only with beams, or only without.
        *("temperature", "top_k", "top_p", "min_p", "seed", "length_penalty", "early_stopping"),
    }
)


class UnusedFields:
    def __init__(self) -> None:
        self._logged: set[tuple[str, str | None]] = set()

    def report(self, names: Sequence[str], reason: str | None = None) -> dict[str, str]:
        """Logs the names that are new, and returns the headers for the response.

        Without a `reason` for all of them, each name tells its own.
        """
        if not names:
            return {}
        safe_names = [
            quote(name[:_MAX_NAME_LENGTH], safe="[]")[:_MAX_NAME_LENGTH]
            for name in list(dict.fromkeys(names))[:_MAX_NAMES_IN_HEADER]
        ]
        for name in safe_names:
            if (name, reason) not in self._logged and len(self._logged) < _MAX_NAMES_LOGGED:
                self._logged.add((name, reason))
                _log(name, reason)
        return {HEADER: ", ".join(safe_names)}


def _log(name: str, reason: str | None) -> None:
    if reason:
        logger.warning("Ignoring the request field '%s': %s.", name, reason)
    elif name.startswith("chat_template_kwargs."):
        _log(name, "the chat template has no such variable")
    elif name in _NO_EFFECT:
        logger.info("The request field '%s' makes no difference here.", name)
    elif name == "tools.format":
        logger.warning("A custom tool's grammar is shown to the model, but is not enforced.")
    elif name.startswith("tools."):
        logger.warning("Skipping '%s', a tool that only the API's own vendor provides.", name)
    else:
        logger.warning("Ignoring the unknown request field '%s'.", name)
