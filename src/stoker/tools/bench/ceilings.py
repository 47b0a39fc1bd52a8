"""What a device can read and multiply in a second: known for some cards, measured for the rest."""

import functools
import time
from collections.abc import Callable

from msgspec import Struct

from stoker.core.status import EngineInfo


class Ceilings(Struct, frozen=True, kw_only=True):
    read_bytes_per_s: float
    kv_read_bytes_per_s: float  # Decode attention gathers pages, and falls short of a plain read.
    flops: float  # Sustained matrix products in 16 bits, or the best dtype of a CPU.
    fp8_flops: float  # The same as `flops` on a device with no FP8 arithmetic.


# Measured once over seconds, at the power limit. The H200's KV rate is scaled from the H100's.
KNOWN_CARDS = {
    "NVIDIA H100 80GB HBM3": Ceilings(
        read_bytes_per_s=3.23e12, kv_read_bytes_per_s=3.0e12, flops=684e12, fp8_flops=1295e12
    ),
    "NVIDIA H200": Ceilings(
        read_bytes_per_s=4.65e12, kv_read_bytes_per_s=4.32e12, flops=671e12, fp8_flops=1268e12
    ),
}
_SECONDS_PER_PROBE = 0.2


def ceilings_of(info: EngineInfo) -> Ceilings | None:
    """None when the engine has left too little memory to measure in."""
    return KNOWN_CARDS.get(info.device_name) or _measure(info.device, info.dtype)


@functools.cache
def _measure(device: str, dtype_name: str) -> Ceilings | None:
    import torch

    on_gpu = device.startswith("cuda")
    size = 4096 if on_gpu else 768
    operations = 2 * size**3

    def calls_per_s(call: Callable[[], object]) -> float:
        repeats = 20 if on_gpu else 1  # Enough queued work to hide the wait for the GPU.
        best, deadline = 0.0, None
        while deadline is None or time.perf_counter() < deadline:
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            if on_gpu:
                torch.cuda.synchronize(device)
            now = time.perf_counter()
            best = max(best, repeats / (now - start))
            deadline = deadline or now + _SECONDS_PER_PROBE  # The first round pays for set-up.
        return best

    def product_flops(dtype: torch.dtype) -> float:
        matrix = torch.randn(size, size, device=device).to(dtype)
        if dtype != torch.float8_e4m3fn:
            return operations * calls_per_s(lambda: matrix @ matrix.T)
        one = torch.ones((), device=device)
        return operations * calls_per_s(
            lambda: torch._scaled_mm(
                matrix, matrix.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        )

    try:
        buffer = torch.ones(2**27, device=device)  # 512 MiB, well past any cache.
        read_bytes_per_s = buffer.nbytes * calls_per_s(buffer.sum)
        del buffer
        dtypes = {getattr(torch, dtype_name), torch.bfloat16 if on_gpu else torch.float32}
        flops = max(product_flops(dtype) for dtype in dtypes)
        has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= (8, 9)
        fp8_flops = product_flops(torch.float8_e4m3fn) if has_fp8 else flops
    except torch.OutOfMemoryError:
        return None
    return Ceilings(
        read_bytes_per_s=read_bytes_per_s,
        kv_read_bytes_per_s=read_bytes_per_s,
        flops=flops,
        fp8_flops=fp8_flops,
    )
