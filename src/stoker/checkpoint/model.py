"""One way into every kind of model folder: Hugging Face's, TensorRT-LLM's, and engines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from stoker.checkpoint import tensorrt_llm
from stoker.checkpoint.files import read_json
from stoker.checkpoint.hub import resolve_model
from stoker.checkpoint.manifest import EngineFolder, open_engine, weights_of
from stoker.checkpoint.producers.common import Settings, StoredQuantization
from stoker.checkpoint.quantization import read_quantization
from stoker.checkpoint.weights import Weights, open_weight_files, open_weights
from stoker.core.errors import ModelError
from stoker.core.layout import Layout


@dataclass(frozen=True)
class StoredModel:
    kind: str  # In words.
    folder: Path
    config: Settings  # As Hugging Face spells it, whatever the kind.
    quantization: StoredQuantization | None
    open_weights: Callable[[], Weights]  # Downloads or checks them, which can take long.
    engine: EngineFolder | None = None
    layout: Layout | None = None  # The one that it was written for, which `stoker build` keeps.

    @property
    def is_plain(self) -> bool:
        """Whether transformers loads it with no other package."""
        return self.kind == HUGGING_FACE and self.quantization is None


HUGGING_FACE = "Hugging Face model"


def open_model(
    model: str,
    revision: str | None = None,
    *,
    verify_key: str | None = None,
    config_path: Path | None = None,
) -> StoredModel:
    """Reads the small files. `config_path` stands in for the folder's own config.json."""
    engine = open_engine(model, verify_key)
    folder = resolve_model(model, revision, weights=False)
    path = config_path or folder / "config.json"
    config = read_json(path)
    if engine is not None:
        manifest = engine.manifest
        stored = StoredQuantization(
            manifest.quantization, manifest.kv_cache_dtype, tuple(manifest.schemes)
        )
        opener = partial(open_rank, engine, 0)
        return StoredModel("engine", folder, config, stored, opener, engine, manifest.layout)
    if "pretrained_config" in config and "build_config" in config:
        raise ModelError(
            f"{folder} is a TensorRT engine, whose format is closed. Give the checkpoint or the "
            "Hugging Face model that it was built from."
        )
    if tensorrt_llm.is_checkpoint(config):
        translated, quantization = tensorrt_llm.read_config(path, config)
        division = tensorrt_llm.read_division(path, config)

        def open_ranks() -> Weights:
            return tensorrt_llm.open_weights(resolve_model(model, revision), division, quantization)

        kind, layout = "TensorRT-LLM checkpoint", division.layout
        return StoredModel(kind, folder, translated, quantization, open_ranks, layout=layout)
    quantization = read_quantization(folder, config)
    opener = partial(_open_published_weights, model, revision, quantization)
    noted = _noted_layout(path, config)
    return StoredModel(HUGGING_FACE, folder, config, quantization, opener, layout=noted)


def _open_published_weights(
    model: str, revision: str | None, quantization: StoredQuantization | None
) -> Weights:
    weights = open_weights(resolve_model(model, revision))
    return quantization.rearrange(weights) if quantization and quantization.rearrange else weights


def _noted_layout(path: Path, config: Settings) -> Layout | None:
    """By `stoker quantize`. Ranks read their slices straight from its files, in any layout."""
    try:
        layout = msgspec.convert((config.get("quantized_by") or {}).get("layout", {}), Layout)
        if layout.can_exist:
            return layout
    except msgspec.ValidationError:
        pass
    raise ModelError(f"{path} has a layout under quantized_by that cannot exist. Remove it.")


def open_rank(engine: EngineFolder, rank: int) -> Weights:
    names = engine.names(weights_of(rank))
    engine.check_hashes(names)
    return open_weight_files(engine.folder, names)
