"""Write the tiny FP8 checkpoints beside this file, with the producers' own packages.

They need their own environment, and run on a CPU:

    pip install llmcompressor==0.15.0 nvidia-modelopt==0.49.0
    python make_fixtures.py compressed-tensors-static

Each is the same random Llama. `logits.safetensors` holds what the producer's own simulation of
FP8 gives for `PROMPT`, so the tests do not rest on our reading of the layouts.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

VOCAB_SIZE = 64
PROMPT = torch.randint(VOCAB_SIZE, (1, 48), generator=torch.Generator().manual_seed(1))
KEPT_FILES = ("config.json", "hf_quant_config.json", "model.safetensors")
IGNORED = "model.layers.1.mlp.down_proj"


def random_llama(folder):
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for weight in model.parameters():
            # Each matrix and each of its rows gets its own range, so a misplaced scale shows.
            if weight.dim() == 2:
                weight *= torch.empty(()).uniform_(0.5, 1.5)
                weight *= torch.empty(len(weight), 1).uniform_(0.5, 1.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def with_llm_compressor(model, folder, *, scheme, kv_cache, ignored):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    recipe = QuantizationModifier(
        targets="Linear",
        scheme=scheme,
        ignore=["lm_head", *ignored],
        kv_cache_scheme=fp8 if kv_cache else None,
    )
    # The calibration data is already ids, but a tokenizer is required all the same.
    empty = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=empty, pad_token="<pad>")
    rows = {"input_ids": PROMPT.tolist(), "attention_mask": torch.ones_like(PROMPT).tolist()}
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=Dataset.from_dict(rows))
    logits = model(PROMPT).logits
    model.save_pretrained(folder, save_compressed=True)
    return logits


def with_modelopt(model, folder, *, scheme, kv_cache, ignored):
    import copy

    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    settings = copy.deepcopy(getattr(mtq, scheme))
    if kv_cache:
        settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    settings["quant_cfg"] += [{"quantizer_name": f"*{name}*", "enable": False} for name in ignored]
    mtq.quantize(model, settings, forward_loop=lambda model: model(PROMPT))
    logits = model(PROMPT).logits
    export_hf_checkpoint(model, export_dir=folder)
    return logits


# By name: the producer, its scheme, whether the KV cache is FP8, and layers left in 16 bits.
FIXTURES = {
    "compressed-tensors-static": (with_llm_compressor, "FP8", True, []),
    "compressed-tensors-dynamic": (with_llm_compressor, "FP8_DYNAMIC", False, [IGNORED]),
    "modelopt-static": (with_modelopt, "FP8_DEFAULT_CFG", True, [IGNORED]),
    "modelopt-dynamic": (with_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG", False, []),
}


@torch.no_grad()
def make(name):
    produce, scheme, kv_cache, ignored = FIXTURES[name]
    target = Path(__file__).parent / name
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
        model = random_llama(source)
        logits = produce(model, output, scheme=scheme, kv_cache=kv_cache, ignored=ignored)
        for file in Path(output).iterdir():
            if file.name in KEPT_FILES:
                shutil.copyfile(file, target / file.name)
    save_file({"ids": PROMPT[0], "logits": logits[0]}, target / "logits.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or FIXTURES:
        make(name)
