"""Keeps web pages of other origins away, unless they are allowed."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from stoker.core.checks import quoted
from stoker.protocols.refusals import ForbiddenError
from stoker.server.settings import AccessOptions


class Origins:
    def __init__(self, options: AccessOptions, *, is_on_loopback: bool, needs_keys: bool) -> None:
        self._origins, self._hosts = options.allowed_origins, options.allowed_hosts
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        is_exposed = is_on_loopback and not needs_keys
        self._checks_host = (is_exposed or bool(self._hosts)) and "*" not in self._hosts

    def check(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("Host", "").lower(), headers.get("Origin")
        if self._checks_host and (name := _foreign_name(host)) and name not in self._hosts:
            raise ForbiddenError(
                f"This server does not answer to the name {quoted(name)}. To make it, start it "
                "with --allowed-hosts NAME."
            )
        if origin and origin.lower().partition("://")[2] != host and not self.allows(origin):
            raise ForbiddenError(
                f"Pages from {quoted(origin)} may not use this server. To let them, start it with "
                "--allowed-origins ORIGIN."
            )

    def allows(self, origin: str) -> bool:
        is_plain = origin.isascii() and origin.isprintable()  # It goes back in a header.
        return is_plain and ("*" in self._origins or origin.lower() in self._origins)


@lru_cache(64)
def _foreign_name(host: str) -> str | None:
    """None for an address and for localhost, which no page's owner can repoint."""
    name = host
    try:
        name = urlsplit(f"//{host}").hostname or ""
        ipaddress.ip_address(name)
    except ValueError:
        return None if name == "localhost" or name.endswith(".localhost") else name
    return None
