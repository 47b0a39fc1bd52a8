"""`quant_method: fp8`: AutoFP8's layout, and the block-scaled one of DeepSeek and Qwen."""

from functools import partial

from stoker.checkpoint.producers.common import (
    Settings,
    StoredQuantization,
    UnsupportedError,
    block_shape,
    read_bytewide,
    with_group_size,
)
from stoker.core.schemes import SCHEMES


def read_settings(settings: Settings) -> StoredQuantization:
    if settings.get("fmt", "e4m3") != "e4m3":
        raise UnsupportedError(f"FP8 in the {settings['fmt']} format")
    activations = settings.get("activation_scheme", "dynamic")
    block = settings.get("weight_block_size")
    if activations not in (("dynamic",) if block else ("static", "dynamic")):
        raise UnsupportedError(f"FP8 with the activation scheme {activations!r}")
    kv_cache = "fp8" if settings.get("kv_cache_scheme") else "auto"
    if not block:
        name = "fp8" if activations == "static" else "fp8_pc_pt"
        return StoredQuantization(name, kv_cache, (SCHEMES[name],))
    rows, columns = block_shape(block)
    scheme = with_group_size(SCHEMES["fp8_block"], columns, "block-scaled")
    # The scale multiplies, despite its name.
    read = partial(read_bytewide, scheme=scheme, scale_name="weight_scale_inv", block_rows=rows)
    return StoredQuantization(scheme.name, kv_cache, (scheme,), read)
