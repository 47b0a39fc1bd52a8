"""What start-up expects of memory, and what it says when the machine falls short."""

import json
import subprocess
import sys
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch

from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.models.registry import find_family
from stoker.ops.cpu.matmul import has_half_weight_gemm
from stoker.worker import announcement, memory, startup
from stoker.worker.device import choose_dtype, make_ops
from stoker.worker.loading import estimate_weight_bytes

CPU, GIB = torch.device("cpu"), 2**30
SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
CONFIGS = {
    "llama": SIZES | {"model_type": "llama", "num_key_value_heads": 2},
    "tied": SIZES | {"model_type": "llama", "tie_word_embeddings": True},
    "neox": SIZES | {"model_type": "gpt_neox"},
    "gpt2": {"model_type": "gpt2", "vocab_size": 512, "n_embd": 128, "n_layer": 3, "n_head": 4},
}


def load_dummy(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    config = EngineConfig(model=folder, load_format="dummy", device="cpu", **settings)
    return startup.load_worker(config)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("dtype", "quantization"), [("auto", None), ("float16", None), ("auto", "fp8_pc_pt")]
)
def test_the_estimate_is_what_the_weights_take(tmp_path, name, dtype, quantization):
    info = load_dummy(tmp_path, CONFIGS[name], dtype=dtype, quantization=quantization).info
    family, dtype = find_family(CONFIGS[name]), getattr(torch, info.dtype)
    estimate = estimate_weight_bytes(family, CPU, dtype, bool(quantization))
    assert estimate == pytest.approx(
        info.weight_bytes, rel=0.02
    )  # It also counts norms and biases.


def test_the_estimate_for_a_gpu():
    family = find_family(CONFIGS["tied"])
    block = 4 * 128 * 128 + 3 * 128 * 256 + 2 * 128
    estimate = estimate_weight_bytes(family, torch.device("cuda"), torch.bfloat16, False)
    assert estimate == 2 * (512 * 128 + 3 * block)


@pytest.mark.skipif(not has_half_weight_gemm(), reason="this CPU does not narrow weights")
def test_weights_that_need_all_32_bits_are_refused_after_one_block(tiny_llama, monkeypatch):
    family = find_family(json.loads((tiny_llama / "config.json").read_text()))
    narrow = estimate_weight_bytes(family, CPU, torch.float32, False)
    free = iter([narrow, narrow // 2])
    monkeypatch.setattr(memory, "free_bytes", lambda device: next(free))
    with pytest.raises(ModelError, match=r"weights need 0\.4 MiB"):
        startup.load_worker(EngineConfig(model=tiny_llama, device="cpu"))


@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["llama"] | {"hidden_size": 2**30, "intermediate_size": 2**31 - 1},
        CONFIGS["gpt2"] | {"n_positions": 2**31 - 1, "n_embd": 2**14},
    ],
)
def test_any_size_that_a_config_can_name_is_refused_plainly(tmp_path, config):
    with pytest.raises(ModelError, match="weights need"):
        load_dummy(tmp_path, config)


def test_a_shorter_context_needs_a_shorter_rope_table(tmp_path):
    config = CONFIGS["llama"] | {"max_position_embeddings": 2**30}
    worker = load_dummy(tmp_path, config, max_seq_len=300, quantization="fp8")
    assert len(worker.runner.model.blocks[0].attention.rotary) == 300


def test_an_unchunked_step_that_cannot_fit_blames_the_context(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 8 * 2**20)
    with pytest.raises(ConfigError, match="Lower --max-seq-len"):
        load_dummy(tmp_path, CONFIGS["llama"], enable_chunked_prefill=False)


@pytest.mark.parametrize(
    ("cache", "advice"),
    [
        ({}, "set --kv-cache-max-tokens."),
        ({"max_tokens": 100}, "raise --kv-cache-max-tokens."),
        ({"max_tokens": 10**6}, "--free-gpu-memory-fraction or use --kv-cache-dtype fp8."),
        ({"max_tokens": 10**6, "dtype": "fp8"}, "--free-gpu-memory-fraction."),
    ],
)
def test_a_shrunken_context_names_the_flag_that_limits_it(tmp_path, monkeypatch, cache, advice):
    warnings = []
    monkeypatch.setattr(memory, "free_bytes", lambda device: 16 * 2**20)
    monkeypatch.setattr(
        announcement.logger, "warning", lambda text, *values: warnings.append(text % values)
    )
    config = CONFIGS["llama"] | {"max_position_embeddings": 2**17}
    load_dummy(tmp_path, config, kv_cache_config=KvCacheConfig(**cache))
    assert warnings[-1].endswith(advice)


@pytest.mark.parametrize("limits", [(8 * GIB, None), ("max", 8 * GIB), (None, 8 * GIB)])
def test_a_containers_room_leaves_out_mapped_files(tmp_path, monkeypatch, limits):
    paths = [tmp_path / "v2", tmp_path / "v1"]
    for path, limit in zip(paths, limits, strict=True):
        if limit:
            path.write_text(f"{limit}\n")
    used = SimpleNamespace(rss=7 * GIB, shared=3 * GIB)
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", paths)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: used)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    assert memory.free_bytes(CPU) == 4 * GIB


@pytest.mark.parametrize(
    "failure",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_running_out_is_explained_and_the_error_holds_no_weights(tmp_path, monkeypatch, failure):
    weights = []

    def fail(model, *_, **__):
        weights.append(weakref.ref(model.embedding.tokens))
        raise failure

    monkeypatch.setattr("stoker.worker.share.Runner", fail)
    with pytest.raises(ConfigError, match="ran out of memory") as kept:
        load_dummy(tmp_path, CONFIGS["llama"])
    assert kept.value and weights[0]() is None


@pytest.mark.parametrize(
    "failure", [RuntimeError("Failed to find C compiler."), subprocess.CalledProcessError(1, "gcc")]
)
def test_a_gpu_host_with_no_c_compiler(monkeypatch, failure):
    def fail():
        raise failure

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=fail))
    monkeypatch.setitem(sys.modules, "triton.runtime", SimpleNamespace(driver=driver))
    monkeypatch.setitem(sys.modules, "stoker.ops.cuda.backend", SimpleNamespace(CudaOps=None))
    with pytest.raises(ConfigError, match="apt install gcc python3-dev"):
        make_ops(torch.device("cuda", 0), torch.bfloat16)


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"torch_dtype": "float16"}, torch.float16),
        ({"text_config": {"dtype": "float16"}}, torch.float16),
        ({"dtype": "float32", "text_config": None}, torch.bfloat16),
        ({}, torch.bfloat16),
    ],
)
def test_a_gpu_takes_float16_only_for_weights_stored_so(config, dtype):
    assert choose_dtype("auto", torch.device("cuda"), config) == dtype
