"""The speed that a device allows for a workload, were everything but the necessary work free.

Matrix products take the longer of their arithmetic and the reading of their weights. Attention
over a prompt is arithmetic in 16 bits; attention for a new token is the reading of its KV cache.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from stoker.core.schemes import SCHEMES
from stoker.core.status import EngineInfo
from stoker.tools.bench.ceilings import Ceilings


class Limits(Struct, frozen=True, kw_only=True):
    output_tokens_per_s: float
    user_tokens_per_s: float  # For one user alone, between the first token and the last.
    first_token_ms: float  # For one prompt alone, of the median length.


def limits_for(
    info: EngineInfo,
    ceilings: Ceilings,
    input_lens: ArrayLike,
    output_lens: ArrayLike,
    concurrency: int | None = None,
) -> Limits:
    cost, capacity = info.cost, info.capacity
    inputs, outputs = np.asarray(input_lens, np.float64), np.asarray(output_lens, np.float64)
    scheme = SCHEMES.get(info.quantization or "")
    in_8_bits = scheme.inputs in ("fp8", "int8") if scheme else info.quantization == "w4a8"
    layer_flops = ceilings.fp8_flops if in_8_bits else ceilings.flops

    def products_s(num_tokens: float, num_samples: float, num_steps: float) -> float:
        layers = 2 * cost.layer_params * num_tokens / layer_flops
        head = 2 * cost.head_params * num_samples / ceilings.flops
        passes_s = num_steps / ceilings.read_bytes_per_s
        return max(layers, cost.layer_bytes * passes_s) + max(head, cost.head_bytes * passes_s)

    def prompt_attention_s(squared_lens: float) -> float:
        # Two products of two operations each, over the causal half of the square.
        return 2 * cost.attention_width * squared_lens / ceilings.flops

    def kv_read_s(num_tokens: float) -> float:
        return cost.kv_bytes_per_token * num_tokens / ceilings.kv_read_bytes_per_s

    decodes = outputs - 1  # The first token comes with the prompt.
    contexts = inputs + outputs / 2  # Each request's mean, over its decodes.
    batch_size = min(
        concurrency or len(inputs),
        info.num_slots,
        max(1.0, info.num_pages * capacity.page_size / contexts.mean()),
    )
    num_steps = max(outputs.sum() / batch_size, outputs.max())
    share = 1 / min(info.layout.num_lanes, batch_size)  # Of the requests, on one device.
    total_s = (
        products_s(share * (inputs + decodes).sum(), share * outputs.sum(), num_steps)
        + prompt_attention_s(share * (inputs**2).sum())
        + kv_read_s(share * (decodes * contexts).sum())
    )
    decode_s = products_s(1, 1, 1) + kv_read_s(np.average(contexts, weights=outputs))
    median_input = float(np.median(inputs))
    first_token_s = products_s(median_input, 1, 1) + prompt_attention_s(median_input**2)
    return Limits(
        output_tokens_per_s=float(outputs.sum() / total_s),
        user_tokens_per_s=float(1 / decode_s),
        first_token_ms=first_token_s * 1e3,
    )
