"""Where this process stands among those that torchrun, Slurm or mpirun has started.

Each runs the same command, and starts an equal run of ranks: one, or all of a host's.
"""

import os
import signal
import time
from dataclasses import dataclass
from socket import gethostbyname

import msgspec

from stoker.checkpoint.manifest import built_layout
from stoker.core.config import EngineConfig, split_address
from stoker.core.errors import ConfigError, EngineError
from stoker.core.layout import Layout
from stoker.engine.children import Child, describe_exit, start_child, stop_children
from stoker.engine.ranks.messages import JOIN_SECONDS, End

_DEFAULT_PORT = 29501
_EXIT_SECONDS = 5  # For a leader that has drained.
# By launcher: this process's index, their number, its index on its host, and the number there.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{x}" for x in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


@dataclass(frozen=True)
class Launch:
    ranks: range  # Those that this process starts.
    first_seat: int = 0  # The first one's index among its host's.
    address: tuple[str, int] | None = None  # The leader's, if other processes start ranks too.


def layout_of(config: EngineConfig) -> Layout:
    return config.layout(built_layout(config.model))


def find_launch(config: EngineConfig, layout: Layout) -> Launch:
    names = next((row for row in _VARIABLES if all(map(os.environ.get, row[:2]))), None)
    if names is None or layout.world_size == 1 or _number(names[1]) == 1:
        return Launch(range(layout.world_size))
    index, count = map(_number, names[:2])
    if layout.world_size % count or index >= count:
        raise ConfigError(
            f"{layout} has {layout.world_size} ranks, which process {index} of {count} "
            f"({names[0]}, {names[1]}) cannot share evenly. Start one for each host or each rank."
        )
    share, is_one_host = layout.world_size // count, os.environ.get(names[3]) == str(count)
    seat = _number(names[2]) if names[2] in os.environ else 0
    ranks = range(index * share, (index + 1) * share)
    return Launch(ranks, seat * share, _leader_address(config, is_one_host))


def start_followers(launch: Launch, address: str, timeout_seconds: float) -> dict[int, Child]:
    """By rank."""
    return {
        rank: start_child(
            "stoker.engine.ranks.follower",
            address,
            *map(str, (rank, launch.first_seat + index, index, len(launch.ranks), timeout_seconds)),
        )
        for index, rank in enumerate(launch.ranks)
        if rank
    }


def follow_if_launched(config: EngineConfig, drain_seconds: float | None = None) -> None:
    """In any process but a launcher's first: runs its ranks until the leader ends, and exits.

    With `drain_seconds`, they go on after SIGTERM, since the leader has requests to finish.
    """
    launch = find_launch(config, layout_of(config))
    if launch.address is None or 0 in launch.ranks:
        return
    from stoker.engine.ranks import hearing  # One process alone has no use for ZeroMQ.

    deadlines: list[float] = []
    if drain_seconds is not None:
        patience = drain_seconds + _EXIT_SECONDS
        signal.signal(signal.SIGTERM, lambda *_: deadlines.append(time.monotonic() + patience))
    address = "tcp://{}:{}".format(*launch.address)  # ZeroMQ looks the name up at each try.
    followers = start_followers(launch, address, config.rank_timeout_seconds)
    socket = hearing.connect(address, f"host {launch.ranks[0]}")
    try:
        # It listens for itself, since a rank that has hung cannot exit.
        for message in hearing.news(socket, config.rank_timeout_seconds):
            if isinstance(message, End):
                raise EngineError(message.error) if message.error else SystemExit(0)
            if deadlines and time.monotonic() > deadlines[0]:
                socket.send(msgspec.msgpack.encode(End(f"Rank {launch.ranks[0]} was stopped.")))
                time.sleep(0.5)  # Closing would drop it.
                raise SystemExit(0)
            for rank, child in followers.items():
                if status := child.poll():  # The leader answers by ending them all.
                    socket.send(
                        msgspec.msgpack.encode(End(f"Rank {rank} {describe_exit(status)}."))
                    )
    finally:
        socket.close()
        stop_children(list(followers.values()), timeout=1)


def resolved(address: tuple[str, int]) -> tuple[str, int]:
    """A pod's name appears in DNS only some time after the pod has started."""
    deadline = time.monotonic() + JOIN_SECONDS / 10
    while True:
        try:
            return gethostbyname(address[0]), address[1]
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(f"Cannot find the leader's host {address[0]}: {error}.") from None
            time.sleep(1)


def _leader_address(config: EngineConfig, is_one_host: bool) -> tuple[str, int]:
    if config.leader_address:
        return split_address(config.leader_address)
    # torchrun keeps MASTER_PORT for itself.
    port = _number("MASTER_PORT") + 1 if "MASTER_PORT" in os.environ else _DEFAULT_PORT
    if is_one_host:
        return "127.0.0.1", port
    if "MASTER_ADDR" not in os.environ:
        raise ConfigError(
            "Ranks on several hosts need --leader-address HOST:PORT, or MASTER_ADDR, to name the "
            "host of the first process."
        )
    return os.environ["MASTER_ADDR"], port


def _number(name: str) -> int:
    if not (text := os.environ[name]).isdecimal():
        raise ConfigError(f"The variable {name} must be a whole number, not {text!r}.")
    return int(text)
