"""Copies a stored tensor out of its mapped file, so that the file may change while a model runs."""

import torch
from torch import Tensor

_PIECE_BYTES = 2**25


def copy_to(device: torch.device, stored: Tensor) -> Tensor:
    if device.type != "cuda" or stored.nbytes < _PIECE_BYTES // 8 or not stored.is_contiguous():
        return stored.to(device, copy=True)
    # The driver would map and stage the file's pages on one thread. Pinning uses them all.
    copy = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    targets, pieces = (x.view(-1).view(torch.uint8).split(_PIECE_BYTES) for x in (copy, stored))
    for target, piece in zip(targets, pieces, strict=True):
        target.copy_(piece.pin_memory())
    return copy
