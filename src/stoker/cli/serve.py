"""`stoker serve`: a server for OpenAI's, Anthropic's and Triton's clients."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from stoker.cli.flag_groups import Command, with_flags, with_parameters
from stoker.cli.operator_flags import OperatorFlags
from stoker.cli.options import NO_MODEL, ChatTemplateFlag, TokenizerFlag, with_engine_flags
from stoker.cli.settings_file import SettingsFlag
from stoker.cli.triton_flags import TritonFlags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.lora import LoraConfig
from stoker.core.speculative import SpeculativeConfig


def _with_optional_model(command: Command) -> Command:
    argument = typer.Argument(
        metavar="MODEL",
        help="A Hugging Face name, a folder or an engine.",
        show_default=False,
        envvar="STOKER_MODEL",
    )
    model, *flags = inspect.signature(command).parameters.values()
    model = model.replace(default=NO_MODEL, annotation=Annotated[str, argument])
    return with_parameters(command, [model, *flags])


@_with_optional_model
@with_flags("operator", OperatorFlags)
@with_flags("triton", TritonFlags)
@with_engine_flags
def serve(
    config: EngineConfig,
    triton: TritonFlags,
    operator: OperatorFlags,
    settings_file: SettingsFlag = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on; 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", "--http-port", min=0, max=65535, help="0 picks a free port.")
    ] = 8000,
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
            help="Processes that answer requests.",
            show_default="1 on a CPU, up to 4 with a GPU",
        ),
    ] = None,
) -> None:
    """Serve a model or a Triton repository. It answers OpenAI's, Anthropic's and Triton's APIs."""
    from stoker.engine.ranks.launchers import find_launch, layout_of
    from stoker.server.supervisor import serve_model, serve_repository

    if (config.model == NO_MODEL) != bool(triton.model_repository):
        raise ConfigError("Give either a MODEL or --model-repository DIR.")
    if triton.log_file:
        _send_log_to(triton.log_file)
    repository = triton.repository_options()
    options = operator.apply(triton.server_options(host, port, num_frontends))
    if find_launch(config, layout_of(config)).address:  # Only the launcher can restart all ranks.
        limits = msgspec.structs.replace(options.limits, max_restarts=0)
        options = msgspec.structs.replace(options, limits=limits)
    if repository is None:
        if operator.wants_lora:
            config = replace(config, lora_config=config.lora_config or LoraConfig())
        serve_model(
            config,
            options,
            served_model_name=served_model_name,
            tokenizer=tokenizer,
            chat_template=chat_template,
        )
    elif served_model_name or tokenizer or chat_template or config.revision:
        raise ConfigError(
            "--served-model-name, --tokenizer, --chat-template and --revision are for one MODEL. "
            "A repository's models have their own."
        )
    elif operator.wants_lora:
        raise ConfigError(
            "--lora, --lora-dir and --allow-lora-loading are for one MODEL. A repository's models "
            "take lora_prefetch_dir and lora_task_id."
        )
    else:
        if target := triton.target_model:
            drafting = config.speculative_config
            if not drafting or drafting != SpeculativeConfig(draft_model=drafting.draft_model):
                raise ConfigError(
                    "--target-model needs --draft-model. Other settings for speculation go in "
                    "the target's parameters."
                )
            repository = msgspec.structs.replace(repository, drafts={target: drafting.draft_model})
            config = replace(config, speculative_config=None)
        serve_repository(config, options, repository)


def _send_log_to(path: Path) -> None:
    """By way of standard error, which every child inherits."""
    try:
        with path.open("ab") as file:
            os.dup2(file.fileno(), 2)
    except OSError as error:
        raise ConfigError(f"Cannot write the log to {path}: {error.strerror}.") from None
