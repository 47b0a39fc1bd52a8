"""`stoker convert`. Its flags are those of TensorRT-LLM's convert_checkpoint.py for Llama."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from stoker.cli.foreign_flags import WHOLE_CONTEXT, Flags, judge
from stoker.cli.options import (
    DeviceFlag,
    DtypeFlag,
    EpSizeFlag,
    MoeTpSizeFlag,
    PpSizeFlag,
    RevisionFlag,
    TokenizerFlag,
    TpSizeFlag,
    layout_settings,
)
from stoker.cli.quantize import CalibLengthFlag, CalibSizeFlag, DatasetFlag, ModelDirFlag
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.tools.quantize.recipe import UNQUANTIZED, CalibrationText, Recipe, recipe_for

logger = logging.getLogger(__name__)

FOREIGN_FLAGS = (
    WHOLE_CONTEXT,
    Flags("workers load_by_shard load_model_on_cpu", "one process converts a layer at a time"),
    Flags(
        "use_parallel_embedding embedding_sharding_dim",
        "ranks divide the embedding as they load it",
    ),
    Flags("per_channel", "8-bit integer weights always have a scale for each output"),
    Flags("per_group", "INT4 weights always have groups, of --group-size"),
    Flags("disable_weight_only_quant_plugin log_level", "it is a setting of TensorRT's"),
    Flags("meta_ckpt_dir", "Stoker reads no checkpoints in Meta's format", harmless=()),
    Flags("quant_ckpt_path", "`stoker build` takes a quantized model as it is", harmless=()),
)

# By --weight-only-precision: the --qformat that makes it, and its `quant_algo`.
_WEIGHT_ONLY = {
    "int8": ("int8_wo", "W8A16"),
    "int4": ("int4_wo", "W4A16"),
    "int4_awq": ("int4_awq", "W4A16_AWQ"),
    # W4A16_GPTQ's layout is shuffled for one GPU. AWQ's holds the same weights, unshuffled.
    "int4_gptq": ("int4_gptq", "W4A16_AWQ"),
}


def _switch(name: str, text: str) -> Any:
    return typer.Option(f"--{name}", help=text)


def convert(
    context: typer.Context,
    model_dir: ModelDirFlag,
    output_dir: Annotated[Path, typer.Option(help="A new folder.")] = Path("tllm_checkpoint"),
    dtype: DtypeFlag = "auto",
    use_weight_only: Annotated[bool, _switch("use-weight-only", "Integer weights.")] = False,
    weight_only_precision: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(_WEIGHT_ONLY)}.", show_default="int8")
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(min=1, help="INT4 weights that share a scale.", show_default="128")
    ] = None,
    smoothquant: Annotated[
        float | None,
        typer.Option("--smoothquant", "-sq", metavar="ALPHA", help="INT8 weights and activations."),
    ] = None,
    per_token: Annotated[bool, _switch("per-token", "SmoothQuant scales each token.")] = False,
    use_fp8: Annotated[bool, _switch("use-fp8", "FP8 with static scales.")] = False,
    use_fp8_rowwise: Annotated[
        bool, _switch("use-fp8-rowwise", "FP8 with scales for each token and output.")
    ] = False,
    use_nvfp4: Annotated[bool, _switch("use-nvfp4", "NVFP4.")] = False,
    fp8_kv_cache: Annotated[bool, _switch("fp8-kv-cache", "Calibrate an FP8 cache.")] = False,
    int8_kv_cache: Annotated[bool, _switch("int8-kv-cache", "Calibrate an INT8 cache.")] = False,
    calib_dataset: DatasetFlag = None,
    calib_size: CalibSizeFlag = CalibrationText.num_rows,
    calib_max_seq_length: CalibLengthFlag = CalibrationText.row_length,
    tp_size: TpSizeFlag = None,
    pp_size: PpSizeFlag = None,
    ep_size: EpSizeFlag = None,
    moe_tp_size: MoeTpSizeFlag = None,
    device: DeviceFlag = "auto",
    revision: RevisionFlag = None,
    tokenizer: TokenizerFlag = None,
) -> None:
    """Write a Llama in TensorRT-LLM's checkpoint format. No command needs this step."""
    judge(context, FOREIGN_FLAGS)
    precision = weight_only_precision or "int8"
    if precision not in _WEIGHT_ONLY:
        raise ConfigError(
            f"--weight-only-precision must be one of {', '.join(_WEIGHT_ONLY)}, not {precision!r}."
        )
    smoothed = "W8A8_SQ_PER_CHANNEL" + ("_PER_TOKEN_PLUGIN" if per_token else "")
    qformat, algorithm = _at_most_one(
        use_weight_only=use_weight_only and _WEIGHT_ONLY[precision],
        smoothquant=smoothquant is not None and ("int8_sq", smoothed),
        use_fp8=use_fp8 and ("fp8", "FP8"),
        use_fp8_rowwise=use_fp8_rowwise and ("fp8_pc_pt", "FP8_PER_CHANNEL_PER_TOKEN"),
        use_nvfp4=use_nvfp4 and ("nvfp4", "NVFP4"),
    ) or (UNQUANTIZED, None)
    kv_cache = _at_most_one(
        fp8_kv_cache=fp8_kv_cache and "fp8", int8_kv_cache=int8_kv_cache and "int8"
    )
    for flag, is_idle, partner in [
        ("weight_only_precision", weight_only_precision and not use_weight_only, "use_weight_only"),
        ("group_size", group_size and "int4" not in qformat, "weight_only_precision int4"),
        ("per_token", per_token and smoothquant is None, "smoothquant"),
    ]:
        if is_idle:
            logger.warning("No difference from --%s: it goes with --%s.", flag, partner)
    recipe = replace(
        recipe_for(qformat, group_size), dtype=dtype, kv_cache_dtype=kv_cache or "auto"
    )
    recipe = _as_stored(recipe, algorithm, smoothquant)
    sizes = layout_settings(tp_size, pp_size, ep_size, moe_tp_size)
    config = EngineConfig(model=model_dir, revision=revision, device=device, **sizes)
    text = CalibrationText(
        dataset=calib_dataset,
        num_rows=calib_size,
        row_length=calib_max_seq_length,
        tokenizer=tokenizer,
    )

    from stoker.checkpoint.megatron.importing import as_hugging_face
    from stoker.tools.convert.run import convert_model
    from stoker.worker.memory import describe_bytes

    with as_hugging_face(model_dir, output_dir) as model:
        config = replace(config, model=model)
        size, algorithm = convert_model(config, recipe, algorithm, text, output_dir)
    print(f"Wrote {describe_bytes(size)} of {algorithm or 'unquantized'} weights to {output_dir}")


def _at_most_one(**choices: Any) -> Any:
    given = {name: value for name, value in choices.items() if value}
    if len(given) > 1:
        flags = (f"--{name.replace('_', '-')}" for name in given)
        raise ConfigError(f"Give only one of {' and '.join(flags)}.")
    return next(iter(given.values()), None)


def _as_stored(recipe: Recipe, algorithm: str | None, alpha: float | None) -> Recipe:
    scheme = recipe.scheme
    if scheme and algorithm == "W4A16_AWQ":
        scheme = structs.replace(scheme, symmetric=True)
    if scheme and algorithm == "W8A8_SQ_PER_CHANNEL":
        logger.warning(
            "One INT8 scale for all tokens ruins many models. --per-token is much safer."
        )
        scheme = structs.replace(scheme, input_scaling="static")
    return replace(recipe, scheme=scheme, smoothing=recipe.smoothing if alpha is None else alpha)
