"""The ops that a CPU runs."""

import torch

from stoker.ops.reference import ReferenceOps


def default_dtype() -> torch.dtype:
    """What `dtype="auto"` means on this CPU."""
    return torch.float32


class CpuOps(ReferenceOps):
    pass
