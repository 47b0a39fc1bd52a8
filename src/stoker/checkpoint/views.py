"""Shows a checkpoint's tensors under other names, without copying them.

transformers 5 names many tensors otherwise in memory than in published files, and folders are saved
in both ways. A family asks for the published names.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SUFFIXES = {"": "weight", "_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}


def renamed(weights: Weights, renames: Mapping[str, str]) -> Weights:
    """Each regular expression is replaced in every name, in turn."""

    def name_for(name: str) -> str:
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    readers = {name_for(name): partial(weights.peek, name) for name in weights.names()}
    return Weights(weights.source, readers)


def with_experts_apart(
    weights: Weights, count: int, *, transposed: bool = False, interleaved: bool = False
) -> Weights:
    """Where one tensor holds all of a layer's experts, each gets its gate, up and down layers.

    `transposed` says that 16-bit weights are [inputs, outputs], and `interleaved` that gate and up
    rows alternate.
    """

    def part(name: str, suffix: str, expert: int, half: int | None) -> Tensor:
        stored = weights.read(name)
        if stored.ndim < 2 or len(stored) != count:
            raise ModelError(
                f"The tensor {name} has shape {list(stored.shape)}, but config.json has {count} "
                "experts. Check that the config and the weights are of the same model."
            )
        rows = stored[expert].flatten(1) if suffix == "_blocks" else stored[expert]
        rows = rows.t() if transposed and not suffix else rows
        if half is None:
            return rows
        return rows[half::2] if interleaved else rows.chunk(2)[half]

    spellings = {fused + suffix: (fused, suffix) for fused in _FUSED for suffix in _SUFFIXES}
    readers: dict[str, Callable[[], Tensor]] = {}
    for name in weights.names():
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts") or last not in spellings:
            readers[name] = partial(weights.read, name)
            continue
        fused, suffix = spellings[last]
        for index, layer in enumerate(_FUSED[fused]):
            half = index if len(_FUSED[fused]) == 2 else None
            for expert in range(count):
                view = partial(part, name, suffix, expert, half)
                readers[f"{module}.{expert}.{layer}.{_SUFFIXES[suffix]}"] = view
    return Weights(weights.source, readers)
