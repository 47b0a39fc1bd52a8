"""With data-parallel attention, each rank of a stage is in a *lane*: a loop with its own sequences.

The leader deals requests out, has all lanes step together, and gathers what they produce.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec
import zmq
from msgspec import Struct
from msgspec.structs import astuple

from stoker.core.plan import Plan
from stoker.core.request import Deltas, Request
from stoker.core.status import EngineStats
from stoker.engine.loop import Engine
from stoker.engine.ranks.lane_stages import LaneDriver
from stoker.engine.ranks.leader import Leader
from stoker.engine.wire import StepShape
from stoker.worker.runner import empty_plan

_OPENING_TOKENS = 256  # Prompts that begin alike go to one lane, whose cache has their beginning,
_SLACK = 4  # unless it has so many more requests than another, or any more and no free slot.
_NUM_REMEMBERED = 4096


class _Turn(Struct, array_like=True):
    requests: list[Request] = []
    cancelled_ids: list[int] = []


class _Result(Struct, array_like=True):
    deltas: Deltas
    has_work: bool
    stats: EngineStats
    shape: StepShape
    admitted: list[Request]  # Without their tokens.


def _take_turn(engine: Engine, driver: LaneDriver, turn: _Turn) -> _Result:
    engine.submit(turn.requests)
    engine.cancel(turn.cancelled_ids)
    deltas = driver.take_turn(engine.step)
    seated = engine.plan.admitted if engine.plan else []
    admitted = [Request(each.id, [], fork=each.fork) for _, each in seated]
    return _Result(deltas, engine.has_work, engine.stats(), StepShape.of(engine.plan), admitted)


def serve_lane(engine: Engine, driver: LaneDriver, work: zmq.Socket) -> None:
    """A follower's part. It never returns."""
    decode = msgspec.msgpack.Decoder(_Turn).decode
    while True:
        work.send(msgspec.msgpack.encode(_take_turn(engine, driver, decode(work.recv()))))


class Lanes:
    """It stands for an `Engine`. What it does not define is the leader's own lane's."""

    def __init__(self, own: Engine, leader: Leader) -> None:
        self._own, self._leader, count = own, leader, own.info.layout.num_lanes
        assert isinstance(leader.driver, LaneDriver)
        self._driver = leader.driver
        self.plan: Plan | None = None
        self._turns = [_Turn() for _ in range(count)]
        self._results = [_Result(Deltas(), False, EngineStats(), StepShape(), [])] * count
        self._loads = [0] * count
        self._lane_of: dict[int, int] = {}  # By the id of each unfinished request.
        self._lane_of_opening: OrderedDict[int, int] = OrderedDict()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    @property
    def has_work(self) -> bool:
        return bool(self._lane_of) or any(result.has_work for result in self._results)

    def submit(self, requests: Iterable[Request]) -> None:
        before, lane = None, 0
        for request in requests:
            if request.rules and request.rules.processors:  # They cannot leave this process.
                lane = 0
            elif (
                before is None or request.prompt_ids != before.prompt_ids
            ):  # Choices stay together.
                lane = self._choose_lane(request)
            before, self._lane_of[request.id] = request, lane
            self._loads[lane] += 1
            self._turns[lane].requests.append(request)

    def cancel(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if (lane := self._lane_of.get(request_id)) is not None:
                self._turns[lane].cancelled_ids.append(request_id)

    def cancel_all(self) -> None:
        self.cancel(list(self._lane_of))

    def step(self) -> Deltas:
        (own, *others), self._turns = self._turns, [_Turn() for _ in self._turns]
        crew, results = self._leader.crew, self._results
        with self._leader.waiting():
            for rank, turn in enumerate(others, 1):
                crew.send(msgspec.msgpack.encode(turn), rank)
            results[0] = _take_turn(self._own, self._driver, own)
            for rank, data in (crew.receive() for _ in others):
                results[rank] = msgspec.msgpack.decode(data, type=_Result)
        self.plan = self._own.plan
        if admitted := [(-1, request) for result in results for request in result.admitted]:
            self.plan = replace(self.plan or empty_plan(), admitted=admitted)
        deltas = Deltas()
        for result in results:
            for name in Deltas.__struct_fields__:
                getattr(deltas, name).extend(getattr(result.deltas, name))
        for finish in deltas.finishes:
            self._loads[self._lane_of.pop(finish.request_id)] -= 1
        return deltas

    def stats(self) -> EngineStats:
        """Of all lanes. They step together, so steps are a lane's average."""
        each, names = [result.stats for result in self._results], EngineStats.__struct_fields__
        stats = EngineStats(**{name: sum(getattr(x, name) for x in each) for name in names})
        stats.num_waiting += sum(len(turn.requests) for turn in self._turns)
        stats.total_steps //= len(each)
        return stats

    def shape(self) -> StepShape:
        """Of all lanes' latest steps, where `plan` has only the leader's rows."""
        return StepShape(*map(sum, zip(*(astuple(x.shape) for x in self._results), strict=True)))

    def close(self) -> None:
        self._leader.crew.close()
        self._own.close()
        self._leader.close()

    def _choose_lane(self, request: Request) -> int:
        opening, loads = hash(tuple(request.prompt_ids[:_OPENING_TOKENS])), self._loads
        lane = self._lane_of_opening.pop(opening, None)
        has_slot = lane is not None and loads[lane] < self._own.info.capacity.max_batch_size
        if lane is None or loads[lane] > min(loads) + (_SLACK if has_slot else 0):
            lane = loads.index(min(loads))
        self._lane_of_opening[opening] = lane
        if len(self._lane_of_opening) > _NUM_REMEMBERED:
            self._lane_of_opening.popitem(last=False)
        return lane
