"""The whole engine, with graphs and overlap on, against the reference's logits."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker import LLM, SamplingParams
from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.request import Request, Sampler
from stoker.engine.loop import Engine
from stoker.ops.reference import ReferenceOps
from stoker.worker.startup import load_worker
from tests.support.logits import worker_logits
from tests.support.real_layers import real_model

pytestmark = pytest.mark.gpu

WITH_EXPERTS = (
    *("mixtral", "qwen3-moe", "deepseek-v2", "deepseek-v3", "gpt-oss", "llama4", "gemma4-moe"),
    "qwen3.5-moe",
)


class ReferenceLikeTheCard(ReferenceOps):
    @property
    def multiplies_fp4(self):
        return torch.cuda.get_device_capability()[0] == 10


def run_engine(config, prompts, max_tokens):
    """Each request's tokens, and the logits that each was drawn from."""
    worker = load_worker(config)
    launch, owners, logits = worker.launch, {}, {}

    def launch_and_record(plan):
        launch(plan)
        owners.update((slot, request.id) for slot, request in plan.admitted)
        rows = worker.runner.logits[: plan.samples.sum()].clone()
        for slot, row in zip(plan.slots[plan.samples], rows, strict=True):
            logits.setdefault(owners[slot], []).append(row)

    worker.launch = launch_and_record
    engine, outputs = Engine(worker, config), [[] for _ in prompts]
    requests = [
        Request(i, prompt, count, Sampler(temperature=float(i % 2), seed=i))
        for i, (prompt, count) in enumerate(zip(prompts, max_tokens, strict=True))
    ]
    for wave in (requests[:-1], requests[-1:]):  # The last finds its prefix cached.
        engine.submit(wave)
        while engine.has_work:
            deltas = engine.step()
            for request_id, token in zip(deltas.request_ids, deltas.token_ids, strict=True):
                outputs[request_id].append(token)
    assert engine.stats().total_cached_tokens > 0 or engine.info.capacity.num_snapshots
    engine.close()
    return outputs, [torch.stack(logits[i]).cpu() for i in range(len(prompts))]


def distance(got, wanted):
    """For each position, relative to the logits' own spread."""
    got, wanted = (x - x.mean(1, keepdim=True) for x in (got, wanted))
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1)


def errors(config, reference_device, crowd, longest):
    """The kernels' distance from float32, and that of the reference in the kernels' formats."""
    random = np.random.default_rng(0)
    lengths = [longest, 1, 64, 130, *random.integers(2, 40, crowd)]
    prompts = [random.integers(10, 4000, n).tolist() for n in lengths]
    prompts.append([*prompts[0][:200], 11, 12, 13])
    # The crowd thins out, so that steps of every size run.
    max_tokens = [30, 24, 20, 16, *random.geometric(0.3, crowd).tolist(), 4]
    outputs, logits = run_engine(config, prompts, max_tokens)
    assert [len(output) for output in outputs] == max_tokens
    assert all(outputs[i] == logits[i].argmax(1).tolist() for i in range(0, len(outputs), 2))

    checked = [0, 1, 2, 3, 4, len(prompts) - 2, len(prompts) - 1]

    def reference(**changes):
        small = replace(config, device=reference_device, max_batch_size=64, **changes)
        worker = load_worker(small, ReferenceLikeTheCard)
        rows = [
            worker_logits(worker, prompts[i] + outputs[i][:-1], len(outputs[i])) for i in checked
        ]
        worker.close()
        return torch.cat(rows)

    cache = replace(config.kv_cache_config, dtype="auto")
    exact = reference(dtype="float32", quantization=None, kv_cache_config=cache)
    rounded, got = reference(), torch.cat([logits[i] for i in checked])
    return distance(got, exact), distance(rounded, exact), distance(got, rounded)


def assert_within_rounding(config, reference_device, crowd, longest, routes=False):
    ours, theirs, apart = errors(config, reference_device, crowd, longest)
    print(
        f"from float32: {ours.mean():.2e}, reference {theirs.mean():.2e}; apart {apart.mean():.2e}"
    )
    if routes:  # At a near tie, rounding sends a token to another expert.
        ours, theirs, apart = (x.sort().values[:-3] for x in (ours, theirs, apart))
    assert ours.mean() < 1.3 * theirs.mean() + 3e-4
    assert ours.max() < 2.5 * theirs.max() + 2e-3
    assert apart.mean() < 1.5 * theirs.mean() + 3e-4


