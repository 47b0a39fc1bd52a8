"""`stoker inspect`."""

from typing import Annotated

import typer

from stoker.cli.options import with_engine_flags
from stoker.core.config import EngineConfig


@with_engine_flags
def inspect(
    config: EngineConfig,
    gpu: Annotated[
        str | None,
        typer.Option(help="Show the kernels for a card that is not here, such as H100 or B200."),
    ] = None,
) -> None:
    """Describe a model or an engine. It shows sizes, formats, fusions and kernels."""
    from stoker.tools.inspection import describe_model

    print(describe_model(config, gpu))
