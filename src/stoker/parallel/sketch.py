"""Lets a family lay out whole blocks with no matrix in them, and reads a rank's cut of each."""

import torch
from torch import Tensor

from stoker.layers.cuts import Cut, cut_linear, in_order
from stoker.layers.decoder import Embedding, Family
from stoker.layers.formats import merge_linears
from stoker.layers.pieces import Part, PiecesSource, SlicingSource
from stoker.layers.source import Source
from stoker.ops.operands import Attention, Heads, Linear, Origin

_WEIGHT_FIELDS = ("weight", "bias", "weight_scale", "input_format", "packed")


def stand_in(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """It has a shape and takes no memory."""
    return torch.zeros((), device=device, dtype=dtype).expand(shape)


def is_stand_in(x: Tensor) -> bool:
    return not any(x.stride())


class Sketch(Source):
    """Small tensors come from `source`. Linear layers and the tokens' table are stand-ins."""

    def __init__(self, source: Source, family: Family) -> None:
        super().__init__(source.device, source.dtype)
        self.parts: dict[str, Part] = {}
        self._source, self._family = source, family
        self._table_shape: tuple[int, int] | None = None

    def embedding(self) -> Embedding:
        self._table_shape = self._family.vocab_size, self._family.hidden_size
        return self._family.embedding(self)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if shape != self._table_shape:
            return self._source.tensor(name, *shape)
        self._table_shape, layer = None, name.removesuffix(".weight")
        self.parts[layer] = Part(layer, shape[0], shape[1])
        return stand_in(shape, self.device, self.dtype)

    def exact(self, name: str, *shape: int) -> Tensor:
        return self._source.exact(name, *shape)

    def stores_linear(self, name: str) -> bool:
        return self._source.stores_linear(name)

    def attention(self, name: str, heads: Heads, score_scale: float) -> Attention:
        return self._source.attention(name, heads, score_scale)

    def widen(self, linear: Linear) -> None:
        """Gives a finished stand-in its inputs. It had none, so that reordering it cost nothing."""
        if linear.weight.shape[1] == 0:
            assert linear.origin is not None
            inputs = self.parts[next(iter(linear.origin.widths))].inputs
            linear.weight = stand_in((len(linear.weight), inputs), self.device, self.dtype)

    def fill(self, linear: Linear, cut: Cut) -> None:
        """Turns a whole layer, real or a stand-in, into its cut."""
        if not is_stand_in(linear.weight):
            return cut_in_place(linear, cut)
        assert linear.origin is not None
        wanted = stored_places(linear.origin, cut)
        pieces = {
            name: self.piece(name, Cut(rows, cut.columns))
            for name, rows in rows_by_part(linear.origin, wanted).items()
        }
        merged = merge_linears(list(pieces.values()), list(pieces))
        _adopt(linear, in_order(merged, wanted.argsort().argsort()))

    def piece(self, name: str, cut: Cut) -> Linear:
        assert isinstance(self._source, SlicingSource | PiecesSource)
        return self._source.piece(self.parts[name], cut)

    def refuse_left_overs(self, unused_prefixes: tuple[str, ...]) -> None:
        if isinstance(self._source, SlicingSource | PiecesSource):
            self._source.dismiss(self.parts)
        self._source.refuse_left_overs(unused_prefixes)

    def _part(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool) -> Linear:
        self.parts[name] = Part(name, outputs, inputs, bias, transposed)
        return Linear(torch.empty(outputs, 0), torch.empty(outputs) if bias else None)


def cut_in_place(linear: Linear, cut: Cut) -> None:
    if cut.rows is not None or cut.columns is not None:
        _adopt(linear, cut_linear(linear, cut, linear.weight.device))


def stored_places(origin: Origin, cut: Cut) -> Tensor:
    """For each row that is kept, its place in the stack of the checkpoint's layers."""
    places = torch.arange(sum(origin.widths.values())) if origin.order is None else origin.order
    return places.cpu() if cut.rows is None else places.cpu()[cut.rows]


def rows_by_part(origin: Origin, places: Tensor) -> dict[str, Tensor | None]:
    """The rows that `places` name in each layer of which they name any, in order. None is all."""
    ends = torch.tensor(list(origin.widths.values())).cumsum(0)
    ordered = places.sort().values
    runs = ordered.tensor_split(torch.searchsorted(ordered, ends[:-1]))
    return {
        name: None if len(run) == width else run - (end - width)
        for (name, width), end, run in zip(origin.widths.items(), ends, runs, strict=True)
        if len(run)
    }


def _adopt(linear: Linear, weights: Linear) -> None:
    for name in _WEIGHT_FIELDS:
        setattr(linear, name, getattr(weights, name))
