"""Experts, latents, states and borrowed keys with the rest of the product: formats and engines."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stoker import DraftTargetDecodingConfig, KvCacheConfig, LoRARequest, SamplingParams
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, ModelError, StokerError
from stoker.worker.startup import load_worker
from tests.support.adapters import save_adapter
from tests.support.commands import BRIEF_CALIBRATION, error, logits_of, stoker
from tests.support.families import CONFIGS, save_calm_model, save_random_model
from tests.support.folders import edit_json, edit_weights, edited_copy
from tests.support.oracle import load_oracle, oracle_logits, start_llm, stoker_logits


def typical_error(logits, expected):
    """Rounding sends a few tokens to other experts, and those differ by far more."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize(
    ("name", "qformat", "cache", "most"),
    [
        ("mixtral", "fp8", "auto", 0.12),
        ("qwen3-moe", "fp8_pc_pt", "auto", 0.12),
        ("deepseek-v3", "fp8_block", "fp8", 0.12),
        ("gpt-oss", "mxfp4", "auto", 0.4),
        ("llama4", "int4_wo", "auto", 0.3),
        ("gemma4-shared", "fp8", "int8", 0.2),
        ("gemma4-moe", "nvfp4", "auto", 0.4),
        ("qwen3.5-moe", "fp8", "fp8", 0.15),
    ],
)
def test_a_format_at_load_in_a_checkpoint_and_in_an_engine(
    name, qformat, cache, most, byte_llama, tmp_path
):
    model = save_calm_model(name, tmp_path / "model", tokenizer_from=byte_llama)
    loaded = logits_of(model, quantization=qformat, kv_cache_dtype=cache)
    assert 1e-3 < typical_error(loaded, exact := logits_of(model)) < most

    flags = ("--device", "cpu", "--kv_cache_dtype", cache, "--output_dir")
    stoker(
        "quantize",
        "--model_dir",
        model,
        *flags,
        tmp_path / "out",
        "--qformat",
        qformat,
        *BRIEF_CALIBRATION,
    )
    assert 1e-3 < typical_error(logits_of(tmp_path / "out"), exact) < most

    stoker(
        "build", "--checkpoint_dir", model, *flags, tmp_path / "engine", "--quantization", qformat
    )
    assert error(logits_of(tmp_path / "engine"), loaded) == 0
    assert qformat in stoker("inspect", tmp_path / "engine")


def test_gpt_oss_experts_stay_in_mxfp4_and_equal_transformers_widened_ones(tmp_path):
    oracle, generator = (
        save_random_model(CONFIGS["gpt-oss"], tmp_path),
        torch.Generator().manual_seed(0),
    )

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            shape, options = (
                (count, outputs, inputs // 32),
                {"dtype": torch.uint8, "generator": generator},
            )
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
            scales = tensors[f"{name}_scales"] = torch.randint(121, 126, shape, **options)
            oracle.get_parameter(name).data = convert_moe_packed_tensors(
                blocks, scales, dtype=torch.float32
            )

    edit_weights(tmp_path, pack)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    ids = list(range(30))
    torch.testing.assert_close(
        stoker_logits(tmp_path, ids), oracle_logits(oracle, ids), atol=2e-3, rtol=0
    )
    for load_format in ("auto", "dummy"):
        config = EngineConfig(model=tmp_path, device="cpu", load_format=load_format)
        block = load_worker(config).runner.model.blocks[0]
        assert [x.packed and x.packed.scheme.name for x in block.linears] == [
            None,
            None,
            "mxfp4",
            "mxfp4",
        ]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("deepseek-v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("llama4", ".*self_attn.._proj"),
        ("qwen3.5", "all-linear"),
        ("qwen3.5-moe", r".*(in_proj_b|shared_expert_gate|shared_expert\..*_proj)"),
        ("gemma4-shared", "all-linear"),
    ],
)
def test_adapters_equal_peft(name, targets, tmp_path):
    save_random_model(CONFIGS[name], tmp_path / "base")
    adapted, ids = (
        save_adapter(tmp_path / "base", tmp_path / "a", seed=0, target_modules=targets),
        list(range(20)),
    )
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    with start_llm(tmp_path / "base", enable_lora=True) as llm:
        result = llm.generate(ids, params, False, LoRARequest("a", 1, tmp_path / "a"))
    torch.testing.assert_close(
        result.context_logits, oracle_logits(adapted, ids), atol=2e-3, rtol=0
    )


