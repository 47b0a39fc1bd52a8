"""Random inputs for latent attention, which tests and its benchmark share."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.ops.cuda.trials import AttentionTrial, fill_cache
from stoker.ops.operands import Batch, Heads, LatentAttention, Norm
from stoker.ops.reference import ReferenceOps, StepSize


def random_latent_layer(
    ops: ReferenceOps,
    num_heads: int,
    latent_dim: int,
    rotated: int,
    page_size: int,
    num_tokens: int,
    cache_dtype: torch.dtype,
) -> LatentAttention:
    width, device = latent_dim + rotated, ops.device
    angles = torch.rand(min(num_tokens, 2**17), rotated // 2, device=device) * 6.3
    shape = (1, num_tokens // page_size, 1, page_size, width)
    layer = LatentAttention(
        Heads(num_heads, 1, width),
        width**-0.5,
        torch.cat([angles.cos(), angles.sin()], 1),
        kv_scales=(0.05, 0.05),
        cache=torch.empty(shape, dtype=cache_dtype, device=device),
        latent_norm=Norm(torch.rand(latent_dim, device=device).add(0.5).to(ops.dtype), 1e-6),
        is_interleaved=True,
    )
    fill_cache(layer)
    return layer


class LatentTrial(AttentionTrial):
    def __init__(
        self,
        ops: ReferenceOps,
        layer: LatentAttention,
        rows: list[tuple[int, int]],
        trees: dict[int, list[int]] | None = None,
    ) -> None:
        num_tokens = sum(length for _, length in rows)
        super().__init__(
            ops, layer, rows, StepSize(num_tokens, len(rows), num_tokens > len(rows)), trees
        )
        self._layer = layer

    def attend(self, layer: LatentAttention, batch: Batch) -> Tensor:
        heads = self.qkv.unflatten(1, (-1, layer.heads.dim))
        queries, turned = heads[:, :-2].tensor_split([layer.latent_dim], 2)
        return batch.ops.latent_attention(queries, turned, heads[:, -1], layer, batch).flatten(1)

    def run(self) -> Tensor:
        return self.attend(self._layer, self.batch()).float()

    def reference(self) -> tuple[Tensor, Tensor]:
        copy = replace(self._layer, cache=self._layer.cache.clone())
        batch = self.batch(ReferenceOps(self._ops.device, self._ops.dtype))
        return self.attend(copy, batch).float(), copy.cache
