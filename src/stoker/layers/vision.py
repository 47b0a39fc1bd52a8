"""An image encoder, and the place where its results enter a step.

Encoders run outside any graph, once for each image, so they are plain PyTorch in the model's dtype.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.images import Image
from stoker.core.plan import Ints
from stoker.layers.source import Source
from stoker.ops.operands import Batch


class Vision(ABC):
    max_tokens: int  # Of one image.
    step_width: int  # The activations that the encoder holds for each of them.

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        # For each token of the next step, once a worker has made them.
        self.features: Tensor | None = None  # [tokens, hidden]
        self.marks: Tensor | None = None  # [tokens, 4]: whether it is an image's, then its shifts

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """From [RGB, height, width], normalized, to [tokens, hidden]."""

    def places(self, image: Image) -> Ints:
        """[tokens, 3]: each one's position on each axis, counted from the image's start."""
        return np.repeat(np.arange(image.num_tokens, dtype=np.int32)[:, None], 3, 1)

    def overlay(self, embedded: Tensor, batch: Batch) -> Tensor:
        if self.features is None or self.marks is None:
            return embedded
        self.note_shifts(batch)
        count = len(embedded)
        return torch.where(self.marks[:count, :1] != 0, self.features[:count], embedded)

    def note_shifts(self, batch: Batch) -> None:
        if self.marks is not None:
            batch.carried["shifts"] = self.marks[: len(batch.token_ids), 1:]

    def _load(self, source: Source, name: str, *shape: int, bias: bool = True) -> None:
        self.weights[f"{name}.weight"] = source.tensor(f"{name}.weight", *shape)
        if bias:
            self.weights[f"{name}.bias"] = source.tensor(f"{name}.bias", shape[0])

    def _pair(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, *self._pair(name))
