"""Puts an engine's tactics and compiled kernels to use, as far as they fit and are trusted."""

import logging

from stoker.checkpoint.manifest import KERNELS, TACTICS
from stoker.ops.reference import ReferenceOps
from stoker.worker.blueprint import Blueprint

logger = logging.getLogger(__name__)


def install_kernels(blueprint: Blueprint) -> None:
    """Before Triton starts, since its own driver is among the compiled files."""
    engine = blueprint.stored.engine
    if engine is None or not (names := engine.names(KERNELS)):
        return
    if not (engine.is_verified or blueprint.config.trust_engine):
        logger.info(
            "The engine's compiled kernels are code, so they are left unused and built afresh. "
            "To use them, pass --verify-key or --trust-engine."
        )
        return

    from stoker.ops.cuda import kernel_cache

    kernel_cache.install({name.removeprefix(KERNELS): engine.read(name) for name in names})


def adopt_tactics(blueprint: Blueprint, ops: ReferenceOps) -> None:
    engine = blueprint.stored.engine
    if engine is None or not ops.is_capturable:
        return

    from stoker.ops.cuda.backend import CudaOps
    from stoker.ops.cuda.kernel_cache import target_of
    from stoker.ops.cuda.tactics import read_table, user_table_path

    assert isinstance(ops, CudaOps)
    target = engine.manifest.target
    if target == target_of(ops.gpu):
        if TACTICS in engine.manifest.files:  # Not while it is being built.
            ops.tactics.sites |= read_table(engine.folder / TACTICS)
        ops.tactics.sites |= read_table(user_table_path(ops.gpu.name))  # `stoker tune` outranks it.
        return
    built = "without a GPU"
    if target is not None:
        built = (
            f"for {target.gpu} by Stoker {engine.manifest.stoker_version}, Triton {target.triton}"
        )
    logger.info(
        "The engine was built %s, so it runs on this machine's own tactics and kernels. "
        "`stoker build` makes an engine for this machine from it.",
        built,
    )
