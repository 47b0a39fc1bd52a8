"""LoRA beside a model's layers. The model does not know: it is handed other ops.

Each adapted layer has a bank, which holds every unit's two matrices for it. Where layers were
merged, each part has its own rows in both matrices, and zeros for the other parts' outputs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.peft import PeftFolder
from stoker.checkpoint.weights import Weights
from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, ModelError
from stoker.core.lora import UNIT_RANK
from stoker.layers.block import Block
from stoker.layers.decoder import Decoder, Embedding
from stoker.ops.operands import Activations, Bank, Batch, Linear, Origin
from stoker.ops.reference import ReferenceOps

_TENSORRT_NAMES = {
    **{f"attn_{x}": (f"{x}_proj",) for x in "qkv"},
    "attn_qkv": ("q_proj", "query_key_value", "c_attn"),
    "attn_dense": ("o_proj", "dense", "attn.c_proj"),
    "mlp_h_to_4h": ("gate_proj", "dense_h_to_4h", "c_fc"),
    "mlp_gate": ("up_proj",),
    "mlp_4h_to_h": ("down_proj", "dense_4h_to_h", "mlp.c_proj"),
}

Layer = Linear | Embedding
# By layer, and then by unit: `down` [rank, inputs] and `up` [rank, outputs], scale included.
AdapterWeights = dict[Layer, list[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class _Shape:
    origin: Origin
    num_inputs: int


def _short_name(module: str) -> str:
    """transformers' releases nest the text model of a multimodal one in different ways."""
    return re.sub(r"^((language_)?model\.)+", "", module)


def _advice_on_base(folder: PeftFolder) -> str:
    stated = f": its config names {quoted(folder.base_name)}" if folder.base_name else ""
    return f"Check that it was made for this model{stated}."


def _plain_gates(block: Block) -> list[Linear]:
    """Those that are applied as any linear layer is. Routers and latents' expansions are not."""
    return [gate for gate in block.gates if gate.reader == "any"]


def _shapes(model: Decoder) -> dict[Layer, _Shape]:
    vocab_size, hidden_size = model.embedding.tokens.shape
    name = model.embedding.names[0].removesuffix(".weight")
    shapes: dict[Layer, _Shape] = {model.embedding: _Shape(Origin({name: hidden_size}), vocab_size)}
    gates = [x for block in model.blocks for x in _plain_gates(block)]
    for linear in [*(x for block in model.blocks for x in block.linears), *gates, model.head]:
        assert linear.origin is not None
        if not linear.num_experts:
            shapes[linear] = _Shape(linear.origin, linear.num_inputs)
    return shapes


