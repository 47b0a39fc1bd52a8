"""Static scales, from a short built-in text that passes through each block as it loads."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.vocabulary import read_vocabulary, vocabulary_file
from stoker.core.schemes import KV_CACHE_RANGES
from stoker.layers.block import Block
from stoker.layers.decoder import Embedding, Family
from stoker.ops.fp8 import MIN_AMAX, real_values
from stoker.ops.kv_cache import CACHE_DTYPES, cache_shape
from stoker.ops.operands import Activations, Attention, Batch, Linear, SlotTables
from stoker.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)

State = tuple[Tensor | None, Tensor]  # What enters a block: a delta, and the residual.

_MAX_TOKENS = 768
ROW_LENGTH = 192  # Several rows, because the largest activations come at a sequence's start.
# Real inputs will pass the largest seen here. Spare range costs a float no precision.
HEADROOM = {"fp8": 2.0, "int8": 1.1, "nvfp4": 2.0}
# Models that keep their perplexity show up to 10%; pythia-14m, which loses it, shows 200%.
_HARMFUL_CACHE_ERROR = 0.3


def calibration_ids(folder: Path, vocab_size: int) -> list[int]:
    """The text as the model's own tokens, or random ones when it comes without a tokenizer."""
    path = vocabulary_file(folder)
    if path is None:
        return np.random.default_rng(0).integers(vocab_size, size=_MAX_TOKENS).tolist()
    tokenizer = read_vocabulary(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = Path(__file__).with_name("calibration.txt").read_text("utf-8")
    return [i for i in tokenizer.encode(text).ids if i < vocab_size][:_MAX_TOKENS]


class _ObservingOps(ReferenceOps):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.input_amax: dict[Linear, Tensor] = {}

    def linear(self, x: Activations, linear: Linear) -> Activations:
        self.input_amax[linear] = real_values(x).abs().amax()
        return super().linear(x, linear)

    def expert(self, x: Activations, linear: Linear, index: int) -> Activations:
        amax = real_values(x).abs().amax()
        self.input_amax[linear] = self.input_amax.get(linear, amax).maximum(amax)
        return super().expert(x, linear, index)


def text_batch(ops: ReferenceOps, rows: list[list[int]]) -> Batch:
    """Whole sequences for the reference to run, each in a page of its own."""

    def joined(parts: Iterable[Iterable[int]]) -> Tensor:
        return torch.tensor([x for part in parts for x in part], device=ops.device)

    one_page_each, unused = torch.arange(len(rows), device=ops.device)[:, None], torch.empty(0)
    return Batch(
        ops,
        joined(rows),
        slots=joined([slot] * len(row) for slot, row in enumerate(rows)),
        positions=joined(range(len(row)) for row in rows),
        tables=SlotTables(one_page_each, unused, unused, unused),
        attention_work=[(slot, 0, len(row)) for slot, row in enumerate(rows)],
    )


def cache_for(batch: Batch, attention: Attention, dtype: torch.dtype = torch.float32) -> Tensor:
    lengths = [length for _, _, length in batch.attention_work]
    shape = cache_shape(attention, len(lengths), max(lengths), dtype)
    return torch.zeros(shape, dtype=dtype, device=batch.ops.device)


def kv_scales_for(amax: Tensor, kv_cache_dtype: str) -> tuple[float, float]:
    """From the largest key and the largest value, which for a latent are one."""
    roomy = (amax.float().expand(2) * HEADROOM[kv_cache_dtype]).clamp_min(MIN_AMAX)
    key, value = (roomy / KV_CACHE_RANGES[kv_cache_dtype]).tolist()
    return key, value


def cache_error(block: Block, state: State, batch: Batch, kv_cache_dtype: str) -> float:
    """How much a narrow cache changes the result of the block's attention."""
    results = []
    for dtype in (torch.float32, CACHE_DTYPES[kv_cache_dtype]):
        block.attention.cache = cache_for(batch, block.attention, dtype)
        results.append(real_values(block.attend(*state, batch)[0]))
    block.attention.cache = torch.empty(0)
    exact, rounded = results
    return float((rounded - exact).norm() / exact.norm())


def warn_of_harmful_cache(error: float, kv_cache_dtype: str) -> None:
    if error > _HARMFUL_CACHE_ERROR:
        logger.warning(
            "An %s KV cache changes this model's attention by up to %.0f%%, so expect much worse "
            "text. Leave --kv-cache-dtype unset.",
            kv_cache_dtype.upper(),
            100 * error,
        )


class Calibration:
    """Carries the text's hidden states from one block to the next."""

    def __init__(
        self, ids: list[int], family: Family, embedding: Embedding, kv_cache_dtype: str
    ) -> None:
        self._ops = _ObservingOps(embedding.tokens.device, embedding.tokens.dtype)
        length = min(ROW_LENGTH, family.max_seq_len)
        self._batch = text_batch(
            self._ops, [ids[i : i + length] for i in range(0, len(ids), length)]
        )
        self._state: State = (None, embedding(self._batch))
        self._kv_cache_dtype = kv_cache_dtype
        self.cache_error = 0.0  # The most that a narrow cache has changed a layer's attention.

    def observe(self, block: Block) -> dict[Linear, Tensor]:
        """The largest input of each linear layer. Also fills in missing KV scales."""
        attention, dtype = block.attention, self._kv_cache_dtype
        attention.cache = cache_for(self._batch, attention)
        self._ops.input_amax = {}
        mixed, residual = block.attend(*self._state, self._batch)
        if dtype != "auto" and attention.num_parts:
            if attention.kv_scales is None:
                attention.kv_scales = kv_scales_for(attention.cache.flatten(1).abs().amax(1), dtype)
            error = cache_error(block, self._state, self._batch, dtype)
            self.cache_error = max(self.cache_error, error)
        attention.cache = torch.empty(0)
        self._state = block.finish(mixed, residual, self._ops)
        return self._ops.input_amax
