"""Tells whose key a request has. Every call is closed unless its group is listed as open."""

import hashlib
import hmac
from collections.abc import Mapping
from typing import Any

from stoker.protocols.refusals import AuthenticationError, ForbiddenError
from stoker.server.settings import AccessOptions, Tenant

OPEN_APIS = ("health", "page")
ADMIN_APIS = ("admin", "model-repository", "trace", "logging")

ANONYMOUS = Tenant()


def digest_of(key: str) -> bytes:
    """Only digests are kept, and they all have one length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Keys:
    def __init__(self, options: AccessOptions) -> None:
        self._tenants = [(d, tenant) for tenant in options.tenants for d in tenant.key_digests]
        self._admins = options.admin_digests

    def identify(self, api: str, headers: Mapping[str, Any]) -> Tenant:
        """Raises unless the caller may use this group of calls."""
        is_for_admins = api in ADMIN_APIS
        if api in OPEN_APIS or not (self._tenants or (is_for_admins and self._admins)):
            return ANONYMOUS
        scheme, _, bearer = str(headers.get("authorization", "")).partition(" ")
        key = bearer if scheme.lower() == "bearer" else str(headers.get("x-api-key", ""))
        if not (key := key.strip()):
            raise AuthenticationError("This call needs a key. Send `Authorization: Bearer KEY`.")
        given = digest_of(key)
        # Lists, so that every key is compared whichever matches.
        tenants = [tenant for digest, tenant in self._tenants if hmac.compare_digest(digest, given)]
        if [digest for digest in self._admins if hmac.compare_digest(digest, given)]:
            return ANONYMOUS
        if not tenants:
            raise AuthenticationError("The key is not one that this server knows.")
        if is_for_admins:
            raise ForbiddenError(
                "This call needs an admin key, which the server's --admin-key sets."
            )
        return tenants[0]
