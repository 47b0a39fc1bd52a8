"""However a model is divided, its ranks together compute one process's logits."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from stoker import KvCacheConfig
from stoker.checkpoint.files import read_json
from stoker.core.errors import ConfigError, ModelError
from stoker.core.layout import Layout, Place
from stoker.core.lora import LoraConfig
from stoker.core.speculative import SpeculativeConfig
from stoker.parallel.fitting import check_layout
from stoker.parallel.mesh import Mesh
from stoker.parallel.share import RankShare
from stoker.worker import memory
from stoker.worker.blueprint import read_blueprint
from stoker.worker.caches import state_bytes
from stoker.worker.startup import load_worker
from tests.support import drafts, families
from tests.support.adapters import save_adapter
from tests.support.commands import error, stoker
from tests.support.folders import edit_json, edit_weights, edited_copy
from tests.support.logits import prompt_logits, prompt_plan, worker_logits
from tests.support.oracle import oracle_logits
from tests.support.ranks import on_cpu, on_each_rank, ranks_logits

PUBLISHED = Path(__file__).parents[1] / "checkpoint" / "published"
IDS = random.Random(0).choices(range(32), k=20)


def sizes(tp=1, pp=1, ep=1):
    return {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": pp,
        "moe_expert_parallel_size": ep,
    }


def assert_as_one_process(config, layout, tolerance=2e-4):
    logits, expected = ranks_logits(replace(config, **layout), IDS), prompt_logits(config, IDS)
    assert (logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama-biases", sizes(2)),
        ("llama-grouped-queries", sizes(4)),  # Fewer KV heads than ranks.
        ("llama-tied", sizes(2, 2)),
        ("neox-parallel", sizes(2, 2)),
        ("gpt2", sizes(2, 2)),  # Three layers, stored transposed, with learned positions.
        ("gemma2", sizes(2, 2)),
        ("phi3", sizes(2)),
        ("gptj", sizes(2)),
        ("falcon-40b", sizes(4)),
        ("bloom-six-heads", sizes(3)),  # Three ranks do not divide its vocabulary.
        ("mixtral", sizes(4, 1, 2)),
        ("deepseek-v2-lite", sizes(2)),
        ("deepseek-v3", sizes(2, 2, 2)),
        ("gpt-oss", sizes(2)),
        ("qwen3.5", sizes(2, 2)),
        ("gemma4", sizes(2)),
        ("gemma4-shared", sizes(2)),
        ("gemma4-moe", sizes(2, 2, 2)),
        ("llama4", sizes(2, 2, 2)),
        ("qwen3.5-moe", sizes(4, 1, 2) | {"enable_attention_dp": True}),
        ("qwen3-moe", sizes(4, 1, 4)),  # Six experts.
    ],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value.values())),
)
def test_families(name, layout, tmp_path):
    families.save_random_model(families.CONFIGS[name], tmp_path)
    assert_as_one_process(on_cpu(tmp_path), layout)


@pytest.mark.parametrize(
    "name",
    [
        *("autoawq", "compressed-tensors-w8a16", "compressed-tensors-mxfp4", "modelopt-awq"),
        *("modelopt-nvfp4", "modelopt-smoothquant", "tensorrt-llm-fp8", "gptq-act-order"),
    ],
)
def test_quantized_checkpoints(name):
    assert_as_one_process(on_cpu(PUBLISHED / name), sizes(2))


@pytest.mark.parametrize("name", ["transformers-block-fp8", "compressed-tensors-w8a8"])
def test_dynamic_scales_are_each_ranks_own(name):
    assert_as_one_process(on_cpu(PUBLISHED / name), sizes(2), tolerance=0.08)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
        {"quantization": "int4_wo"},
        {"kv_cache_dtype": "int8"},
        {"load_format": "dummy"},
    ],
    ids=str,
)
def test_what_is_made_while_loading_is_made_as_one_process_would(byte_llama, settings):
    assert_as_one_process(on_cpu(byte_llama, **settings), sizes(2, 2), tolerance=2e-3)


def test_a_rank_reads_and_holds_only_its_slice(tiny_llama, tmp_path):
    def spoil_all_but_the_last_ranks(tensors):
        for name, weight in tensors.items():
            if "layers.1" in name or "lm_head" in name:
                weight.fill_(torch.nan)
            elif weight.ndim == 2:
                by_columns = "o_proj" in name or "down_proj" in name
                weight.chunk(2, int(by_columns))[0].fill_(torch.nan)

    edit_weights(edited_copy(tiny_llama, tmp_path), spoil_all_but_the_last_ranks)
    share = RankShare(Mesh.alone(Place(Layout(2, 2), 3), torch.device("cpu")))
    worker, whole = load_worker(on_cpu(tmp_path), share=share), load_worker(on_cpu(tiny_llama))
    assert worker.info.weight_bytes == whole.info.weight_bytes / 4
    assert worker.info.kv_cache_bytes == whole.info.kv_cache_bytes / 4
    model = worker.runner.model
    assert model.table.tokens.isfinite().all()
    for linear in model.blocks[0].linears:
        assert worker.runner.ops.linear(torch.ones(1, linear.num_inputs), linear).isfinite().all()


@pytest.mark.parametrize("kinds", ["LLLFLF", "LLFF"])
def test_stages_with_more_recurrent_layers_than_the_leaders_keep_their_limits(
    kinds, tmp_path, monkeypatch
):
    types = [{"L": "linear_attention", "F": "full_attention"}[kind] for kind in kinds]
    shape = families.qwen3_5("qwen3_5_text", num_hidden_layers=len(types), layer_types=types)
    families.save_random_model(shape, tmp_path)
    monkeypatch.setattr(memory, "cache_budget", lambda *_, **__: 2**19)
    config = on_cpu(tmp_path, speculative_config=SpeculativeConfig(mode="ngram"), **sizes(1, 2))
    config = replace(config, kv_cache_config=KvCacheConfig(host_cache_size=2**18))

    _, first = on_each_rank(config.layout(), lambda x: load_worker(config, share=RankShare(x)))
    capacity, layers = first.info.capacity, [x.attention for x in first.runner.model.blocks]
    size = sum(state_bytes(layer, torch.float32) for layer in layers)
    assert capacity.drafting.max_step_tokens and capacity.num_states * size <= 2**19 / 2
    assert 0 < capacity.num_host_snapshots * size <= 2**18 / 2


def test_ranks_still_notice_weights_of_another_model(tiny_llama, tmp_path):
    folder = edited_copy(tiny_llama, tmp_path)
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"model\.layers\.1\..* no place"):
        ranks_logits(on_cpu(folder, **sizes(2)), IDS)


@pytest.mark.parametrize(
    ("name", "targets", "layout"),
    [
        ("qwen3.5-moe", ["in_proj_a", "in_proj_b", "shared_expert_gate"], sizes(2, 1, 2)),
        ("gemma4-shared", "all-linear", sizes(2)),
    ],
    ids=["qwen3.5-moe", "gemma4-shared"],
)
def test_adapters_reach_gates_on_ranks(name, targets, layout, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    families.save_random_model(families.CONFIGS[name], base)
    expected = oracle_logits(save_adapter(base, adapter, seed=1, target_modules=targets), IDS)
    config = on_cpu(base, lora_config=LoraConfig(max_lora_rank=4), **layout)
    assert error(ranks_logits(config, IDS, adapter=adapter), expected) < 2e-4


def test_act_order_with_an_adapter_and_in_an_engine(tmp_path):
    folder, engine = PUBLISHED / "gptq-act-order", tmp_path / "engine"
    config = read_json(folder / "config.json")
    del config["quantization_config"]
    families.save_random_model(LlamaConfig(**config), tmp_path / "base")
    save_adapter(tmp_path / "base", tmp_path / "adapter", seed=1, target_modules="all-linear")
    stoker("build", "--model_dir", folder, "--output_dir", engine, "--tp_size=2", "--device=cpu")
    plain = prompt_logits(on_cpu(folder), IDS)
    assert error(prompt_logits(on_cpu(engine, tensor_parallel_size=1), IDS), plain) < 1e-5

    room, adapter = {"lora_config": LoraConfig(max_lora_rank=4)}, tmp_path / "adapter"
    adapted = worker_logits(load_worker(on_cpu(folder, **room)), IDS, adapter=adapter)
    assert error(adapted, plain) > 0.1
    assert error(ranks_logits(on_cpu(engine, **room), IDS, adapter=adapter), adapted) < 2e-4


@pytest.mark.parametrize("layout", [sizes(1, 4), sizes(2, 2)], ids=["1x4", "2x2"])
def test_eagle3_drafts_from_the_layers_of_earlier_stages(layout, tmp_path):
    """It reads layers 2, 3 and 4 of seven."""
    target = drafts.make_target()
    target.save_pretrained(tmp_path / "target")
    draft = SpeculativeConfig(draft_model=drafts.Eagle3(target).save(tmp_path / "draft"))
    config = on_cpu(tmp_path / "target", speculative_config=draft)

    @torch.inference_mode()
    def drafters_cache(config, share=None):
        worker = load_worker(config, share=share)
        for layer in worker.draft_layers:
            layer.cache.zero_()
        worker.launch(prompt_plan(IDS))
        return [layer.cache for layer in worker.draft_layers]

    divided = replace(config, **layout)
    (got,), *_ = on_each_rank(divided.layout(), lambda x: drafters_cache(divided, RankShare(x)))
    assert error(got, *drafters_cache(config)) < 2e-4


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(3), "4 attention heads do not divide among 3 ranks.* is --tp-size 2.$"),
        (Layout(8), "is --tp-size 4 --pp-size 2.$"),
        (Layout(1, 4), "only 2 layers.* is --tp-size 2 --pp-size 2.$"),
        (Layout(2, 1, 2), "no experts.* is --tp-size 2.$"),
    ],
)
def test_impossible_layouts_name_the_nearest(tiny_llama, layout, message):
    with pytest.raises(ConfigError, match=message):
        check_layout(layout, read_blueprint(on_cpu(tiny_llama)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"world_size": 4, "pipeline_parallel_size": 2}, Layout(2, 2)),
        ({"moe_expert_parallel_size": 2, "moe_tensor_parallel_size": 2}, Layout(4, 1, 2)),
        ({"tensor_parallel_size": 4, "moe_tensor_parallel_size": 1}, Layout(4, 1, 4)),
        ({"tensor_parallel_size": 2, "enable_attention_dp": True}, Layout(2, 1, 2, True)),
        ({"tensor_parallel_size": 2, "moe_expert_parallel_size": -1}, Layout(2)),
        (sizes(4, 1, 3), "--ep-size 2 --moe-tp-size 2"),
        ({"world_size": 3, "tensor_parallel_size": 2}, "--world-size is 3"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"leader_address": "host"}, "HOST:PORT"),
        ({"gpu_device_ids": ["a"]}, "A GPU must be"),
    ],
)
def test_settings_make_a_layout(settings, expected):
    if isinstance(expected, Layout):
        assert on_cpu("model", **settings).layout() == expected
    else:
        with pytest.raises(ConfigError, match=expected):
            on_cpu("model", **settings)


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        (Layout(4, 2, 2), Layout(4, 2, 2, True)),
        (Layout(2), Layout(2, 1, 2, True)),
        (Layout(2, 1, 1, True), Layout(2, 1, 1, True)),
    ],
)
def test_data_parallel_attention_alone_keeps_an_engines_ranks(built, expected):
    assert on_cpu("model", enable_attention_dp=True).layout(built) == expected
