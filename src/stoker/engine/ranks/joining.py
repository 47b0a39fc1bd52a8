"""Each rank's way from its place in the layout to its device and its groups."""

import os
import socket
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.layout import Place
from stoker.parallel.groups import CONNECTING_TIMEOUT, Check
from stoker.parallel.mesh import Mesh
from stoker.worker.device import choose_device

_LOOPBACK = "127.0.0.1"
StoreAddress = str | tuple[str, int]


class Seat(NamedTuple):
    on_host: int  # A rank's index among its host's.
    in_run: int  # And among those that one process has started.
    run_length: int


def device_at(seat: Seat, config: EngineConfig) -> torch.device:
    device, ids = choose_device(config.device), config.gpu_device_ids
    if device.type == "cpu" and ids is None:
        return device
    first, num_gpus = int(config.device.partition(":")[2] or 0), torch.cuda.device_count()
    if ids is None and num_gpus == seat.run_length:  # A launcher may show each process its own.
        ids, seat = tuple(range(first, num_gpus)), seat._replace(on_host=seat.in_run)
    ids = tuple(range(first, num_gpus)) if ids is None else ids
    if (needed := seat.on_host - seat.in_run + seat.run_length) > len(ids):
        raise ConfigError(
            f"This host has {needed} ranks and {len(ids)} GPUs for them. Use a layout of "
            f"{len(ids)} ranks on each host, or name a GPU twice in --gpu-device-ids."
        )
    return choose_device(f"cuda:{ids[seat.on_host]}")


def open_store(host: str | None, folder: str) -> tuple[dist.Store, StoreAddress]:
    """The leader's side. Left to itself, PyTorch's store would listen on every interface."""
    if host is None:
        return reach_store(path := os.path.join(folder, "store")), path
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore(host, port, None, True, CONNECTING_TIMEOUT, **options), (host, port)  # type: ignore[arg-type]


def reach_store(address: StoreAddress) -> dist.Store:
    if not isinstance(address, str):
        return dist.TCPStore(*address, timeout=timedelta(seconds=60))
    return dist.FileStore(address, -1)


def join(
    place: Place, device: torch.device, store: dist.Store, address: StoreAddress, check: Check
) -> Mesh:
    host = own_host(address)
    if device.type == "cpu":
        return Mesh.connect(place, device, store, host, check)
    if host == _LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with torch.cuda.device(device):
        return Mesh.connect(place, device, store, host, check)


def own_host(address: StoreAddress) -> str:
    """At which other ranks reach this one."""
    if isinstance(address, str):
        return _LOOPBACK
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # It sends nothing.
        return probe.getsockname()[0]
