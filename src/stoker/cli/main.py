"""The `stoker` command. Commands import what is heavy only once they run."""

import logging
import signal
import sys
from typing import Annotated

import typer

import stoker
from stoker.cli import bench, build, build_flags, convert, quantize, repository
from stoker.cli.batch import batch
from stoker.cli.chat import chat
from stoker.cli.command import Command
from stoker.cli.doctor import doctor
from stoker.cli.foreign_flags import beside
from stoker.cli.generate import generate
from stoker.cli.inspect import inspect
from stoker.cli.plan import plan
from stoker.cli.route import route
from stoker.cli.serve import serve
from stoker.cli.tune import tune
from stoker.cli.verify import verify
from stoker.core.errors import StokerError
from stoker.core.logs import is_json_log, show_logs

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich cuts long flag names short to fit its tables.
    pretty_exceptions_enable=False,
    context_settings={
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
    },
)
for _server in (serve, route):
    app.command(
        cls=Command,
        context_settings={"auto_envvar_prefix": "STOKER"},
        epilog="Each flag is also a key of --config, and a variable: STOKER_MAX_QUEUE_SIZE=64.",
    )(_server)
for _command in (generate, chat, batch):
    app.command(cls=Command)(_command)
app.command(cls=Command, **beside(convert.FOREIGN_FLAGS))(convert.convert)
app.command(cls=Command, **beside(quantize.FOREIGN_FLAGS))(quantize.quantize)
app.command(cls=Command, **beside(build_flags.FOREIGN_FLAGS))(build.build)
for _tool in (verify, inspect, tune, plan, doctor):
    app.command(cls=Command)(_tool)
app.add_typer(bench.app, name="bench")
app.add_typer(repository.app, name="repository")

# An exception lets these remove their temporary files, which are as large as a model.
_WRITERS = {"quantize", "convert", "build", "verify"}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Quantize, tune and serve large language models. Flags take - or _ between words."""


def main() -> None:
    show_logs()
    if _WRITERS.intersection(sys.argv[1:2]):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="stoker")
    except StokerError as error:
        if is_json_log():
            logging.getLogger(__name__).error("%s", error)
            sys.exit(1)
        sys.exit(f"stoker: error: {error}")
