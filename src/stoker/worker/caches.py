"""What each layer keeps between steps: pages, a window's pages, or a state.

`scheduler.twins` says how the last two are shared out.
"""

import logging
import math

import torch
from msgspec import structs

from stoker.core.config import KvCacheConfig
from stoker.core.errors import ConfigError
from stoker.core.status import Capacity, Windows
from stoker.ops.kv_cache import cache_shape, token_bytes
from stoker.ops.operands import Attention, DeltaRule
from stoker.worker.memory import describe_bytes

logger = logging.getLogger(__name__)

_HISTORY_BYTES = 4  # For each token, whatever the layers keep.
_MAX_GROWTH = 16  # Of the number of pages, when windows give theirs back.
# Windowed layers give up this share of their memory even if their windows could then not all be
# full. Short sequences lose that much room. From this ratio of bytes on, long ones gain half.
_TRADED_SHARE, _LEAST_TRADING_RATIO = 0.25, 2
_STATES_SHARE = 0.5  # The most of a cache's memory that states take.


def narrow_window(attention: Attention, config: KvCacheConfig, index: int, context: int) -> None:
    """Applies a user's window to layer `index`, unless the layer's own is as narrow."""
    if (donor := attention.donor) is not None:
        attention.window, attention.num_pinned = donor.window, donor.num_pinned
        attention.outer_chunk = donor.outer_chunk
    elif config.max_attention_window and attention.num_parts:
        size = config.max_attention_window[index % len(config.max_attention_window)]
        if size >= min(attention.window or context, context):
            return
        attention.outer_chunk = attention.chunk
        attention.num_pinned = config.sink_token_length or 0
        attention.window = size - attention.num_pinned


def state_bytes(layer: Attention, dtype: torch.dtype) -> int:
    """For one sequence."""
    if not isinstance(layer, DeltaRule):
        return 0
    states, recent = layer.state_shapes
    return math.prod(states) * 4 + math.prod(recent) * dtype.itemsize


def with_window_pool(
    capacity: Capacity,
    size: int,
    num_pinned: int,
    windowed_bytes: int,
    other_bytes: int,
    may_trade: bool = True,
) -> Capacity:
    """The same memory in two pools, where that pays. Bytes are those of one token."""
    num_pages, other_bytes = capacity.num_pages, other_bytes + _HISTORY_BYTES
    each = capacity.most_window_pages(size, num_pinned)
    step = capacity.max_num_tokens // capacity.page_size + 1
    # Enough for every slot. An eighth more holds the ends of idle prefixes.
    count = capacity.max_batch_size * each + step + num_pages // 8
    if may_trade and windowed_bytes >= _LEAST_TRADING_RATIO * other_bytes:
        for_most_growth = -(-num_pages * (_MAX_GROWTH - 1) * other_bytes // windowed_bytes)
        fewer = num_pages - min(int(num_pages * _TRADED_SHARE), for_most_growth)
        count = min(count, max(fewer, each + step))
    if count >= num_pages:
        return capacity
    more = (num_pages - count) * windowed_bytes // other_bytes
    return structs.replace(
        capacity,
        num_pages=min(num_pages + more, num_pages * _MAX_GROWTH),
        windows=Windows(num_pages=count, size=size, num_pinned=num_pinned),
    )


def with_states_for_drafts(capacity: Capacity) -> Capacity:
    """Each drafted token takes the place of a snapshot. A state follows one path, so no trees."""
    if not (capacity.num_snapshots and (drafting := capacity.drafting)):
        return capacity
    count = min(drafting.max_step_tokens, capacity.num_snapshots // 2)
    drafting = structs.replace(drafting, max_step_tokens=count, max_size=drafting.max_depth)
    return structs.replace(
        capacity, num_snapshots=capacity.num_snapshots - count, drafting=drafting
    )


class Caches:
    """Every layer's, with the dtype of each."""

    def __init__(self, dtypes: dict[Attention, torch.dtype], dtype: torch.dtype) -> None:
        self._dtypes, self._dtype = dtypes, dtype
        self._recurrent = [layer for layer in dtypes if isinstance(layer, DeltaRule)]
        self.token_bytes = sum(token_bytes(*each) for each in dtypes.items())
        self.state_bytes = sum(state_bytes(layer, dtype) for layer in dtypes)

    @property
    def size_bytes(self) -> int:
        tensors = [layer.cache for layer in self._dtypes if layer.donor is None]
        tensors += [
            x for each in self._recurrent for x in (each.states, each.recent) if x is not None
        ]
        return sum(x.nbytes for x in tensors)

    def fit_states(self, budget_bytes: int, max_batch_size: int, drafts: bool) -> tuple[int, int]:
        """How many sequences can run, and how many more states there is room for beside them."""
        count, num_uses = int(budget_bytes * _STATES_SHARE) // max(self.state_bytes, 1), 1 + drafts
        if count <= num_uses:
            raise ConfigError(
                f"A sequence's state takes {describe_bytes(self.state_bytes)}, and the cache has "
                f"only {describe_bytes(budget_bytes)}. Free some memory, or raise "
                "--free-gpu-memory-fraction."
            )
        num_slots = min(max_batch_size, count * 3 // 4, count - num_uses)
        if num_slots < max_batch_size:
            logger.info(
                "At most %d sequences run at once, since the state of each takes %s.",
                *(num_slots, describe_bytes(self.state_bytes)),
            )
        return num_slots, min(count - num_slots, num_uses * (2 * num_slots + 16))

    def give_back_windows(
        self, capacity: Capacity, layers: list[Attention], may_trade: bool
    ) -> Capacity:
        """May give these layers fewer pages, and the other layers what is saved."""
        layers = [x for x in layers if x.window and x.window + x.num_pinned < capacity.max_seq_len]
        if not layers or capacity.num_snapshots:
            return capacity
        size, pinned = max(x.window or 0 for x in layers), max(x.num_pinned for x in layers)
        windowed = sum(token_bytes(layer, self._dtypes[layer]) for layer in layers)
        capacity = with_window_pool(
            capacity, size, pinned, windowed, self.token_bytes - windowed, may_trade
        )
        for layer in layers:
            layer.gives_back_pages = capacity.windows is not None
        return capacity

    def allocate(self, capacity: Capacity, device: torch.device) -> None:
        for layer, dtype in self._dtypes.items():
            pool = capacity.windows if layer.gives_back_pages and capacity.windows else capacity
            shape = cache_shape(layer, pool.num_pages, capacity.page_size, dtype)
            layer.cache = (
                layer.donor.cache if layer.donor else torch.empty(shape, dtype=dtype, device=device)
            )
        num_rows = capacity.num_states
        for layer in self._recurrent:
            states, recent = layer.state_shapes
            layer.states = torch.empty(num_rows, *states, device=device)
            layer.recent = torch.empty(num_rows, *recent, dtype=self._dtype, device=device)
