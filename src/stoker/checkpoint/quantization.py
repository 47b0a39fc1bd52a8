"""What a checkpoint says about its own quantization. A scheme that cannot run is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import read_json
from stoker.core.errors import ModelError

_Settings = dict[str, Any]

_MODELOPT_NAMES = {"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8_pc_pt"}
_FP8_FORMATS = ("float-quantized", "naive-quantized")


@dataclass(frozen=True)
class StoredQuantization:
    """How a checkpoint's tensors were quantized."""

    # "fp8" has a static `input_scale` for each linear, "fp8_pc_pt" scales each token as it
    # comes, and None leaves the linears unquantized.
    name: str | None
    kv_cache_dtype: str = "auto"  # "fp8" when the checkpoint was calibrated for an FP8 cache.


class _UnsupportedError(Exception):
    """Carries the name of the scheme."""


def read_quantization(folder: Path, config: _Settings) -> StoredQuantization | None:
    """The quantization of the model in `folder` whose config.json holds `config`, if it has any."""
    source = folder / "hf_quant_config.json"
    try:
        if source.is_file():
            stored = _read_modelopt(read_json(source))
        else:
            source = folder / "config.json"
            key = "quantization_config" if "quantization_config" in config else "compression_config"
            stored = _read_by_method(_section(config, key))
    except _UnsupportedError as scheme:
        raise ModelError(
            f"{source} describes {scheme}, which Stoker cannot load. Use an FP8 checkpoint from "
            "ModelOpt or compressed-tensors, or the 16-bit model with `--quantization fp8`."
        ) from None
    return None if stored == StoredQuantization(None) else stored


def _read_by_method(settings: _Settings) -> StoredQuantization:
    if not settings:
        return StoredQuantization(None)
    method = str(settings.get("quant_method") or "").lower().replace("_", "-")
    if method == "modelopt" or (not method and "quant_algo" in settings):
        return _read_modelopt(settings)
    if method == "compressed-tensors":
        return _read_compressed_tensors(settings)
    if method == "fp8":
        return _read_auto_fp8(settings)
    raise _UnsupportedError(
        f"{settings['quant_method']} quantization" if method else "an unnamed quantization"
    )


def _read_modelopt(settings: _Settings) -> StoredQuantization:
    settings = _section(settings, "quantization") or settings
    if "quant_algo" not in settings and "kv_cache_quant_algo" not in settings:
        raise _UnsupportedError("ModelOpt quantization with no quant_algo")
    algorithm = str(settings.get("quant_algo") or "").upper()
    if algorithm and algorithm not in _MODELOPT_NAMES:
        raise _UnsupportedError(f"ModelOpt {algorithm} quantization")
    kv_scheme = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    return StoredQuantization(_MODELOPT_NAMES.get(algorithm), _kv_cache_dtype(kv_scheme))


def _read_auto_fp8(settings: _Settings) -> StoredQuantization:
    if block := settings.get("weight_block_size"):
        raise _UnsupportedError(f"FP8 in blocks of {block}")
    if settings.get("fmt", "e4m3") != "e4m3":
        raise _UnsupportedError(f"FP8 in the {settings['fmt']} format")
    scheme = settings.get("activation_scheme", "dynamic")
    if scheme not in ("static", "dynamic"):
        raise _UnsupportedError(f"FP8 with the activation scheme {scheme!r}")
    kv_cache_dtype = "fp8" if settings.get("kv_cache_scheme") else "auto"
    return StoredQuantization("fp8" if scheme == "static" else "fp8_pc_pt", kv_cache_dtype)


def _read_compressed_tensors(settings: _Settings) -> StoredQuantization:
    sparsity = _section(settings, "sparsity_config").get("format", "dense")
    if sparsity != "dense":
        raise _UnsupportedError(f"compressed-tensors {sparsity} sparsity")
    if _section(settings, "transform_config"):
        raise _UnsupportedError("compressed-tensors with rotations (transform_config)")
    groups = _section(settings, "config_groups")
    names = {_read_group(_section(groups, key), settings.get("format")) for key in groups}
    if len(names) > 1:
        raise _UnsupportedError("compressed-tensors with both static and dynamic activations")
    name = names.pop() if names else None
    return StoredQuantization(name, _kv_cache_dtype(settings.get("kv_cache_scheme")))


def _read_group(group: _Settings, default_format: str | None) -> str:
    weights, inputs = _section(group, "weights"), _section(group, "input_activations")
    stored_format = group.get("format") or default_format
    is_static = _is_fp8(inputs, "tensor") and not inputs.get("dynamic")
    is_dynamic = _is_fp8(inputs, "token", "tensor") and inputs.get("dynamic") is True
    if not (
        stored_format in _FP8_FORMATS
        and _is_fp8(weights, "tensor", "channel")
        and (is_static or is_dynamic)
    ):
        raise _UnsupportedError(
            f"compressed-tensors {stored_format} with {_describe(weights)} weights "
            f"and {_describe(inputs)} activations"
        )
    if group.get("output_activations"):
        raise _UnsupportedError("compressed-tensors with quantized output_activations")
    return "fp8" if is_static else "fp8_pc_pt"


def _kv_cache_dtype(scheme: object) -> str:
    if not scheme:
        return "auto"
    if isinstance(scheme, dict):
        if _is_fp8(scheme, "tensor") and not scheme.get("dynamic"):
            return "fp8"
        scheme = _describe(scheme)
    elif str(scheme).upper() == "FP8":
        return "fp8"
    raise _UnsupportedError(f"a KV cache in {scheme}")


def _is_fp8(arguments: _Settings, *strategies: str) -> bool:
    return (
        arguments.get("type") == "float"
        and arguments.get("num_bits", 8) == 8
        and arguments.get("symmetric", True)
        and (arguments.get("strategy") or "tensor") in strategies
    )


def _describe(arguments: _Settings) -> str:
    if not arguments:
        return "unquantized"
    dynamic = "dynamic " if arguments.get("dynamic") else ""
    asymmetric = "" if arguments.get("symmetric", True) else "asymmetric "
    number = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
    return f"{dynamic}{asymmetric}per-{arguments.get('strategy') or 'tensor'} {number}"


def _section(settings: _Settings, key: str) -> _Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise _UnsupportedError(f"`{key}` as {section!r} instead of an object")
    return section
