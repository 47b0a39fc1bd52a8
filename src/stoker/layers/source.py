"""Where a model's tensors come from: a checkpoint, or a random generator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from stoker.checkpoint.left_overs import refuse_left_overs
from stoker.checkpoint.producers.common import LayerReader, StoredLayer, read_undeclared_fp8
from stoker.checkpoint.uploads import copy_to
from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError
from stoker.layers.formats import as_gated, merge_linears, reorder_outputs, set_matrix
from stoker.ops.operands import Activation, Attention, Heads, Linear, Norm, Origin, Router


class Source(ABC):
    """Hands out layers by their checkpoint names, on the model's device and in its dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor: ...

    def exact(self, name: str, *shape: int) -> Tensor:
        """A small tensor, in float32 whatever the model's dtype."""
        dtype, self.dtype = self.dtype, torch.float32
        try:
            return self.tensor(name, *shape)
        finally:
            self.dtype = dtype

    def stores_linear(self, name: str) -> bool:
        return False

    def can_give(self, name: str) -> bool:
        """For a linear layer that a checkpoint may leave out."""
        return self.stores_linear(name)

    def refuse_left_overs(self, unused_prefixes: tuple[str, ...]) -> None:  # noqa: B027
        """Called once a whole model has been read."""

    def unused_tensors(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        """As they are stored, those under `prefixes` that have not been read."""
        return iter(())

    def attention(self, name: str, heads: Heads, score_scale: float) -> Attention:
        return Attention(heads, score_scale, name=name)

    def norm(
        self, name: str, width: int, eps: float, *, centered: bool = False, offset: float = 0
    ) -> Norm:
        """`offset` is added to the stored weight, in float32, where 16 bits would lose it."""
        bias = self.tensor(f"{name}.bias", width) if centered else None
        weight = self.tensor(f"{name}.weight", width)
        weight = weight.float() + offset if offset else weight
        return Norm(weight, eps, bias, centered, name=name, offset=offset)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        activation: Activation | None = None,
    ) -> Linear:
        """One layer that computes all of `outputs` (name: width), side by side."""
        parts = [self._part(name, n, inputs, bias, transposed) for name, n in outputs.items()]
        merged = merge_linears(parts, list(outputs))
        merged.activation, merged.origin = activation, Origin(outputs, transposed)
        return merged

    def gated_linear(
        self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool, activation: Activation
    ) -> Linear:
        merged = self.linear({gate: outputs, up: outputs}, inputs, bias=bias, activation=activation)
        return as_gated(merged)

    def experts(
        self,
        names: list[str],
        parts: tuple[str, str, str],
        size: int,
        hidden: int,
        activation: Activation,
        *,
        bias: bool = False,
    ) -> tuple[Linear, Linear]:
        """Gated MLPs, stacked. `parts` is what each calls its gate, up and down layers."""
        firsts = {f"{name}.{part}": size for name in names for part in parts[:2]}
        mlp_in = as_gated(self.linear(firsts, hidden, bias=bias, activation=activation), len(names))
        mlp_out = self.linear({f"{name}.{parts[2]}": hidden for name in names}, size, bias=bias)
        mlp_in.num_experts = mlp_out.num_experts = len(names)
        return mlp_in, mlp_out

    def router(
        self, name: str, count: int, hidden: int, top_k: int, normalizes: bool, bias: bool = False
    ) -> Router:
        if top_k > count:
            raise ModelError(f"config.json sends each token to {top_k} of only {count} experts.")
        gate = self.linear({name: count}, hidden, bias=bias)
        gate.reader = "sampler"  # For float32, since rounding would make ties.
        return Router(gate, top_k, normalizes)

    def grouped_qkv(self, name: str, heads: Heads, inputs: int, *, bias: bool) -> Linear:
        """From a layer that keeps each KV head's queries, key and value together."""
        stored = self.linear({name: sum(heads.widths)}, inputs, bias=bias)
        groups = torch.arange(sum(heads.widths)).view(heads.num_kv, -1, heads.dim)
        by_role = [groups[:, :-2], groups[:, -2], groups[:, -1]]
        return reorder_outputs(stored, torch.cat([rows.flatten() for rows in by_role]))

    def _part(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool) -> Linear:
        if transposed:
            weight = self.tensor(f"{name}.weight", inputs, outputs).T.contiguous()
        else:
            weight = self.tensor(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.tensor(f"{name}.bias", outputs) if bias else None)


