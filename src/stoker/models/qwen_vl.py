"""Qwen2.5-VL: Qwen2, with a token for each cell of an image of any shape. Video is not read.

RoPE's frequencies are divided among three axes. Text moves along all of them, and an image's cells
take their row and column on the last two.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.core.images import MAX_IMAGE_TOKENS, Image
from stoker.core.plan import Ints
from stoker.layers import Block, Embedding, Settings, Source
from stoker.layers.settings import text_config
from stoker.layers.vision import Vision
from stoker.models.qwen import Qwen2
from stoker.ops.operands import Activations, Batch
from stoker.ops.reference import ACTIVATIONS
from stoker.ops.scores import rotate
from stoker.ops.staging import upload

_EPS, _THETA = 1e-6, 1e4  # The encoder's.


class QwenEncoder(Vision):
    """Most of its layers attend only within square windows. A cell is a few patches, merged."""

    max_tokens = MAX_IMAGE_TOKENS

    def __init__(self, source: Source, config: Settings, hidden_size: int) -> None:
        super().__init__()
        load = partial(self._load, source)
        width, inner = config.count("hidden_size"), config.count("intermediate_size", 3420)
        self._num_heads, self._depth = config.count("num_heads", 16), config.count("depth", 32)
        self._patch = config.count("patch_size", 14)
        self._merge = config.count("spatial_merge_size", 2)
        self._window = max(config.count("window_size", 112) // self._patch // self._merge, 1)
        self._global_layers = config.integers("fullatt_block_indexes", [7, 15, 23, 31])
        self._activation = ACTIVATIONS[config.activation("hidden_act", "silu")]
        self._theta = config.section("rope_parameters").number("rope_theta", _THETA)
        self.step_width = self._merge**2 * (12 * width + 2 * inner)

        frames, merged = config.count("temporal_patch_size", 2), width * self._merge**2
        load("visual.patch_embed.proj", width, 3, frames, self._patch, self._patch, bias=False)
        shapes = {"attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
        for index in range(self._depth):
            for name, shape in (shapes | {"mlp.down_proj": (width, inner)}).items():
                load(f"visual.blocks.{index}.{name}", *shape)
            for name in ("norm1", "norm2"):
                load(f"visual.blocks.{index}.{name}", width, bias=False)
        load("visual.merger.ln_q", width, bias=False)
        load("visual.merger.mlp.0", merged, merged)
        load("visual.merger.mlp.2", hidden_size, merged)

    def places(self, image: Image) -> Ints:
        cells = np.arange(image.num_tokens, dtype=np.int32)
        rows, columns = np.divmod(cells, image.width // self._patch // self._merge)
        return np.stack([0 * cells, rows, columns], 1)

    def encode(self, pixels: Tensor) -> Tensor:
        merge, (height, width) = self._merge, (n // self._patch for n in pixels.shape[1:])
        # Cell by cell, and each one's patches row by row.
        cells = np.arange(height * width).reshape(-1, merge, width // merge, merge)
        order = cells.swapaxes(1, 2).ravel()
        patches = F.unfold(pixels, self._patch, stride=self._patch).T[upload(order, pixels.device)]
        weight = self._pair("visual.patch_embed.proj")[0]
        frames = patches.view(len(patches), 3, 1, -1).expand(-1, -1, weight.shape[2], -1)
        x = F.linear(frames.flatten(1), weight.flatten(1))

        places = np.stack(np.divmod(order, width), 1)
        count = x.shape[1] // self._num_heads // 4
        frequencies = self._theta ** -(np.arange(count) / count)
        angles = (places[:, :, None] * frequencies).reshape(len(x), -1)
        turns = upload(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32), x.device)
        windows = [upload(each, x.device) for each in _windows(places // (merge * self._window))]
        whole = [torch.arange(len(x), device=x.device)[None]]
        for index in range(self._depth):
            groups = whole if index in self._global_layers else windows
            x = self._layer(x, f"visual.blocks.{index}", turns, groups)
        x = self._norm(x, "visual.merger.ln_q").view(len(x) // merge**2, -1)
        return self._linear(F.gelu(self._linear(x, "visual.merger.mlp.0")), "visual.merger.mlp.2")

    def _layer(self, x: Tensor, layer: str, turns: Tensor, groups: list[Tensor]) -> Tensor:
        qkv = self._linear(self._norm(x, f"{layer}.norm1"), f"{layer}.attn.qkv")
        q, k, v = qkv.view(len(x), 3, self._num_heads, -1).unbind(1)
        q, k = (rotate(each, turns).to(x.dtype) for each in (q, k))
        mixed = torch.empty_like(v)
        for members in groups:
            parts = [each[members].transpose(1, 2) for each in (q, k, v)]
            mixed[members] = F.scaled_dot_product_attention(*parts).transpose(1, 2)  # type: ignore[arg-type]
        x = x + self._linear(mixed.flatten(1), f"{layer}.attn.proj")
        y = self._norm(x, f"{layer}.norm2")
        gate, up = (self._linear(y, f"{layer}.mlp.{each}_proj") for each in ("gate", "up"))
        return x + self._linear(self._activation(gate) * up, f"{layer}.mlp.down_proj")

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[1:], self._pair(name)[0], _EPS)


def _windows(places: np.ndarray) -> list[np.ndarray]:
    """For each size of window, its patches: [windows, size]. `places` has each patch's window."""
    _, windows, sizes = np.unique(places, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(windows.ravel(), kind="stable")
    size_of = sizes[windows.ravel()[order]]
    return [order[size_of == size].reshape(-1, size) for size in np.unique(sizes)]


@dataclass(eq=False, kw_only=True)
class AxesBlock(Block):
    """It turns queries and keys itself, since attention knows only one position for a token."""

    frequencies: Tensor  # [3, head size / 2]: each one, in the row of its axis
    magnitude: float
    is_first: bool  # It finds the angles for all.

    @property
    def kind(self) -> Any:
        return super().kind, self.is_first

    def put_first(self) -> None:
        self.is_first = True

    def attend_to(self, qkv: Tensor, batch: Batch) -> Activations:
        if self.is_first:
            places = batch.path_positions[:, None] + batch.carried.get("shifts", 0)
            angles = (places[:, :, None] * self.frequencies).sum(1)[:, None, None]
            batch.carried["cos"], sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
            batch.carried["sin"] = torch.cat([-sin, sin], 2)
        heads = self.attention.heads
        pairs = qkv[:, : -heads.widths[2]].unflatten(1, (-1, 2, heads.dim // 2))
        torch.addcmul(pairs * batch.carried["cos"], pairs.flip(2), batch.carried["sin"], out=pairs)
        return super().attend_to(qkv, batch)


class QwenVl(Qwen2):
    defaults = Qwen2.defaults | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    renames = {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."}

    @classmethod
    def settings_of(cls, config: dict[str, Any]) -> Settings:
        """Published configs have the text model's settings at the top."""
        return super().settings_of(config | text_config(config))

    def __init__(self, config: Settings) -> None:
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.section(key)
        if rope.text("rope_type", rope.text("type", "default")) == "mrope":
            config = config.replace(**{key: (config.get(key) or {}) | {"rope_type": "default"}})
        super().__init__(config)
        assert self.rotary is not None
        self._turning, self.rotary = self.rotary, None
        self._sections = rope.integers("mrope_section", [16, 24, 24])
        if (
            len(self._sections) != 3
            or min(self._sections) < 0
            or 2 * sum(self._sections) != self.heads.dim
        ):
            raise ModelError("config.json: mrope_section needs three counts that make half a head.")
        self._encoder_config = config.section("vision_config")

    def embedding(self, source: Source) -> Embedding:
        embedding = super().embedding(source)
        embedding.vision = QwenEncoder(source, self._encoder_config, self.hidden_size)
        return embedding

    def block(self, source: Source, index: int) -> Block:
        parts = self._turning.frequencies.split(self._sections)
        return AxesBlock(
            **vars(super().block(source, index)),
            frequencies=torch.block_diag(*parts).to(source.device),
            magnitude=self._turning.magnitude,
            is_first=index == 0,
        )
