"""From TensorRT-LLM's `lora_weights` and `lora_config` to the two files of a PEFT folder."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from stoker.checkpoint.files import read_json
from stoker.checkpoint.peft import CONFIG_FILE, WEIGHT_FILES
from stoker.core.errors import RequestError
from stoker.protocols.triton.errors import UnsupportedError
from stoker.protocols.triton.tensors import Array

# By module id. 5 is the gate and 7 is not, whatever the comments in NVIDIA's template say.
_MODULES = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    *((f"self_attn.{name}_proj",) for name in "qkvo"),
    *((f"mlp.{name}_proj",) for name in ("gate", "down", "up")),
)


def peft_files(weights: Array, config: Array, model_folder: Path) -> dict[str, bytes]:
    """Both arrays are flat. A row of weights is A and then B, whose scale is in it already."""
    if not len(config) or len(config) % 3 or len(weights) % (len(config) // 3):
        raise RequestError(
            "lora_config needs a module, a layer and a rank for each row of lora_weights."
        )
    num_layers, shapes = _read_shapes(model_folder)
    tensors, ranks = {}, {}
    rows = zip(config.reshape(-1, 3).tolist(), weights.reshape(len(config) // 3, -1), strict=True)
    for (module, layer, rank), values in rows:
        if not (0 <= module < len(_MODULES) and 0 <= layer < num_layers and rank > 0):
            raise RequestError(
                f"lora_config has the row {[module, layer, rank]}. Modules go from 0 to "
                f"{len(_MODULES) - 1}, layers from 0 to {num_layers - 1}, and ranks from 1."
            )
        parts = _MODULES[module]
        num_inputs = shapes[parts[0]][0]
        ends = np.cumsum([num_inputs, *(shapes[part][1] for part in parts)]) * rank
        if ends[-1] > len(values):
            raise RequestError(
                f"Module {module} at rank {rank} needs {ends[-1]} values, but a row of "
                f"lora_weights has {len(values)}."
            )
        down, *ups, _padding = np.split(values, ends)
        for part, up in zip(parts, ups, strict=True):
            name = f"model.layers.{layer}.{part}"
            if re.escape(name) in ranks:
                raise RequestError(f"lora_config names {name} twice.")
            ranks[re.escape(name)] = rank
            tensors[f"base_model.model.{name}.lora_A.weight"] = down.reshape(rank, -1).copy()
            tensors[f"base_model.model.{name}.lora_B.weight"] = up.reshape(-1, rank).copy()
    usual = max(ranks.values())
    others = {name: rank for name, rank in ranks.items() if rank != usual}
    settings = {"r": usual, "lora_alpha": usual, "rank_pattern": others, "alpha_pattern": others}
    return {CONFIG_FILE: json.dumps(settings).encode(), WEIGHT_FILES[0]: save(tensors)}


def _read_shapes(model_folder: Path) -> tuple[int, dict[str, tuple[int, int]]]:
    """The number of layers, and each module's inputs and outputs."""
    config = read_json(model_folder / "config.json")
    if config.get("model_type") == "gpt_neox" or "intermediate_size" not in config:
        raise UnsupportedError("lora_weights are supported for models with Llama's layout only.")
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    num_heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config.get("head_size") or hidden // num_heads
    kv_width = (config.get("num_key_value_heads") or num_heads) * head_size
    return config["num_hidden_layers"], {
        "self_attn.q_proj": (hidden, num_heads * head_size),
        "self_attn.k_proj": (hidden, kv_width),
        "self_attn.v_proj": (hidden, kv_width),
        "self_attn.o_proj": (num_heads * head_size, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
