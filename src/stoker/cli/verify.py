"""`stoker verify`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import TokenizerFlag, with_engine_flags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError

_FAILED = 3  # 1 is an error, and 2 a wrong flag.


@with_engine_flags
def verify(
    config: EngineConfig,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="REF",
            help="A model, an engine, or the URL of an OpenAI-compatible server.",
            show_default="MODEL in transformers",
        ),
    ] = None,
    reference_backend: Annotated[
        str, typer.Option(help="What runs REF: transformers, stoker, or auto by its format.")
    ] = "auto",
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text, JSON Lines or CSV.", show_default="built in"),
    ] = None,
    window: Annotated[int, typer.Option(min=2, help="Longer text is cut into pieces.")] = 512,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens to generate after each prompt, and compare too.")
    ] = 16,
    min_top1: Annotated[
        float, typer.Option(min=0, max=1, help="Fail if the likeliest tokens agree less often.")
    ] = 0.8,
    max_kl: Annotated[float, typer.Option(min=0, help="Fail above this mean divergence.")] = 0.1,
    max_perplexity_rise: Annotated[
        float, typer.Option(min=0, help="Fail above this rise; 0.05 is 5%.")
    ] = 0.05,
    report_json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report here.")
    ] = None,
    tokenizer: TokenizerFlag = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model to ask a URL for.", show_default="its first")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="For a URL.")] = None,
) -> None:
    """Compare a model's predictions with a reference's. Exits with 3 past a threshold."""
    if report_json is not None and (report_json.is_dir() or not report_json.parent.is_dir()):
        raise ConfigError(f"Cannot write {report_json}. Give a file in a folder that exists.")

    if config.layout().world_size > 1:
        raise ConfigError(
            "verify runs a model on one device. To check several ranks, serve them and give the "
            "URL as --reference."
        )

    import msgspec

    from stoker.tools.verify import run
    from stoker.tools.verify.report import Thresholds, format_report

    trial = run.Trial(
        reference=reference,
        backend=reference_backend,
        prompts=prompts,
        window=window,
        max_tokens=max_tokens,
        tokenizer=tokenizer,
        served_model_name=served_model_name,
        api_key=api_key,
    )
    report = run.verify(config, trial)
    limits = Thresholds(min_top1=min_top1, max_kl=max_kl, max_perplexity_rise=max_perplexity_rise)
    report.failures = limits.failures(report)
    print(format_report(report))
    if report_json is not None:
        try:
            report_json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        except OSError as error:
            raise ConfigError(f"Cannot write {report_json}: {error.strerror}.") from None
    if report.failures:
        raise typer.Exit(_FAILED)
