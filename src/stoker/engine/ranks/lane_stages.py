"""One lane's ranks: the one in the last stage, which has its loop, and one in each earlier stage.

A stage's ranks exchange tokens at every layer of experts. So each *turn* of the loops gives every
lane one step, if only an empty one, and all lanes run those steps together.
"""

from collections.abc import Callable

import torch
import zmq

from stoker.core.plan import Plan, StepOutput
from stoker.core.request import Deltas
from stoker.engine.ranks import joining, messages
from stoker.engine.ranks.driver import Driver
from stoker.parallel.data_parallel import LaneRunner
from stoker.parallel.mesh import Mesh, exchange
from stoker.worker.runner import empty_plan
from stoker.worker.worker import Worker

_EMPTY_STEP = b""


def link_stages(mesh: Mesh, store: joining.StoreAddress) -> list[zmq.Socket]:
    """Every rank calls it. One in the last stage gets a socket to each of its lane's others."""
    place, sockets, address = mesh.place, [], ""
    if not place.is_last_stage:
        sockets.append(_socket(zmq.PULL))
        is_one_host = isinstance(store, str)
        host = joining.own_host(store)
        sockets[0].bind(f"ipc://{store}{place.rank}" if is_one_host else f"tcp://{host}:*")
        address = sockets[0].getsockopt_string(zmq.LAST_ENDPOINT)
    addresses, width = exchange(mesh.everyone, address, str), place.layout.tp_size
    for address in addresses[place.rank + width :: width] if place.is_last_stage else ():
        sockets.append(_socket(zmq.PUSH))
        sockets[-1].connect(address)
    return sockets


def follow_lane(worker: Worker, steps: zmq.Socket) -> None:
    """The part of a rank in an earlier stage. It never returns."""
    while True:
        if (message := steps.recv()) == _EMPTY_STEP:
            _stand_by(worker)
        else:
            worker.follow(messages.read_work(messages.decode_work(message)))


class LaneDriver(Driver):
    def __init__(self, worker: Worker, mesh: Mesh, sockets: list[zmq.Socket]) -> None:
        super().__init__(worker, self._send_to_all if sockets else None)
        self._peers, self._sockets = mesh.peers, sockets
        self._has_step = self._has_run = False  # In this turn.

    def take_turn(self, step: Callable[[], Deltas]) -> Deltas:
        """`step` is the loop's, which may launch a plan and then may collect one."""
        self._has_step = self._has_run = False
        deltas = step()
        if not self._has_run:
            self._run_together(is_collecting=False)
        return deltas

    def launch(self, plan: Plan) -> None:
        self._announce(plan)
        self._has_step = True

    def collect(self) -> StepOutput:
        self._run_together(is_collecting=True)
        return self._take_output()

    def close(self) -> None:
        for socket in self._sockets:
            socket.close()
        super().close()

    def _run_together(self, is_collecting: bool) -> None:
        if not self._has_step:
            self._send_to_all(_EMPTY_STEP)
            self._backlog.append(empty_plan())
        count, self._has_run = self._num_due(is_collecting), True
        if self._is_pipeline:
            count = int(self._peers.all_gather(torch.tensor([count])).max())
        self._work_off(count)

    def _run(self, plan: Plan) -> None:
        if len(plan.slots):
            super()._run(plan)
        else:
            _stand_by(self.worker)

    def _send_to_all(self, message: bytes) -> None:
        for socket in self._sockets:
            socket.send(message)


def _stand_by(worker: Worker) -> None:
    assert isinstance(worker.runner, LaneRunner)
    with worker.on_device():
        worker.runner.stand_by()


def _socket(kind: int) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    for option in (zmq.RCVHWM, zmq.SNDHWM, zmq.LINGER):
        socket.setsockopt(option, 0)
    return socket
