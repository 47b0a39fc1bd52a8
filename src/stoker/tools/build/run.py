"""Writes an engine: weights in their final formats, and on a GPU its tactics and kernels."""

import gc
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import stoker
from stoker.checkpoint import signing
from stoker.checkpoint.manifest import (
    KERNELS,
    TACTICS,
    WEIGHTS,
    Defaults,
    Manifest,
    Target,
    is_only_an_engine,
    seal,
)
from stoker.checkpoint.writing import ShardWriter, new_folder, write_json
from stoker.core.config import EngineConfig
from stoker.core.errors import EngineError
from stoker.layers.formats import matrix_of, select_outputs, stored_rows
from stoker.ops.operands import Linear
from stoker.tools import export
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.device import check_fp8_support, choose_device
from stoker.worker.loading import load_blocks

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    model_config: Path | None = None
    tokenizer: str | None = None
    sign_key: Path | None = None
    tunes: bool = True


def build_engine(config: EngineConfig, output_dir: Path, options: BuildOptions) -> Manifest:
    """The limits in `config` become the engine's defaults."""
    signer = signing.load_signer(options.sign_key) if options.sign_key else None
    with new_folder(output_dir, is_only_an_engine) as folder, export.explaining_exhaustion():
        blueprint, device = check_build(config, options)
        config = blueprint.config
        manifest = Manifest(
            stoker_version=stoker.__version__,
            quantization=blueprint.quantization,
            kv_cache_dtype=blueprint.kv_cache_dtype,  # type: ignore[arg-type]
            defaults=Defaults(
                config.dtype,  # type: ignore[arg-type]
                config.max_batch_size,
                config.max_num_tokens,
                config.max_seq_len,
                config.kv_cache_config.tokens_per_block,
            ),
            schemes=[],
            layers={},
        )
        dtype = export.stored_dtype(config.dtype, blueprint.stored.config)
        export.copy_text(blueprint.stored, options.tokenizer, folder)
        write_json(folder / "config.json", export.plain_config(blueprint.stored, dtype))
        _write_weights(blueprint, device, dtype, manifest, folder)
        if device.type == "cuda":
            seal(folder, manifest, None)
            manifest.target = _write_tactics(folder, device, options.tunes)
            seal(folder, manifest, None)
            _write_kernels(folder, device)
        else:
            log.info("With no GPU, the engine holds weights and settings, but no tuned kernels.")
        seal(folder, manifest, signer)
    return manifest


def check_build(config: EngineConfig, options: BuildOptions) -> tuple[Blueprint, torch.device]:
    """All that can be refused before any weight is read."""
    blueprint, device = read_blueprint(config, options.model_config), choose_device(config.device)
    if blueprint.needs_fp8_arithmetic:
        check_fp8_support(device)
    return blueprint, device


@torch.inference_mode()
def _write_weights(
    blueprint: Blueprint, device: torch.device, dtype: torch.dtype, manifest: Manifest, folder: Path
) -> None:
    family, source = blueprint.family, blueprint.open_source(device, dtype)
    writer, embedding = ShardWriter(folder / WEIGHTS), family.embedding(source)
    writer.add(embedding.named_tensors())
    # FP4 activations keep their scales, for whichever GPU runs the engine.
    blocks = load_blocks(blueprint, source, embedding, multiplies_fp4=True)
    for block in export.with_progress(blocks, family.num_layers, "Packing"):
        tensors = export.norm_tensors(*block.norms)
        tensors |= export.kv_scale_tensors(block.attention)
        linears = block.linears + block.gates
        writer.add(tensors | dict(x for y in linears for x in _layer_tensors(y, manifest)))
    tensors, head = export.norm_tensors(family.final_norm(source)), family.head(source, embedding)
    if head.weight is not embedding.tokens:
        tensors |= dict(_layer_tensors(head, manifest))
    elif head.bias is not None:
        tensors[f"{family.head_name}.bias"] = head.bias
    source.refuse_left_overs(family.unused_prefixes)
    writer.add(tensors)
    writer.finish()


def _layer_tensors(linear: Linear, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    """As `layers.engine_weights` reads them. Also enters the layer's scheme in the manifest."""
    is_transposed = bool(linear.origin and linear.origin.transposed)
    for name, rows in stored_rows(linear).items():
        part = select_outputs(linear, rows)
        if part.bias is not None:
            yield f"{name}.bias", part.bias
        if matrix := matrix_of(part):
            if matrix.scheme not in manifest.schemes:
                manifest.schemes.append(matrix.scheme)
            manifest.layers[name] = manifest.schemes.index(matrix.scheme)
            yield from ((f"{name}.{field}", x) for field, x in matrix.tensors().items())
        else:
            yield f"{name}.weight", part.weight.T if is_transposed else part.weight


def _write_tactics(folder: Path, device: torch.device, tunes: bool) -> Target:
    """Sites that a table already covers keep its winners."""
    from stoker.ops.cuda.kernel_cache import target_of
    from stoker.ops.cuda.tactics import write_table
    from stoker.tools.tune import start_tuner

    tuner = start_tuner(EngineConfig(model=str(folder), device=str(device)))
    contests, known = tuner.contests(), tuner.ops.tactics.sites
    sites = {contest.site: known[contest.site] for contest in contests if contest.site in known}
    if tunes and (untuned := [contest for contest in contests if contest.site not in sites]):
        progress = export.with_progress(untuned, len(untuned), "Tuning", "site")
        sites |= tuner.run(untuned, lambda: next(progress))
    write_table(folder / TACTICS, sites)
    return target_of(tuner.ops.gpu)


def _write_kernels(folder: Path, device: torch.device) -> None:
    """A new process with an empty cache compiles exactly what every later start will need."""
    from stoker.ops.cuda.kernel_cache import prune
    from stoker.worker.graphs import release_cached_memory

    gc.collect()
    release_cached_memory()
    log.info("Compiling the engine's kernels.")
    command = [sys.executable, "-m", "stoker.tools.build.first_start", str(folder), str(device)]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / KERNELS)}
    if subprocess.run(command, env=environment).returncode:
        raise EngineError(
            "The new engine failed its first start, as shown above, so it is not kept."
        )
    prune(folder / KERNELS)
