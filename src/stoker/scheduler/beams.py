"""Beam search, with transformers' rules for ranking and for when to stop.

A search goes in rounds. In each, every live beam is a request for one token, forked from its parent
of the round before. The scheduler batches those like any others, and no beam holds a slot or a page
while it waits. Beams have negative ids, and nothing about them leaves this module.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from stoker.core.request import Deltas, Finish, FinishReason, Fork, Request
from stoker.core.scores import Detail, Score, Scores
from stoker.scheduler.scheduler import Scheduler


@dataclass(slots=True)
class _Beam:
    token_ids: list[int]
    scores: list[Score]
    total: float  # The sum of its logprobs, after biases and penalties.
    parent_id: int | None
    id: int = 0
    next: Score | None = None


@dataclass(slots=True)
class _Search:
    request: Request
    max_tokens: int
    ranks: dict[int, int] = field(default_factory=dict)  # Which result each request is to get.
    live: list[_Beam] = field(default_factory=list)
    finished: list[tuple[float, _Beam]] = field(default_factory=list)  # Best first.
    num_unanswered: int = 0
    num_cached_tokens: int = 0

    def advance(self) -> list[_Beam]:
        """Takes in a round's results. Returns the next round's beams, or none at the end."""
        settings, stop_ids = self.request.beams, self.request.stop_ids
        assert settings is not None
        candidates = [
            (beam.total + gain, token, logprob, beam)
            for beam in self.live
            for token, gain, logprob in (beam.next.choices if beam.next else ())
            if gain > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        length = len(self.live[0].token_ids) + 1
        children: list[_Beam] = []
        for place, (total, token, logprob, beam) in enumerate(candidates):
            if token not in stop_ids and length < self.max_tokens:
                children.append(_extend(beam, token, logprob, total))
                if len(children) == settings.width:
                    break
            elif place < settings.width:
                merit = total / length**settings.length_penalty
                self.finished.append((merit, _extend(beam, token, logprob, total)))
        self.finished.sort(key=lambda pair: -pair[0])
        del self.finished[settings.width :]
        if not children or len(self.finished) < settings.width:
            return children
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self.max_tokens
        may_improve = children[0].total / length**settings.length_penalty > self.finished[-1][0]
        return children if may_improve and settings.early_stopping is not True else []


def _extend(beam: _Beam, token: int, logprob: float, total: float) -> _Beam:
    assert beam.next is not None
    top_ids = beam.next.top_ids
    rank = top_ids.index(token) + 1 if token in top_ids else None
    score = replace(beam.next, logprob=logprob, rank=rank, choices=[])
    return _Beam([*beam.token_ids, token], [*beam.scores, score], total, beam.id)


class BeamSearches:
    """Stands between the loop and the scheduler. Other requests pass straight through."""

    def __init__(self, scheduler: Scheduler, max_seq_len: int) -> None:
        self._scheduler = scheduler
        self._max_seq_len = max_seq_len
        self._beam_ids = count(-2, -1)
        self._searches: dict[int, _Search] = {}  # By the id of each request that awaits a result.
        self._beams: dict[int, tuple[_Search, _Beam]] = {}  # Those in the scheduler.
        self._results = Deltas()

    @property
    def request_ids(self) -> list[int]:
        return [*self._searches, *(i for i in self._scheduler.request_ids if i not in self._beams)]

    def submit(self, requests: Iterable[Request]) -> None:
        """A search's requests come together, best result first."""
        started: dict[int, _Search] = {}
        for request in requests:
            if request.beams is None:
                self._scheduler.submit([request])
                continue
            if (search := started.get(request.beams.search_id)) is None:
                room = self._max_seq_len - len(request.prompt_ids)
                search = _Search(request, min(request.max_tokens or room, room))
                started[request.beams.search_id] = search
                self._start_round(search, [_Beam([], [], 0.0, None)])
            search.ranks[request.id] = len(search.ranks)
            self._searches[request.id] = search

    def cancel(self, request_ids: list[int]) -> None:
        self._scheduler.cancel(request_ids)
        for request_id in request_ids:
            if search := self._searches.get(request_id):
                self._end(search, request_id, "cancelled")

    def take_deltas(self) -> Deltas:
        deltas = self._scheduler.take_deltas()
        if not self._beams:
            return deltas
        results = self._results
        for request_id, token in zip(deltas.request_ids, deltas.token_ids, strict=True):
            if request_id not in self._beams:
                results.request_ids.append(request_id)
                results.token_ids.append(token)
        for scores in deltas.scores:
            if scores.request_id not in self._beams:
                results.scores.append(scores)
                continue
            search, beam = self._beams[scores.request_id]
            if scores.prompt_position is None:
                (beam.next,) = scores.scores
            else:
                results.scores += [replace(scores, request_id=each) for each in search.ranks]
        for finish in deltas.finishes:
            if finish.request_id in self._beams:
                self._take_answer(self._beams.pop(finish.request_id)[0], finish)
            else:
                results.finishes.append(finish)
        self._results = Deltas()
        return results

    def _start_round(self, search: _Search, beams: list[_Beam]) -> None:
        request = search.request
        search.live, search.num_unanswered = beams, len(beams)
        for beam in beams:
            beam.id = next(self._beam_ids)
            self._beams[beam.id] = search, beam
        self._scheduler.submit(
            replace(
                request,
                id=beam.id,
                max_tokens=len(beam.token_ids) + 1,
                output_ids=beam.token_ids,
                output_detail=request.output_detail or Detail(),
                fork=Fork(request.id, beam.parent_id),
            )
            for beam in beams
        )

    def _take_answer(self, search: _Search, finish: Finish) -> None:
        search.num_unanswered -= 1
        search.num_cached_tokens += finish.num_cached_tokens
        if finish.error is not None:
            self._fail(search, finish.error)
        if not search.ranks or search.num_unanswered:
            return
        children = search.advance()
        self._forget_forks(search, kept=children)
        if children:
            self._start_round(search, children)
        elif search.finished:
            self._deliver(search)
        else:
            self._fail(search, "No token has a finite score, so the beams cannot go on.")

    def _deliver(self, search: _Search) -> None:
        results = self._results
        for request_id, rank in list(search.ranks.items()):
            # A narrow grammar can have fewer outputs than were asked for.
            _, beam = search.finished[min(rank, len(search.finished) - 1)]
            results.request_ids += [request_id] * len(beam.token_ids)
            results.token_ids += beam.token_ids
            if search.request.output_detail is not None:
                results.scores.append(Scores(request_id, beam.scores))
            has_stopped = beam.token_ids[-1] in search.request.stop_ids
            self._end(search, request_id, "stop" if has_stopped else "length")

    def _fail(self, search: _Search, error: str) -> None:
        for request_id in list(search.ranks):
            self._end(search, request_id, "error", error)

    def _end(
        self, search: _Search, request_id: int, reason: FinishReason, error: str | None = None
    ) -> None:
        del search.ranks[request_id], self._searches[request_id]
        self._results.finishes.append(Finish(request_id, reason, search.num_cached_tokens, error))
        if not search.ranks:
            self._scheduler.cancel(beam.id for beam in search.live)
            self._forget_forks(search, kept=[])

    def _forget_forks(self, search: _Search, kept: list[_Beam]) -> None:
        """Gives up the last pages of this round and the one before, unless `kept` need them."""
        ids = {each for beam in search.live for each in (beam.id, beam.parent_id)}
        self._scheduler.forget_forks(ids - {beam.parent_id for beam in kept})
