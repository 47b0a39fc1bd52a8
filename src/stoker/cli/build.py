"""`stoker build`. Its flags are those of trtllm-build."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.checkpoint.files import read_json
from stoker.cli.build_flags import FOREIGN_FLAGS
from stoker.cli.foreign_flags import judge, judge_values
from stoker.cli.options import (
    AttentionDpFlag,
    DeviceFlag,
    DtypeFlag,
    EpSizeFlag,
    MoeTpSizeFlag,
    PpSizeFlag,
    RevisionFlag,
    TokenizerFlag,
    TpSizeFlag,
    layout_settings,
)
from stoker.core.checks import Checks
from stoker.core.config import KV_CACHE_DTYPES, QUANTIZATIONS, EngineConfig, KvCacheConfig
from stoker.core.errors import ConfigError
from stoker.core.logs import show_logs

logger = logging.getLogger(__name__)

_LOG_LEVELS = {
    **dict.fromkeys(("internal_error", "error"), logging.ERROR),
    "warning": logging.WARNING,
    "info": logging.INFO,
    **dict.fromkeys(("verbose", "debug", "trace"), logging.DEBUG),
}
_DEFAULT_INPUT_LEN = 1024  # trtllm-build's
_check = Checks(lambda message, _name: ConfigError(message))


def _limit(text: str) -> Any:
    return typer.Option(min=1, help=text)


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text)


def build(
    context: typer.Context,
    checkpoint_dir: Annotated[
        str | None,
        typer.Option(
            "--checkpoint-dir",
            "--model-dir",
            metavar="MODEL",
            help="A TensorRT-LLM checkpoint, a Hugging Face name or folder, or an engine.",
        ),
    ] = None,
    output_dir: Annotated[Path, typer.Option(help="A new folder, or an engine to replace.")] = Path(
        "engine_outputs"
    ),
    max_batch_size: Annotated[int | None, _limit("The default for serving.")] = None,
    max_num_tokens: Annotated[int | None, _limit("The default for serving.")] = None,
    max_seq_len: Annotated[int | None, _limit("The default context.")] = None,
    max_input_len: Annotated[int | None, _limit("With --max-output-len, the context.")] = None,
    max_output_len: Annotated[int | None, _limit("With --max-input-len, the context.")] = None,
    tokens_per_block: Annotated[int | None, _limit("The default for serving.")] = None,
    quantization: Annotated[
        str | None, typer.Option(help=f"Quantize while building: {', '.join(QUANTIZATIONS)}.")
    ] = None,
    use_fp8: Annotated[bool, typer.Option("--use-fp8", help="As --quantization fp8.")] = False,
    kv_cache_dtype: Annotated[
        str, typer.Option(help=f"One of {', '.join(KV_CACHE_DTYPES)}.")
    ] = "auto",
    dtype: DtypeFlag = "auto",
    sign_key: Annotated[Path | None, _file("Sign with this Ed25519 private key.")] = None,
    model_config: Annotated[
        Path | None, _file("Replaces the model's config.json. Alone, it gets random weights.")
    ] = None,
    build_config: Annotated[Path | None, _file("These flags as JSON. Flags win.")] = None,
    fast_build: Annotated[bool, typer.Option("--fast-build", help="Tune nothing.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and write nothing.")] = False,
    log_level: Annotated[str, typer.Option(help=f"One of {', '.join(_LOG_LEVELS)}.")] = "info",
    tp_size: TpSizeFlag = None,
    pp_size: PpSizeFlag = None,
    ep_size: EpSizeFlag = None,
    moe_tp_size: MoeTpSizeFlag = None,
    enable_attention_dp: AttentionDpFlag = False,
    device: DeviceFlag = "auto",
    revision: RevisionFlag = None,
    tokenizer: TokenizerFlag = None,
) -> None:
    """Build an engine. It keeps a model's packed weights, and its tuned and compiled kernels."""
    show_logs(_LOG_LEVELS[_check.choice("--log-level", log_level.lower(), list(_LOG_LEVELS))])
    judge(context, FOREIGN_FLAGS)
    limits = {
        "max_batch_size": max_batch_size,
        "max_num_tokens": max_num_tokens,
        "max_seq_len": max_seq_len,
        "max_input_len": max_input_len,
        "max_output_len": max_output_len,
        "tokens_per_block": tokens_per_block,
    }
    if build_config is not None:
        limits = _with_build_config(limits, build_config)
    if use_fp8 and quantization not in (None, "fp8"):
        raise ConfigError("Give only one of --use-fp8 and --quantization.")
    if checkpoint_dir is None and model_config is not None:
        logger.warning("With --model-config and no --checkpoint-dir, the weights are random.")
    model = checkpoint_dir or (model_config and str(model_config.resolve().parent))
    if not model:
        context.fail("Missing option '--checkpoint-dir'.")
    config = EngineConfig(
        model=model,
        revision=revision,
        load_format="auto" if checkpoint_dir else "dummy",
        dtype=dtype,
        quantization="fp8" if use_fp8 else quantization,
        device=device,
        max_batch_size=limits["max_batch_size"],
        max_num_tokens=limits["max_num_tokens"],
        max_seq_len=_context_length(limits),
        kv_cache_config=KvCacheConfig(
            dtype=kv_cache_dtype, tokens_per_block=limits["tokens_per_block"]
        ),
        enable_attention_dp=enable_attention_dp,
        **layout_settings(tp_size, pp_size, ep_size, moe_tp_size),
    )

    from stoker.checkpoint.manifest import SIGNATURE
    from stoker.tools.build.run import BuildOptions, build_engine, rehearse_build
    from stoker.worker.memory import describe_bytes

    options = BuildOptions(
        model_config=model_config, tokenizer=tokenizer, sign_key=sign_key, tunes=not fast_build
    )
    if dry_run:
        rehearse_build(config, output_dir, options)
        print("The model and the flags are fit to build. Nothing was written.")
        return
    was_signed = (output_dir / SIGNATURE).exists()
    manifest = build_engine(config, output_dir, options)
    if was_signed and not sign_key:
        logger.warning("The engine that this replaces was signed. Give --sign-key to sign it too.")
    size = describe_bytes(sum(record.size_bytes for record in manifest.files.values()))
    ranks = f" for {manifest.layout}" if manifest.layout.world_size > 1 else ""
    print(f"Wrote {'a signed' if sign_key else 'an'} engine of {size}{ranks} to {output_dir}")


