"""`stoker repository`: write and fill in Triton's model repositories."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.command import Command
from stoker.cli.options import TokenizerFlag, with_engine_flags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError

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
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A config.pbtxt, or a repository.")],
    substitutions: Annotated[
        str, typer.Argument(metavar="NAME:VALUE[,...]", help="Write a value's comma as \\,")
    ],
    in_place: Annotated[
        bool, typer.Option("--in-place", "-i", help="Change the files, and print nothing.")
    ] = False,
) -> None:
    """Fill in ${placeholders}, as fill_template.py does."""
    from stoker.server.repository.placeholders import fill_templates, replace_file

    if path.is_dir() and not in_place:
        raise ConfigError(f"{path} is a folder. Give -i to change the configs in it.")
    for config_path, text in fill_templates(path, substitutions).items():
        if in_place:
            replace_file(config_path, text)
        else:
            print(text, end="")
