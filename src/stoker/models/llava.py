"""LLaVA 1.5: Llama, with CLIP's view of each patch of an image in place of a token's embedding."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.layers import Embedding, Settings, Source
from stoker.layers.settings import text_config
from stoker.layers.vision import Vision
from stoker.models.llama import Llama
from stoker.ops.reference import ACTIVATIONS

_TOWER, _PROJECTOR = "vision_tower.vision_model.", "multi_modal_projector."
# From transformers 5's names to the published ones, which Gemma 3 shares.
LLAVA_RENAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.(vision_tower|multi_modal_projector)\.": r"\1.",
    r"^vision_tower\.(?!vision_model\.)": _TOWER,
}


class Clip(Vision):
    def __init__(self, source: Source, whole: Settings, hidden_size: int) -> None:
        super().__init__()
        config, load = whole.section("vision_config"), partial(self._load, source)
        width, inner = config.count("hidden_size", 768), config.count("intermediate_size", 3072)
        self._num_heads = config.count("num_attention_heads", 12)
        self._patch = config.count("patch_size", 32)
        self._eps = config.number("layer_norm_eps", 1e-5)
        self._activation = _activation(config, "hidden_act", "quick_gelu")
        self._projector_activation = _activation(whole, "projector_hidden_act", "gelu")
        self._keeps_summary = whole.text("vision_feature_select_strategy", "default") == "full"
        self.max_tokens = (config.count("image_size", 224) // self._patch) ** 2 + 1
        self.step_width = 8 * width + 2 * inner
        depth = config.count("num_hidden_layers", 12)
        self._depths = [index % (depth + 1) for index in whole.integers("feature_layers", [-2])]

        name = f"{_TOWER}embeddings.class_embedding"
        self.weights[name] = source.tensor(name, width)
        load(f"{_TOWER}embeddings.patch_embedding", width, 3, self._patch, self._patch, bias=False)
        load(f"{_TOWER}embeddings.position_embedding", self.max_tokens, width, bias=False)
        for name in ("pre_layrnorm", "post_layernorm"):  # The second is never used.
            load(_TOWER + name, width)
        shapes = {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width)}
        shapes |= {f"self_attn.{x}_proj": (width, width) for x in ("q", "k", "v", "out")}
        for index in range(depth):
            for name, shape in (shapes | {"mlp.fc2": (width, inner)}).items():
                load(f"{_TOWER}encoder.layers.{index}.{name}", *shape)
        bias = whole.flag("multimodal_projector_bias", True)
        load(f"{_PROJECTOR}linear_1", hidden_size, width * len(self._depths), bias=bias)
        load(f"{_PROJECTOR}linear_2", hidden_size, hidden_size, bias=bias)

    def encode(self, pixels: Tensor) -> Tensor:
        stem = f"{_TOWER}embeddings."
        patches = F.unfold(pixels, self._patch, stride=self._patch).T
        x = F.linear(patches, self._pair(f"{stem}patch_embedding")[0].flatten(1))
        x = torch.cat([self.weights[f"{stem}class_embedding"][None], x])
        x += self.weights[f"{stem}position_embedding.weight"]
        states = [self._norm(x, f"{_TOWER}pre_layrnorm")]
        for index in range(max(self._depths)):
            states.append(self._layer(states[-1], f"{_TOWER}encoder.layers.{index}"))
        x = torch.cat([states[depth] for depth in self._depths], 1)
        x = x if self._keeps_summary else x[1:]
        x = self._projector_activation(self._linear(x, f"{_PROJECTOR}linear_1"))
        return self._linear(x, f"{_PROJECTOR}linear_2")

    def _layer(self, x: Tensor, layer: str) -> Tensor:
        y = self._norm(x, f"{layer}.layer_norm1")
        parts = (self._linear(y, f"{layer}.self_attn.{each}_proj") for each in "qkv")
        q, k, v = (part.unflatten(1, (self._num_heads, -1)).transpose(0, 1)[None] for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        x = x + self._linear(mixed, f"{layer}.self_attn.out_proj")
        y = self._linear(self._norm(x, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1")
        return x + self._linear(self._activation(y), f"{layer}.mlp.fc2")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[1:], *self._pair(name), self._eps)


def _activation(config: Settings, key: str, default: str) -> Any:
    if config.text(key, default) == "quick_gelu":
        return lambda x: x * torch.sigmoid(1.702 * x)
    return ACTIVATIONS[config.activation(key, default)]


class Llava(Llama):
    # Published configs leave out whatever is as in Llama 2 7B.
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    base_prefix, head_name = "language_model.model.", "language_model.lm_head"
    renames = LLAVA_RENAMES

    @classmethod
    def settings_of(cls, config: dict[str, Any]) -> Settings:
        layers = config.get("vision_feature_layer", -2)
        whole = config | {"feature_layers": layers if isinstance(layers, list) else [layers]}
        return super().settings_of(text_config(config) | {"whole": whole})

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._whole = config.section("whole")
        for part, kind in [
            (config, "llama"),
            (self._whole.section("vision_config"), "clip_vision_model"),
        ]:
            if (found := part.text("model_type", kind)) != kind:
                raise ModelError(
                    f"config.json: LLaVA is supported with {kind}, but not with {found}."
                )

    def embedding(self, source: Source) -> Embedding:
        embedding = super().embedding(source)
        embedding.vision = Clip(source, self._whole, self.hidden_size)
        return embedding
