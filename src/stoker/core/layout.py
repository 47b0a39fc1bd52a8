"""How a model is divided among ranks. A rank is one process on one device.

Ranks come in *stages* of `tp_size`. A stage holds a run of layers, and each of its ranks a slice of
those. Rank 0, the *leader*, is in the last stage: it samples, so the loop runs beside it.
"""

from msgspec import Struct

MAX_RANKS = 1024


class Layout(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Engines store these, so a field's name and meaning are fixed."""

    tp_size: int = 1
    pp_size: int = 1
    ep_size: int = 1  # A stage's ranks hold so many different sets of experts.
    attention_dp: bool = False  # Only experts are divided, and each rank has its own sequences.

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def moe_tp_size(self) -> int:
        """The ranks that share each expert."""
        return self.tp_size // self.ep_size

    @property
    def num_lanes(self) -> int:
        """Loops, each with its own sequences and KV cache."""
        return self.tp_size if self.attention_dp else 1

    @property
    def can_exist(self) -> bool:
        sizes = self.tp_size, self.pp_size, self.ep_size
        return min(sizes) >= 1 and self.world_size <= MAX_RANKS and self.tp_size % self.ep_size == 0

    def __str__(self) -> str:
        sizes = {"tp": self.tp_size, "pp": self.pp_size, "ep": self.ep_size}
        flags = [f"--{name}-size {size}" for name, size in sizes.items() if size > 1]
        return " ".join(flags + ["--enable-attention-dp"] * self.attention_dp) or "--tp-size 1"


class Place(Struct, frozen=True):
    """One rank's part in a layout."""

    layout: Layout = Layout()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.layout.pp_size - 1 - self.rank // self.layout.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.layout.tp_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp_size - 1

    def layers(self, num_layers: int) -> range:
        """Spare layers go to the first stages, since the last also has the head."""
        return even_part(num_layers, self.layout.pp_size, self.stage)


def even_part(count: int, num_parts: int, index: int) -> range:
    """The first parts are the longer ones."""
    size, spare = divmod(count, num_parts)
    start = index * size + min(index, spare)
    return range(start, start + size + (index < spare))
