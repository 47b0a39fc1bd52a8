"""What ops take: a layer's tensors with the fusions chosen for it, and a step's inputs."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from stoker.ops.packed import PackedMatrix
    from stoker.ops.reference import ReferenceOps

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_silu"]
CLAMP = 7.0  # What `clamped_silu` holds both of its inputs within.


@dataclass(frozen=True, eq=False)
class Fp8Input:
    """A linear layer's wish for FP8 activations."""

    scale: Tensor | None  # [1], fixed by calibration; None asks for a scale for each token.


class Quantized(NamedTuple):
    """Activations whose real value is `values * scale`."""

    values: Tensor  # [tokens, width] in FP8
    scale: Tensor  # [1] or [tokens, 1]


Activations = Tensor | Quantized


class Origin(NamedTuple):
    """The checkpoint's layers that were merged into one."""

    widths: dict[str, int]  # By name, in the order that they were stacked.
    transposed: bool = False
    order: Tensor | None = None  # [outputs]: the row of that stack which each row now holds


@dataclass(eq=False)
class Linear:
    """`activation(x @ weight.T + bias)`."""

    weight: Tensor  # [outputs, inputs], in the model's dtype or in FP8; or `packed`'s codes
    bias: Tensor | None = None
    weight_scale: Tensor | None = None  # [1] or [outputs], for FP8 weights
    input_format: Fp8Input | None = None
    activation: Activation | None = None
    gated: bool = False  # Rows alternate gate and up, and the result is `activation(gate) * up`.
    output_format: Fp8Input | None = None  # Quantize for the next layer; static scales only.
    # What reads the result. A norm also takes [parts, tokens, outputs] and adds the parts up;
    # the sampler takes float32. With "none", a block multiplies by the weights in its own way.
    reader: Literal["any", "norm", "sampler", "none"] = "any"
    # Any other format. It brings its own scales, and rounds its own input.
    packed: "PackedMatrix | None" = None
    origin: Origin | None = None
    num_experts: int = 0  # If any, the rows are in equal bands, and a token meets only some.

    def expert(self, index: int) -> "Linear":
        """One band, which shares this layer's memory."""
        size = len(self.weight) // self.num_experts
        rows, scale = slice(index * size, (index + 1) * size), self.weight_scale
        scale = scale if scale is None or len(scale) == 1 else scale[rows]
        return replace(
            self,
            weight=self.weight[rows],
            bias=None if self.bias is None else self.bias[rows],
            weight_scale=scale,
            packed=self.packed and self.packed.select(rows),
            num_experts=0,
        )

    @property
    def num_inputs(self) -> int:
        return self.weight.shape[1] if self.packed is None else self.packed.num_inputs

    @property
    def size_bytes(self) -> int:
        return self.weight.nbytes if self.packed is None else self.packed.size_bytes

    @property
    def is_quantized(self) -> bool:
        return self.packed is not None or self.weight.dtype == FP8

    @property
    def output_width(self) -> int:
        return self.weight.shape[0] // 2 if self.gated else self.weight.shape[0]


class Router(NamedTuple):
    """Sends each token to its `top_k` experts, and weighs them by their logits' softmax."""

    gate: Linear
    top_k: int
    normalizes: bool  # The chosen experts' weights add up to one.
    is_sigmoid: bool = False  # In place of the softmax.
    bias: Tensor | None = None  # [experts]: added to the weights for the choice alone.
    # Only the best groups' experts are chosen from. A group is as good as its best expert, or
    # with a bias, as its best two.
    num_groups: int = 1
    top_groups: int = 1
    gains: Tensor | None = None  # [experts]: multiplies the weights last.
    weighs_inputs: bool = False  # An expert's input is weighed, and not its result.
    held: range | None = None  # The experts that the layers hold, if other ranks hold the rest.


@dataclass(eq=False)
class Norm:
    """RMSNorm, or LayerNorm when `centered`."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False
    output_format: Fp8Input | None = None
    name: str = ""  # In a checkpoint, if it is stored.
    offset: float = 0  # How much less than `weight` a checkpoint holds.

    def named_tensors(self) -> dict[str, Tensor]:
        if not self.name:
            return {}
        bias = {} if self.bias is None else {f"{self.name}.bias": self.bias}
        return {f"{self.name}.weight": self.weight - self.offset} | bias


class Heads(NamedTuple):
    num_query: int
    num_kv: int
    dim: int

    @property
    def widths(self) -> list[int]:
        """Of the query, key and value parts of a merged projection."""
        return [self.num_query * self.dim, self.num_kv * self.dim, self.num_kv * self.dim]


@dataclass(eq=False)
class Attention:
    """Causal self-attention over one layer's paged cache."""

    heads: Heads
    score_scale: float
    rotary: Tensor | None = None  # [positions, rotated dims]: cosines, then sines
    kv_scales: tuple[float, float] | None = None  # A narrow cache holds keys and values over these.
    output_format: Fp8Input | None = None  # Static scales only.
    # [parts, pages, kv heads, page size, stored width]. See `ops.kv_cache`.
    cache: Tensor = field(default_factory=lambda: torch.empty(0))
    name: str = ""  # What a checkpoint keeps its KV scales under.
    window: int | None = None  # The positions that a token sees, its own among them.
    score_cap: float | None = None  # Scores become `cap * tanh(score / cap)`.
    slopes: Tensor | None = None  # [query heads]: what a score loses for each position back
    sinks: Tensor | None = None  # [query heads]: one more score in each softmax, with no value
    is_chunked: bool = False  # The window does not slide: it begins at a multiple of its size.
    num_pinned: int = 0  # The first positions, which are seen however far the window has moved.
    gives_back_pages: bool = False  # Then its cache is paged by `SlotTables.window_pages`.
    donor: "Attention | None" = None  # The layer whose cache this one reads.
    first_kv_head: int = 0  # Among the whole model's, where ranks divide them.
    outer_chunk: int = 0  # The model's own chunk, once a narrower window slides within it.

    num_parts: ClassVar[int] = 2  # What a token stores: a key, then a value.

    @property
    def is_plain(self) -> bool:
        return (
            self.window is None
            and self.score_cap is None
            and self.slopes is None
            and self.sinks is None
        )

    @property
    def layout(self) -> Hashable:
        """Layers of one layout share a step's work lists."""
        return self.num_parts, self.heads

    @property
    def chunk(self) -> int:
        """No window begins before the last multiple of this, unless it is 0."""
        return self.outer_chunk or (self.window or 0 if self.is_chunked else 0)

    def window_start(self, positions: Any) -> Any:
        """The oldest position in the window of each of these. It may be negative."""
        assert self.window is not None
        sliding = positions - self.window + 1
        if not self.chunk:
            return sliding
        first = positions // self.chunk * self.chunk
        return first + (sliding > first) * (sliding - first)  # The later, of numbers or arrays.

    @property
    def has_narrow_cache(self) -> bool:
        return self.cache.itemsize == 1

    @property
    def cache_scales(self) -> tuple[float, float]:
        return self.kv_scales if self.kv_scales and self.has_narrow_cache else (1.0, 1.0)