def _context_length(limits: dict[str, int | None]) -> int | None:
    context, prompt, output = (limits[f"max_{part}_len"] for part in ("seq", "input", "output"))
    if context is None and output is not None:
        return (prompt or _DEFAULT_INPUT_LEN) + output
    idle = [f"--max-{x}-len" for x in ("input", "output") if limits[f"max_{x}_len"]]
    if idle:
        logger.info("No difference from %s: prompt and output share the context.", ", ".join(idle))
    return context


def _with_build_config(limits: dict[str, int | None], path: Path) -> dict[str, int | None]:
    """Also reads the config.json of a TensorRT engine, which has these under `build_config`."""
    settings = read_json(path)
    settings = settings.get("build_config", settings)
    if not isinstance(settings, dict):
        raise _check.refuse(f"build_config in {path}", "an object", settings)
    values: dict[str, Any] = {}
    for key, value in settings.items():
        values |= value if isinstance(value, dict) else {key: value}
    values = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in values.items()
        if value not in (None, [])
    }
    stored = {n: _check.integer(f"{n} in {path}", values.pop(n), 1) for n in limits if n in values}
    known = {name for row in FOREIGN_FLAGS for name in row.names.split()}
    judge_values({k: str(v).lower() for k, v in values.items() if k in known}, FOREIGN_FLAGS)
    if others := sorted(values.keys() - known):
        logger.warning("Stoker has no such settings as these in %s: %s.", path, ", ".join(others))
    return {name: given or stored.get(name) for name, given in limits.items()}
