"""Adapters on a rank. The leader reads one whole, and each rank keeps its own cut of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.peft import PeftFolder
from stoker.checkpoint.weights import Weights
from stoker.core.layout import Place
from stoker.core.lora import UNIT_RANK
from stoker.layers.adapters import Banks, Layer
from stoker.layers.cuts import Columns, Cut
from stoker.layers.decoder import Embedding
from stoker.ops.operands import Bank, Linear
from stoker.parallel.act_order import Regrouping
from stoker.parallel.loading import Slices
from stoker.parallel.splitting import cuts_of, vocabulary_cut, vocabulary_part


class RankBanks(Banks):
    """Weights are keyed by their layer's place in the whole model, which all ranks agree on."""

    def __init__(
        self,
        slices: Slices,
        place: Place,
        targets: Sequence[str],
        regroupings: dict[Linear, Regrouping],
    ) -> None:
        super().__init__(slices.outline, targets)
        self._inputs: dict[Layer, Tensor] = {x: each.wanted for x, each in regroupings.items()}
        outline, vocab_size = slices.outline, len(slices.outline.embedding.tokens)
        own: dict[Layer, tuple[Layer, Cut]] = {}
        for index, block in slices.blocks.items():
            cuts = cuts_of(whole := outline.blocks[index], place)
            pairs = zip(whole.linears + whole.gates, block.linears + block.gates, strict=True)
            own |= {x: (y, cuts[x]) for x, y in pairs}
        self._vocabulary = part = vocabulary_part(vocab_size, place)
        if slices.table is not None:  # An adapter takes a token for the table's input.
            own[outline.embedding] = slices.table, Cut(columns=Columns(part.start, part.stop, 1))
        if slices.head is not None:
            own[outline.head] = slices.head, vocabulary_cut(vocab_size, place)
        self._own = own
        self._keys = {layer: key for key, layer in enumerate(self._adapted)}

    @property
    def unit_bytes(self) -> int:
        sizes = self._sizes().values()
        return self._like.itemsize * sum(
            rank * (inputs + outputs) for rank, inputs, outputs in sizes
        )

    def allocate(self, num_units: int) -> None:
        zeros = self._like.new_zeros
        for layer, (rank, inputs, outputs) in self._sizes().items():
            down, up = zeros(num_units, rank, inputs), zeros(num_units, rank, outputs)
            self.by_layer[layer] = Bank(down, up, zeros(num_units, dtype=torch.int32))

    def arrange(self, folder: PeftFolder, stored: Weights) -> Any:
        return {self._keys[x]: pairs for x, pairs in super().arrange(folder, stored).items()}

    def install(self, units: Sequence[int], weights: Any) -> None:
        cut_weights = {
            layer: [self._cut(down, up, layer, cut) for down, up in weights[self._keys[whole]]]
            for whole, (layer, cut) in self._own.items()
            if self._keys.get(whole) in weights
        }
        super().install(units, cut_weights)

    def _base_rows(self, layer: Layer) -> tuple[Tensor, slice]:
        if layer not in self._own:
            return torch.empty(0, device="meta"), slice(0)
        own, part = self._own[layer][0], self._vocabulary
        return own.tokens if isinstance(own, Embedding) else own.weight, slice(
            part.start, part.stop
        )

    def _cut(self, down: Tensor, up: Tensor, layer: Layer, cut: Cut) -> tuple[Tensor, Tensor]:
        if layer in self._inputs:
            down = down.index_select(1, self._inputs[layer])
        elif cut.columns is not None:
            down = down[:, cut.columns.start : cut.columns.stop].contiguous()
        up = up if cut.rows is None else up[:, cut.rows]
        return (down.pin_memory(), up.pin_memory()) if self._like.is_cuda else (down, up)

    def _sizes(self) -> dict[Layer, tuple[int, int, int]]:
        """A unit's rank, inputs and outputs."""
        sizes = {}
        for whole, (layer, (rows, columns)) in self._own.items():
            if whole in self._keys:
                shape, widths = self._shapes[whole], self._shapes[whole].origin.widths
                inputs = shape.num_inputs if columns is None else columns.stop - columns.start
                outputs = sum(widths.values()) if rows is None else len(rows)
                sizes[layer] = UNIT_RANK * len(widths), inputs, outputs
        return sizes
