"""What drafting costs on a device, in the terms that the scheduler weighs it in."""

import torch

from stoker.core.status import Drafting
from stoker.worker.drafters.base import Drafter

# By device: drafts' tokens in a step, the rows that double a step's time, and the shares of a step
# that are lost by not overlapping and by launching one level of a draft.
_DEVICES = {"cuda": (256, 160, 0.1, 0.05), "cpu": (64, 16, 0.0, 0.0)}


def describe_drafting(drafter: Drafter, target_bytes: int, device: torch.device) -> Drafting:
    max_step_tokens, rows_per_step_time, waiting_cost, launch_cost = _DEVICES[device.type]
    return Drafting(
        max_depth=drafter.max_depth,
        max_size=drafter.max_size,
        max_step_tokens=max_step_tokens,
        cost=drafter.bytes_per_depth and drafter.bytes_per_depth / target_bytes + launch_cost,
        waiting_cost=waiting_cost,
        rows_per_step_time=rows_per_step_time,
    )