class CountingSource(Source):
    """Counts the weights that are asked for, and hands out empty ones.

    Meta tensors would do, but the first op on one imports PyTorch's compiler, which takes seconds.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.uint8)
        self.counts: dict[str, int] = {}  # By name.

    @property
    def num_weights(self) -> int:
        return sum(self.counts.values())

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.counts[name] = math.prod(shape)
        if len(shape) == 2:
            return torch.empty(shape[0], 0, dtype=self.dtype)
        return torch.zeros((), dtype=self.dtype).expand(shape)

    def gated_linear(
        self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool, activation: Activation
    ) -> Linear:
        return self.linear({gate: outputs, up: outputs}, inputs, bias=bias)


class RandomSource(Source):
    """Seeded weights that keep activations of order one, the same in every dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def can_give(self, name: str) -> bool:
        return True

    def tensor(self, name: str, *shape: int) -> Tensor:
        if self._generator is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        mean = float(len(shape) == 1 and name.endswith(".weight"))
        spread = shape[1] ** -0.5 if len(shape) == 2 else 0.1
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return values.normal_(mean, spread, generator=self._generator).to(self.dtype)


class CheckpointSource(Source):
    def __init__(
        self,
        weights: Weights,
        base_prefix: str,
        device: torch.device,
        dtype: torch.dtype,
        read_quantized: LayerReader = read_undeclared_fp8,
    ) -> None:
        super().__init__(device, dtype)
        self._weights = weights
        self._base_prefix = base_prefix
        self._read_quantized = read_quantized
        self._layers = {name.rpartition(".")[0] for name in weights.names()}

    def stores_linear(self, name: str) -> bool:
        return name in self._layers and (
            f"{name}.bias" not in self._weights or self._count_in(name) > 1
        )

    def refuse_left_overs(self, unused_prefixes: tuple[str, ...]) -> None:
        refuse_left_overs(self._weights, unused_prefixes)

    def unused_tensors(self, prefixes: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        names = (name for name in self._weights.unread() if name.startswith(prefixes))
        return ((name, self._weights.read(name)) for name in names)

    def _count_in(self, layer: str) -> int:
        return sum(name.rpartition(".")[0] == layer for name in self._weights.names())

    def tensor(self, name: str, *shape: int) -> Tensor:
        stored = self._read(name)
        if not stored.is_floating_point() or stored.itemsize == 1:
            raise ModelError(
                f"The tensor {name} is {stored.dtype}, which Stoker cannot run here. If the model "
                "is quantized, check that config.json says how."
            )
        if stored.shape != shape:
            raise ModelError(
                f"The tensor {name} has shape {list(stored.shape)}, but config.json implies "
                f"{list(shape)}. Check that the config and the weights are of the same model."
            )
        return copy_to(self.device, stored).to(self.dtype).contiguous()

    def attention(self, name: str, heads: Heads, score_scale: float) -> Attention:
        attention = super().attention(name, heads, score_scale)
        layer = self._layer(name, 0, 0, False)
        spellings = [("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")]
        for key, value in [*spellings, ("kv_scale", "kv_scale")]:
            if layer.has(key):
                attention.kv_scales = layer.scalar(key).item(), layer.scalar(value).item()
                break
        return attention

    def _part(self, name: str, outputs: int, inputs: int, bias: bool, transposed: bool) -> Linear:
        matrix = self._read_quantized(self._layer(name, outputs, inputs, transposed))
        if matrix is None:
            return super()._part(name, outputs, inputs, bias, transposed)
        linear = Linear(matrix.codes, self.tensor(f"{name}.bias", outputs) if bias else None)
        return set_matrix(linear, matrix)

    def _layer(self, name: str, outputs: int, inputs: int, transposed: bool) -> StoredLayer:
        has_prefix = name in self._layers or any(layer.startswith(name) for layer in self._layers)
        name = name if has_prefix else name.removeprefix(self._base_prefix)
        return StoredLayer(self._weights, name, outputs, inputs, self.device, transposed)

    def _read(self, name: str) -> Tensor:
        stored_name = name if name in self._weights else name.removeprefix(self._base_prefix)
        if stored_name not in self._weights:
            raise ModelError(
                f"The weights lack the tensor {name}. Check that the download is complete "
                "and that config.json is of the same model."
            )
        return self._weights.read(stored_name)
