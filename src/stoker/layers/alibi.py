"""ALiBi: in place of position embeddings, each head's scores fall with distance."""

import torch
from torch import Tensor


def alibi_slopes(num_heads: int, device: torch.device) -> Tensor:
    """Heads past a power of two take every other slope of the next power."""
    whole = 1 << (num_heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (num_heads - whole), 2)]
    return 2 ** (-4 / whole * torch.tensor(steps, dtype=torch.float32, device=device))
