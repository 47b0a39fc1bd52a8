"""Static FP8 scales, from a short built-in text that passes through each block as it loads."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.layers.block import Block
from stoker.layers.decoder import Embedding, Family
from stoker.ops.fp8 import real_values, scale_for
from stoker.ops.operands import FP8, Activations, Batch, Linear, SlotTables
from stoker.ops.reference import ReferenceOps

_MAX_TOKENS = 768
ROW_LENGTH = 192  # Several rows, because the largest activations come at a sequence's start.
# Real inputs will pass the largest seen here. FP8 is a float, so spare range costs no precision.
_HEADROOM = 2.0


def calibration_ids(folder: Path, vocab_size: int) -> list[int]:
    """The text as the model's own tokens, or random ones when it comes without a tokenizer."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        return np.random.default_rng(0).integers(vocab_size, size=_MAX_TOKENS).tolist()
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"{path} is damaged ({error}). Download it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = Path(__file__).with_name("calibration.txt").read_text("utf-8")
    return [i for i in tokenizer.encode(text).ids if i < vocab_size][:_MAX_TOKENS]


class _ObservingOps(ReferenceOps):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.input_amax: dict[Linear, Tensor] = {}

    def linear(self, x: Activations, linear: Linear) -> Activations:
        self.input_amax[linear] = real_values(x).abs().amax() * _HEADROOM
        return super().linear(x, linear)


class Calibration:
    """Carries the text's hidden states from one block to the next."""

    def __init__(self, ids: list[int], family: Family, embedding: Embedding) -> None:
        device = embedding.tokens.device
        self._ops = _ObservingOps(device, embedding.tokens.dtype)
        length = min(ROW_LENGTH, family.max_seq_len)
        index = torch.arange(len(ids), device=device)
        rows = [(row, 0, len(part)) for row, part in enumerate(index.split(length))]
        one_page_each, unused = index[: len(rows), None], torch.empty(0)
        self._batch = Batch(
            self._ops,
            torch.tensor(ids, device=device),
            slots=index // length,
            positions=index % length,
            tables=SlotTables(one_page_each, unused, unused, unused),
            attention_work=rows,
        )
        self._cache_shape = (2, len(rows), family.heads.num_kv, length, family.heads.dim)
        self._state: tuple[Tensor | None, Tensor] = (None, embedding(self._batch))
        self.fp8_cache_error = 0.0  # The most that an FP8 cache has changed a layer's attention.

    def observe(self, block: Block) -> dict[Linear, Tensor]:
        """The range that each linear layer's input needs. Also fills in missing KV scales."""
        attention = block.attention
        attention.cache = torch.zeros(self._cache_shape, device=self._ops.device)
        self._ops.input_amax = {}
        exact, residual = block.attend(*self._state, self._batch)
        if attention.kv_scales is None:
            key, value = scale_for(attention.cache.flatten(1).abs().amax(1) * _HEADROOM).tolist()
            attention.kv_scales = key, value
        attention.cache = attention.cache.to(FP8)
        rounded, _ = block.attend(*self._state, self._batch)
        attention.cache = torch.empty(0)
        error = (real_values(rounded) - real_values(exact)).norm() / real_values(exact).norm()
        self.fp8_cache_error = max(self.fp8_cache_error, float(error))
        self._state = block.finish(exact, residual, self._ops)
        return self._ops.input_amax
