"""`stoker tune`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_engine_flags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError


@with_engine_flags
def tune(
    config: EngineConfig,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The table to update, instead of the one in your cache."),
    ] = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Only sites with this in their names, as 'experts'.")
    ] = "",
) -> None:
    """Find the fastest kernels for a model on this GPU. Later runs use them."""
    from rich.progress import Progress

    from stoker.worker.device import choose_device

    if choose_device(config.device).type != "cuda":
        raise ConfigError("Only GPU kernels are tuned, and this model would run on the CPU.")

    from stoker.ops.cuda.tactics import read_table, user_table_path, write_table
    from stoker.tools.tune import start_tuner

    tuner = start_tuner(config)
    contests = tuner.contests(only)
    with Progress() as progress:
        task = progress.add_task("Tuning", total=len(contests))
        sites = tuner.run(contests, lambda: progress.advance(task))
    path = output or user_table_path(tuner.ops.gpu.name)
    try:
        write_table(path, read_table(path) | sites)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from None
    print(f"Wrote tactics for {len(sites)} sites to {path}")
