"""How every process but the leader's hears from it, and learns that it has ended or is lost."""

from collections.abc import Iterator
from time import monotonic

import msgspec
import zmq

from stoker.engine.ranks.messages import JOIN_SECONDS, START_UP_PATIENCE, Beat, End, Start, Watch

SILENCE = End("The leader does not answer.")


def connect(address: str, name: str) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.setsockopt(zmq.ROUTING_ID, name.encode())
    for option in (zmq.RCVHWM, zmq.SNDHWM, zmq.LINGER):
        socket.setsockopt(option, 0)
    socket.connect(address)
    return socket


def news(socket: zmq.Socket, timeout_seconds: float) -> Iterator[Start | End | None]:
    """It yields many times a second, if only None."""
    deadline = monotonic() + JOIN_SECONDS
    while True:
        socket.poll(50)
        now = monotonic()  # Before reading, in case it is this process that has been held up.
        while socket.poll(0):
            message = msgspec.msgpack.decode(socket.recv(), type=Watch)
            if isinstance(message, Beat):
                patience = 1 if message.is_ready else START_UP_PATIENCE
                deadline = monotonic() + timeout_seconds * patience
            else:
                yield message
        yield SILENCE if now > deadline else None
