"""Triton's restricted APIs: groups of calls that need a header with a secret value."""

import hmac
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.core.errors import ConfigError
from stoker.protocols.triton.errors import RestrictedError
from stoker.server.settings import Restriction

APIS = (
    *("health", "metadata", "inference", "shared-memory", "model-config", "model-repository"),
    *("statistics", "trace", "logging"),
)


def read_restrictions(
    flag: str, texts: Sequence[str], header_prefix: str = ""
) -> list[Restriction]:
    """Errors never quote the text, since it holds a secret."""
    found: dict[str, Restriction] = {}
    for text in texts:
        apis, _, rule = text.partition(":")
        header, _, value = rule.partition("=")
        if not header or not value:
            raise ConfigError(f"{flag} takes API[,API]:HEADER=VALUE.")
        for api in apis.split(","):
            if api not in APIS or api in found:
                raise ConfigError(f"{flag} takes each of these at most once: {', '.join(APIS)}.")
            found[api] = Restriction(api, header_prefix + header.lower(), value)
    return list(found.values())


def check_access(restrictions: Sequence[Restriction], api: str, headers: Mapping[str, Any]) -> None:
    for rule in restrictions:
        if rule.api == api:
            given = str(headers.get(rule.header, "")).encode(errors="replace")
            if not hmac.compare_digest(given, rule.value.encode()):
                raise RestrictedError(f"This API is restricted, expecting header {rule.header!r}")