class Banks:
    def __init__(self, model: Decoder, targets: Sequence[str]) -> None:
        self._shapes = _shapes(model)
        self._modules = {
            _short_name(name): x for x, s in self._shapes.items() for name in s.origin.widths
        }
        # transformers 5 gives every family's head this name, whatever its checkpoint has.
        self._modules.setdefault("lm_head", model.head)
        self._adapted = self._choose_layers(targets) if targets else list(self._shapes)
        self._like = model.embedding.tokens
        self.by_layer: dict[Layer, Bank] = {}

    @property
    def unit_bytes(self) -> int:
        shapes = (self._shapes[layer] for layer in self._adapted)
        return self._like.itemsize * sum(
            UNIT_RANK * len(s.origin.widths) * (s.num_inputs + sum(s.origin.widths.values()))
            for s in shapes
        )

    def allocate(self, num_units: int) -> None:
        for layer in self._adapted:
            shape = self._shapes[layer]
            rows = (num_units, UNIT_RANK * len(shape.origin.widths))
            down = self._like.new_zeros(*rows, shape.num_inputs)
            up = self._like.new_zeros(*rows, sum(shape.origin.widths.values()))
            self.by_layer[layer] = Bank(
                down, up, self._like.new_zeros(num_units, dtype=torch.int32)
            )

    def install(self, units: Sequence[int], weights: AdapterWeights) -> None:
        """Queued behind the steps that may still read these units."""
        for layer, bank in self.by_layer.items():
            pairs = weights.get(layer, [])
            for index, unit in enumerate(units):
                rank = len(pairs[index][0]) if index < len(pairs) else 0
                bank.ranks[unit].fill_(rank)
                if rank:
                    bank.down[unit, :rank].copy_(pairs[index][0], non_blocking=True)
                    bank.up[unit, :rank].copy_(pairs[index][1], non_blocking=True)

    def arrange(self, folder: PeftFolder, stored: Weights) -> AdapterWeights:
        """An adapter's tensors in host memory, as the banks hold them. Any thread may call it."""
        parts: dict[Layer, list[tuple[Tensor, Tensor]]] = {}
        unread = set(stored.names())
        for name in stored.names():
            prefix, is_linear, _ = name.rpartition(".lora_A.weight")
            if not is_linear:
                prefix, is_embedding, _ = name.rpartition(".lora_embedding_A")
                if not is_embedding:
                    continue
            partner = f"{prefix}.lora_B.weight" if is_linear else f"{prefix}.lora_embedding_B"
            module = prefix.removeprefix("base_model.model.")
            layer, down, up = self._read_part(
                folder, module, stored.read(name), stored.read(partner)
            )
            parts.setdefault(layer, []).append((down, up))
            unread -= {name, partner}
        for name in sorted(unread):
            self._check_unchanged_base(name, stored)
        if not parts:
            raise ModelError(f"{stored.source} holds no LoRA matrices.")
        return {layer: self._split(pairs) for layer, pairs in parts.items()}

    def _read_part(
        self, folder: PeftFolder, module: str, down: Tensor, up: Tensor
    ) -> tuple[Layer, Tensor, Tensor]:
        if (layer := self._modules.get(_short_name(module))) is None:
            raise ModelError(
                f"The adapter changes {module}, which this model does not have, or cannot adapt. "
                f"{_advice_on_base(folder)} "
                "Routed experts, their router, latent attention's kv_b_proj and the encoder of "
                "images take no adapter. Merge such an adapter into its model with PEFT."
            )
        if layer not in self._adapted:
            raise ModelError(f"The adapter changes {module}. Add that to lora_target_modules.")
        shape, rank = self._shapes[layer], folder.rank_of(module)
        widths = shape.origin.widths
        part = {_short_name(x): x for x in widths}.get(_short_name(module), next(iter(widths)))
        wanted = [(rank, shape.num_inputs), (widths[part], rank)]
        if [down.shape, up.shape] != wanted:
            raise ModelError(
                f"The adapter's matrices for {module} are {list(down.shape)} and {list(up.shape)}, "
                f"where its config and this model imply {list(wanted[0])} and {list(wanted[1])}. "
                + _advice_on_base(folder)
            )
        scaled = up.float().T * folder.scale_of(module)
        if not all(x.to(self._like.dtype).isfinite().all() for x in (down, scaled)):
            raise ModelError(f"The adapter's matrices for {module} are not finite.")
        merged = torch.cat(
            [scaled if name == part else torch.zeros(rank, n) for name, n in widths.items()], 1
        )
        order = shape.origin.order
        return layer, down, merged if order is None else merged[:, order.cpu()]

    def _check_unchanged_base(self, name: str, stored: Weights) -> None:
        """PEFT also saves an adapted embedding or head itself, in case it was resized."""
        module = name.removeprefix("base_model.model.").removesuffix(".weight")
        layer = self._modules.get(_short_name(module.removesuffix(".base_layer")))
        shape = stored.read(name).shape
        spans_vocabulary = isinstance(layer, Embedding) or layer is self._modules["lm_head"]
        if spans_vocabulary and shape[1:] == self._like.shape[1:] and shape != self._like.shape:
            raise ModelError(
                f"The adapter's {name} has {shape[0]:,} rows, and this model's vocabulary has "
                f"{len(self._like):,} tokens. Merge the adapter into its resized model with PEFT, "
                "and serve that."
            )
        if layer is not None and shape == self._like.shape:
            base, rows = self._base_rows(layer)
            is_readable = not base.is_meta and base.itemsize > 1 and base.is_floating_point()
            tensor = stored.read(name)[rows].float()
            if not is_readable or torch.dist(base.cpu().float(), tensor) <= tensor.norm() / 100:
                return
        raise ModelError(
            f"The adapter holds {name}, which Stoker cannot apply. Merge the adapter into its "
            "model with PEFT, and serve that."
        )

    def _base_rows(self, layer: Layer) -> tuple[Tensor, slice]:
        """The weights that are at hand, and which of the layer's rows they are."""
        return layer.tokens if isinstance(layer, Embedding) else layer.weight, slice(None)

    def _split(self, parts: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        def for_unit(matrices: Sequence[Tensor], first: int) -> Tensor:
            rows = torch.cat([x[first : first + UNIT_RANK].to(self._like.dtype) for x in matrices])
            return rows.pin_memory() if self._like.is_cuda else rows

        downs, ups = zip(*parts, strict=True)
        firsts = range(0, max(map(len, downs)), UNIT_RANK)
        return [(for_unit(downs, first), for_unit(ups, first)) for first in firsts]

    def _choose_layers(self, targets: Sequence[str]) -> list[Layer]:
        chosen = set()
        for target in targets:
            endings = tuple(
                f".{_short_name(name)}" for name in _TENSORRT_NAMES.get(target, (target,))
            )
            found = {x for name, x in self._modules.items() if f".{name}".endswith(endings)}
            if not found:
                names = sorted({name.rpartition(".")[2] for name in self._modules})
                raise ConfigError(
                    f"lora_target_modules names {target!r}, but this model has {', '.join(names)}."
                )
            chosen |= found
        return [layer for layer in self._shapes if layer in chosen]


class AdaptedOps:
    """Ops for one set of rows, some of which have adapters. All else goes to the plain ops."""

    def __init__(self, ops: ReferenceOps, banks: Banks, work: Any) -> None:
        self._ops, self._banks, self._work = ops, banks.by_layer, work

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, embedding: Embedding, batch: Batch) -> Tensor:
        x = embedding.tokens.index_select(0, batch.token_ids)
        if (bank := self._banks.get(embedding)) is not None:
            self._ops.add_low_rank(x, batch.token_ids, bank, self._work)
        return embedding.finish(x, batch)

    def linear(self, x: Activations, linear: Linear) -> Activations:
        if (bank := self._banks.get(linear)) is None:
            return self._ops.linear(x, linear)
        y = self._ops.product(x, linear)
        self._ops.add_low_rank(y, x, bank, self._work)
        return self._ops.activate(y, linear)

    def linear_onto(self, x: Activations, linear: Linear, residual: Tensor) -> Tensor | None:
        if (bank := self._banks.get(linear)) is not None:
            self._ops.add_low_rank(residual, x, bank, self._work)
        return self._ops.linear_onto(x, linear, residual)

    def logits(self, x: Activations, head: Linear, out: Tensor) -> None:
        self._ops.logits(x, head, out)
        if (bank := self._banks.get(head)) is not None:
            self._ops.add_low_rank(out, x, bank, self._work)
