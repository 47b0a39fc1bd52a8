"""`stoker repository`: write and fill in Triton's model repositories."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.command import Command
from stoker.cli.options import TokenizerFlag, with_engine_flags
from stoker.core.config import EngineConfig

app = typer.Typer(no_args_is_help=True, help="Write and fill in Triton's model repositories.")


@app.command(cls=Command)
@with_engine_flags
def init(
    config: EngineConfig,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")],
    tokenizer: TokenizerFlag = None,
    decoupled: Annotated[
        bool, typer.Option(help="Decoupled models can stream, and Triton's `infer` refuses them.")
    ] = True,
) -> None:
    """Write the five stock models for MODEL. The engine's flags go into its model.yaml."""
    from stoker.server.repository.writing import write_repository

    write_repository(folder, config, tokenizer=tokenizer, is_decoupled=decoupled)
    print(f"Serve it with: stoker serve --model-repository {shlex.quote(str(folder))}")


@app.command(cls=Command)
def fill(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A config.pbtxt.")],
    substitutions: Annotated[
        str, typer.Argument(metavar="NAME:VALUE[,...]", help="Write a value's comma as \\,")
    ],
    in_place: Annotated[
        bool, typer.Option("--in-place", "-i", help="Change the file, and print nothing.")
    ] = False,
) -> None:
    """Fill in a config's ${placeholders}, as fill_template.py does."""
    from stoker.server.repository.writing import fill_template, replace_file

    text = fill_template(path, substitutions)
    if in_place:
        replace_file(path, text)
    else:
        print(text, end="")
