"""What drafting costs on a device, in the terms that the scheduler weighs it in."""

from typing import NamedTuple

import torch

from stoker.core.status import Drafting
from stoker.worker.drafters.base import Drafter


class _Device(NamedTuple):
    max_step_tokens: int
    rows_per_step_time: int
    # What else takes time, as the bytes of weights that could have been read meanwhile.
    layer_bytes: float  # A layer's small ops.
    waiting_bytes: float  # The wait for the host between two rounds.
    level_bytes: float  # The host's part of one level of a draft.
    context_bytes: float  # For a token of context in a layer, more than a plain row takes.


_DEVICES = {
    "cuda": _Device(256, 160, 35e6, 1e9, 1e8, 5e3),
    "cpu": _Device(64, 16, 17e6, 0, 0, 0),
}


def describe_drafting(drafter: Drafter, target_bytes: int, device: torch.device) -> Drafting:
    costs = _DEVICES[device.type]
    step_bytes = target_bytes + drafter.num_target_layers * costs.layer_bytes
    level_bytes = drafter.bytes_per_depth + drafter.layers_per_depth * costs.layer_bytes
    return Drafting(
        max_depth=drafter.max_depth,
        max_size=drafter.max_size,
        max_step_tokens=costs.max_step_tokens,
        cost=level_bytes and (level_bytes + costs.level_bytes) / step_bytes,
        context_cost=drafter.num_target_layers * costs.context_bytes / step_bytes,
        waiting_cost=costs.waiting_bytes / step_bytes,
        rows_per_step_time=costs.rows_per_step_time,
    )
