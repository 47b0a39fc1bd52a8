"""What drafting costs on a device, in the terms that the scheduler weighs it in."""

from typing import NamedTuple

import torch

from stoker.core.status import Drafting
from stoker.ops.operands import Attention, LatentAttention
from stoker.worker.caches import state_bytes
from stoker.worker.drafters.base import Drafter


class _Device(NamedTuple):
    max_step_tokens: int
    rows_per_step_time: int
    # What else takes time, as the bytes of weights that could have been read meanwhile.
    layer_bytes: float  # A layer's small ops.
    waiting_bytes: float  # The wait for the host between two rounds.
    level_bytes: float  # The host's part of one level of a draft.
    context_bytes: float  # For a token of context in a layer, more than a plain row takes.
    latent_context_bytes: float  # Latent attention does not split a long context among SMs.


_DEVICES = {
    "cuda": _Device(256, 160, 35e6, 1e9, 1e8, 5e3, 4e4),
    "cpu": _Device(64, 12, 17e6, 0, 0, 1.5e4, 1.5e4),
}


def describe_drafting(
    drafter: Drafter, target_bytes: int, layers: list[Attention], device: torch.device
) -> Drafting:
    """`layers` are those of the target's that this rank holds."""
    costs = _DEVICES[device.type]
    step_bytes = target_bytes + drafter.num_target_layers * costs.layer_bytes
    level_bytes = drafter.bytes_per_depth + drafter.layers_per_depth * costs.layer_bytes
    context_bytes = sum(_context_bytes(layer, costs) for layer in layers)
    context_bytes *= drafter.num_target_layers / len(layers)
    catch_up_cost = 0.0
    if drafter.catches_up:  # After a hit it has two tokens to take, which read its context too.
        context_bytes += sum(_context_bytes(layer, costs) for layer in drafter.attention_layers)
        catch_up_cost = drafter.bytes_per_depth / target_bytes / costs.rows_per_step_time
    # Each drafted token writes a state of its own.
    states_cost = sum(state_bytes(layer, torch.float32) for layer in layers) / step_bytes
    return Drafting(
        max_depth=drafter.max_depth,
        max_size=drafter.max_size,
        max_step_tokens=costs.max_step_tokens,
        cost=states_cost + (level_bytes and (level_bytes + costs.level_bytes) / step_bytes),
        context_cost=context_bytes / step_bytes,
        catch_up_cost=catch_up_cost,
        waiting_cost=costs.waiting_bytes / step_bytes,
        rows_per_step_time=costs.rows_per_step_time,
    )


def _context_bytes(layer: Attention, costs: _Device) -> float:
    if isinstance(layer, LatentAttention):
        return costs.latent_context_bytes
    return costs.context_bytes if layer.num_parts else 0
