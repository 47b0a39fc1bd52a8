"""`stoker batch`: run a file of prompts or requests."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.answer import (
    SamplingFlags,
    SystemFlag,
    with_sampling_flags,
)
from stoker.cli.options import ChatTemplateFlag, TokenizerFlag, with_engine_flags
from stoker.core.checks import Checks
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)


@with_sampling_flags
@with_engine_flags
def batch(
    config: EngineConfig,
    input_path: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="OpenAI's batch format, or prompts as JSON Lines, CSV or text."
        ),
    ],
    output_path: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="JSON Lines, with one result for each row.")
    ],
    input_format: Annotated[
        str | None, typer.Option("--format", help="jsonl, csv or text.", show_default="by name")
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="The column or key that holds the prompt.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The input's encoding.", show_default="UTF-8 or UTF-16")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Discard OUTPUT instead of resuming it.")
    ] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue plain prompts, without the chat template.")
    ] = False,
    system: SystemFlag = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="Most tokens in an answer.", show_default="1024 for plain prompts"),
    ] = None,
    *,
    sampling: SamplingFlags,
    tokenizer: TokenizerFlag = None,
    chat_template: ChatTemplateFlag = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or `auto`.")
    ] = None,
    ray_workers: Annotated[
        int | None,
        typer.Option(
            min=1, help="Engines on it.", show_default="all its GPUs, or one on each node"
        ),
    ] = None,
) -> None:
    """Run a file of prompts or requests. After a stop, the same command resumes."""
    from stoker.text.chat_template import read_custom_template
    from stoker.tools.batch.reading import InputFile
    from stoker.tools.batch.requests import RowDefaults
    from stoker.tools.batch.run import Batch, run_batch

    params = sampling.params(max_tokens)
    Checks(RequestError).number("temperature", sampling.temperature or 0, 0, 2)
    if raw and system is not None:
        raise ConfigError("--raw uses no chat template: leave out --system.")
    if ray_workers and not ray:
        raise ConfigError("--ray-workers needs --ray ADDRESS.")
    names = ("max_tokens", *vars(sampling))
    options = {name: value for name in names if (value := getattr(params, name)) is not None}
    try:
        run_batch(
            Batch(
                config=config,
                source=InputFile.inspect(input_path, input_format, encoding, column),
                output=output_path,
                defaults=RowDefaults(options=options, system=system, raw=raw),
                tokenizer=tokenizer,
                chat_template=read_custom_template(chat_template) if chat_template else None,
                overwrite=overwrite,
                ray_address=ray,
                num_ray_workers=ray_workers,
            )
        )
    except KeyboardInterrupt:
        logger.info("Stopped. The same command, without --overwrite, resumes.")
        raise typer.Exit(130) from None
