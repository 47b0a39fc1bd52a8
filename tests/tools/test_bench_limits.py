"""The limits of Llama 3.1 8B on an H100, against figures that were worked out separately."""

import pytest

from stoker.core.layout import Layout
from stoker.core.status import Capacity, EngineInfo, ModelCost
from stoker.tools.bench.ceilings import ceilings_of
from stoker.tools.bench.limits import limits_for

LAYER_PARAMS = 32 * 4096 * (6144 + 4096 + 3 * 14336)
HEAD_PARAMS = 128256 * 4096


def llama_limits(input_len, output_len, *, fp8=True, concurrency=None, **settings):
    size_bytes = 1 if fp8 else 2
    info = EngineInfo(
        device="cuda:0",
        device_name="NVIDIA H100 80GB HBM3",
        dtype="bfloat16",
        quantization="fp8" if fp8 else None,
        kv_cache_dtype="fp8" if fp8 else "bfloat16",
        vocab_size=128256,
        model_max_seq_len=131072,
        capacity=Capacity(
            num_pages=16000,
            page_size=64,
            max_batch_size=2048,
            max_num_tokens=8192,
            max_seq_len=131072,
        ),
        cost=ModelCost(
            layer_params=LAYER_PARAMS,
            layer_bytes=LAYER_PARAMS * size_bytes,
            head_params=HEAD_PARAMS,
            head_bytes=HEAD_PARAMS * 2,
            kv_bytes_per_token=32 * 2 * 8 * 128 * size_bytes,
            attention_width=32 * 32 * 128,
        ),
        weight_bytes=0,
        workspace_bytes=0,
        kv_cache_bytes=0,
        **settings,
    )
    return limits_for(info, ceilings_of(info), [input_len] * 3000, [output_len] * 3000, concurrency)


@pytest.mark.parametrize(
    ("lengths", "expected"), [((128, 128), 36_700), ((1000, 1000), 17_800), ((2048, 128), 4100)]
)
def test_throughput(lengths, expected):
    assert round(llama_limits(*lengths).output_tokens_per_s, -2) == expected


@pytest.mark.parametrize(("fp8", "expected"), [(True, 402), (False, 215)])
def test_one_user(fp8, expected):
    limits = llama_limits(128, 128, fp8=fp8, concurrency=1)
    assert round(limits.user_tokens_per_s) == expected
    assert limits.output_tokens_per_s == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("concurrency", "gain"), [(None, 2), (1, 1)])
def test_data_parallel_lanes_share_the_requests(concurrency, gain):
    one, two = (
        llama_limits(1000, 1000, concurrency=concurrency, layout=layout).output_tokens_per_s
        for layout in (Layout(), Layout(2, 1, 2, attention_dp=True))
    )
    assert two == pytest.approx(gain * one)


def test_first_token_is_bound_by_reading_then_by_arithmetic():
    read_ms = (LAYER_PARAMS + 2 * HEAD_PARAMS) / 3.23e9
    assert llama_limits(128, 1).first_token_ms == pytest.approx(read_ms, rel=0.01)
    assert llama_limits(2048, 1).first_token_ms == pytest.approx(22.08 + 1.61 + 0.33, rel=0.01)
