"""Tunes an engine again, once, on a GPU or a Triton other than those that it was built for."""

import fcntl
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from stoker.checkpoint.manifest import TACTICS, EngineFolder, open_engine
from stoker.core.config import EngineConfig
from stoker.engine.children import describe_exit, start_child, stop_children

if TYPE_CHECKING:
    from stoker.ops.cuda.gpu import Gpu

logger = logging.getLogger(__name__)

SKIP_VARIABLE = "STOKER_SKIP_TUNING"


def retune_if_needed(config: EngineConfig) -> None:
    """Before the model loads, since the tuner needs the GPU's memory."""
    path = os.path.join(os.path.expanduser(config.model), TACTICS)
    if os.environ.get(SKIP_VARIABLE) or not os.path.isfile(path):
        return

    from stoker.worker.device import choose_device

    engine, device = open_engine(config.model, config.verify_key), choose_device(config.device)
    if engine is not None and device.type == "cuda":
        from stoker.ops.cuda.gpu import Gpu

        retune(engine, Gpu.of(device), lambda: _run_tuner(config))


def retune(engine: EngineFolder, gpu: "Gpu", run_tuner: Callable[[], int]) -> None:
    """`run_tuner` adds to the user's table, and returns an exit status."""
    from stoker.ops.cuda.kernel_cache import target_of
    from stoker.ops.cuda.tactics import Tactics, read_table, user_table_path, write_table

    def untuned() -> set[str]:
        return read_table(engine.folder / TACTICS).keys() - Tactics(gpu.name).sites.keys()

    if engine.manifest.target == target_of(gpu) or not untuned():
        return
    path = user_table_path(gpu.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another replica may be tuning the same sites.
            if not untuned():
                return
            logger.info("Tuning the engine for this machine, once. %s=1 skips it.", SKIP_VARIABLE)
            if status := run_tuner():
                logger.warning("The tuner %s, so default tactics are used.", describe_exit(status))
            else:  # Sites that this card or these settings lack must not start it again.
                write_table(path, read_table(path) | {site: [] for site in untuned()})
    except OSError as error:
        logger.warning("Cannot write %s (%s), so nothing is tuned.", path, error.strerror)


def _run_tuner(config: EngineConfig) -> int:
    tuner = start_child("stoker.tools.build.fill_gaps", msgspec.json.encode(config).decode())
    try:
        return tuner.wait()
    finally:
        stop_children([tuner], timeout=1)
