"""Each tenant's use, counted once however many front ends there are.

They all map one file, and lock it to write. A rate is a bucket that holds a minute's allowance.
"""

import contextlib
import fcntl
import hashlib
import math
import mmap
import os
from collections.abc import Iterator
from time import monotonic

from stoker.core.request import Sender
from stoker.protocols.refusals import QueueError
from stoker.server.settings import ServerSettings, Tenant

# The last two are the times by which a tenant's use so far will have been earned.
_OPEN, _REQUESTS, _TOKENS = range(3)
_NUM_COLUMNS = 3
_MINUTE = 60.0


def sender_for(tenant: Tenant, priority: int, salt: str | None) -> Sender:
    scope = b""
    if tenant.name or salt:
        owner = ("group", tenant.cache_group) if tenant.cache_group else ("tenant", tenant.name)
        scope = hashlib.sha256(ascii((owner, salt or None)).encode()).digest()
    return Sender(tenant.name, tenant.weight, priority, scope)


class Quotas:
    def __init__(self, settings: ServerSettings) -> None:
        tenants = settings.options.access.tenants
        self._rows = {tenant.name: index * _NUM_COLUMNS for index, tenant in enumerate(tenants)}
        if tenants:
            size_bytes = 8 * _NUM_COLUMNS * len(tenants)
            self._fd = os.open(f"{settings.folder}/quotas", os.O_RDWR | os.O_CREAT, 0o600)
            os.ftruncate(self._fd, size_bytes)
            self._cells = memoryview(mmap.mmap(self._fd, size_bytes)).cast("d")

    def is_light(self, tenant: Tenant, queue_size: int) -> bool:
        """Whether it has less than an equal part of a queue. A full queue still takes it."""
        if not tenant.name or len(self._rows) < 2:
            return False
        return self._cells[self._rows[tenant.name] + _OPEN] < queue_size / len(self._rows)

    def enter(self, tenant: Tenant) -> None:
        """Counts a request in, or raises `QueueError`."""
        if not tenant.name:
            return
        with self._locked(tenant) as row:
            now, most = monotonic(), tenant.max_concurrent_requests
            if most and row[_OPEN] >= most:
                raise QueueError(f"This key may have {most} requests open at once.")
            cost = _MINUTE / tenant.requests_per_minute if tenant.requests_per_minute else 0
            for what, limit, wait in (
                ("requests", tenant.requests_per_minute, row[_REQUESTS] - now + cost - _MINUTE),
                ("tokens", tenant.tokens_per_minute, row[_TOKENS] - now - _MINUTE),
            ):
                if limit and wait > 0:
                    raise QueueError(
                        f"This key may use {limit:,} {what} a minute.", math.ceil(wait)
                    )
            row[_OPEN] += 1
            row[_REQUESTS] = max(row[_REQUESTS], now) + cost

    def charge(self, tenant: Tenant, num_tokens: int) -> None:
        if tenant.tokens_per_minute:
            with self._locked(tenant) as row:
                cost = _MINUTE * num_tokens / tenant.tokens_per_minute
                row[_TOKENS] = max(row[_TOKENS], monotonic()) + cost

    def leave(self, tenant: Tenant) -> None:
        if tenant.name:
            with self._locked(tenant) as row:
                row[_OPEN] -= 1

    @contextlib.contextmanager
    def _locked(self, tenant: Tenant) -> Iterator["memoryview[float]"]:
        start = self._rows[tenant.name]
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        try:
            yield self._cells[start : start + _NUM_COLUMNS]
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