def config_for(model, dtype, quantization, **settings):
    cache = KvCacheConfig(max_tokens=2**15, dtype="fp8" if quantization else "auto")
    return EngineConfig(
        model=str(model), dtype=dtype, quantization=quantization, kv_cache_config=cache, **settings
    )


@pytest.mark.parametrize(
    ("name", "dtype", "quantization"),
    [
        ("pythia", "float32", None),
        ("pythia", "float16", None),
        ("smollm-layers", "bfloat16", None),
        ("smollm-layers", "bfloat16", "fp8"),
        ("smollm-layers", "bfloat16", "fp8_pc_pt"),
    ],
)
def test_real_weights(name, dtype, quantization, tmp_path):
    limits = {"max_batch_size": 64, "max_num_tokens": 256}
    config = config_for(real_model(name, tmp_path), dtype, quantization, **limits)
    assert_within_rounding(config, "cpu", crowd=70, longest=600)


@pytest.mark.parametrize(
    "name",
    [
        *("mistral", "qwen2-window", "qwen3", "gemma", "gemma2", "gemma3", "gemma4-shared", "phi"),
        *("phi3", "nemotron", "falcon-7b", "gpt2", "gptj", "bloom", "qwen3.5", *WITH_EXPERTS),
    ],
)
def test_other_families(name, tmp_path):
    families = pytest.importorskip("tests.support.families")
    sizes = {"vocab_size": 4096, "vocab_size_per_layer_input": 4096}
    families.save_calm_model(name, tmp_path, max_position_embeddings=1024, **sizes)
    config = config_for(tmp_path, "bfloat16", None, max_batch_size=64, max_num_tokens=256)
    assert_within_rounding(config, "cpu", crowd=70, longest=600, routes=name in WITH_EXPERTS)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_images_in_chunks_are_near_transformers(kind, byte_llama, tmp_path):
    vision = pytest.importorskip("tests.support.vision")
    model = vision.save_vision_model(kind, tmp_path, byte_llama)
    seen, other = (vision.random_picture(seed, 75, 50) for seed in range(2))
    ids = [*range(10, 19), vision.IMAGE_ID, 30, 31]
    prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": [seen]}}
    params = SamplingParams(max_tokens=12, ignore_eos=True, return_generation_logits=True)
    limits = {"max_batch_size": 4, "max_num_tokens": 16}
    with LLM(tmp_path, device="cuda", dtype="bfloat16", **limits) as llm:
        result = llm.generate(prompt, params, use_tqdm=False)
    output = result.outputs[0]
    ids, got = [*result.prompt_token_ids, *output.token_ids[:-1]], output.generation_logits
    exact, wrong = (model.logits(ids, [image])[-12:] for image in (seen, other))
    model.oracle.bfloat16()
    rounding = distance(model.logits(ids, [seen])[-12:].float(), exact).mean()
    assert distance(torch.as_tensor(got), exact).mean() < 1.5 * rounding
    assert distance(wrong, exact).mean() > 3 * rounding


@pytest.fixture
def three_layers(tmp_path, pytestconfig):
    shape = pytestconfig.rootpath / "benchmarks/configs/llama-3.1-8b/config.json"
    layers = json.loads(shape.read_text()) | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(layers))
    return tmp_path


@pytest.mark.parametrize(
    ("quantization", "cache"),
    [(name, "auto") for name in ("int4_awq", "w4a8_awq", "int8_wo", "int8_sq", "fp8_block")]
    + [("nvfp4", "auto"), ("mxfp4", "auto"), (None, "int8"), (None, "nvfp4")],
)
def test_packed_8b_layers(quantization, cache, three_layers):
    config = config_for(three_layers, "bfloat16", quantization, load_format="dummy")
    config = replace(config, kv_cache_config=replace(config.kv_cache_config, dtype=cache))
    ours, theirs, apart = errors(config, "cuda", crowd=400, longest=2500)
    assert ours.mean() < 1.1 * theirs.mean() + 0.01
    # 4-bit weights are so far from float32 that a kernel's own fault could hide behind them.
    rounds_activations = quantization in ("w4a8_awq", "int8_sq", "fp8_block") or cache != "auto"
    assert apart.mean() < (theirs.mean() + 0.01 if rounds_activations else 0.03)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_llama_8b_shape(quantization, three_layers):
    config = config_for(three_layers, "bfloat16", quantization, load_format="dummy")
    # The same seed gives the same weights only on the same device.
    assert_within_rounding(config, "cuda", crowd=400, longest=2500)
