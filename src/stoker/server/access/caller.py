"""Who has made a request, and what it is known by in logs and traces."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.server.settings import Tenant

_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:=/+-]{1,128}")


class Caller(NamedTuple):
    tenant: Tenant
    request_id: str
    traceparent: str | None = None

    @classmethod
    def of(cls, tenant: Tenant, headers: Mapping[str, Any]) -> "Caller":
        return cls(tenant, request_id_from(headers.get("x-request-id")), headers.get("traceparent"))


def request_id_from(given: object) -> str:
    """The client's own, if it is safe in a header and a log."""
    return given if isinstance(given, str) and _PLAIN_ID.fullmatch(given) else os.urandom(12).hex()
