"""Rotary position embeddings: frequencies from a config, and the table that attention reads."""

import math
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from stoker.core.errors import ModelError
from stoker.layers.settings import Settings


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor  # [rotated dims / 2]
    magnitude: float
    max_positions: int
    short: "Rotary | None" = None  # LongRoPE's, for a context within its own `max_positions`.

    def for_context(self, context: int) -> "Rotary":
        """One choice serves every sequence, since cached keys cannot change as they grow."""
        return self.short if self.short and context <= self.short.max_positions else self

    def table(self, num_positions: int, device: torch.device) -> Tensor:
        positions = torch.arange(num_positions, dtype=torch.float32, device=device)
        angles = positions[:, None] * self.frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], 1) * self.magnitude


class RotaryTables:
    """Layers that turn alike share a table."""

    def __init__(self, context: int, num_positions: int, device: torch.device) -> None:
        self._table = cache(lambda each: each.for_context(context).table(num_positions, device))

    def of(self, rotary: Rotary | None) -> Tensor | None:
        return None if rotary is None else self._table(rotary)


def read_rotary(config: Settings, head_dim: int, *, theta: float, share: float = 1.0) -> Rotary:
    """`theta` and `share` stand in where the config has no section that gives them."""
    rope, kind = _rope_settings(config)
    theta = rope.number("rope_theta", config.section("rope_parameters").number("rope_theta", theta))
    share = rope.number("partial_rotary_factor", share)
    dim = head_dim if kind == "proportional" else int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim or theta <= 1:
        raise ModelError(f"config.json: RoPE cannot turn {dim} of {head_dim} dims by base {theta}.")
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    context = config.count("max_position_embeddings", 2048)
    original = config.count(
        "original_max_position_embeddings", rope.count("original_max_position_embeddings", context)
    )

    if kind == "default":
        return Rotary(frequencies, 1.0, context)
    if kind == "proportional":  # It pairs dims as whole RoPE does, and the slow pairs stand still.
        frequencies[int(share * dim // 2) :] = 0
        return Rotary(frequencies / (rope.number("factor", 1) or 1), 1.0, context)
    # Phi-3's first configs called LongRoPE su, and then yarn.
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in rope):
        return _long_rope(rope, frequencies, original, context)
    if kind not in ("linear", "llama3", "yarn"):
        raise ModelError(
            f"config.json: RoPE scaling {kind!r} is not supported. "
            "Stoker runs linear, llama3, yarn, longrope and proportional."
        )
    factor = rope.number("factor", context / original if kind == "yarn" else None)
    if factor == 0:
        raise ModelError("config.json: the RoPE scaling factor must be above 0.")
    if kind == "linear":
        return Rotary(frequencies / factor, 1.0, context)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = original * frequencies / (2 * math.pi)
        kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        return Rotary(torch.lerp(frequencies / factor, frequencies, kept), 1.0, context)
    slowed = _yarn_ramp(rope, dim, theta, original)
    return Rotary(
        torch.lerp(frequencies, frequencies / factor, slowed),
        _yarn_magnitude(rope, factor),
        max(context, int(original * factor)),
    )


def yarn_score_gain(config: Settings) -> float:
    """What DeepSeek multiplies scores by, besides what the table does to the turned dims."""
    rope, kind = _rope_settings(config)
    strength = 0 if kind == "default" else rope.number("mscale_all_dim", 0)
    return _growth(rope.number("factor"), strength) ** 2 if strength else 1.0


def _rope_settings(config: Settings) -> tuple[Settings, str]:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return rope, rope.text("rope_type", rope.text("type", "default"))


def _growth(factor: float, strength: float) -> float:
    return 1.0 + 0.1 * strength * math.log(max(factor, 1.0))


def _long_rope(rope: Settings, frequencies: Tensor, original: int, context: int) -> Rotary:
    factor = max(rope.number("factor", context / original), 1)
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(factor, max(original, 2))))
    short, long = (
        frequencies / torch.tensor(rope.numbers(f"{each}_factor", len(frequencies)))
        for each in ("short", "long")
    )
    return Rotary(long, magnitude, context, Rotary(short, magnitude, original))


def _yarn_ramp(rope: Settings, dim: int, theta: float, original: int) -> Tensor:
    """How much of the slowing each frequency takes: none if it turns often, all if rarely."""

    def index_with(turns: float) -> float:
        return dim * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))

    low = index_with(rope.number("beta_fast", 0) or 32)
    high = index_with(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return ((torch.arange(dim // 2) - low) / ((high - low) or 0.001)).clamp(0, 1)


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    growth = partial(_growth, factor)
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    implied = growth(above) / growth(below) if above and below else growth(1)
    return rope.number("attention_factor", implied)
