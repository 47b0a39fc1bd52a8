"""Disaggregated serving: one engine computes a prompt, and another reads its pages and goes on.

The pages enter the second engine's prefix index, and the request then runs as any other. So if
they do not come, for whatever reason, the prompt is simply computed there.
"""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from time import monotonic, sleep
from typing import TYPE_CHECKING, Protocol

from stoker.core.config import EngineConfig
from stoker.core.request import Deltas, Finish, Request
from stoker.core.status import EngineStats
from stoker.core.transfer import TOKEN_BYTES, Fetch, Offer, RankMap, TransferError, seal, unseal
from stoker.engine.loop import Engine, Worker
from stoker.scheduler.loans import Loan

if TYPE_CHECKING:
    from stoker.parallel.courier import Courier

logger = logging.getLogger(__name__)

_LEASE_TIMEOUTS = 2  # An offer must first reach its reader, which then has one timeout.
_MAX_READINGS = 64
_REST_SECONDS = 0.001
_WARNING_SECONDS = 10


class Couriers(Protocol):
    """Those of all of an engine's ranks."""

    own: "Courier"
    maps: list[RankMap]

    def fetch(self, fetch: Fetch, token_ids: list[int]) -> None: ...

    def take_results(self) -> list[tuple[int, str | None]]:
        """Of fetches that every rank has ended, each with any problem."""


class _TransferringEngine(Engine):
    def __init__(self, worker: Worker, config: EngineConfig, couriers: Couriers) -> None:
        super().__init__(worker, config)
        self._couriers, self._loans = couriers, self._scheduler.loans
        self._timeout_seconds = config.kv_transfer_timeout_ms / 1e3

    def step_or_rest(self) -> Deltas:
        if super().has_work:
            return super().step()
        self.plan = None
        sleep(_REST_SECONDS)  # Only couriers have work.
        return Deltas()

    def close(self) -> None:
        if not self._closed:
            self._couriers.own.close()
        super().close()


class ContextEngine(_TransferringEngine):
    def __init__(self, worker: Worker, config: EngineConfig, couriers: Couriers) -> None:
        super().__init__(worker, config, couriers)
        self._offering: dict[int, Request] = {}
        # By token, oldest first: the pages, the token's row, and when they are taken back.
        self._leases: OrderedDict[bytes, tuple[Loan, int, float]] = OrderedDict()
        self._free_rows = list(range(len(couriers.own.tokens)))

    @property
    def has_work(self) -> bool:
        return super().has_work or bool(self._leases)

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        self._offering |= {request.id: request for request in requests if request.makes_offer}
        super().submit(requests)

    def step(self) -> Deltas:
        returned, leases = self._couriers.own.returned, self._leases
        while not returned.empty():
            self._take_back(returned.get())
        while leases and leases[token := next(iter(leases))][2] < monotonic():
            self._take_back(token)
        deltas = self.step_or_rest()
        for finish in deltas.finishes if self._offering else ():
            request = self._offering.pop(finish.request_id, None)
            if request and finish.reason in ("stop", "length"):
                finish.offer = self._offer(request)
        return deltas

    def _offer(self, request: Request) -> bytes:
        """In the step that released its pages, so none has been evicted."""
        (loan, key), courier = self._loans.lend(request), self._couriers.own
        if not loan.pages or not self._free_rows:
            self._loans.end(loan)
            return b""
        token, row = os.urandom(TOKEN_BYTES), self._free_rows.pop()
        courier.tokens[row] = list(token)
        self._leases[token] = loan, row, monotonic() + _LEASE_TIMEOUTS * self._timeout_seconds
        return seal(Offer(self._couriers.maps, loan.pages, key, token, courier.address_of(row)))

    def _take_back(self, token: bytes) -> None:
        if lease := self._leases.pop(token, None):
            loan, row, _ = lease
            self._couriers.own.tokens[row] = 0  # First, so that a late reader finds out.
            self._free_rows.append(row)
            self._loans.end(loan)


@dataclass(eq=False)
class _Arrival:
    requests: dict[int, Request]  # A prompt's choices, less any that have been cancelled.
    offer: Offer
    deadline: float
    start_time: float = 0.0


