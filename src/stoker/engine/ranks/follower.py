"""A rank other than the leader: `python -m ... ADDRESS RANK SEAT... TIMEOUT`."""

import contextlib
import gc
import logging
import os
import shutil
import sys
import threading
from queue import SimpleQueue
from time import monotonic, sleep

import msgspec
import psutil
import zmq

from stoker.core.errors import StokerError
from stoker.core.layout import Place
from stoker.core.logs import show_logs
from stoker.engine.children import exit_with_parent
from stoker.engine.ranks import hearing, messages
from stoker.engine.ranks.launchers import layout_of
from stoker.engine.ranks.messages import BEAT_SECONDS, Beat, End, Start

logger = logging.getLogger("stoker.engine.ranks.follower")  # __name__ is "__main__".

_GRACE_SECONDS = 0.5  # If another rank's loss caused an error here, the leader hears of that first.


class _Link:
    """Keeps in touch with the leader, and ends the process when the leader ends or falls silent."""

    def __init__(
        self, address: str, rank: int, timeout_seconds: float, is_leaders_child: bool
    ) -> None:
        self.rank, self._timeout_seconds = rank, timeout_seconds
        self._leader = psutil.Process(os.getppid()) if is_leaders_child else None
        self.is_ready = False
        self.error: str | None = None
        self.starts: SimpleQueue[Start] = SimpleQueue()
        socket = hearing.connect(address, str(rank))
        threading.Thread(target=self._run, args=(socket,), daemon=True).start()

    def _run(self, socket: zmq.Socket) -> None:
        beat_due = 0.0
        for message in hearing.news(socket, self._timeout_seconds):
            if isinstance(message, End):
                if message is hearing.SILENCE:
                    logger.error("Rank %d ends. %s", self.rank, message.error)
                    self._end_leader()
                os._exit(bool(message.error))
            elif message is not None:
                self.starts.put(message)
            elif monotonic() >= beat_due:
                beat_due = monotonic() + BEAT_SECONDS
                failure = End(f"Rank {self.rank} failed: {self.error}")
                own = failure if self.error else Beat(self.is_ready)
                socket.send(msgspec.msgpack.encode(own))

    def _end_leader(self) -> None:
        """A leader that has hung cannot end itself. One inside a user's script is left alone."""
        with contextlib.suppress(psutil.Error):
            if self._leader and "stoker.engine.process" in self._leader.cmdline():
                self._leader.kill()
                sleep(_GRACE_SECONDS)  # For `_tidy`.


def _follow(link: _Link, seat: list[int]) -> None:
    from stoker.engine.ranks import joining
    from stoker.engine.ranks.couriers import follow_with_courier
    from stoker.engine.ranks.lane_stages import LaneDriver, follow_lane, link_stages
    from stoker.engine.ranks.lanes import serve_lane
    from stoker.engine.startup import engine_for
    from stoker.parallel.share import RankShare
    from stoker.worker.startup import load_worker

    link.is_ready = True
    start = link.starts.get()
    work, config = hearing.connect(start.work_address, str(link.rank)), start.config
    device = joining.device_at(joining.Seat(*seat), config)
    store = joining.reach_store(start.store)
    work.send(b"")
    place = Place(layout_of(config), link.rank)
    mesh = joining.join(place, device, store, start.store, check=lambda: None)
    worker = load_worker(config, share=RankShare(mesh))
    stages = link_stages(mesh, start.store) if place.layout.attention_dp else []
    gc.freeze()
    work.send(b"")
    if place.layout.attention_dp:
        if not place.is_last_stage:
            follow_lane(worker, stages[0])
        driver = LaneDriver(worker, mesh, stages)
        serve_lane(engine_for(driver, worker, config), driver, work)
    if config.server_role:
        follow_with_courier(worker, config, work)
    while True:
        worker.follow(messages.read_work(messages.decode_work(work.recv())))


def _tidy(address: str) -> None:
    if address.startswith("ipc://"):  # A leader that was killed has left its folder behind.
        shutil.rmtree(os.path.dirname(address.removeprefix("ipc://")), ignore_errors=True)


def _main() -> None:
    address, rank, *seat, timeout_seconds = sys.argv[1:]
    exit_with_parent(lambda: _tidy(address))
    show_logs(logging.ERROR)  # The leader says all that the others would.
    is_leaders_child = rank == seat[1]  # Its index among its parent's ranks.
    link = _Link(address, int(rank), float(timeout_seconds), is_leaders_child)
    try:
        _follow(link, list(map(int, seat)))
    except StokerError as error:
        link.error = str(error)
    except BaseException as error:
        sleep(_GRACE_SECONDS)
        logger.exception("Rank %s has failed.", rank)
        link.error = str(error) or type(error).__name__
    threading.Event().wait()


if __name__ == "__main__":
    _main()
