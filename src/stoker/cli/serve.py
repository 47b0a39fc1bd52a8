"""`stoker serve`: an HTTP server for OpenAI's and Anthropic's clients."""

from typing import Annotated

import typer

from stoker.cli.options import ChatTemplateFlag, TokenizerFlag, with_engine_flags
from stoker.core.config import EngineConfig


@with_engine_flags
def serve(
    config: EngineConfig,
    host: Annotated[
        str, typer.Option(help="The address to listen on; 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients ask for.", show_default="MODEL")
    ] = None,
    tokenizer: TokenizerFlag = None,
    chat_template: ChatTemplateFlag = None,
    num_frontends: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=64,
            help="Processes that answer HTTP.",
            show_default="1 on a CPU, up to 4 with a GPU",
        ),
    ] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    from stoker.server.supervisor import run_server

    run_server(
        config,
        host=host,
        port=port,
        served_model_name=served_model_name,
        tokenizer=tokenizer,
        chat_template=chat_template,
        num_frontends=num_frontends,
    )
