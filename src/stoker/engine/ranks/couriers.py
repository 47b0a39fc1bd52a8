"""The couriers of all of an engine's ranks, as its leader sees them."""

import msgspec
import zmq

from stoker.core.config import EngineConfig
from stoker.core.transfer import Fetch, RankMap
from stoker.engine.ranks import messages
from stoker.engine.ranks.crew import Crew
from stoker.parallel.courier import Courier
from stoker.worker.worker import Worker

_Result = tuple[int, str | None]


class AllCouriers:
    def __init__(self, worker: Worker, config: EngineConfig, crew: Crew | None = None) -> None:
        self.own, self._crew = Courier(worker, is_owner=config.server_role == "context"), crew
        self.maps = [self.own.map]
        self._results: dict[int, list[str | None]] = {}
        if crew is not None:
            crew.send(b"")
            others = dict(crew.receive() for _ in range(worker.info.layout.world_size - 1))
            self.maps += (msgspec.msgpack.decode(others[x], type=RankMap) for x in sorted(others))

    def fetch(self, fetch: Fetch, token_ids: list[int]) -> None:
        if self._crew is not None:
            self._crew.send(messages.encode_work({"fetch": fetch}))
        self.own.fetch(fetch, token_ids)

    def take_results(self) -> list[_Result]:
        results: list[_Result] = []
        while not self.own.results.empty():
            results.append(self.own.results.get())
        while self._crew is not None and self._crew.has_message():
            results.append(msgspec.msgpack.decode(self._crew.receive()[1], type=_Result))
        for fetch_id, problem in results:
            self._results.setdefault(fetch_id, []).append(problem)
        ended = [key for key, each in self._results.items() if len(each) == len(self.maps)]
        return [(key, next(filter(None, self._results.pop(key)), None)) for key in ended]


def follow_with_courier(worker: Worker, config: EngineConfig, work: zmq.Socket) -> None:
    """A follower's part. It never returns."""
    courier, num_open = Courier(worker, is_owner=config.server_role == "context"), 0
    work.recv()
    work.send(msgspec.msgpack.encode(courier.map))
    while True:
        if work.poll(1 if num_open else None):
            message = messages.decode_work(work.recv())
            if isinstance(message, dict) and "fetch" in message:
                courier.fetch(msgspec.convert(message["fetch"], Fetch))
                num_open += 1
            else:
                worker.follow(messages.read_work(message))
        while not courier.results.empty():
            work.send(msgspec.msgpack.encode(courier.results.get()))
            num_open -= 1