def test_deepseeks_published_block_fp8_stays_near_the_exact_model(tmp_path):
    oracle = load_oracle(save_calm_model("deepseek-v3", tmp_path / "exact"))
    folder, generator = (
        edited_copy(tmp_path / "exact", tmp_path / "fp8"),
        torch.Generator().manual_seed(0),
    )

    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            (rows, columns), weight = tensors[name].shape, tensors[name]
            scales = 2.0 ** -torch.randint(
                6, 11, (-(-rows // 32), -(-columns // 32)), generator=generator
            )
            spread = torch.kron(scales, torch.ones(32, 32))[:rows, :columns]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales

    edit_weights(folder, quantize)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", quantization_config=settings)
    ids = list(range(30))
    assert 1e-3 < typical_error(logits_of(folder, ids), oracle_logits(oracle, ids)) < 0.12


def test_qwens_published_layout_has_all_experts_in_one_tensor(tmp_path):
    oracle = save_random_model(CONFIGS["qwen3.5-moe"], tmp_path)
    assert not any(
        name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors")
    )

    def publish(tensors):
        tensors.clear()
        tensors |= {
            k.replace("model.", "model.language_model."): x for k, x in oracle.state_dict().items()
        }
        tensors["mtp.fc.weight"] = torch.zeros(2)

    edit_weights(tmp_path, publish)
    text, ids = CONFIGS["qwen3.5-moe"].to_dict(), list(range(20))
    edit_json(
        tmp_path / "config.json",
        architectures=["Qwen3_5MoeForConditionalGeneration"],
        text_config=text,
    )
    torch.testing.assert_close(
        stoker_logits(tmp_path, ids), oracle_logits(oracle, ids), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "to 9 of only"),
        ("deepseek-v3", {"n_group": 3}, "8 experts cannot make 3 groups"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "sets scoring_func"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "sets topk_method"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "sets swiglu_limit"),
        ("gpt-oss", {"num_local_experts": 3}, "but config.json has 3 experts"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"hidden_size": 8}}}, "sets per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 1}, "no keys to share"),
        ("qwen3.5", {"layer_types": ["mamba", "full_attention"]}, "needs linear_attention"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(name, changes, message, tmp_path):
    save_random_model(CONFIGS[name], tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        start_llm(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("deepseek-v3", {"kv_cache_config": KvCacheConfig(dtype="nvfp4")}, "cached in NVFP4"),
    ],
)
def test_features_that_a_family_lacks_are_refused(name, settings, message, tmp_path):
    CONFIGS[name].save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load_worker(EngineConfig(model=tmp_path, device="cpu", load_format="dummy", **settings))


@pytest.mark.parametrize("name", ["mixtral", "deepseek-v3", "qwen3.5"])
def test_experts_latents_and_states_cannot_be_smoothed(name, tmp_path):
    model = save_calm_model(name, tmp_path / "model")
    for qformat in ("int8_sq", "int4_awq", "w4a8_awq"):
        with pytest.raises(ConfigError, match=f"{qformat} rescales layers"):
            stoker("quantize", model, "--output_dir", tmp_path / "o", "--qformat", qformat)


def test_a_draft_model_with_recurrent_layers_is_refused(tmp_path):
    CONFIGS["qwen3.5"].save_pretrained(tmp_path)
    drafts = DraftTargetDecodingConfig(speculative_model_dir=tmp_path)
    with pytest.raises(ModelError, match="cannot have recurrent layers"):
        start_llm(tmp_path, load_format="dummy", speculative_config=drafts)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "targets"),
    [("deepseek-v3", ["kv_b_proj"]), ("llama4", ["router"]), ("mixtral", "all-linear")],
)
def test_an_adapter_for_experts_or_latents_is_refused(name, targets, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "a"
    save_random_model(CONFIGS[name], base)
    save_adapter(base, adapter, seed=0, target_modules=targets)
    with start_llm(base, enable_lora=True) as llm, pytest.raises(StokerError, match="Merge"):
        llm.generate([1, 2], SamplingParams(max_tokens=1), False, LoRARequest("a", 1, adapter))