@dataclass(eq=False, kw_only=True)
class LatentAttention(Attention):
    """All heads share one key, of `heads.dim`. It is a latent, which is also the value, and then
    a few dims that RoPE turns."""

    latent_norm: Norm
    is_interleaved: bool  # RoPE pairs neighbouring dims.

    num_parts: ClassVar[int] = 1

    @property
    def latent_dim(self) -> int:
        return len(self.latent_norm.weight)


@dataclass(eq=False, kw_only=True)
class DeltaRule(Attention):
    """Gated DeltaNet, which keeps a state of fixed size for each sequence instead of pages.

    `heads` counts value heads as its queries, and has the keys' size.
    """

    value_dim: int
    filters: Tensor  # [channels, taps]: a causal convolution of queries, keys and values
    log_rates: Tensor  # [value heads]: of how fast a state decays
    step_bias: Tensor  # [value heads]
    norm: Norm  # For each head's result.
    # A row for each slot, then one for each snapshot. Without them every sequence starts empty.
    states: Tensor | None = None  # [rows, value heads, key dim, value dim] in float32
    recent: Tensor | None = None  # [rows, taps - 1, channels]: the convolution's last inputs

    num_parts: ClassVar[int] = 0

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of a row of `states`, and of `recent`."""
        channels, taps = self.filters.shape
        return (self.heads.num_query, self.heads.dim, self.value_dim), (taps - 1, channels)


class Bank(NamedTuple):
    """Every adapter unit's matrices for one layer. A unit adds `x @ down.T @ up`."""

    down: Tensor  # [units, rank, inputs]
    up: Tensor  # [units, rank, outputs]
    ranks: Tensor  # [units]: how many rows of each are in use


class AdapterRows(NamedTuple):
    units: tuple[int, ...]
    rows: np.ndarray


class Tree(NamedTuple):
    """For steps whose rows may branch. A token's place in the cache is then not its position."""

    positions: Tensor  # [tokens]
    ancestors: Tensor  # [tokens]: bit `i` is set if it may see its row's token `min(i, 63)`


@dataclass(eq=False)
class SlotTables:
    """What the device remembers about each sequence between steps."""

    pages: Tensor  # [slots, pages of the longest sequence]
    history: Tensor  # [pages, page size]: the token at each cached position
    last_sampled: Tensor  # [slots]
    settings: Tensor  # [slots, ...], laid out by `stoker.ops.sampling`
    window_pages: Tensor | None = None  # As `pages`. What a window has passed is out of date.

    def pages_of(self, attention: Attention) -> Tensor:
        if attention.gives_back_pages and self.window_pages is not None:
            return self.window_pages
        return self.pages


@dataclass(eq=False)
class Batch:
    """One step's tokens, row after row. Any after the last row are padding, with slot -1."""

    ops: "ReferenceOps"
    token_ids: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    tables: SlotTables
    attention_work: Any  # From `ops.plan_attention`, and read only by `ops.attention`.
    tree: Tree | None = None
    prepared: dict[Hashable, Any] = field(default_factory=dict)  # An op's, for later layers.
    other_work: dict[Hashable, Any] = field(default_factory=dict)  # By layout, if layers differ.
    carried: dict[Hashable, Tensor] = field(default_factory=dict)  # A block's, for later blocks.
    snapshots: Tensor | None = None  # [tokens]: the row of states that is saved after each, or -1

    def work_for(self, attention: Attention) -> Any:
        return self.other_work.get(attention.layout, self.attention_work)

    @property
    def path_positions(self) -> Tensor:
        return self.positions if self.tree is None else self.tree.positions

    def visible(self, tokens: slice, start: int) -> Tensor:
        """[a row's tokens, its sequence's positions], where the row begins at `start`."""
        places = self.positions[tokens, None]
        columns = torch.arange(start + len(places), device=places.device)
        if self.tree is None:
            return columns <= places
        bits = self.tree.ancestors[tokens, None] >> (columns - start).clamp(0, 63) & 1
        return (columns <= places) & ((columns < start) | (bits != 0))
