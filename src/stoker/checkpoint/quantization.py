"""What a checkpoint says about its own quantization. A scheme that cannot run is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from stoker.checkpoint.files import read_json
from stoker.checkpoint.producers import awq_gptq, compressed_tensors, fp8, modelopt, mxfp4
from stoker.checkpoint.producers.common import (
    Settings,
    StoredQuantization,
    UnsupportedError,
    section,
)
from stoker.core.errors import ModelError
from stoker.core.schemes import KV_CACHE_RANGES, SCHEMES

__all__ = ["StoredQuantization", "read_quantization", "refusing_by_name"]

_READERS = {
    "awq": awq_gptq.read_awq_settings,
    "compressed-tensors": compressed_tensors.read_settings,
    "fp8": fp8.read_settings,
    "gptq": awq_gptq.read_gptq_settings,
    "modelopt": modelopt.read_settings,
    "mxfp4": mxfp4.read_settings,
}
# Older releases of each producer wrote their settings only in a file of their own.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@contextmanager
def refusing_by_name(source: Path) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as scheme:
        raise ModelError(
            f"{source} describes {scheme}, which Stoker cannot load. Give the 16-bit model to "
            "`stoker quantize`, or load it with --quantization."
        ) from None


def read_quantization(folder: Path, config: Settings) -> StoredQuantization | None:
    """The quantization of the model in `folder` whose config.json holds `config`, if it has any."""
    source, method = _find_settings(folder, config)
    with refusing_by_name(source):
        if method:
            stored = _READERS[method](read_json(source))
        else:
            key = "quantization_config" if "quantization_config" in config else "compression_config"
            stored = _read_by_method(section(config, key))
        note = section(config, "quantized_by")  # What `stoker quantize` has no other place for.
    if stored.name and str(note.get("qformat")) in SCHEMES:
        stored = replace(stored, name=note["qformat"])
    if stored.kv_cache_dtype == "auto" and str(note.get("kv_cache_dtype")) in KV_CACHE_RANGES:
        stored = replace(stored, kv_cache_dtype=note["kv_cache_dtype"])
    return None if stored == StoredQuantization(None) else stored


def _find_settings(folder: Path, config: Settings) -> tuple[Path, str | None]:
    if (folder / "hf_quant_config.json").is_file():
        return folder / "hf_quant_config.json", "modelopt"
    for name, method in _SIDE_FILES.items():
        if not config.get("quantization_config") and (folder / name).is_file():
            return folder / name, method
    return folder / "config.json", None


def _read_by_method(settings: Settings) -> StoredQuantization:
    if not settings:
        return StoredQuantization(None)
    method = str(settings.get("quant_method") or "").lower().replace("_", "-")
    if not method and "quant_algo" in settings:
        method = "modelopt"
    if method not in _READERS:
        raise UnsupportedError(
            f"{settings['quant_method']} quantization" if method else "an unnamed quantization"
        )
    return _READERS[method](settings)
