"""`stoker quantize`. Its flags are those of TensorRT-LLM's quantize.py."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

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
from stoker.core.config import KV_CACHE_DTYPES, EngineConfig
from stoker.tools.quantize.recipe import QFORMATS, UNQUANTIZED, CalibrationText, recipe_for

logger = logging.getLogger(__name__)

FOREIGN_FLAGS = (
    WHOLE_CONTEXT,
    Flags("batch_size device_map", "calibration sizes its own batches, a layer at a time"),
    Flags("tokenizer_max_seq_length", "--calib-max-seq-length alone cuts the text"),
    Flags("autoq_format auto_quantize_bits", "Stoker has no search among formats", harmless=()),
)

ModelDirFlag = Annotated[
    str,
    typer.Option(
        "--model-dir",
        "--nemo-ckpt-path",
        metavar="MODEL",
        help="A Hugging Face name, a model's folder, or a NeMo or Megatron checkpoint.",
    ),
]
DatasetFlag = Annotated[
    str | None,
    typer.Option(
        help="A text, JSON Lines or CSV file, or a Hub data set.", show_default="built-in text"
    ),
]
CalibSizeFlag = Annotated[int, typer.Option(min=1, help="Most rows of text to calibrate on.")]
CalibLengthFlag = Annotated[int, typer.Option(min=2, help="Most tokens in a row.")]


def quantize(
    context: typer.Context,
    model_dir: ModelDirFlag,
    output_dir: Annotated[Path, typer.Option(help="A new folder.")] = Path("exported_model"),
    qformat: Annotated[str, typer.Option(help=f"One of {', '.join(QFORMATS)}.")] = UNQUANTIZED,
    kv_cache_dtype: Annotated[
        str, typer.Option(help=f"One of {', '.join(KV_CACHE_DTYPES)}.")
    ] = "auto",
    awq_block_size: Annotated[
        int | None,
        typer.Option(
            "--awq-block-size",
            "--group-size",
            help="INT4 weights that share a scale; 0 is a whole row.",
            show_default="128",
        ),
    ] = None,
    quantize_lm_head: Annotated[
        bool, typer.Option("--quantize-lm-head", help="Quantize the head too.")
    ] = False,
    calib_dataset: DatasetFlag = None,
    calib_size: CalibSizeFlag = CalibrationText.num_rows,
    calib_max_seq_length: CalibLengthFlag = CalibrationText.row_length,
    seed: Annotated[int, typer.Option(help="For drawing the rows.")] = CalibrationText.seed,
    dtype: DtypeFlag = "auto",
    tp_size: TpSizeFlag = None,
    pp_size: PpSizeFlag = None,
    ep_size: EpSizeFlag = None,
    moe_tp_size: MoeTpSizeFlag = None,
    device: DeviceFlag = "auto",
    revision: RevisionFlag = None,
    tokenizer: TokenizerFlag = None,
) -> None:
    """Quantize a model, and write it as a Hugging Face folder."""
    judge(context, FOREIGN_FLAGS)
    recipe = replace(
        recipe_for(qformat, awq_block_size),
        kv_cache_dtype=kv_cache_dtype,
        dtype=dtype,
        quantize_head=quantize_lm_head,
    )
    if qformat == UNQUANTIZED and kv_cache_dtype == "auto":
        logger.warning("Nothing is quantized. Choose a --qformat, such as fp8 or int4_awq.")
    if awq_block_size is not None and not (recipe.scheme and recipe.scheme.weights == "int4"):
        logger.info("No difference from --awq-block-size: only INT4 has a choice of groups.")
    sizes = layout_settings(tp_size, pp_size, ep_size, moe_tp_size)
    config = EngineConfig(model=model_dir, revision=revision, device=device, **sizes)
    text = CalibrationText(
        dataset=calib_dataset,
        num_rows=calib_size,
        row_length=calib_max_seq_length,
        seed=seed,
        tokenizer=tokenizer,
    )

    from stoker.checkpoint.megatron.importing import as_hugging_face
    from stoker.tools.quantize.run import quantize_model
    from stoker.worker.memory import describe_bytes

    with as_hugging_face(model_dir, output_dir) as model:
        size = describe_bytes(
            quantize_model(replace(config, model=model), recipe, text, output_dir)
        )
    print(f"Wrote {size} of {qformat} weights to {output_dir}.")
    if model == model_dir:
        command = shlex.join(["stoker", "verify", str(output_dir), "--reference", str(model_dir)])
        print(f"To see what that cost: {command}")
