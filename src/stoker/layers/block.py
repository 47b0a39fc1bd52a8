"""A transformer block, in two halves: the one that mixes tokens, and the one that does not.

The split lets the last block skip its second half for tokens that are not sampled. A block's
output travels as `(delta, residual)`, so that the next norm does the addition.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from stoker.core.errors import ModelError
from stoker.layers.rotary import Rotary
from stoker.ops.operands import Activations, Attention, Batch, Fp8Input, Linear, Norm, Router
from stoker.ops.reference import ReferenceOps


class SharedExpert(NamedTuple):
    """An MLP that every token meets, beside the experts that are chosen for it."""

    mlp_in: Linear
    mlp_out: Linear
    gate: Linear | None = None  # Its one output's sigmoid weighs the result.


class Mlp(NamedTuple):
    """The fields of a `Block` that follow its second norm."""

    mlp_in: Linear
    mlp_out: Linear
    router: Router | None = None
    shared: SharedExpert | None = None
    extras: Mapping[str, Tensor] = {}


@dataclass(eq=False)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    parallel: bool = False  # The MLP reads the block's input, not attention's result.
    head_norms: tuple[Norm, Norm] | None = None  # For each head of the queries, and of the keys.
    result_norms: tuple[Norm, Norm] | None = None  # For attention's result, and the MLP's.
    rotary: Rotary | None = None  # In place of the family's.
    router: Router | None = None  # With it, `mlp_in` and `mlp_out` each stack all the experts.
    shared: SharedExpert | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)  # Any other weights, by stored name.

    def __post_init__(self) -> None:
        self.extras = dict(self.extras)
        if self.router and (self.parallel or self.result_norms):
            raise ModelError("Experts cannot be parallel, or have their results normed.")

    @property
    def norms(self) -> tuple[Norm, ...]:
        return (
            self.attention_norm,
            self.mlp_norm,
            *(self.head_norms or ()),
            *(self.result_norms or ()),
        )

    @property
    def linears(self) -> tuple[Linear, ...]:
        """Those that a weight format applies to."""
        shared = self.shared[:2] if self.shared else ()
        return self.qkv, self.attention_out, self.mlp_in, self.mlp_out, *shared

    @property
    def gates(self) -> tuple[Linear, ...]:
        """Never quantized: a small error here sends a token to another expert."""
        return tuple(each.gate for each in (self.router, self.shared) if each and each.gate)

    @property
    def mixed_width(self) -> int:
        """Of what `attend` leaves for `finish`."""
        return self.attention_out.num_inputs

    @property
    def step_width(self) -> float:
        """The activations that one token leaves in this block."""
        return sum(len(x.weight) * self.share_used(x) for x in self.linears)

    def named_tensors(self) -> dict[str, Tensor]:
        """All its weights but those of linear layers."""
        return {k: x for norm in self.norms for k, x in norm.named_tensors().items()} | self.extras

    def share_used(self, linear: Linear) -> float:
        """Of a layer's rows, by one token."""
        return self.router.top_k / linear.num_experts if self.router and linear.num_experts else 1

    @property
    def kind(self) -> Hashable:
        """Blocks of one kind launch the same kernels."""
        return (
            self.attention.layout,
            self.attention.window,
            self.attention.chunk,
            *(
                (x.weight.dtype, x.weight.shape, x.bias is None, x.packed and x.packed.kind)
                for x in self.linears
            ),
        )

    def attend(
        self, delta: Tensor | None, residual: Tensor, batch: Batch
    ) -> tuple[Activations, Tensor]:
        x, residual = batch.ops.add_norm(delta, residual, self.attention_norm)
        return self.mix(x, batch), residual

    def mix(self, x: Activations, batch: Batch) -> Activations:
        """From the first norm's result to the input of `attention_out`."""
        return self.attend_to(batch.ops.linear(x, self.qkv), batch)

    def attend_to(self, qkv: Tensor, batch: Batch) -> Activations:
        if self.head_norms is not None:
            batch.ops.norm_heads(qkv, self.attention.heads, *self.head_norms)
        return batch.ops.attention(qkv, self.attention, batch)

    def finish(
        self, mixed: Activations, residual: Tensor, ops: ReferenceOps
    ) -> tuple[Tensor | None, Tensor]:
        if self.parallel:
            x, residual = ops.add_norm(None, residual, self.mlp_norm)
            attended = ops.linear(mixed, self.attention_out)
            return attended + ops.linear(ops.linear(x, self.mlp_in), self.mlp_out), residual
        if self.result_norms is not None:
            first, second = self.result_norms
            delta: Tensor | None = normed(ops.linear(mixed, self.attention_out), first, ops)
            x, residual = ops.add_norm(delta, residual, self.mlp_norm)
            delta = normed(ops.linear(ops.linear(x, self.mlp_in), self.mlp_out), second, ops)
            return delta, residual
        delta = ops.linear_onto(mixed, self.attention_out, residual)
        x, residual = ops.add_norm(delta, residual, self.mlp_norm)
        if self.router is not None:
            delta = ops.experts(x, self.router, self.mlp_in, self.mlp_out)
            if self.shared is not None:
                _add_shared(delta[0] if delta.ndim == 3 else delta, x, self.shared, ops)
            return delta, residual
        return ops.linear_onto(ops.linear(x, self.mlp_in), self.mlp_out, residual), residual

    def put_first(self) -> None:
        """Called if no block will run before this one, for those that prepare for the rest."""

    def select_tokens(self, ids: Tensor) -> None:
        """Token `i` becomes what `ids[i]` was, for blocks that have an embedding of their own."""

    def fuse(self) -> None:
        """Have each op write what the next one reads, once the layers' formats are final."""
        self.attention_norm.output_format = self.qkv.input_format
        self.mlp_norm.output_format = None if self.router else self.mlp_in.input_format
        self.attention.output_format = _if_static(self.attention_out.input_format)
        self.mlp_in.output_format = _if_static(self.mlp_out.input_format)
        if self.shared:
            self.shared.mlp_in.output_format = _if_static(self.shared.mlp_out.input_format)
        if not self.parallel and self.result_norms is None:
            self.attention_out.reader = self.mlp_out.reader = "norm"


def _add_shared(total: Tensor, x: Activations, shared: SharedExpert, ops: ReferenceOps) -> None:
    y = ops.linear(ops.linear(x, shared.mlp_in), shared.mlp_out)
    if shared.gate is None:
        total.add_(y)
    else:
        total.addcmul_(y, ops.linear(x, shared.gate).sigmoid())


def normed(x: Tensor, norm: Norm, ops: ReferenceOps) -> Any:
    return ops.add_norm(None, x, norm)[0]


def _if_static(wanted: Fp8Input | None) -> Fp8Input | None:
    """A token's own scale needs its whole row, which only a norm's kernel sees at once."""
    return wanted if wanted is not None and wanted.scale is not None else None
