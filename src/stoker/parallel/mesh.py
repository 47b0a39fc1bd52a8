"""The groups that one rank belongs to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist

from stoker.core.layout import Place
from stoker.parallel.groups import Check, GlooGroup, Group, NcclGroup

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    place: Place
    device: torch.device
    everyone: Group  # On the host, for agreements.
    stage: Group
    peers: Group  # Its stage again, on the host. Only lanes need it.
    before: Group | None = None  # With its like in the stage before, which is the first of the two.
    after: Group | None = None
    num_sharers: int = 1  # The ranks on its device.
    neighbours: GlooGroup | None = None  # Its stage, if that is several GPUs of one host.

    @classmethod
    def alone(cls, place: Place, device: torch.device) -> "Mesh":
        """With no other rank running. Its results are wrong, and its times exclude all exchange."""
        before = None if place.is_first_stage else Group(1, 2)
        after = None if place.is_last_stage else Group(0, 2)
        stage = Group(place.tp_rank, place.layout.tp_size)
        return cls(place, device, Group(0, 1), stage, Group(0, 1), before, after)

    @classmethod
    def connect(
        cls, place: Place, device: torch.device, store: dist.Store, host: str, check: Check
    ) -> "Mesh":
        """Every rank calls it. `host` is the address at which the others reach this one."""
        layout, rank = place.layout, place.rank
        everyone = GlooGroup(dist.PrefixStore("all", store), rank, layout.world_size, host, check)
        card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        seats = exchange(everyone, (host, card), tuple[str, str])
        if len({bool(card) for _, card in seats}) > 1:
            raise RuntimeError("Some ranks have a GPU and others have none")
        uses_nccl = bool(card) and len(set(seats)) == len(seats)  # NCCL cannot share a card.

        def group(name: str, index: int, size: int) -> Group:
            own_store = dist.PrefixStore(name, store)
            if size == 1:
                return Group(0, 1)
            if uses_nccl:
                return NcclGroup(own_store, index, size)
            return GlooGroup(own_store, index, size, host, check)

        first = rank - place.tp_rank
        stage = group(f"stage {place.stage}", place.tp_rank, layout.tp_size)
        before = None if place.is_first_stage else group(f"into {rank}", 1, 2)
        after = None if place.is_last_stage else group(f"into {rank - layout.tp_size}", 0, 2)
        is_one_host = all(at == host for at, _ in seats[first : first + layout.tp_size])
        neighbours = None
        if card and is_one_host and layout.tp_size > 1:
            own_store = dist.PrefixStore(f"neighbours {place.stage}", store)
            neighbours = GlooGroup(own_store, place.tp_rank, layout.tp_size, host, check)
        peers = Group(0, 1)
        if layout.attention_dp:
            own_store = dist.PrefixStore(f"peers {place.stage}", store)
            peers = GlooGroup(own_store, place.tp_rank, layout.tp_size, host, check)
        num_sharers = seats.count(seats[rank])
        return cls(place, device, everyone, stage, peers, before, after, num_sharers, neighbours)

    def close(self) -> None:
        for group in (self.stage, self.before, self.after):
            if group is not None:
                group.close()


def exchange(group: Group, value: T, kind: type[T] | Callable[..., T]) -> list[T]:
    """Every rank's `value`."""
    data = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8)
    sizes = group.all_gather(torch.tensor([len(data)])).flatten().tolist()
    gathered = group.all_gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data))))
    return [
        msgspec.msgpack.decode(row[:size].numpy().tobytes(), type=kind)
        for row, size in zip(gathered, sizes, strict=True)
    ]
