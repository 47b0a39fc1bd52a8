"""Tensors that a family has not read. Any that could change the model's output is an error."""

import re

from stoker.checkpoint.weights import Weights
from stoker.core.errors import ModelError

_WEIGHT = re.compile(r"(\.weight|\.qweight|\.weight_packed|bias)$")
# What older releases of transformers saved, though it follows from the config.
_BUFFER = re.compile(
    r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids|(cos|sin)_cached)$"
)
# What quantizers and trainers record, for roundings that Stoker does not make.
_STATISTIC = re.compile(r"(_scale|_scaling_factor|_zero_point|amax|_extra_state)$")
_MEDUSA = "medusa_head."  # A drafter reads these from the same files.


def refuse_left_overs(weights: Weights, unused_prefixes: tuple[str, ...]) -> None:
    unread = weights.unread()
    layers_read = {name.rpartition(".")[0] for name in set(weights.names()).difference(unread)}

    def matters(name: str) -> bool:
        if name.startswith((*unused_prefixes, _MEDUSA)) or _BUFFER.search(name):
            return False
        if name.endswith(".bias"):  # AutoGPTQ gives zeros to every layer that has none.
            return bool(weights.read(name).any())
        if _WEIGHT.search(name):
            return True
        # A quantized layer has notes, such as its shape, that its reader has no need of.
        return name.rpartition(".")[0] not in layers_read and not _STATISTIC.search(name)

    if left := list(filter(matters, unread)):
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
        raise ModelError(
            f"The weights hold {', '.join(left[:3])}{more}, for which config.json has no "
            "place. Check that the config and the weights are of the same model."
        )
