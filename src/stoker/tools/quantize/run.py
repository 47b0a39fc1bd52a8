"""Writes a quantizer's pieces as a Hugging Face folder, in compressed-tensors' layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

import stoker
from stoker.checkpoint.producers import compressed_tensors
from stoker.checkpoint.writing import ShardWriter, new_folder, write_json
from stoker.core.config import EngineConfig
from stoker.core.schemes import Scheme
from stoker.layers.decoder import Family
from stoker.parallel.fitting import check_layout
from stoker.tools.export import copy_text, explaining_exhaustion, plain_config, with_progress
from stoker.tools.quantize.quantizer import Piece, Quantizer
from stoker.tools.quantize.recipe import CalibrationText, Recipe
from stoker.worker.blueprint import read_blueprint


@torch.inference_mode()
def quantize_model(
    config: EngineConfig, recipe: Recipe, text: CalibrationText, output_dir: Path
) -> int:
    """Returns the size of the weights in bytes."""
    with new_folder(output_dir) as folder, explaining_exhaustion():
        blueprint = read_blueprint(config)
        layout = config.layout(blueprint.stored.layout)
        check_layout(layout, replace(blueprint, schemes=(recipe.scheme,) if recipe.scheme else ()))
        quantizer = Quantizer(config, recipe, text)
        stored, family = quantizer.blueprint.stored, quantizer.blueprint.family
        copy_text(stored, text.tokenizer, folder)
        writer, schemes = ShardWriter(folder), dict[str, Scheme | None]()
        wide_matrices: list[str] = []
        for piece in with_progress(quantizer.pieces(), quantizer.num_pieces, "Quantizing"):
            schemes |= {name: x.scheme if x else None for name, x in piece.matrices.items()}
            wide_matrices += [name for name, x in piece.tensors.items() if x.ndim == 2]
            writer.add(_stored_tensors(piece))
        writer.finish()

        settings = plain_config(stored, quantizer.dtype)
        if schemes[family.head_name] or f"{family.head_name}.weight" in wide_matrices:
            settings = _untied(settings)
        kv_cache = quantizer.recipe.kv_cache_dtype
        if any(schemes.values()):  # transformers fails on settings that have only a cache.
            schemes |= dict.fromkeys(_other_wide_layers(wide_matrices, schemes, family))
            settings["quantization_config"] = compressed_tensors.write_settings(schemes, kv_cache)
        settings["quantized_by"] = {
            "stoker_version": stoker.__version__,
            "qformat": recipe.qformat,
            "kv_cache_dtype": kv_cache,
            "calibration_tokens": quantizer.num_tokens,
            "layout": msgspec.to_builtins(layout),
        }
        write_json(folder / "config.json", settings)
    return writer.size_bytes


def _stored_tensors(piece: Piece) -> dict[str, Tensor]:
    tensors = dict(piece.tensors)
    for name, matrix in piece.matrices.items():
        if matrix is not None:
            by_suffix = compressed_tensors.layer_tensors(matrix, piece.transposed)
            tensors |= {f"{name}.{suffix}": x for suffix, x in by_suffix.items()}
    return tensors


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    untied = {"tie_word_embeddings": False}
    text = {"text_config": config["text_config"] | untied} if config.get("text_config") else {}
    return config | text | untied


def _other_wide_layers(
    matrices: list[str], schemes: dict[str, Scheme | None], family: Family
) -> Iterator[str]:
    """Other engines take every linear layer to be quantized, unless it is ignored by name.

    They nest a model's parts in different ways, so an encoder is named by a pattern.
    """

    def part_of(name: str) -> str:
        return name.removeprefix("model.").partition(".")[0]

    quantized_parts = {part_of(name) for name, scheme in schemes.items() if scheme}
    for layer in (name.removesuffix(".weight") for name in matrices if name.endswith(".weight")):
        if part_of(layer) not in quantized_parts and "." in layer.removeprefix("model."):
            yield rf"re:(model\.)?{part_of(layer)}\."
        elif layer.startswith(family.unused_prefixes):
            yield layer
    if schemes[family.head_name] is None:
        yield "lm_head"  # What transformers calls every head.
