"""Writes an engine: weights in their final formats, and on a GPU its tactics and kernels."""

import gc
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import stoker
from stoker.checkpoint import signing
from stoker.checkpoint.manifest import (
    FORMAT_VERSION,
    KERNELS,
    TACTICS,
    Defaults,
    Manifest,
    Target,
    is_only_an_engine,
    seal,
)
from stoker.checkpoint.writing import check_target, new_folder, write_json
from stoker.core.config import EngineConfig
from stoker.core.errors import EngineError
from stoker.parallel.fitting import check_layout
from stoker.tools import export
from stoker.tools.build.weights import write_weights
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.device import check_fp8_support, choose_device

logger = logging.getLogger(__name__)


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
        blueprint, device = _check_build(config, options)
        config = blueprint.config
        layout = config.layout(blueprint.stored.layout)
        manifest = Manifest(
            format_version=1 if layout.world_size == 1 else FORMAT_VERSION,
            layout=layout,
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
        dtype = export.stored_dtype(config.dtype, blueprint)
        export.copy_text(blueprint.stored, options.tokenizer, folder)
        write_json(folder / "config.json", export.plain_config(blueprint.stored, dtype))
        write_weights(blueprint, device, dtype, manifest, folder)
        if device.type == "cuda":
            manifest.target = _target_on(device)
            seal(folder, manifest, None)
            _write_tactics(folder, device, options.tunes)
            seal(folder, manifest, None)
            _write_kernels(folder, device)
        else:
            logger.info("With no GPU, the engine holds weights and settings, but no tuned kernels.")
        seal(folder, manifest, signer)
    return manifest


def rehearse_build(config: EngineConfig, output_dir: Path, options: BuildOptions) -> None:
    """Refuses what `build_engine` would before it reads a weight."""
    if options.sign_key:
        signing.load_signer(options.sign_key)
    check_target(output_dir, is_only_an_engine)
    blueprint, _ = _check_build(config, options)
    with tempfile.TemporaryDirectory() as folder:
        export.copy_text(blueprint.stored, options.tokenizer, Path(folder))


def _check_build(config: EngineConfig, options: BuildOptions) -> tuple[Blueprint, torch.device]:
    blueprint, device = read_blueprint(config, options.model_config), choose_device(config.device)
    check_layout(config.layout(blueprint.stored.layout), blueprint)
    if blueprint.needs_fp8_arithmetic:
        check_fp8_support(device)
    return blueprint, device


def _target_on(device: torch.device) -> Target:
    from stoker.ops.cuda.gpu import Gpu
    from stoker.ops.cuda.kernel_cache import target_of

    return target_of(Gpu.of(device))


def _write_tactics(folder: Path, device: torch.device, tunes: bool) -> None:
    """Sites that a table already covers keep its winners."""
    from stoker.ops.cuda.tactics import write_table
    from stoker.tools.tune import start_tuner

    tuner = start_tuner(EngineConfig(model=str(folder), device=str(device)))
    contests, known = tuner.contests(), tuner.ops.tactics.sites
    sites = {contest.site: known[contest.site] for contest in contests if contest.site in known}
    if tunes and (untuned := [contest for contest in contests if contest.site not in sites]):
        progress = export.with_progress(untuned, len(untuned), "Tuning", "site")
        sites |= tuner.run(untuned, lambda: next(progress))
    write_table(folder / TACTICS, sites)


def _write_kernels(folder: Path, device: torch.device) -> None:
    """A new process with an empty cache compiles what every later start of the leader will need."""
    from stoker.ops.cuda.kernel_cache import prune
    from stoker.worker.graphs import release_cached_memory

    gc.collect()
    release_cached_memory()
    logger.info("Compiling the engine's kernels.")
    command = [sys.executable, "-m", "stoker.tools.build.first_start", str(folder), str(device)]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / KERNELS)}
    if subprocess.run(command, env=environment).returncode:
        raise EngineError(
            "The new engine failed its first start, as shown above, so it is not kept."
        )
    prune(folder / KERNELS)
