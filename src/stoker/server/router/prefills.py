"""A fleet with context workers, which compute long prompts for its generation workers."""

from stoker.core.request import Request
from stoker.engine import wire
from stoker.server.router.fleet import Deliver, Fleet, Flight
from stoker.server.router.messages import Progress
from stoker.server.router.picking import Choice, pick
from stoker.server.router.workers import Worker
from stoker.server.settings import RouterOptions


class PrefillingFleet(Fleet):
    """However a prefill ends, its requests then go to a worker as usual."""

    def __init__(self, options: RouterOptions, deliver: Deliver) -> None:
        super().__init__(options, deliver)
        self._prefills: dict[int, tuple[list[Flight], Choice]] = {}  # By their first request's id.

    def on_change(self, worker: Worker) -> None:
        if worker.status is None:
            for request_id in worker.request_ids & self._prefills.keys():
                self._end_prefill(request_id, b"")
        super().on_change(worker)

    def on_progress(self, worker: Worker, progress: Progress) -> None:
        if worker.role != "context":
            return super().on_progress(worker, progress)
        offers = {finish.request_id: finish.offer for finish in progress.deltas.finishes}
        for request_id, offer in (dict.fromkeys(progress.lost, b"") | offers).items():
            self._end_prefill(request_id, offer)

    def _send(self, group: list[Flight], choice: Choice) -> None:
        first = group[0].request
        own = Request(first.id, first.prompt_ids, 1, adapter=first.adapter, sender=first.sender)
        workers, own.makes_offer, own.images = self.workers.values(), True, first.images
        if self._pays(group[0], choice) and (helper := pick(workers, own, self._options)):
            helper.worker.send(wire.Submit.pack([own]))
            helper.worker.request_ids.add(own.id)
            self._charge(helper, own)
            self._prefills[own.id] = group, helper
            for flight in group:
                flight.was_prefilled = True
                self._unplaced.pop(flight.request.id, None)
            return
        super()._send(group, choice)
        for flight in group:
            flight.request.offer = b""  # It serves once.

    def _pays(self, flight: Flight, choice: Choice) -> bool:
        request = flight.request
        if choice.worker.role != "generation" or flight.was_prefilled:
            return False
        num_tokens = choice.num_uncached_tokens or len(request.prompt_ids)
        is_plain = not request.output_ids and request.prompt_detail is None
        return is_plain and num_tokens >= self._options.min_context_tokens

    def _end_prefill(self, request_id: int, offer: bytes) -> None:
        group, choice = self._prefills.pop(request_id)
        choice.worker.request_ids.remove(request_id)
        self._discharge(choice)
        group = [flight for flight in group if not flight.is_cancelled]
        for flight in group:
            flight.request.offer = offer
        self._place(group)