class GenerationEngine(_TransferringEngine):
    def __init__(self, worker: Worker, config: EngineConfig, couriers: Couriers) -> None:
        super().__init__(worker, config, couriers)
        self._queued: list[_Arrival] = []
        self._reading: dict[int, tuple[_Arrival, Loan]] = {}  # By their fetches' ids.
        self._held: dict[int, _Arrival] = {}  # By request id.
        self._cancelled: list[Finish] = []
        self._fetch_ids = count()
        self._num_transfers = self._num_failures = 0
        self._transfer_seconds = self._warning_due = 0.0

    @property
    def has_work(self) -> bool:
        return super().has_work or bool(self._queued or self._reading or self._cancelled)

    def submit(self, requests: Iterable[Request]) -> None:
        by_offer: dict[bytes, list[Request]] = {}
        for request in requests:
            by_offer.setdefault(request.offer, []).append(request)
            request.offer = b""
        for sealed, group in by_offer.items():
            try:
                offer = unseal(sealed) if sealed else None
            except TransferError as error:
                offer = None
                self._note_failure(str(error))
            if offer is None:
                super().submit(group)
                continue
            deadline = monotonic() + self._timeout_seconds
            self._queued.append(_Arrival({each.id: each for each in group}, offer, deadline))
            self._held |= dict.fromkeys(self._queued[-1].requests, self._queued[-1])

    def cancel(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if arrival := self._held.pop(request_id, None):
                del arrival.requests[request_id]
                self._cancelled.append(Finish(request_id, "cancelled"))
        super().cancel(request_ids)

    def cancel_all(self) -> None:
        self.cancel(list(self._held))
        super().cancel_all()

    def step(self) -> Deltas:
        for fetch_id, problem in self._couriers.take_results() if self._reading else ():
            arrival, loan = self._reading.pop(fetch_id)
            self._loans.end(loan, is_filled=problem is None)
            if problem is None:
                self._num_transfers += 1
                self._transfer_seconds += monotonic() - arrival.start_time
            self._let_in(arrival, problem)
        while self._queued and self._start(self._queued[0]):
            del self._queued[0]
        deltas = self.step_or_rest()
        deltas.finishes += self._cancelled
        self._cancelled = []
        return deltas

    def stats(self) -> EngineStats:
        stats = super().stats()
        stats.num_waiting += len(self._held)
        stats.total_transfers, stats.total_failed_transfers = (
            self._num_transfers,
            self._num_failures,
        )
        stats.total_transfer_ms = round(self._transfer_seconds * 1e3)
        return stats

    def _start(self, arrival: _Arrival) -> bool:
        """False if it must wait. Pages that came long before their turn would be evicted."""
        offer, seconds = arrival.offer, arrival.deadline - monotonic()
        if not arrival.requests or seconds <= 0:
            return self._let_in(arrival, "there was no room in time" if arrival.requests else None)
        is_backed_up = self._scheduler.stats().num_waiting > _MAX_READINGS
        if is_backed_up or len(self._reading) >= _MAX_READINGS:
            return False
        request = next(iter(arrival.requests.values()))
        if request.prompt_detail is not None:  # It needs every position's logits.
            return self._let_in(arrival, None)
        try:
            loan = self._loans.reserve(request, len(offer.pages), offer.last_key)
        except TransferError as error:
            return self._let_in(arrival, str(error))
        if loan is None:
            return False
        if not (targets := loan.pages[loan.num_indexed :]):
            self._loans.end(loan)
            return self._let_in(arrival, None)
        size, fetch = (
            self.info.capacity.page_size,
            Fetch(next(self._fetch_ids), offer, targets, seconds),
        )
        token_ids = loan.sequence.tokens[loan.num_indexed * size : len(loan.pages) * size]
        arrival.start_time, self._reading[fetch.id] = monotonic(), (arrival, loan)
        self._couriers.fetch(fetch, token_ids.tolist())
        return True

    def _let_in(self, arrival: _Arrival, problem: str | None) -> bool:
        if problem is not None:
            self._note_failure(problem)
        self._couriers.own.give_back(arrival.offer)
        for request_id in arrival.requests:
            del self._held[request_id]
        super().submit(arrival.requests.values())
        return True

    def _note_failure(self, problem: str) -> None:
        self._num_failures += 1
        if monotonic() >= self._warning_due:
            self._warning_due = monotonic() + _WARNING_SECONDS
            logger.warning("A prompt is computed here instead of transferred: %s.", problem)
