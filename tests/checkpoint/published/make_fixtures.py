"""Write the tiny checkpoints beside this file, with the producers' own packages.

They need their own environment, and run on a CPU:

    pip install llmcompressor==0.15.0 nvidia-modelopt==0.49.0 autoawq==0.2.9 gptqmodel==7.7.0
    python make_fixtures.py autoawq

Each is the same random Llama. `logits.safetensors` holds what the producer itself computes for
`PROMPT`, so the tests do not rest on our reading of the layouts.
"""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE, GROUP_SIZE = 32, 32
TEXT = torch.randint(VOCAB_SIZE, (8, 64), generator=torch.Generator().manual_seed(1))
PROMPT = TEXT[:1, :24]
KEPT_FILES = ("config.json", "hf_quant_config.json", "model.safetensors", "rank0.safetensors")


def random_llama(folder):
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for weight in model.parameters():
            # Each row and each column gets its own range, so a misplaced scale shows.
            weight *= torch.empty(weight.shape[-1]).uniform_(0.3, 1.7)
            if weight.dim() == 2:
                weight *= torch.empty(len(weight), 1).uniform_(0.5, 1.5)
    model.half().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float16)


def tokenizer():
    """The calibration data is already ids, but a tokenizer is required all the same."""
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def with_llm_compressor(scheme, model, folder):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    for side in (group.weights, group.input_activations):
        if side and side.group_size == 128:
            side.group_size = GROUP_SIZE
        if side and side.block_structure:
            side.block_structure = [16, GROUP_SIZE]
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    rows = {"input_ids": TEXT.tolist(), "attention_mask": torch.ones_like(TEXT).tolist()}
    oneshot(model=model, processor=tokenizer(), recipe=recipe, dataset=Dataset.from_dict(rows))
    logits = model(PROMPT).logits
    model.save_pretrained(folder, save_compressed=True)
    return logits


def with_modelopt(scheme, model, folder, *, kv_cache=None, for_tensorrt_llm=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch import export

    def shrink_groups(value):
        if isinstance(value, dict):
            return {k: GROUP_SIZE if v == 128 else shrink_groups(v) for k, v in value.items()}
        return list(map(shrink_groups, value)) if isinstance(value, list) else value

    settings = shrink_groups(copy.deepcopy(getattr(mtq, scheme)))
    if kv_cache:
        settings["quant_cfg"] += getattr(mtq, kv_cache)["quant_cfg"]
    mtq.quantize(model, settings, forward_loop=lambda model: model(TEXT))
    # Exporting rounds the layers that it merges again, so that is done before the logits.
    if "AWQ" in scheme and for_tensorrt_llm:
        layer = model.model.layers[0].self_attn
        export.quant_utils.preprocess_linear_fusion([layer.q_proj, layer.k_proj, layer.v_proj])
    elif "AWQ" in scheme:
        export.unified_export_hf.requantize_resmooth_fused_llm_layers(model)
    logits = nvfp4_logits(model) if "NVFP4" in scheme else model(PROMPT).logits
    if for_tensorrt_llm:
        export.export_tensorrt_llm_checkpoint(model, "llama", torch.float16, folder, 1)
    else:
        export.export_hf_checkpoint(model, export_dir=folder)
    return logits


def nvfp4_logits(model):
    """ModelOpt simulates NVFP4 only on a GPU, so these are of its own widening of the weights."""
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(copy.deepcopy(model), export_dir=folder)
        stored = load_file(Path(folder, "model.safetensors"))
    plain = LlamaForCausalLM.from_pretrained(model.name_or_path, dtype=torch.float16)
    for name, weight in plain.named_parameters():
        if "proj" in name:
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            packed = NVFP4QTensor(weight.shape, weight.dtype, stored[name])
            weight.copy_(packed.dequantize(block_sizes={-1: 16}, **scales))
    return plain(PROMPT).logits


def with_autoawq(model, folder):
    from awq import AutoAWQForCausalLM

    wrapped = AutoAWQForCausalLM.from_pretrained(model.name_or_path, device_map="cpu")
    settings = {"zero_point": True, "q_group_size": GROUP_SIZE, "w_bit": 4, "version": "GEMM"}
    wrapped.quantize(
        tokenizer(), settings, calib_data=TEXT.tolist(), max_calib_seq_len=64, apply_clip=False
    )
    wrapped.save_quantized(folder)
    return wrapped.model(PROMPT).logits


def with_gptqmodel(model, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    wrapped = GPTQModel.load(model.name_or_path, config)
    wrapped.quantize(
        [{"input_ids": row, "attention_mask": [1] * len(row)} for row in TEXT.tolist()]
    )
    wrapped.save(folder)
    return GPTQModel.load(folder, device="cpu", backend=BACKEND.TORCH).model(PROMPT).logits


def with_transformers_block_fp8(model, folder):
    """Its FP8 products need a GPU, so the logits are of its own widening of these weights."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=(16, GROUP_SIZE))
    tensors = model.state_dict()
    matrices = {name: [weight] for name, weight in tensors.items() if "proj" in name}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(matrices)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float16)(PROMPT).logits


as_tensorrt_llm = partial(with_modelopt, for_tensorrt_llm=True)
FIXTURES = {
    "compressed-tensors-w4a16": partial(with_llm_compressor, "W4A16_ASYM"),
    "compressed-tensors-w8a16": partial(with_llm_compressor, "W8A16"),
    "compressed-tensors-w8a8": partial(with_llm_compressor, "W8A8"),
    "compressed-tensors-w4a8": partial(with_llm_compressor, "W4AFP8"),
    "compressed-tensors-block-fp8": partial(with_llm_compressor, "FP8_BLOCK"),
    "compressed-tensors-nvfp4": partial(with_llm_compressor, "NVFP4"),
    "compressed-tensors-mxfp4": partial(with_llm_compressor, "MXFP4A16"),
    "modelopt-awq": partial(with_modelopt, "INT4_AWQ_CFG"),
    "modelopt-w4a8": partial(with_modelopt, "W4A8_AWQ_BETA_CFG"),
    "modelopt-smoothquant": partial(with_modelopt, "INT8_SMOOTHQUANT_CFG"),
    "modelopt-nvfp4": partial(with_modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-block-fp8": partial(with_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "tensorrt-llm-fp8": partial(as_tensorrt_llm, "FP8_DEFAULT_CFG", kv_cache="FP8_KV_CFG"),
    "tensorrt-llm-awq": partial(as_tensorrt_llm, "INT4_AWQ_CFG"),
    "tensorrt-llm-smoothquant": partial(as_tensorrt_llm, "INT8_SMOOTHQUANT_CFG"),
    "tensorrt-llm-nvfp4": partial(as_tensorrt_llm, "NVFP4_DEFAULT_CFG"),
    "autoawq": with_autoawq,
    "gptq-act-order": partial(with_gptqmodel, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-8-bit": partial(with_gptqmodel, bits=8, group_size=-1, act_group_aware=False),
    "transformers-block-fp8": with_transformers_block_fp8,
}


@torch.no_grad()
def make(name):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
        logits = FIXTURES[name](random_llama(source), output)
        target = Path(__file__).parent / name
        target.mkdir(exist_ok=True)
        for file in Path(output).iterdir():
            if file.name in KEPT_FILES:
                shutil.copyfile(file, target / file.name)
    save_file({"ids": PROMPT[0].clone(), "logits": logits[0]}, target / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or FIXTURES:
        make(name)
