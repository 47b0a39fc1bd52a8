"""Writes a quantizer's pieces as a Hugging Face folder, in compressed-tensors' layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

import stoker
from stoker.checkpoint.producers import compressed_tensors
from stoker.checkpoint.writing import ShardWriter, new_folder, write_json
from stoker.core.config import EngineConfig
from stoker.core.schemes import Scheme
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
        for piece in pieces_of(quantizer, "Quantizing"):
            tensors = piece.tensors
            for name, matrix in piece.matrices.items():
                schemes[name] = matrix.scheme if matrix else None
                if matrix is not None:
                    by_suffix = compressed_tensors.layer_tensors(matrix, piece.transposed)
                    tensors |= {f"{name}.{suffix}": x for suffix, x in by_suffix.items()}
            writer.add(tensors)
        writer.finish()

        settings = plain_config(stored, quantizer.dtype)
        if any(name.startswith(f"{family.head_name}.") for name in tensors):
            settings["tie_word_embeddings"] = False
        kv_cache = quantizer.recipe.kv_cache_dtype
        if any(schemes.values()):  # transformers fails on settings that have only a cache.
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


def pieces_of(quantizer: Quantizer, verb: str) -> Iterator[Piece]:
    return with_progress(quantizer.pieces(), quantizer.num_pieces, verb)
