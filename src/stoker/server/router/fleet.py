"""Every request that a router has open, and the worker that runs it.

Each request holds its output so far, so one that a worker loses is submitted to another as it is.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from time import monotonic

from stoker.core.request import Deltas, Finish, Request
from stoker.core.status import EngineStats
from stoker.engine import wire
from stoker.server.router.messages import Progress
from stoker.server.router.picking import Choice, can_run, pick
from stoker.server.router.workers import Worker
from stoker.server.settings import RouterOptions

_MAX_LOSSES = 4  # Or a request that kills workers would go on to kill them all.
_PROMISE_SECONDS = 1.0  # After a first token, by when the worker's own events have come.
_NUM_RECENT_ADAPTERS = 8

# Takes tokens and finishes, the ids of requests that have started, and how many seconds ago.
Deliver = Callable[[Deltas, list[int], float], None]


@dataclass(slots=True)
class Flight:
    request: Request
    group_id: int  # The same for all of a prompt's sequences, which go to one worker.
    worker: Worker | None = None
    choice: Choice | None = None  # On a group's first, until its prompt has been computed.
    lost_by: list[Worker] = field(default_factory=list)
    waiting_since: float = 0.0
    is_cancelled: bool = False
    was_prefilled: bool = False  # A context worker has had its one try.


class Fleet:
    def __init__(self, options: RouterOptions, deliver: Deliver) -> None:
        self.workers: dict[str, Worker] = {}
        self.context = 0  # The longest that front ends allow.
        self._options, self._deliver = options, deliver
        self._flights: dict[int, Flight] = {}
        self._unplaced: dict[int, Flight] = {}
        self._started: set[int] = set()
        self._turns = itertools.count(1)
        self._totals = EngineStats()

    def stats(self) -> EngineStats:
        stats, statuses = self._totals, [x.status for x in self.workers.values() if x.status]
        stats.num_running = len(self._started)
        stats.num_waiting = len(self._flights) - stats.num_running
        stats.num_used_pages = sum(status.stats.num_used_pages for status in statuses)
        return stats

    def submit(self, requests: list[Request]) -> None:
        flights: list[Flight] = []
        for request in requests:
            is_sibling = flights and flights[-1].request.prompt_ids is request.prompt_ids
            flights.append(Flight(request, flights[-1].group_id if is_sibling else request.id))
            self._flights[request.id] = flights[-1]
        self._place(flights)

    def cancel(self, request_ids: list[int]) -> None:
        for flight in filter(None, map(self._flights.get, request_ids)):
            flight.is_cancelled = True
            if flight.worker:
                flight.worker.send(wire.Cancel([flight.request.id]))
            else:
                self._give_up(flight, None)

    def expire(self) -> None:
        """Ends the requests that have had no worker for too long."""
        seconds = self._options.max_wait_seconds
        for flight in list(self._unplaced.values()):
            if flight.waiting_since < monotonic() - seconds:
                self._give_up(flight, f"No worker could take the request in {seconds:g} seconds.")

    def on_change(self, worker: Worker) -> None:
        if worker.status is None:
            self._move(dict.fromkeys(worker.request_ids, f"A worker is down. {worker.trouble}"))
        if self._unplaced and not worker.problem:
            self._place(list(self._unplaced.values()))

    def on_progress(self, worker: Worker, progress: Progress) -> None:
        flights, deltas = self._flights, progress.deltas
        self._started.update(progress.started_ids)
        for request_id, token_id in zip(deltas.request_ids, deltas.token_ids, strict=True):
            flight = flights[request_id]
            flight.request.output_ids.append(token_id)
            if flight.choice:
                self._settle(flight)
        self._totals.total_output_tokens += len(deltas.token_ids)
        finishes, deltas.finishes, outgrown = deltas.finishes, [], []
        for finish in finishes:
            flight = flights[finish.request_id]
            self._leave_worker(flight)
            if finish.reason == "length" and self._has_outgrown(flight):
                outgrown.append(flight)
            else:
                self._retire(flight, finish)
                deltas.finishes.append(finish)
        self._deliver(deltas, progress.started_ids, progress.started_seconds_ago)
        self._place(outgrown)
        self._move(progress.lost)

    def _has_outgrown(self, flight: Flight) -> bool:
        """Whether it has only reached its worker's context, and another's is longer."""
        request = flight.request
        room = self.context - len(request.prompt_ids)
        if flight.is_cancelled or request.beams:
            return False
        is_short = len(request.output_ids) < min(request.max_tokens or room, room)
        return is_short and any(can_run(each, request) for each in self.workers.values())

    def _move(self, causes: Mapping[int, str | None]) -> None:
        moving = []
        for request_id, cause in causes.items():
            flight = self._flights[request_id]
            assert flight.worker is not None
            if cause is not None:
                flight.lost_by.append(flight.worker)
            self._leave_worker(flight)
            if flight.is_cancelled or len(flight.lost_by) == _MAX_LOSSES:
                self._give_up(flight, None if flight.is_cancelled else cause)
            else:
                moving.append(flight)
        self._place(moving)

    def _place(self, flights: Iterable[Flight]) -> None:
        ordered = sorted(flights, key=lambda flight: (flight.group_id, flight.request.id))
        for _, members in itertools.groupby(ordered, key=lambda flight: flight.group_id):
            group = list(members)
            longest = max(group, key=lambda flight: len(flight.request.output_ids))
            workers, request = self.workers.values(), longest.request
            untried = (worker for worker in workers if worker not in longest.lost_by)
            choice = pick(untried, request, self._options) or pick(workers, request, self._options)
            if choice:
                self._send(group, choice)
                continue
            for flight in group:
                if flight.request.id not in self._unplaced:
                    self._unplaced[flight.request.id], flight.waiting_since = flight, monotonic()

    def _send(self, group: list[Flight], choice: Choice) -> None:
        worker, group[0].choice = choice.worker, choice
        worker.send(wire.Submit.pack([flight.request for flight in group]))
        for flight in group:
            flight.worker = worker
            worker.request_ids.add(flight.request.id)
            self._unplaced.pop(flight.request.id, None)
        self._charge(choice, group[0].request)

    def _charge(self, choice: Choice, request: Request) -> None:
        worker = choice.worker
        worker.last_turn = next(self._turns)
        worker.total_requests += 1
        worker.num_prompt_tokens += choice.num_uncached_tokens
        worker.promised_pages.update(choice.page_keys)
        if adapter := request.adapter:
            names = [name for name in worker.recent_adapters if name != adapter.folder]
            worker.recent_adapters = dict.fromkeys([*names, adapter.folder][-_NUM_RECENT_ADAPTERS:])

    def _settle(self, flight: Flight) -> None:
        choice, flight.choice = flight.choice, None
        assert choice is not None
        self._discharge(choice)

    def _discharge(self, choice: Choice) -> None:
        choice.worker.num_prompt_tokens -= choice.num_uncached_tokens
        asyncio.get_running_loop().call_later(_PROMISE_SECONDS, _forget_promise, choice)

    def _leave_worker(self, flight: Flight) -> None:
        assert flight.worker is not None
        flight.worker.request_ids.remove(flight.request.id)
        flight.worker = None
        self._started.discard(flight.request.id)
        if flight.choice:
            self._settle(flight)

    def _give_up(self, flight: Flight, cause: str | None) -> None:
        finish = Finish(flight.request.id, "cancelled", error=cause)
        self._retire(flight, finish)
        self._deliver(Deltas(finishes=[finish]), [], 0.0)

    def _retire(self, flight: Flight, finish: Finish) -> None:
        del self._flights[finish.request_id]
        self._unplaced.pop(finish.request_id, None)
        totals = self._totals
        totals.total_prompt_tokens += len(flight.request.prompt_ids) * bool(
            flight.request.output_ids
        )
        totals.total_cached_tokens += finish.num_cached_tokens
        totals.total_drafted_tokens += finish.num_drafted_tokens
        totals.total_accepted_tokens += finish.num_accepted_tokens
        totals.total_pauses += finish.num_pauses


def _forget_promise(choice: Choice) -> None:
    promised = choice.worker.promised_pages
    for key in choice.page_keys:
        promised[key] -= 1
        if not promised[key]:
            del promised[key]
