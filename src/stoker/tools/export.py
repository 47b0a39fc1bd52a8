"""What the commands that write a model share."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from stoker.checkpoint.hub import resolve_model
from stoker.checkpoint.model import StoredModel
from stoker.checkpoint.stored_layer import FLOATS
from stoker.checkpoint.vocabulary import vocabulary_file
from stoker.checkpoint.writing import copy_text_files
from stoker.core.errors import ConfigError
from stoker.layers.settings import declared_dtype
from stoker.ops.operands import Attention, Norm
from stoker.worker.blueprint import Blueprint
from stoker.worker.memory import is_exhaustion

logger = logging.getLogger(__name__)

T = TypeVar("T")

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantized_by")
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5 renamed it.


def stored_dtype(name: str, blueprint: Blueprint) -> torch.dtype:
    """For what is written unquantized. `auto` is what the config names, or the weights are in."""
    if declared := declared_dtype(blueprint.stored.config) if name == "auto" else name:
        return getattr(torch, declared)
    if blueprint.config.load_format == "dummy":
        return torch.float32
    weights, sizes = blueprint.stored.open_weights(), Counter({torch.float32: 0})
    for tensor in (weights.peek(each) for each in weights.names() if each.endswith(".weight")):
        if tensor.dtype in FLOATS:
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0]


def plain_config(stored: StoredModel, dtype: torch.dtype) -> dict[str, Any]:
    """The model's config, with nothing about quantization."""
    config = {key: value for key, value in stored.config.items() if key not in _QUANTIZATION_KEYS}
    return config | dict.fromkeys(_DTYPE_KEYS, str(dtype).removeprefix("torch."))


def copy_text(stored: StoredModel, tokenizer: str | None, folder: Path) -> None:
    copy_text_files(stored.folder, folder, with_tokenizer=tokenizer is None)
    if tokenizer is not None:
        copy_text_files(resolve_model(tokenizer, weights=False), folder)
    if vocabulary_file(folder) is None:
        if tokenizer is not None:
            raise ConfigError(f"{tokenizer} has no tokenizer.json.")
        logger.warning(
            "The model has no tokenizer. Add one with --tokenizer, here or when serving."
        )


def norm_tensors(*norms: Norm) -> dict[str, Tensor]:
    return {name: x for norm in norms for name, x in norm.named_tensors().items()}


def kv_scale_tensors(attention: Attention) -> dict[str, Tensor]:
    pairs = zip("kv", attention.kv_scales or (), strict=False)
    return {f"{attention.name}.{half}_scale": torch.tensor([scale]) for half, scale in pairs}


def with_progress(items: Iterable[T], total: int, verb: str, unit: str = "layer") -> Iterator[T]:
    interval_s = 0.1 if sys.stderr.isatty() else 30  # A log file keeps every redrawing.
    yield from tqdm(items, verb, total, unit=unit, mininterval=interval_s, maxinterval=interval_s)


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_exhaustion(error):
            raise ConfigError(
                "Memory ran out. Free some, use less calibration text, or use --device cpu."
            ) from None
        raise
