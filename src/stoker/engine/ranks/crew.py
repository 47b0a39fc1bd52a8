"""The leader's hold on its followers. When one rank is lost, all end.

A rank is lost when its process exits, when it reports an error, when it falls silent, or when a
step takes far too long. Nothing here imports PyTorch, so followers start while the leader does.
"""

import math
import threading
from collections.abc import Callable
from time import monotonic, sleep

import msgspec
import zmq

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, EngineError
from stoker.core.layout import Layout
from stoker.engine import wire
from stoker.engine.children import describe_exit, stop_children
from stoker.engine.ranks import launchers
from stoker.engine.ranks.messages import (
    BEAT_SECONDS,
    JOIN_SECONDS,
    START_UP_PATIENCE,
    Beat,
    End,
    Start,
    Watch,
)

_SENDING_SECONDS = 0.1  # For ZeroMQ's own thread.


class Crew:
    def __init__(
        self, config: EngineConfig, layout: Layout, on_failure: Callable[[str], None]
    ) -> None:
        """`on_failure` is called at most once, on another thread."""
        self.launch = launchers.find_launch(config, layout)
        self.host = launchers.resolved(self.launch.address)[0] if self.launch.address else None
        self.has_started = False
        self.step_deadline = math.inf  # The loop sets it while it waits for other ranks.
        self.cleanups: list[Callable[[], None]] = []  # They free a thread that waits for a rank.
        self._names = {str(rank).encode(): rank for rank in range(1, layout.world_size)}
        others = range(len(self.launch.ranks), layout.world_size, len(self.launch.ranks))
        self._audience = [*self._names, *(f"host {first}".encode() for first in others)]
        self._timeout_seconds, self._on_failure = config.rank_timeout_seconds, on_failure
        self._failure: str | None = None
        self._start: Start | None = None
        self._ready: set[int] = set()
        self._has_ended, self._is_closing = threading.Event(), False
        self._context = zmq.Context()
        self._folder = None if self.host else wire.private_folder()
        self.folder = self._folder.name if self._folder else ""
        try:
            self._watch, address = self._listen("watch", self.launch.address)
            self._work, self.work_address = self._listen("work", None)
        except ConfigError:
            self._context.destroy(0)
            raise
        self._children = launchers.start_followers(self.launch, address, self._timeout_seconds)
        self._thread = threading.Thread(target=self._keep_watch, name="stoker-ranks", daemon=True)
        self._thread.start()

    def muster(self, start: Start) -> None:
        """Returns once every follower is about to join the groups."""
        while len(self._ready) < len(self._names) and not self._has_ended.wait(0.02):
            pass
        self._start = start
        for _ in self._names:
            self.receive()  # Until a follower has spoken on a socket, it cannot be addressed there.

    def send(self, data: bytes, rank: int | None = None) -> None:
        for name in self._names if rank is None else [str(rank).encode()]:
            self._work.send_multipart([name, data])

    def has_message(self) -> bool:
        self.check()
        return bool(self._work.poll(0))

    def receive(self) -> tuple[int, bytes]:
        while not self._work.poll(round(BEAT_SECONDS * 1e3)):
            self.check()
        name, data = self._work.recv_multipart()
        return self._names[name], data

    def check(self) -> None:
        if self._failure is not None:
            raise EngineError(self._failure)

    def explain(self) -> None:
        """After an error that a lost rank may have caused: raises that cause, if there is one."""
        self._has_ended.wait(1)
        self.check()

    def close(self, error: str | None = None) -> None:
        self._failure, self._is_closing = self._failure or error, True
        self._thread.join()
        self._context.destroy(200)

    def dismiss(self) -> None:
        """From any thread, as the process exits. Its own ranks notice, but other hosts cannot."""
        if self.host is not None:
            self._is_closing = True
            self._has_ended.wait(1)
            sleep(_SENDING_SECONDS)

    def _listen(self, name: str, at: tuple[str, int] | None) -> tuple[zmq.Socket, str]:
        socket = self._context.socket(zmq.ROUTER)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.RCVHWM, 0)
        address = f"ipc://{self.folder}/{name}"
        if self.host is not None:
            address = f"tcp://{self.host}:{at[1] if at else '*'}"
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise ConfigError(
                f"The leader cannot listen at {address}: {error.strerror}. Check --leader-address."
            ) from None
        return socket, socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _keep_watch(self) -> None:
        heard = dict.fromkeys(self._names.values(), monotonic() + JOIN_SECONDS)
        failure, beat_due = None, 0.0
        while failure is None and not self._is_closing:
            self._watch.poll(50)
            now = monotonic()  # Before reading, in case it is this process that has been held up.
            failure = self._hear(heard) or self._look_for_loss(heard, now)
            if self._start is not None:
                self._tell(self._start)
                self._start = None
            if now >= beat_due:
                self._tell(Beat(self.has_started))
                beat_due = now + BEAT_SECONDS
        self._failure = self._failure or failure
        self._tell(End(self._failure))
        self._has_ended.set()
        stop_children(list(self._children.values()), timeout=0.2 if failure else 2)
        if self._folder is not None:
            self._folder.cleanup()
        if failure is not None and not self._is_closing:
            self._on_failure(failure)
            for cleanup in self.cleanups:
                cleanup()

    def _tell(self, message: Watch) -> None:
        for name in self._audience:
            self._watch.send_multipart([name, msgspec.msgpack.encode(message)])

    def _hear(self, heard: dict[int, float]) -> str | None:
        while self._watch.poll(0):
            name, *parts = self._watch.recv_multipart()
            try:
                message = msgspec.msgpack.decode(parts[0], type=Watch)
            except msgspec.DecodeError:
                continue
            if isinstance(message, End) and name in self._audience:
                return message.error
            if isinstance(message, Beat) and (rank := self._names.get(name)):
                heard[rank] = monotonic()
                if message.is_ready:
                    self._ready.add(rank)
        return None

    def _look_for_loss(self, heard: dict[int, float], now: float) -> str | None:
        for rank, child in self._children.items():
            if (status := child.poll()) is not None:
                return f"Rank {rank} {describe_exit(status)}."
        patience = self._timeout_seconds * (1 if self.has_started else START_UP_PATIENCE)
        for rank, time in heard.items():
            if now - time > patience:
                state = f"been silent for {patience:g} s" if rank in self._ready else "not started"
                return f"Rank {rank} has {state}."
        if now > self.step_deadline:
            return "A step is stuck: some rank has not finished its part."
        return None
