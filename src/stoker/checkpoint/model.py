"""One way into every kind of model folder: Hugging Face's, TensorRT-LLM's, and engines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stoker.checkpoint import tensorrt_llm
from stoker.checkpoint.files import read_json
from stoker.checkpoint.hub import resolve_model
from stoker.checkpoint.manifest import WEIGHTS, EngineFolder, open_engine
from stoker.checkpoint.producers.common import Settings, StoredQuantization
from stoker.checkpoint.quantization import read_quantization
from stoker.checkpoint.weights import Weights, open_weight_files, open_weights
from stoker.core.errors import ModelError


@dataclass(frozen=True)
class StoredModel:
    kind: str  # In words.
    folder: Path
    config: Settings  # As Hugging Face spells it, whatever the kind.
    quantization: StoredQuantization | None
    open_weights: Callable[[], Weights]  # Downloads or checks them, which can take long.
    engine: EngineFolder | None = None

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
        return StoredModel("engine", folder, config, stored, partial(_open_checked, engine), engine)
    if "pretrained_config" in config and "build_config" in config:
        raise ModelError(
            f"{folder} is a TensorRT engine, whose format is closed. Give the checkpoint or the "
            "Hugging Face model that it was built from."
        )
    if tensorrt_llm.is_checkpoint(config):
        config, quantization = tensorrt_llm.read_config(path, config)
        opener = partial(tensorrt_llm.open_weights, folder, config, quantization)
        return StoredModel("TensorRT-LLM checkpoint", folder, config, quantization, opener)
    return StoredModel(
        HUGGING_FACE,
        folder,
        config,
        read_quantization(folder, config),
        lambda: open_weights(resolve_model(model, revision)),
    )


def _open_checked(engine: EngineFolder) -> Weights:
    names = engine.names(WEIGHTS)
    engine.check_hashes(names)
    return open_weight_files(engine.folder, names)
